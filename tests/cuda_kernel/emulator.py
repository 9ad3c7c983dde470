"""What csrc/cuda's two kernels do to memory, in PyTorch: a hundred times as fast as their PTX.

Like them it gets only addresses, and `one_pass` reads only what `pack_inputs` has packed.
test_compiled.py runs the PTX itself.
"""

import math
from types import SimpleNamespace

import torch
import torch.nn.functional as F


def unit_for(largest):
    return 2.0 ** ((largest.view(torch.int32) >> 23).clamp_min(15) - 14 - 127)


class Emulator:
    def __init__(self, variant, tensors):
        self.d = d = SimpleNamespace(**variant.defines())
        self.dtype, self.tensors = variant.dtype, tensors
        self.half = torch.float16 if d.FLOAT32 else variant.dtype
        self.blocks, self.key_tiles = d.M // d.BLOCK, math.ceil(d.KEYS / 128)
        # A warp's row g is output channel 2g, and its row g + 8 is channel 2g + 1.
        row = torch.arange(64)
        self.output_of_row = row // 16 * 16 + row % 8 * 2 + row // 8 % 2

    def at(self, address, dtype, *shape, aligned=16):
        """The memory there, which must all lie in one contiguous tensor of the host's."""
        size = math.prod(shape) * dtype.itemsize
        assert address % aligned == 0, "misaligned"
        for tensor in self.tensors:
            start = address - tensor.untyped_storage().data_ptr()
            first = tensor.storage_offset() * tensor.element_size()
            if tensor.is_contiguous() and first <= start and start + size <= first + tensor.nbytes:
                memory = torch.empty(0, dtype=torch.uint8).set_(tensor.untyped_storage())
                return memory[start : start + size].view(dtype).view(shape)
        raise AssertionError("out of bounds")

    def floats(self, address, *shape):
        return self.at(address, torch.float32, *shape, aligned=4)

    def packed_weights(self, address):
        """Views [block, ...] of the taps, of U and V, and of their biases."""
        n = self.d.BLOCK
        blocks = self.at(address, torch.uint8, self.blocks, n * (9 * 128 + 64 + 8))
        taps, projections, biases = blocks.split([n * 9 * 128, n * 64, n * 8], 1)
        return (
            taps.view(self.half).unflatten(1, (9, n // 8, 64, 8)),
            projections.view(self.half).unflatten(1, (2, 2, n, 8)),
            biases.view(torch.float32).unflatten(1, (2, n)),
        )

    def packed_supports(self, address, count):
        tiles = self.at(address, self.half, count, self.key_tiles, 2, 8192)
        return tiles[:, :, 0].unflatten(2, (8, 128, 8)), tiles[:, :, 1].unflatten(2, (16, 64, 8))

    def pack_inputs(self, x, programs, threads, shared_bytes):
        d, n = self.d, self.d.BLOCK
        u, v = (self.at(address, self.dtype, d.M, 16) for address in (x.u, x.v))
        conv = self.at(x.conv, self.dtype, 64, d.M, 9)
        if d.FLOAT32:
            sizes = self.floats(x.sizes, 7 + d.CONV_SHARES)
            sizes[2] = sizes[7:].max()
            u, v, conv = u / sizes[0], v / sizes[1], conv / sizes[2]
        taps, projections, biases = self.packed_weights(x.weights)
        taps[:] = conv[self.output_of_row].view(64, -1, n // 8, 8, 9).permute(1, 4, 2, 0, 3)
        projections[:] = torch.stack([u, v]).view(2, -1, n, 2, 8).permute(1, 0, 3, 2, 4)
        for side, address in enumerate((x.u_bias, x.v_bias)):
            biases[:, side] = self.floats(address, self.blocks, n)

        count, spare = divmod(programs * threads - 8 * d.M, 1024 * self.key_tiles)
        assert spare == 0 and (count > 0) == d.ATTEND
        if d.ATTEND:
            keys, values = self.packed_supports(x.supports, count)
            padding = 0, 0, 0, 128 * self.key_tiles - d.KEYS
            key, value = (self.at(a, self.half, count, d.KEYS, 64) for a in (x.key, x.value))
            keys[:] = F.pad(key, padding).view(count, -1, 128, 8, 8).transpose(2, 3)
            values[:] = F.pad(value, padding).view(count, -1, 16, 8, 64).transpose(3, 4)
        if d.ATTEND and not d.ONE_SHOT:
            given = torch.arange(x.ways + 1) * (x.episode_supports // x.ways)
            if x.given_offsets:
                given = self.at(x.given_offsets, torch.int32, x.ways + 1, aligned=4)
            offsets = self.at(x.offsets, torch.int32, x.ways + 1, aligned=4)
            offsets[:] = given.clamp(0, x.episode_supports).cummax(0).values

    def attend(self, x, queries):
        """The prototypes [pairs, positions, 64]."""
        d, offsets = self.d, list(range(x.ways + 1))
        if not d.ONE_SHOT:
            offsets = self.at(x.offsets, torch.int32, x.ways + 1, aligned=4).tolist()
        assert x.coarse_rate / 2 < x.rate <= x.coarse_rate and math.frexp(x.coarse_rate)[0] == 0.5
        prototypes = torch.zeros(x.pairs, d.H * d.W, 64)
        for pair in range(x.pairs):
            first, end = offsets[pair % x.ways : pair % x.ways + 2]
            start = pair // x.episode_pairs * x.episode_supports if d.EPISODES else 0
            for support in range(start + first, start + end):
                keys, values = self.packed_supports(x.supports, support + 1)
                key = keys[-1].transpose(1, 2).reshape(-1, 64)[: d.KEYS].float()
                value = values[-1].transpose(2, 3).reshape(-1, 64)[: d.KEYS].float()
                logits = queries[pair // x.ways].float() @ key.T * (x.rate * math.log(2))
                prototypes[pair] += logits.softmax(-1) @ value / (end - first)
        return prototypes

    def one_pass(self, x, programs, threads, shared_bytes):
        d = self.d
        assert threads == 384 and shared_bytes >= d.SHARED_BYTES and programs <= x.pairs
        queries, query_of = x.pairs // x.ways, torch.arange(x.pairs) // x.ways
        features = self.at(x.features, self.dtype, queries, d.H * d.W, 64)[query_of]
        rows = self.at(x.rows, self.dtype, queries if d.ATTEND else x.pairs, d.H * d.W, 64)
        prototypes = self.attend(x, rows) if d.ATTEND else rows

        p_unit = q_unit = z_unit = torch.ones(x.pairs, 1, 1)
        u_unit = v_unit = conv_unit = 1
        if d.FLOAT32:
            u_unit, v_unit, conv_unit, u_sum, v_sum, u_bias, v_bias = self.floats(x.sizes, 7)
            p = self.floats(x.largest_rows, x.pairs, 1, 1)
            q = self.floats(x.largest_features, queries, 1, 1)[query_of]
            p_unit, q_unit = unit_for(p), unit_for(q)
            z_unit = unit_for((p * u_sum + u_bias) * (q * v_sum + v_bias))

        taps, projections, biases = self.packed_weights(x.weights)

        def project(maps, unit, side, weight_unit):
            weight = projections[:, side].transpose(1, 2).reshape(4, -1, 16).float()
            groups = (maps / unit).to(self.half).float().unflatten(2, (4, 16))
            sums = torch.einsum("pngi,gmi->pngm", groups, weight).flatten(2)
            return (sums * (unit * weight_unit) + biases[:, side].flatten()).relu()

        z = project(prototypes, p_unit, 0, u_unit) / z_unit * project(features, q_unit, 1, v_unit)
        z = z.to(self.half).float().unflatten(1, (d.H, d.W))[:, : d.OUT_H + 2, : d.OUT_W + 2]
        conv = torch.empty(64, d.M, 3, 3)
        conv[self.output_of_row] = taps.permute(3, 0, 2, 4, 1).reshape(64, d.M, 3, 3).float()
        sums = F.conv2d(z.movedim(-1, 1), conv)
        sums = (F.max_pool2d(sums, 2) if d.POOL else sums).movedim(1, -1)
        result = sums * (z_unit * conv_unit)[..., None] + self.floats(x.bias, 64)
        result = F.leaky_relu(result, x.slope) if d.POOL else result
        self.at(x.out, self.dtype, *result.shape)[:] = result
