"""What GPBP's kernels multiply: packed weights, and under TF32 scaled float16 copies of it all.

In the forward pass each map has a scale of its own (see `scales.py`), so that no result depends on
the size of another query or class. The backward pass's scales are in `gpbp_bwd_operands.py`. These
bounds hold for any finite input:

    Σ|u|, Σ|v|, Σ|taps| < 2^4 for each channel of Z    |biases|, factors < 2^7    Z < 2^14

A *factor* is one of the two ReLUs whose product is Z. A maximum is taken in two steps: a few
hundred programs each write that of their share, and whoever needs it reduces those.
"""

# mypy: allow-untyped-defs, disable-error-code="assignment"

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from toan_kernels.inputs import Bilinear

from . import launch
from .gpbp_tiles import GpbpSizes, is_scaled, operand_type
from .launch import Launch, cdiv
from .scales import CHUNK, exponent_for, largest_magnitude, magnitude, power
from .tiles import steps

# Rows of the maxima. The query's comes right after the prototypes'.
FEATURES, PROJECTION, FACTOR, TAPS, BIAS, GRADIENT = (tl.constexpr(i) for i in (0, 2, 4, 6, 7, 9))
LEAST_HALF = tl.constexpr(-24)  # the exponent of float16's smallest number
OUTPUTS = tl.constexpr(64)  # of the conv, in a tile of its weights
WARPS = 8


class Operands(NamedTuple):
    """`x` in the kernels. Without scales, the first six are the op's own inputs."""

    prototypes: Tensor
    query: Tensor
    u: Tensor
    v: Tensor
    u_bias: Tensor
    v_bias: Tensor
    taps: Tensor | None  # [3, 3, M, O]
    # At standard sizes, [2, M, 32]: a row of U or V, its bias in three pieces, zeros.
    affine: Tensor | None = None
    # The scaled forward pass's, int32 [maps, 2]: the power of 2 by which a map multiplies its
    # results, and the one that takes the stored bias to the map's scale.
    prototype_exponents: Tensor | None = None
    query_exponents: Tensor | None = None
    # The scaled backward pass's, [2]: what takes a side's projected features to its factor's scale.
    gains: Tensor | None = None


@triton.jit
def ones_of(x, maps):
    """For each side, what stands for 1 beside the features of these rows' maps: [rows, 1]."""
    if x.query_exponents is None:
        return 1.0, 1.0
    else:
        left = tl.load(x.prototype_exponents + 2 * maps[0].to(tl.int64) + 1)
        right = tl.load(x.query_exponents + 2 * maps[1].to(tl.int64) + 1)
        return power(left)[:, None], power(right)[:, None]


@triton.jit
def unit_of(exponent):
    """2^-exponent for a sum of exponents, which may be too small for a normal float32."""
    return power(-exponent) * power(tl.minimum(126 - exponent, 0))


@triton.jit
def unscaled_result(result, x, maps):
    if x.query_exponents is not None:
        left = tl.load(x.prototype_exponents + 2 * maps[0].to(tl.int64))
        right = tl.load(x.query_exponents + 2 * maps[1].to(tl.int64))
        result *= unit_of(left + right)[:, None]
    return result


@triton.jit
def projection_rows(m, G: tl.constexpr):
    """Offsets into U or V for channels m, and their mask."""
    column = tl.arange(0, triton.next_power_of_2(G.group_c))[None, :]
    return m[:, None] * G.group_c + column, (m[:, None] < G.m) & (column < G.group_c)


@triton.jit
def tap_tile(m, first, strides, G: tl.constexpr):
    """For channels m and the outputs from `first`: offsets into the conv's weight, which has these
    strides, offsets into the taps, and their mask. Each is [m, OUTPUTS, 16]."""
    m, tap = m[:, None, None], tl.arange(0, 16)[None, None, :]
    o = first + tl.arange(0, OUTPUTS)[None, :, None]
    in_weight = o * strides[0] + m * strides[1] + tap * strides[2]
    return in_weight, (tap * G.m + m) * G.o + o, (m < G.m) & (o < G.o) & (tap < 9)


@triton.jit
def maximum(maxima, row, SHARES: tl.constexpr):
    return tl.max(tl.load(maxima + row * SHARES + tl.arange(0, SHARES)))


@triton.jit
def taps_exponent(maxima, SHARES: tl.constexpr, G: tl.constexpr):
    if G.o == 0:
        return 0
    else:
        return exponent_for(maximum(maxima, TAPS, SHARES), 4)


@triton.jit
def gpbp_maxima_kernel(
    given, strides, grad, sizes, maxima, SHARES: tl.constexpr, BLOCK: tl.constexpr, G: tl.constexpr
):
    """`given` is as in `pack_weights`. The rows at FACTOR get a channel's Σ|u| and Σ|v|.

    With a `grad`, it and the features are measured too. `sizes` counts the values of these three.
    """
    share = tl.program_id(0)
    maxima += share
    if grad is not None:
        largest_grad = largest_magnitude(grad, sizes[2], share.to(tl.int64), SHARES)
        tl.store(maxima + GRADIENT * SHARES, largest_grad)
    for side in tl.static_range(2):
        if grad is not None:
            features = largest_magnitude(given[side], sizes[side], share.to(tl.int64), SHARES)
            tl.store(maxima + (FEATURES + side) * SHARES, features)
        weight, total, bias = 0.0, 0.0, 0.0
        for start in steps(share * BLOCK, G.m, SHARES * BLOCK):
            m = start + tl.arange(0, BLOCK)
            offsets, mask = projection_rows(m, G)
            rows = magnitude(tl.load(given[2 + side] + offsets, mask, other=0.0))
            biases = magnitude(tl.load(given[4 + side] + m, m < G.m, other=0.0))
            weight, bias = tl.maximum(weight, tl.max(rows)), tl.maximum(bias, tl.max(biases))
            total = tl.maximum(total, tl.max(tl.sum(rows, 1)))
        tl.store(maxima + (PROJECTION + side) * SHARES, weight)
        tl.store(maxima + (FACTOR + side) * SHARES, total)
        tl.store(maxima + (BIAS + side) * SHARES, bias)
    if G.o != 0:
        largest = tl.zeros((BLOCK,), tl.float32)
        for start in steps(share * BLOCK, G.m, SHARES * BLOCK):
            sums = tl.zeros((BLOCK,), tl.float32)
            for first in range(0, G.o, OUTPUTS):
                offsets, _, mask = tap_tile(start + tl.arange(0, BLOCK), first, strides, G)
                sums += tl.sum(
                    tl.sum(magnitude(tl.load(given[6] + offsets, mask, other=0.0)), 2), 1
                )
            largest = tl.maximum(largest, sums)
        tl.store(maxima + TAPS * SHARES, tl.max(largest))


@triton.jit
def copy_scaled(source, target, size, scale, share=0, SHARES: tl.constexpr = 1):
    """Last chunk first, because the end of what `largest_magnitude` read is still in the cache."""
    last = (size - 1) // CHUNK
    for chunk in steps(share, last + 1, SHARES):
        index = (last - chunk) * CHUNK + tl.arange(0, CHUNK)
        tl.store(target + index, tl.load(source + index, index < size) * scale, index < size)


@triton.jit
def store_affine(affine, m, rows, bias, G: tl.constexpr):
    """Three 16-bit pieces hold all the digits of a bias."""
    TYPE: tl.constexpr = affine.dtype.element_ty
    column, bias = tl.arange(0, G.group_c)[None, :], bias[:, None]
    rest = tl.where(tl.abs(bias) < float("inf"), bias - bias.to(TYPE).to(tl.float32), 0.0)
    pieces = tl.where(column == 1, rest, rest - rest.to(TYPE).to(tl.float32))
    pieces = tl.where(column == 0, bias, tl.where(column < 3, pieces, 0.0))
    affine += m[:, None] * (2 * G.group_c) + column
    tl.store(affine, rows)
    tl.store(affine + G.group_c, pieces)


@triton.jit
def pack_weights(
    given, strides, x, of_rows, of_biases, of_taps,
    SHARES: tl.constexpr, BLOCK: tl.constexpr, G: tl.constexpr,
):  # fmt: skip
    """This program's share of the weights in `x`, times 2 to these powers: a pair, a pair and one.

    `given` is the first six of `x` as the op got them, and then the conv's weight. Without the
    powers, only the taps and `affine` are written.
    """
    share = tl.program_id(0)
    for side in tl.static_range(2):
        for start in steps(share * BLOCK, G.m, SHARES * BLOCK):
            m = start + tl.arange(0, BLOCK)
            offsets, mask = projection_rows(m, G)
            rows = tl.load(given[2 + side] + offsets, mask, other=0.0).to(tl.float32)
            bias = tl.load(given[4 + side] + m, m < G.m, other=0.0)
            if of_rows is not None:
                rows, bias = rows * power(of_rows[side]), bias * power(of_biases[side])
                tl.store(x[2 + side] + offsets, rows, mask)
                tl.store(x[4 + side] + m, bias, m < G.m)
            if x.affine is not None:
                store_affine(x.affine, side * G.m + m, rows, bias, G)
    if G.o != 0:
        for start in steps(share * BLOCK, G.m, SHARES * BLOCK):
            for first in range(0, G.o, OUTPUTS):
                source, target, live = tap_tile(start + tl.arange(0, BLOCK), first, strides, G)
                taps = tl.load(given[6] + source, live, other=0.0)
                tl.store(x.taps + target, taps if of_taps is None else taps * power(of_taps), live)


@triton.jit
def gpbp_weights_kernel(
    given, strides, x, SHARES: tl.constexpr, BLOCK: tl.constexpr, G: tl.constexpr
):
    pack_weights(given, strides, x, None, None, None, SHARES, BLOCK, G)


@triton.jit(do_not_specialize=["pairs", "queries"])
def gpbp_operands_kernel(
    given, strides, maxima, x, pairs, queries,
    SHARES: tl.constexpr, BLOCK: tl.constexpr, G: tl.constexpr,
):  # fmt: skip
    """Fills `x` for the scaled forward pass. One program measures a map and copies it."""
    MAP: tl.constexpr = G.h * G.w * G.c
    share = tl.program_id(0).to(tl.int64)
    of_rows, of_biases, of_taps = (), (), taps_exponent(maxima, SHARES, G)
    for side in tl.static_range(2):
        row_sum, bias = maximum(maxima, FACTOR + side, SHARES), maximum(maxima, BIAS + side, SHARES)
        of_rows += (exponent_for(row_sum, 4),)
        of_biases += (exponent_for(bias, 7),)
        exponents = x.query_exponents if side else x.prototype_exponents
        # The queries go to the programs that have the fewest pairs.
        for i in steps(SHARES - 1 - share if side else share, queries if side else pairs, SHARES):
            largest = largest_magnitude(given[side] + i * MAP, MAP)
            of_features = exponent_for(largest * row_sum + bias, 7) - of_rows[side]
            of_features = tl.minimum(of_features, exponent_for(largest))  # if the rows are all 0
            copy_scaled(given[side] + i * MAP, x[side] + i * MAP, MAP, power(of_features))
            of_factor = of_features + of_rows[side]
            tl.store(exponents + 2 * i, of_factor + of_taps if side else of_factor)
            # Below this the bias is negligible, but an infinite one must not meet a 0.
            tl.store(exponents + 2 * i + 1, tl.maximum(of_factor - of_biases[side], LEAST_HALF))
    pack_weights(given, strides, x, of_rows, of_biases, of_taps, SHARES, BLOCK, G)


def tap_strides(weight: Tensor | None) -> tuple[int, int, int] | None:
    """From one output, input and tap to the next, in a contiguous or channels-last conv weight."""
    return None if weight is None else (weight.stride(0), weight.stride(1), weight.stride(3))


def channels_a_step(x: Bilinear, programs: int) -> int:
    """Channels of Z whose weights a program takes at once. The interpreter's time goes by steps."""
    most = 64 if triton.knobs.runtime.interpret else 2
    return min(most, triton.next_power_of_2(cdiv(len(x.u), programs)))


def given_of(prototypes: Tensor, x: Bilinear) -> tuple[Tensor | None, ...]:
    return prototypes, x.features, x.u, x.v, x.u_bias, x.v_bias, x.conv_weight


class Packing:
    """Makes the forward pass's `Operands` for calls like `x`."""

    def __init__(self, x: Bilinear, G: GpbpSizes) -> None:
        device = x.u.device
        self.G, self.scaled, self.dtype = G, is_scaled(x), operand_type(x)
        self.shares = triton.next_power_of_2(2 * launch.describe(device).sms)
        self.constants = self.shares, channels_a_step(x, self.shares), G
        self.find_maxima = Launch(gpbp_maxima_kernel, self.shares, device, num_warps=WARPS)
        kernel = gpbp_operands_kernel if self.scaled else gpbp_weights_kernel
        self.pack = Launch(kernel, self.shares, device, num_warps=WARPS)

    def empty(self, prototypes: Tensor, x: Bilinear) -> Operands:
        """Room for the tensors that the kernels can't read as they are."""
        G, dtype, new = self.G, self.dtype, x.u.new_empty
        taps = new((3, 3, G.m, G.o), dtype=dtype) if G.o else None
        affine = new((2, G.m, 2 * G.group_c), dtype=dtype) if G.standard else None
        if not self.scaled:
            return Operands(prototypes, x.features, x.u, x.v, x.u_bias, x.v_bias, taps, affine)
        left, right, u, v = (new(t.shape, dtype=dtype) for t in (prototypes, x.features, x.u, x.v))
        return Operands(left, right, u, v, new(G.m), new(G.m), taps, affine)

    def operands(self, prototypes: Tensor, x: Bilinear) -> Operands:
        given, strides = given_of(prototypes, x), tap_strides(x.conv_weight)
        operands, new = self.empty(prototypes, x), x.u.new_empty
        if not self.scaled:
            if self.G.o:
                self.pack(given, strides, operands, *self.constants)
            return operands

        maxima = new((GRADIENT.value, self.shares))
        self.find_maxima(given, strides, None, None, maxima, *self.constants)
        pairs, queries = prototypes.shape[:3].numel(), prototypes.shape[:2].numel()
        operands = operands._replace(
            prototype_exponents=new((pairs, 2), dtype=torch.int32),
            query_exponents=new((queries, 2), dtype=torch.int32),
        )
        self.pack(given, strides, maxima, operands, pairs, queries, *self.constants)
        return operands
