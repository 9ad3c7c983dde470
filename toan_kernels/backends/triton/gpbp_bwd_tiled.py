"""GPBP's backward pass at any size. Z and its gradient exist only as tiles, [channels, rows].

The gradient of the conv's output is in memory, where a shift is free. `gpbp_bwd.py` describes its
`lines`, and adds up the partial sums that these kernels write.
"""

# mypy: allow-untyped-defs

from dataclasses import replace

import torch
import triton
import triton.language as tl
from torch import Tensor

from toan_kernels.inputs import Relation

from .gpbp_bwd_operands import DFEATURES, SCALE, gains_of, times
from .gpbp_operands import Operands
from .gpbp_tiles import (
    GpbpSizes,
    activate,
    factors,
    gpbp_launch,
    gpbp_sizes,
    gpbp_tiling,
    input_position,
    line_rows,
    projection_tile,
    relation_channels,
)
from .launch import MIN_BLOCK, MIN_WARPS, Tiling, cdiv
from .tiles import divide, dot, inner, load, locate, steps, store


@triton.jit
def gradient_rows(lines, pitch, pair, y, place, G: tl.constexpr):
    return lines + (y * pitch.to(tl.int64) + (2 + pair * G.line + place)) * G.o


@triton.jit
def relation_gradient(
    x, grad, pitch, units, tap_count, pair, position, live, index, G: tl.constexpr
):  # fmt: skip
    """dZ for a block of channels: [block_m, rows]. With a conv, `grad` is the lines.

    `tap_count` is 9. As a constant it gets the loop unrolled, and nine taps' addresses spill.
    """
    span, channel, m, m_live = relation_channels(index, G)
    if G.o == 0:
        rows = grad + (pair * (G.h * G.w) + position) * G.m + span * G.span_m
        dz = tl.trans(load(rows, live, channel, G.span_m, G.block_m)).to(tl.float32)
        dz = times(dz, units, SCALE)
    else:
        dz = tl.full((G.block_m, G.block_rows), 0.0, tl.float32)
        input_y, input_x = divide(position, G.w)
        for tap in steps(0, tap_count, 1):
            y, place = input_y + G.padding - tap // 3, input_x + G.padding - tap % 3
            inside = live & (y >= 0) & (y < G.out_h) & (place >= 0) & (place < G.out_w)
            rows = gradient_rows(grad, pitch, pair, y, place, G)
            weights = x.taps + (tap * G.m + m).to(tl.int64) * G.o
            dz = inner(weights, m_live, rows, inside, dz, G.o, G.block_o, G.products)
    return dz


@triton.jit
def through_projection(dout, features, weights, dfeatures, dweights, dbias, units, G: tl.constexpr):
    """Add what the gradient of a projection's output, [block_m, rows], gives to the gradients of
    its input [block_c, rows], its weights [block_m, block_c] and its bias."""
    if units is not None:
        # A folded batch norm subtracts the bias's gradient, times the features' mean, from the
        # weights'. Rounded alike, their errors cancel too.
        dout = dout.to(weights.dtype).to(tl.float32)
    dbias += tl.sum(dout, 1)
    dout = dout.to(weights.dtype)
    dweights = dot(dout, features, dweights, G.products)
    return dot(tl.trans(weights), dout, dfeatures, G.products), dweights, dbias


@triton.jit
def sum_so_far(rows, live, channel, G: tl.constexpr):
    """What the span's earlier blocks of Z gave to these features' gradient: [block_c, rows]."""
    if G.span_blocks == 1:
        return tl.full((G.block_c, G.block_rows), 0.0, tl.float32)
    else:
        return tl.trans(load(rows, live, channel, G.span_c, G.block_c))


@triton.jit
def store_features(rows, live, channel, sums, block, units, SIDE: tl.constexpr, G: tl.constexpr):
    """The sums stay scaled until the span's last block of Z has been added."""
    if units is not None:
        sums *= tl.where(block == G.span_blocks - 1, tl.load(units + DFEATURES + SIDE), 1.0)
    store(rows, live, channel, G.span_c, tl.trans(sums))


@triton.jit(do_not_specialize=["pitch", "P", "C", "splits"])
def gpbp_bwd_kernel(
    x, grad, pitch, units, dprototypes, dquery, dprojections, tap_count, P, C, splits,
    G: tl.constexpr,
):  # fmt: skip
    """A program owns a block of one span's features, and a share of the queries' rows.

    It is alone in adding to those features' gradients, so dZ is made once and needs no atomics.
    """
    blocks: tl.constexpr = (G.span_c + G.block_c - 1) // G.block_c
    spans: tl.constexpr = G.c // G.span_c
    channel = tl.program_id(0) % blocks * G.block_c
    span = tl.program_id(0) // blocks % spans
    split = (tl.program_id(0) // blocks // spans).to(tl.int64)
    R = P.to(tl.int64) * (G.h * G.w)
    gains = gains_of(x)

    for block in range(G.span_blocks):
        index = span * G.span_blocks + block
        _, _, m, m_live = relation_channels(index, G)
        offsets, mask = projection_tile(m, m_live, channel, G)
        u = tl.load(x.u + offsets, mask, other=0.0)
        v = tl.load(x.v + offsets, mask, other=0.0)
        u_bias = tl.load(x.u_bias + m, m_live, other=0.0)[:, None]
        v_bias = tl.load(x.v_bias + m, m_live, other=0.0)[:, None]
        du, du_bias = tl.full(u.shape, 0.0, tl.float32), tl.full(m.shape, 0.0, tl.float32)
        dv, dv_bias = du, du_bias
        for start in steps(split * G.block_rows, R, splits * G.block_rows):
            p, position = locate(start, G.block_rows, G.h * G.w)
            live = p < P
            queries = (p * (G.h * G.w) + position) * G.c
            right = queries + span * G.span_c
            right_tile = load(x.query + right, live, channel, G.span_c, G.block_c)
            dright = sum_so_far(dquery + right, live & (block > 0), channel, G)
            for t in steps(0, C, 1):
                pairs = ((p * C + t) * (G.h * G.w) + position) * G.c
                left = pairs + span * G.span_c
                left_tile = load(x.prototypes + left, live, channel, G.span_c, G.block_c)
                dleft = sum_so_far(dprototypes + left, live & (block > 0), channel, G)
                dz = relation_gradient(
                    x, grad, pitch, units, tap_count, p * C + t, position, live, index, G
                )
                if blocks == 1:  # the tiles at hand are the whole span
                    zeros = tl.full(dz.shape, 0.0, tl.float32)
                    a = activate(dot(u, tl.trans(left_tile), zeros, G.products), gains[0], u_bias)
                    b = activate(dot(v, tl.trans(right_tile), zeros, G.products), gains[1], v_bias)
                else:
                    lefts, rights = x.prototypes + pairs, x.query + queries
                    a, b = factors(x, gains, (1.0, 1.0), lefts, rights, live, index, G, True)
                da, db = tl.where(a <= 0, 0.0, dz * b), tl.where(b <= 0, 0.0, dz * a)
                dleft, du, du_bias = through_projection(
                    da, left_tile, u, dleft, du, du_bias, units, G
                )
                dright, dv, dv_bias = through_projection(
                    db, right_tile, v, dright, dv, dv_bias, units, G
                )
                store_features(dprototypes + left, live, channel, dleft, block, units, 0, G)
            store_features(dquery + right, live, channel, dright, block, units, 1, G)
        tl.debug_barrier()  # in the next block, threads add to gradients that others stored

        partial = dprojections + split * 2 * (G.m * G.group_c + G.m)
        store_projection(partial, du, du_bias, index, channel, G)
        store_projection(partial + (G.m * G.group_c + G.m), dv, dv_bias, index, channel, G)


@triton.jit
def store_projection(partial, dweights, dbias, index, channel, G: tl.constexpr):
    _, _, m, m_live = relation_channels(index, G)
    offsets, mask = projection_tile(m, m_live, channel, G)
    tl.store(partial + offsets, dweights, mask)
    tl.store(partial + G.m * G.group_c + m, dbias, m_live & (channel == 0))


@triton.jit
def through_tap(z, grads, live, place, kx, first, acc, G: tl.constexpr):
    """acc + Z·grad, where tap kx takes the row at a place to the output kx places before it."""
    live &= (place >= kx) & (place - kx < G.out_w)
    return dot(z, load(grads - kx * G.o, live, first, G.o, G.block_o), acc, G.products)


@triton.jit(do_not_specialize=["pitch", "P", "C", "splits"])
def gpbp_bwd_conv_kernel(x, lines, pitch, dtaps, P, C, splits, G: tl.constexpr):
    """A program owns one kernel row's taps for a block of Z's channels and a block of output
    channels, and a share of the rows."""
    blocks: tl.constexpr = (G.o + G.block_o - 1) // G.block_o
    index = tl.program_id(0) % G.blocks
    first = tl.program_id(0) // G.blocks % blocks * G.block_o
    ky = tl.program_id(0) // (G.blocks * blocks) % 3
    split = tl.program_id(0) // (G.blocks * blocks * 3)
    tiles = tl.cdiv(P.to(tl.int64) * (G.out_h * G.line), G.block_rows).to(tl.int32)
    gains = gains_of(x)

    sum0 = tl.full((G.block_m, G.block_o), 0.0, tl.float32)
    sum1, sum2 = sum0, sum0
    for step in steps(split, tiles * C, splits):
        p, y, place = line_rows((step // C).to(tl.int64) * G.block_rows, G)
        pair = p * C + step % C
        position, inside = input_position(y, place, p < P, ky, G)
        left = x.prototypes + (pair * (G.h * G.w) + position) * G.c
        right = x.query + (p * (G.h * G.w) + position) * G.c
        a, b = factors(x, gains, (1.0, 1.0), left, right, inside, index, G, True)
        z = (a * b).to(x.query.dtype.element_ty)  # [block_m, rows]
        # Z isn't 0 in the padding, but the gradient that it meets there is read as 0.
        grads = gradient_rows(lines, pitch, pair, y, place, G)
        sum0 = through_tap(z, grads, inside, place, 0, first, sum0, G)
        sum1 = through_tap(z, grads, inside, place, 1, first, sum1, G)
        sum2 = through_tap(z, grads, inside, place, 2, first, sum2, G)

    _, _, m, m_live = relation_channels(index, G)
    rows = dtaps + ((split * 3 + ky).to(tl.int64) * 3 * G.m + m) * G.o
    store(rows, m_live, first, G.o, sum0)
    store(rows + G.m * G.o, m_live, first, G.o, sum1)
    store(rows + 2 * G.m * G.o, m_live, first, G.o, sum2)


def fitted(kernel: str, x: Relation) -> tuple[Tiling, GpbpSizes]:
    """A warp takes 16 channels of Z or more, so a narrow block gets more programs of fewer."""
    tiling = gpbp_tiling(kernel, x.bilinear)
    G = gpbp_sizes(tiling, x.bilinear)
    warps = min(tiling.config.warps, max(MIN_WARPS, G.block_m // 16))
    return replace(tiling, config=tiling.config.with_warps(warps)), G


class TiledInputs:
    """The gradients of the prototypes and the query, and partial sums for U, V and their biases."""

    def __init__(self, x: Relation, pitch: int) -> None:
        (B, P, C), like = x.prototypes.shape[:3], x.prototypes
        tiling, G = fitted("gpbp_bwd", x)
        if G.block_c > 32:  # the sums for U and V then take the registers of half the rows
            G = replace(G, block_rows=max(MIN_BLOCK, G.block_rows // 2))
        owners = G.c // G.span_c * cdiv(G.span_c, G.block_c)
        splits = tiling.splits(owners, cdiv(B * P * G.h * G.w, G.block_rows))
        self.launch = gpbp_launch(gpbp_bwd_kernel, owners * splits, tiling, x.bilinear)
        self.pitch, self.sizes = pitch, (9, B * P, C, splits, G)
        self.partial_shape = splits, 2, G.m * G.group_c + G.m
        self.dtype = like.dtype
        self.summed = torch.float32 if G.span_blocks > 1 else like.dtype  # the kernel adds to it

    def __call__(
        self, x: Operands, grad: Tensor, units: Tensor | None
    ) -> tuple[Tensor, Tensor, Tensor]:
        dprototypes = torch.empty_like(x.prototypes, dtype=self.summed)
        dquery = torch.empty_like(x.query, dtype=self.summed)
        dprojections = x.u_bias.new_empty(self.partial_shape)
        self.launch(x, grad, self.pitch, units, dprototypes, dquery, dprojections, *self.sizes)
        return dprototypes.to(self.dtype), dquery.to(self.dtype), dprojections


class TiledTaps:
    """Partial sums for the conv's weight."""

    def __init__(self, x: Relation, pitch: int) -> None:
        B, P, C = x.prototypes.shape[:3]
        tiling, G = fitted("gpbp_bwd_conv", x)
        owners = 3 * G.blocks * cdiv(G.o, G.block_o)
        splits = tiling.splits(owners, cdiv(B * P * G.out_h * G.line, G.block_rows) * C)
        self.launch = gpbp_launch(gpbp_bwd_conv_kernel, owners * splits, tiling, x.bilinear)
        self.pitch, self.sizes = pitch, (B * P, C, splits, G)
        self.partial_shape = splits, 3, 3, G.m, G.o

    def __call__(self, x: Operands, lines: Tensor) -> Tensor:
        dtaps = x.u_bias.new_empty(self.partial_shape)
        self.launch(x, lines, self.pitch, dtaps, *self.sizes)
        return dtaps
