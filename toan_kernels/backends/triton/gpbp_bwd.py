"""GPBP's backward pass, around the two large kernels of `gpbp_bwd_rolled` or `gpbp_bwd_tiled`.

The gradient of the conv's output is first copied into *lines*, [h, pitch, O], in the operands' type
and scale. Place x of a pair's line y stands at *column* 2 + pair · G.line + x. All else is zero, so
a shifted load needs no mask.

A weight's gradient is a sum over all rows. Each program sums a share of them, and one last kernel
adds the shares in a fixed order: `dprojections` is [splits, 2, M·c/N + M], with U's weights and
bias and then V's, and `dtaps` is [splits, 3, 3, M, O].
"""

# mypy: allow-untyped-defs, disable-error-code="assignment,var-annotated"

import torch
import triton
import triton.language as tl
from torch import Tensor

from toan_kernels.inputs import Relation

from . import launch
from .gpbp_bwd_operands import DBIAS, DPROJECTION, DTAPS, SCALE, BackwardPacking, times
from .gpbp_bwd_rolled import COLUMNS, RolledInputs, RolledTaps, can_roll
from .gpbp_bwd_tiled import TiledInputs, TiledTaps
from .gpbp_operands import OUTPUTS, channels_a_step, projection_rows, tap_strides, tap_tile
from .gpbp_tiles import GpbpSizes
from .launch import Launch, cdiv
from .tiles import load, locate, steps, store

PAD_COLUMNS = tl.constexpr(16)
PAD_LINES = 19  # at most so many lines' loads are in flight together


@triton.jit(do_not_specialize=["pitch", "pairs"])
def gpbp_lines_kernel(
    grad, units, lines, dbias, pitch, pairs, LINES: tl.constexpr, G: tl.constexpr
):
    """A program owns a few columns and a block of outputs, and sums them for the conv's bias."""
    BLOCKS: tl.constexpr = (G.o + OUTPUTS - 1) // OUTPUTS
    share, first = (tl.program_id(0) // BLOCKS).to(tl.int64), tl.program_id(0) % BLOCKS * OUTPUTS
    column = share * PAD_COLUMNS + tl.arange(0, PAD_COLUMNS)
    # Counted from one pair earlier, so that the first two columns aren't negative.
    after, place = locate(share * PAD_COLUMNS + (G.line - 2), PAD_COLUMNS, G.line)
    inside = (after > 0) & (after <= pairs) & (place < G.out_w)
    grad += ((after - 1) * (G.out_h * G.out_w) + place) * G.o
    total = tl.zeros((PAD_COLUMNS, OUTPUTS), tl.float32)
    for top in range(0, G.h, LINES):
        tiles = ()
        for i in tl.static_range(LINES):
            live = inside & (top + i < G.out_h)
            tiles += (load(grad + (top + i) * (G.out_w * G.o), live, first, G.o, OUTPUTS.value),)
        for i in tl.static_range(LINES):
            tile = tiles[i].to(tl.float32)
            total += tile
            rows = lines + ((top + i) * pitch.to(tl.int64) + column) * G.o
            exists = tl.full(column.shape, top + i < G.h, tl.int1)
            store(rows, exists, first, G.o, times(tile, units, SCALE))
    o = first + tl.arange(0, OUTPUTS)
    tl.store(dbias + share * G.o + o, tl.sum(total, 0), o < G.o)


@triton.jit
def sum_of_shares(first, mask, count, STRIDE: tl.constexpr, STEP: tl.constexpr = 16):
    """STEP shares' loads are in flight together."""
    total = tl.zeros(first.shape, tl.float32)
    for start in steps(0, count, STEP):
        for i in tl.static_range(STEP):
            total += tl.load(first + (start + i) * STRIDE, mask & (start + i < count), other=0.0)
    return total


@triton.jit(do_not_specialize=["projection_shares", "tap_shares", "bias_shares"])
def gpbp_sum_weights_kernel(
    dprojections, dtaps, dbias, units, out, strides, projection_shares, tap_shares, bias_shares,
    BLOCK: tl.constexpr, G: tl.constexpr,
):  # fmt: skip
    """A program owns BLOCK channels of Z, and the first O programs also the conv's bias.

    `out` takes the gradients of u, v, their biases, and the conv's weight and bias.
    """
    m = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    SIZE: tl.constexpr = G.m * G.group_c + G.m
    offsets, mask = projection_rows(m, G)
    for side in tl.static_range(2):
        partial = dprojections + side * SIZE
        weights = sum_of_shares(partial + offsets, mask, projection_shares, 2 * SIZE)
        bias = sum_of_shares(partial + G.m * G.group_c + m, m < G.m, projection_shares, 2 * SIZE)
        tl.store(out[side] + offsets, times(weights, units, DPROJECTION + side), mask)
        tl.store(out[2 + side] + m, times(bias, units, DBIAS + side), m < G.m)
    if G.o != 0:
        for first in range(0, G.o, OUTPUTS):
            target, source, live = tap_tile(m, first, strides, G)
            taps = sum_of_shares(dtaps + source, live, tap_shares, 9 * G.m * G.o, 6)
            tl.store(out[4] + target, times(taps, units, DTAPS), live)
        for o in steps(tl.program_id(0), G.o, tl.num_programs(0)):
            total = tl.zeros((512,), tl.float32)
            for start in steps(0, bias_shares, 512):
                share = (start + tl.arange(0, 512)).to(tl.int64)
                total += tl.load(dbias + share * G.o + o, share < bias_shares, other=0.0)
            tl.store(out[5] + o, tl.sum(total))


class Backward:
    """The launches that give the gradients of calls like `x`."""

    def __init__(self, x: Relation, G: GpbpSizes) -> None:
        device, self.G = x.prototypes.device, G
        self.packing = BackwardPacking(x.bilinear, G)
        self.pairs = x.prototypes.shape[:3].numel()
        self.pitch = cdiv(self.pairs * G.line, COLUMNS.value) * COLUMNS.value + PAD_COLUMNS.value
        self.bias_shares = self.pitch // PAD_COLUMNS.value
        self.pad = Launch(gpbp_lines_kernel, self.bias_shares * cdiv(G.o, OUTPUTS.value), device)
        self.lines_a_step = cdiv(G.h, cdiv(G.h, PAD_LINES))

        rolls = can_roll(G, self.pitch)
        self.inputs: RolledInputs | TiledInputs
        if rolls and launch.describe(device).arch == 90:
            self.inputs = RolledInputs(x, self.pitch, G)
        else:
            self.inputs = TiledInputs(x, self.pitch)
        self.taps: RolledTaps | TiledTaps | None = None
        if G.o:
            self.taps = RolledTaps(x, self.pitch, G) if rolls else TiledTaps(x, self.pitch)

        self.block = channels_a_step(x.bilinear, 1)
        self.sum_weights = Launch(gpbp_sum_weights_kernel, cdiv(G.m, self.block), device)

    def __call__(self, x: Relation, grad: Tensor) -> tuple[Tensor | None, ...]:
        """The gradients of prototypes, features, u, v, their biases, and the conv's two tensors."""
        G, b = self.G, x.bilinear
        operands, units = self.packing.operands_and_units(x, grad)
        dtaps = dbias = None
        if G.o:
            lines = operands.u.new_empty((G.h, self.pitch, G.o))
            dbias = b.u_bias.new_empty((self.bias_shares, G.o))
            self.pad(grad, units, lines, dbias, self.pitch, self.pairs, self.lines_a_step, G)
            grad = lines
        dprototypes, dquery, dprojections = self.inputs(operands, grad, units)
        if self.taps is not None:
            dtaps = self.taps(operands, grad)

        weights = b.u, b.v, b.u_bias, b.v_bias, b.conv_weight, b.conv_bias
        out = tuple(None if weight is None else torch.empty_like(weight) for weight in weights)
        shares = len(dprojections), 0 if dtaps is None else len(dtaps), self.bias_shares
        self.sum_weights(
            dprojections, dtaps, dbias, units, out, tap_strides(out[4]), *shares, self.block, G
        )
        return dprototypes, dquery, *out
