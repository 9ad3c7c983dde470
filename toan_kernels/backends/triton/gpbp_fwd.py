"""GPBP's forward pass (Eq. 7–11), with or without the 3×3 conv of Z.

A tile in registers can't be shifted cheaply. So the conv makes Z once for each kernel row, which
costs a sixth of the conv at the paper's sizes, and multiplies it unshifted by that row's three
taps. Only the three finished sums are shifted, by 0, 1 and 2 rows.

At standard sizes three programs should fit on an SM, so that one's conv runs during the others'
ReLUs. On an H100 the prototype took 355 µs with three, and 409 with two.
"""

# mypy: allow-untyped-defs

from typing import Any

import triton
import triton.language as tl

from toan_kernels.inputs import Bilinear

from .gpbp_operands import ones_of, unscaled_result
from .gpbp_packed import narrow_relu
from .gpbp_tiles import (
    GpbpSizes,
    factors,
    gpbp_launch,
    input_position,
    line_rows,
    relation_channels,
    whole_rows,
)
from .launch import Launch, Tiling
from .tiles import dot, load, steps, store

REGISTERS_OF_THREE = 168  # for each thread, where three programs of four warps share an SM


@triton.jit
def shift(tile, BY: tl.constexpr):
    """Row i takes row i + BY. The last BY rows are of no use."""
    source = tl.minimum(tl.arange(0, tile.shape[0]) + BY, tile.shape[0] - 1)
    return tl.gather(tile, tl.broadcast_to(source[:, None], tile.shape), 0)


@triton.jit
def feature_rows(x, maps, position, RING: tl.constexpr, G: tl.constexpr):
    """The rows of the prototypes and of the query at these positions of their `maps`."""
    left = maps[0].to(tl.int64) * (G.h * G.w) + position
    if RING != 0:
        left = tl.program_id(0).to(tl.int64) * RING + (left & (RING - 1))
    right = maps[1].to(tl.int64) * (G.h * G.w) + position
    return x.prototypes + left * G.c, x.query + right * G.c


@triton.jit
def add_kernel_row(z, x, ky, m, m_live, first, sums, G: tl.constexpr):
    """The three sums, plus channels m of Z times their taps in kernel row ky."""
    taps = x.taps + (ky * 3 * G.m + m) * G.o
    sum0 = dot(z, load(taps, m_live, first, G.o, G.block_o), sums[0], G.products)
    sum1 = dot(z, load(taps + G.m * G.o, m_live, first, G.o, G.block_o), sums[1], G.products)
    sum2 = dot(z, load(taps + 2 * G.m * G.o, m_live, first, G.o, G.block_o), sums[2], G.products)
    return sum0, sum1, sum2


@triton.jit
def convolve(x, maps, y, place, live, first, span_blocks, RING: tl.constexpr, G: tl.constexpr):
    """The conv of Z for block_o outputs from `first`, before its bias."""
    TYPE: tl.constexpr = x.taps.dtype.element_ty
    zeros = tl.full((G.block_rows, G.block_o), 0.0, tl.float32)
    sums, ones = (zeros, zeros, zeros), ones_of(x, maps)
    if G.standard:
        # A group's features are loaded once. Ones follow them, so the projection adds the bias.
        column = tl.arange(0, 2 * G.group_c)[None, :]
        is_feature = column < G.group_c
        left, right = feature_rows(x, maps, y * G.w + place, RING, G)
        lefts, rights = left[:, None] + column, right[:, None] + column
        for step in range(3 * G.c // G.group_c):
            group, ky = step // 3, step % 3
            ahead = ky * G.w * G.c + group * G.group_c
            if RING == 0:
                left_tile = tl.load(lefts + ahead, is_feature, other=ones[0])
            else:
                wrapped, _ = feature_rows(x, maps, (y + ky) * G.w + place, RING, G)
                left_tile = tl.load(wrapped[:, None] + group * G.group_c + column, is_feature, 1.0)
            right_tile = tl.load(rights + ahead, is_feature, other=ones[1])
            for block in steps(0, span_blocks, 1):
                m = (group * span_blocks + block) * G.block_m + tl.arange(0, G.block_m)
                u = tl.load(x.affine + whole_rows(m, 2 * G.group_c))
                v = tl.load(x.affine + whole_rows(G.m + m, 2 * G.group_c))
                a = narrow_relu(tl.dot(left_tile, tl.trans(u)), TYPE)
                b = narrow_relu(tl.dot(right_tile, tl.trans(v)), TYPE)
                sums = add_kernel_row(a * b, x, ky, m, tl.full(m.shape, 1, tl.int1), first, sums, G)
    else:
        for step in range(3 * G.blocks):  # one flat loop, so that loads run ahead throughout
            ky, index = step // G.blocks, step % G.blocks
            position, inside = input_position(y, place, live, ky, G)
            left, right = feature_rows(x, maps, position, RING, G)
            a, b = factors(x, (1.0, 1.0), ones, left, right, inside, index, G, False)
            z = (a * b).to(TYPE)  # [rows, block_m]
            if G.padding != 0:
                z = tl.where(inside[:, None], z, 0.0)
            _, _, m, m_live = relation_channels(index, G)
            sums = add_kernel_row(z, x, ky, m, m_live, first, sums, G)
    return sums[0] + shift(sums[1], 1) + shift(sums[2], 2)


@triton.jit
def relate(x, bias, out, maps, y, place, live, span_blocks, RING: tl.constexpr, G: tl.constexpr):
    """Write the results for a tile of rows, whose lines and places `line_rows` gave.

    `maps` says for each row which map of `x.prototypes`, of `x.query` and of `out` is its own. Rows
    that aren't live must name maps that exist. Unless RING is 0, the prototypes are a ring of so
    many rows for each program.
    `span_blocks` is G's. As a constant it gets its loop unrolled, at 219 registers.
    """
    if G.o == 0:
        ones = ones_of(x, maps)
        left, right = feature_rows(x, maps, y * G.w + place, RING, G)
        results = out + ((maps[2].to(tl.int64) * G.h + y) * G.w + place) * G.m
        for index in range(G.blocks):
            span, channel, _, _ = relation_channels(index, G)
            a, b = factors(x, (1.0, 1.0), ones, left, right, live, index, G, False)
            z = unscaled_result(a * b, x, maps)
            store(results + span * G.span_m, live, channel, G.span_m, z)
    else:
        for first in range(0, G.o, G.block_o):
            result = convolve(x, maps, y, place, live, first, span_blocks, RING, G)
            o = first + tl.arange(0, G.block_o)
            result = unscaled_result(result, x, maps)
            result += tl.load(bias + o, o < G.o, other=0.0)[None, :]
            whole = live & (place < G.out_w) & (tl.arange(0, G.block_rows) < G.block_rows - 2)
            results = out + ((maps[2].to(tl.int64) * G.out_h + y) * G.out_w + place) * G.o
            store(results, whole, first, G.o, result)


@triton.jit(do_not_specialize=["pairs", "C", "span_blocks"])
def gpbp_fwd_kernel(x, bias, out, pairs, C, span_blocks, STEP: tl.constexpr, G: tl.constexpr):
    """A program owns a tile of the rows of all pairs, of which each query has C."""
    pair, y, place = line_rows(tl.program_id(0).to(tl.int64) * STEP, G)
    pair = pair.to(tl.int32)  # in 64 bits the kernel would need too many registers
    live, pair = pair < pairs, tl.minimum(pair, pairs - 1)
    query = pair // C
    relate(x, bias, out, (pair, query, pair), y, place, live, span_blocks, 0, G)


def tile_step(G: GpbpSizes) -> int:
    """Rows from one tile to the next. Under the conv they overlap by the two that `shift` loses."""
    return G.block_rows - 2 if G.o else G.block_rows


def relate_launch(kernel: Any, programs: int, tiling: Tiling, x: Bilinear, G: GpbpSizes) -> Launch:
    """For a kernel that calls `relate`."""
    launch = gpbp_launch(kernel, programs, tiling, x)
    if G.standard and tiling.config.warps == 4:
        launch.options["maxnreg"] = REGISTERS_OF_THREE
    return launch
