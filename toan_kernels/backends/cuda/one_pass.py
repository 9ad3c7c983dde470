"""One call of the kernel: its scratch memory, its arguments and its launches."""

import math

import torch
from torch import Tensor

from toan_kernels.backends.triton.launch import Launch, describe
from toan_kernels.inputs import Attention, Bilinear

from . import driver, measure
from .driver import PACK_THREADS, Arguments, Packing
from .variant import CHANNELS, GROUPS, KEY_TILE, Variant

WORD = 4  # bytes of a float32 or an offset
TILE_BYTES = 2 * KEY_TILE * CHANNELS * 2  # a tile of keys and their values
# For one channel of Z: the conv's nine taps, a row each of U and V, and their two biases.
CHANNEL_BYTES = 2 * (9 * CHANNELS + 2 * CHANNELS // GROUPS) + 2 * WORD


class OnePass:
    """For inputs of these sizes, within `limits`. The kernel attends if `attention` is given.

    Only a kernel that pools applies the `slope`.
    """

    def __init__(
        self, x: Bilinear, ways: int, attention: Attention | None, pool: bool, slope: float
    ) -> None:
        episodes, queries, side, _, _ = x.features.shape
        m, pairs = x.u.shape[0], episodes * queries * ways
        variant = Variant(x.features.dtype, side, m, pool)
        supports, rate, coarse_rate = 0, 0.0, 0.0
        if attention is not None:
            _, supports, keys, _ = attention.key.shape
            variant = variant._replace(keys=keys, one_shot=supports == ways, episodes=episodes > 1)
            rate = attention.scale * math.log2(math.e)
            coarse_rate = 2.0 ** math.ceil(math.log2(rate))
        self.module = driver.load(variant, x.features.get_device())
        out_side = variant.conv_side // 2 if pool else variant.conv_side
        self.shape = episodes, queries, ways, out_side, out_side, CHANNELS
        self.pack_numbers = ways, supports
        self.numbers = pairs, ways, rate, slope, coarse_rate, queries * ways, supports

        # The scratch memory holds the packed supports, the packed weights and the offsets.
        tiles = episodes * supports * variant.key_tiles
        self.weights_at = tiles * TILE_BYTES
        self.offsets_at = self.weights_at + m * CHANNEL_BYTES
        self.scratch_bytes = self.offsets_at + (ways + 1) * WORD
        self.programs = min(pairs, describe(x.features.device).sms)
        self.pack_programs = (8 * m + 1024 * tiles) // PACK_THREADS

        self.measure: Launch | None = None
        if variant.dtype == torch.float32:
            maps = pairs + episodes * queries
            programs = measure.WEIGHT_PROGRAMS.value + maps
            self.measure = Launch(measure.measure_kernel, programs, x.features.device, num_warps=4)
            self.measure_numbers = pairs, side * side * CHANNELS, m
            self.sizes_count = measure.PAIRS_AT.value + maps
            self.pairs_at = measure.PAIRS_AT.value * WORD
            self.queries_at = self.pairs_at + pairs * WORD

    def __call__(self, rows: Tensor, x: Bilinear, attention: Attention | None = None) -> Tensor:
        """`rows` are the embedded queries, or without `attention` the prototypes. All tensors are
        contiguous, and start at a multiple of 16 bytes."""
        features, u, v, u_bias, v_bias, conv, bias, _ = x
        assert conv is not None and bias is not None
        key = value = given_offsets = sizes = largest_rows = largest_features = None
        if attention is not None:
            key, value = attention.key.data_ptr(), attention.value.data_ptr()
            given_offsets = None if attention.offsets is None else attention.offsets.data_ptr()
        if self.measure is not None:
            measured = rows.new_empty(self.sizes_count)
            self.measure(
                rows, features, u, v, u_bias, v_bias, conv, measured, *self.measure_numbers
            )
            sizes = measured.data_ptr()
            largest_rows, largest_features = sizes + self.pairs_at, sizes + self.queries_at

        out, scratch = (
            rows.new_empty(self.shape),
            rows.new_empty(self.scratch_bytes, dtype=torch.uint8),
        )
        supports = scratch.data_ptr()
        weights, offsets = supports + self.weights_at, supports + self.offsets_at
        packing = Packing(
            u.data_ptr(), v.data_ptr(), conv.data_ptr(), u_bias.data_ptr(), v_bias.data_ptr(),
            weights, key, value, supports, given_offsets, offsets, sizes, *self.pack_numbers,
        )  # fmt: skip
        arguments = Arguments(
            rows.data_ptr(), features.data_ptr(), supports, weights, offsets, bias.data_ptr(),
            out.data_ptr(), largest_rows, largest_features, sizes, *self.numbers,
        )  # fmt: skip
        self.module.launch(packing, self.pack_programs, arguments, self.programs)
        return out
