"""What GPBP's kernels multiply: packed weights, and under TF32 scaled float16 copies of it all.

Each quantity has one scale (see `scales.py`), from bounds that hold for any finite input:

    |features| < 2^4    |gradient| < 2^4    |u|, |v| < 1    Σ|taps| < 2^4 for each channel of Z
    factors < 2^7       Z < 2^14            |dZ| < 2^8      |dZ · factor| < 2^15

A *factor* is one of the two ReLUs whose product is Z. A maximum is taken in two steps: a few
hundred programs each write that of their share, and whoever needs it reduces those.
"""

# mypy: allow-untyped-defs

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

# Entries of the exponents and rows of the maxima. The query's comes right after the prototypes'.
FEATURES, PROJECTION, FACTOR, TAPS, BIAS = (tl.constexpr(i) for i in (0, 2, 4, 6, 7))
# Entries of the gradient's units, likewise. The first is the scale of the result's gradient.
SCALE, DFEATURES, DPROJECTION, DBIAS, DTAPS = (tl.constexpr(i) for i in (0, 1, 3, 5, 7))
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
    # At standard sizes, [2, M, 32]: a row of U or V with its gain, its bias in three pieces, zeros.
    affine: Tensor | None
    exponents: Tensor | None  # int32 [7]: each quantity was multiplied by 2 to this power


@triton.jit
def gains_of(x):
    """For each side, what takes the product of its projection and its features to its factor."""
    if x.exponents is None:
        return 1.0, 1.0
    else:
        return gain_of(x.exponents), gain_of(x.exponents + 1)


@triton.jit
def gain_of(side):
    return power(tl.load(side + FACTOR) - tl.load(side + FEATURES) - tl.load(side + PROJECTION))


@triton.jit
def unit_of(exponent):
    """2^-exponent for a sum of exponents, which may be too small for a normal float32."""
    return power(-exponent) * power(tl.minimum(126 - exponent, 0))


@triton.jit
def unscaled_result(result, x):
    if x.exponents is not None:
        of_z = tl.load(x.exponents + FACTOR) + tl.load(x.exponents + FACTOR + 1)
        result *= unit_of(of_z + tl.load(x.exponents + TAPS))
    return result


@triton.jit
def times(tile, units, WHICH):
    """The tile times one of the gradient's units, if there are any."""
    if units is not None:
        tile *= tl.load(units + WHICH)
    return tile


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
def gpbp_maxima_kernel(
    given, sizes, strides, maxima, SHARES: tl.constexpr, BLOCK: tl.constexpr, G: tl.constexpr
):
    """`given` is as in `gpbp_operands_kernel`. The rows at FACTOR get a channel's Σ|u| and Σ|v|."""
    share = tl.program_id(0)
    maxima += share
    for side in tl.static_range(2):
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
def copy_scaled(source, target, size, scale, SHARES: tl.constexpr):
    """Last chunk first, because the end of what `gpbp_maxima_kernel` read is still in the cache."""
    last = (size - 1) // CHUNK
    for chunk in steps(tl.program_id(0).to(tl.int64), last + 1, SHARES):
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
def gpbp_operands_kernel(
    given, sizes, strides, maxima, x, SHARES: tl.constexpr, BLOCK: tl.constexpr, G: tl.constexpr
):
    """Fills `x` from `given`, which is its first six as the op got them and then the conv's weight.

    Without `maxima` nothing is scaled, and only the taps and `affine` are written.
    """
    share, leads = tl.program_id(0), tl.program_id(0) == 0
    for side in tl.static_range(2):
        if maxima is not None:
            features = maximum(maxima, FEATURES + side, SHARES)
            bound = features * maximum(maxima, FACTOR + side, SHARES)
            of_factor = exponent_for(bound + maximum(maxima, BIAS + side, SHARES), 7)
            of_features = exponent_for(features, 4)
            of_rows = exponent_for(maximum(maxima, PROJECTION + side, SHARES), 0)
            tl.store(x.exponents + FEATURES + side, of_features, leads)
            tl.store(x.exponents + PROJECTION + side, of_rows, leads)
            tl.store(x.exponents + FACTOR + side, of_factor, leads)
            copy_scaled(given[side], x[side], sizes[side], power(of_features), SHARES)
        for start in steps(share * BLOCK, G.m, SHARES * BLOCK):
            m = start + tl.arange(0, BLOCK)
            offsets, mask = projection_rows(m, G)
            rows = tl.load(given[2 + side] + offsets, mask, other=0.0).to(tl.float32)
            bias = tl.load(given[4 + side] + m, m < G.m, other=0.0)
            if maxima is not None:
                bias *= power(of_factor)
                tl.store(x[2 + side] + offsets, rows * power(of_rows), mask)
                tl.store(x[4 + side] + m, bias, m < G.m)
                # Features that are all 0 bound nothing, so the rows' own range limits their scale.
                rows *= power(tl.minimum(of_factor - of_features, of_rows + 15))
            if x.affine is not None:
                store_affine(x.affine, side * G.m + m, rows, bias, G)

    of_taps = 0
    if maxima is not None:
        if G.o != 0:
            of_taps = exponent_for(maximum(maxima, TAPS, SHARES), 4)
        tl.store(x.exponents + TAPS, of_taps, leads)
    if G.o != 0:
        for start in steps(share * BLOCK, G.m, SHARES * BLOCK):
            for first in range(0, G.o, OUTPUTS):
                source, target, live = tap_tile(start + tl.arange(0, BLOCK), first, strides, G)
                taps = tl.load(given[6] + source, live, other=0.0)
                tl.store(x.taps + target, taps if maxima is None else taps * power(of_taps), live)


@triton.jit
def gpbp_gradient_maxima_kernel(grad, size, maxima, SHARES: tl.constexpr):
    share = tl.program_id(0)
    tl.store(maxima + share, largest_magnitude(grad, size, share.to(tl.int64), SHARES))


@triton.jit
def gpbp_units_kernel(maxima, exponents, units, SHARES: tl.constexpr):
    """The scale of the result's gradient, and the unit of each sum that the backward pass makes."""
    of_grad = exponent_for(maximum(maxima, 0, SHARES), 4)
    tl.store(units + SCALE, power(of_grad))
    for side in tl.static_range(2):
        # A factor's gradient is dZ times the other factor.
        of_dfactor = of_grad + tl.load(exponents + TAPS) + tl.load(exponents + FACTOR + 1 - side)
        of_projection = tl.load(exponents + PROJECTION + side)
        of_features = tl.load(exponents + FEATURES + side)
        tl.store(units + DFEATURES + side, unit_of(of_dfactor + of_projection))
        tl.store(units + DPROJECTION + side, unit_of(of_dfactor + of_features))
        tl.store(units + DBIAS + side, unit_of(of_dfactor))
    of_z = tl.load(exponents + FACTOR) + tl.load(exponents + FACTOR + 1)
    tl.store(units + DTAPS, unit_of(of_grad + of_z))


def tap_strides(weight: Tensor | None) -> tuple[int, int, int] | None:
    """From one output, input and tap to the next, in a contiguous or channels-last conv weight."""
    return None if weight is None else (weight.stride(0), weight.stride(1), weight.stride(3))


def channels_a_step(x: Bilinear, programs: int) -> int:
    """Channels of Z whose weights a program takes at once. The interpreter's time goes by steps."""
    most = 64 if triton.knobs.runtime.interpret else 2
    return min(most, triton.next_power_of_2(cdiv(len(x.u), programs)))


class Packing:
    """Makes the `Operands` of calls like `x`, and the units of their gradients."""

    def __init__(self, x: Bilinear, G: GpbpSizes) -> None:
        device = x.u.device
        self.G, self.scaled, self.dtype = G, is_scaled(x), operand_type(x)
        self.shares = triton.next_power_of_2(2 * launch.describe(device).sms)
        self.constants = self.shares, channels_a_step(x, self.shares), G
        self.find_maxima = Launch(gpbp_maxima_kernel, self.shares, device, num_warps=WARPS)
        self.pack = Launch(gpbp_operands_kernel, self.shares, device, num_warps=WARPS)
        self.find_gradient_maxima = Launch(
            gpbp_gradient_maxima_kernel, self.shares, device, num_warps=WARPS
        )
        self.find_units = Launch(gpbp_units_kernel, 1, device)

    def operands(self, prototypes: Tensor, x: Bilinear) -> Operands:
        G, dtype, new = self.G, self.dtype, x.u.new_empty
        inputs = prototypes, x.features, x.u, x.v, x.u_bias, x.v_bias
        given, strides = (*inputs, x.conv_weight), tap_strides(x.conv_weight)
        taps = new((3, 3, G.m, G.o), dtype=dtype) if G.o else None
        affine = new((2, G.m, 2 * G.group_c), dtype=dtype) if G.standard else None
        if not self.scaled:
            operands = Operands(*inputs, taps, affine, None)
            if G.o:
                self.pack(given, None, strides, None, operands, *self.constants)
            return operands

        sizes, maxima = (prototypes.numel(), x.features.numel()), new((BIAS.value + 2, self.shares))
        self.find_maxima(given, sizes, strides, maxima, *self.constants)
        operands = Operands(
            prototypes=new(prototypes.shape, dtype=dtype),
            query=new(x.features.shape, dtype=dtype),
            u=new(x.u.shape, dtype=dtype),
            v=new(x.u.shape, dtype=dtype),
            u_bias=new(G.m),
            v_bias=new(G.m),
            taps=taps,
            affine=affine,
            exponents=new(TAPS.value + 1, dtype=torch.int32),
        )
        self.pack(given, sizes, strides, maxima, operands, *self.constants)
        return operands

    def units(self, x: Operands, grad: Tensor) -> Tensor | None:
        if not self.scaled:
            return None
        maxima, units = grad.new_empty(self.shares), grad.new_empty(DTAPS.value + 1)
        self.find_gradient_maxima(grad, grad.numel(), maxima, self.shares)
        self.find_units(maxima, x.exponents, units, self.shares)
        return units
