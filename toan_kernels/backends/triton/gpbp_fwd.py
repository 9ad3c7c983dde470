"""GPBP's forward pass (Eq. 7–11), with or without the 3×3 conv of Z.

A tile in registers can't be shifted cheaply. So the conv makes Z once for each kernel row, which
costs a sixth of the conv at the paper's sizes, and multiplies it unshifted by that row's three
taps. Only the three finished sums are shifted, by 0, 1 and 2 rows.
"""

# mypy: allow-untyped-defs

import triton
import triton.language as tl
from torch import Tensor

from toan_kernels.inputs import Bilinear

from .gpbp_tiles import (
    GpbpSizes,
    factors,
    gpbp_tiling,
    input_position,
    line_rows,
    relation_channels,
)
from .launch import cdiv
from .tiles import dot, load, store


@triton.jit
def shift(tile, BY: tl.constexpr):
    """Row i takes row i + BY. The last BY rows are of no use."""
    source = tl.minimum(tl.arange(0, tile.shape[0]) + BY, tile.shape[0] - 1)
    return tl.gather(tile, tl.broadcast_to(source[:, None], tile.shape), 0)


@triton.jit
def relate(
    prototypes, stride, RING: tl.constexpr, query, projections, conv, out,
    start, P, C, G: tl.constexpr,
):  # fmt: skip
    """Write one class's results for the tile of rows from `start`.

    Query p's prototype starts at row p·stride of `prototypes`; rows wrap at RING unless it is 0.
    `out` points at this class's result for query 0. `conv` is (taps [3, 3, O, M], bias).
    """
    p, y, x = line_rows(start, G)
    live = p < P
    if G.o == 0:
        position = y * G.w + x
        left = prototypes + ((p * stride + position) & (RING - 1)) * G.c
        right = query + (p * (G.h * G.w) + position) * G.c
        results = out + (p * C * (G.h * G.w) + position) * G.m
        for index in range(G.blocks):
            span, channel, _, _ = relation_channels(index, G)
            a, b = factors(left, right, live, projections, index, G, False)
            store(results + span * G.span_m, live, channel, G.span_m, a * b)
    else:
        taps, bias = conv
        for first in range(0, G.o, G.block_o):
            o = first + tl.arange(0, G.block_o)
            sum0 = tl.full((G.block_rows, G.block_o), 0.0, tl.float32)
            sum1, sum2 = sum0, sum0
            for step in range(3 * G.blocks):  # one flat loop, so that loads run ahead throughout
                ky, index = step // G.blocks, step % G.blocks
                position, inside = input_position(y, x, live, ky, G)
                left = prototypes + ((p * stride + position) & (RING - 1)) * G.c
                right = query + (p * (G.h * G.w) + position) * G.c
                a, b = factors(left, right, inside, projections, index, G, False)
                z = (a * b).to(query.dtype.element_ty)  # [rows, block_m]
                if G.padding != 0:
                    z = tl.where(inside[:, None], z, 0.0)
                sum0 = apply_tap(z, taps, ky * 3, o, index, sum0, G)
                sum1 = apply_tap(z, taps, ky * 3 + 1, o, index, sum1, G)
                sum2 = apply_tap(z, taps, ky * 3 + 2, o, index, sum2, G)
            result = sum0 + shift(sum1, 1) + shift(sum2, 2)
            result += tl.load(bias + o, o < G.o, other=0.0)[None, :]
            whole = live & (x < G.out_w) & (tl.arange(0, G.block_rows) < G.block_rows - 2)
            store(out + ((p * C * G.out_h + y) * G.out_w + x) * G.o, whole, first, G.o, result)


@triton.jit
def apply_tap(z, taps, tap, o, index, acc, G: tl.constexpr):
    span, channel, _, _ = relation_channels(index, G)
    rows = taps + (tap * G.o + o).to(tl.int64) * G.m + span * G.span_m
    return dot(z, tl.trans(load(rows, o < G.o, channel, G.span_m, G.block_m)), acc, G.products)


@triton.jit(do_not_specialize=["P", "C"])
def gpbp_fwd_kernel(
    prototypes, query, projections, conv, out, P, C, STEP: tl.constexpr, G: tl.constexpr
):
    """A program owns a tile of rows and one class. P counts the queries of all episodes."""
    tile, t = (tl.program_id(0) // C).to(tl.int64), (tl.program_id(0) % C).to(tl.int64)
    prototypes += t * (G.h * G.w) * G.c
    out += t * (G.out_h * G.out_w) * (G.o if G.o else G.m)
    stride = C.to(tl.int64) * (G.h * G.w)
    relate(prototypes, stride, 0, query, projections, conv, out, tile * STEP, P, C, G)


def tile_step(G: GpbpSizes) -> int:
    """Rows from one tile to the next. Under the conv they overlap by the two that `shift` loses."""
    return G.block_rows - 2 if G.o else G.block_rows


def projections_of(x: Bilinear) -> tuple[Tensor, ...]:
    return x.u, x.v, x.u_bias, x.v_bias


def pack_conv(x: Bilinear) -> tuple[Tensor, Tensor | None] | None:
    weight = x.conv_weight
    return None if weight is None else (weight.permute(2, 3, 0, 1).contiguous(), x.conv_bias)


class GpbpForward:
    def __init__(self, x: Bilinear, ways: int) -> None:
        batch, queries = x.features.shape[:2]
        tiling, G = gpbp_tiling("gpbp_fwd", x)
        self.shape = batch, queries, ways, G.out_h, G.out_w, G.o or G.m
        self.sizes = batch * queries, ways, tile_step(G), G
        programs = cdiv(batch * queries * G.out_h * G.line, tile_step(G)) * ways
        self.launch = tiling.launch(gpbp_fwd_kernel, programs, x.features)

    def __call__(self, prototypes: Tensor, x: Bilinear) -> Tensor:
        out = prototypes.new_empty(self.shape)
        self.launch(prototypes, x.features, projections_of(x), pack_conv(x), out, *self.sizes)
        return out
