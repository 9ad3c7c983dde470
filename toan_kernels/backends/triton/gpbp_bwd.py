"""GPBP's backward pass. Z and its gradient exist only as tiles, made as [channels, rows].

The gradient of the conv's output is in memory, where a shift is free. A weight's gradient is a sum
over all rows: each program sums a share of them, and PyTorch adds the shares in a fixed order.
"""

# mypy: allow-untyped-defs

import functools
from dataclasses import replace

import torch
import triton
import triton.language as tl
from torch import Tensor

from toan_kernels.backends.plan import Gradients
from toan_kernels.inputs import Bilinear

from .gpbp_fwd import projections_of
from .gpbp_tiles import (
    GpbpSizes,
    activate,
    factors,
    gpbp_tiling,
    input_position,
    line_rows,
    projection_tile,
    relation_channels,
)
from .launch import MIN_BLOCK, MIN_WARPS, Tiling, cdiv
from .tiles import divide, dot, inner, load, locate, round_to_tf32, steps, store


@triton.jit
def relation_gradient(grad, taps, tap_count, pair, position, live, index, G: tl.constexpr):
    """dZ for a block of channels: [block_m, rows]. `taps` is [3, 3, M, O].

    `tap_count` is 9. As a constant it gets the loop unrolled, and nine taps' addresses spill.
    """
    span, channel, m, m_live = relation_channels(index, G)
    if G.o == 0:
        rows = grad + (pair * (G.h * G.w) + position) * G.m + span * G.span_m
        dz = tl.trans(load(rows, live, channel, G.span_m, G.block_m)).to(tl.float32)
    else:
        dz = tl.full((G.block_m, G.block_rows), 0.0, tl.float32)
        input_y, input_x = divide(position, G.w)
        for tap in steps(0, tap_count, 1):
            y, x = input_y + G.padding - tap // 3, input_x + G.padding - tap % 3
            inside = live & (y >= 0) & (y < G.out_h) & (x >= 0) & (x < G.out_w)
            rows = grad + (pair * (G.out_h * G.out_w) + (y * G.out_w + x)) * G.o
            weights = taps + (tap * G.m + m).to(tl.int64) * G.o
            dz = inner(weights, m_live, rows, inside, dz, G.o, G.block_o, G.products)
    return dz


@triton.jit
def through_projection(dout, features, weights, dfeatures, dweights, dbias, G: tl.constexpr):
    """Add what the gradient of a projection's output, [block_m, rows], gives to the gradients of
    its input [block_c, rows], its weights [block_m, block_c] and its bias."""
    if G.products == "tf32":
        # A folded batch norm subtracts the bias's gradient, times the features' mean, from the
        # weights'. Rounded alike, their errors cancel too.
        dout = round_to_tf32(dout)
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


@triton.jit(do_not_specialize=["P", "C", "splits"])
def gpbp_bwd_kernel(
    grad, prototypes, query, projections, taps, dprototypes, dquery, dprojections,
    tap_count, P, C, splits, G: tl.constexpr,
):  # fmt: skip
    """A program owns a block of one span's features, and a share of the queries' rows.

    It is alone in adding to those features' gradients, so dZ is made once and needs no atomics.
    `dprojections` holds partial sums, [splits, 2, M·c/N + M]: U's then V's weights and bias.
    """
    blocks: tl.constexpr = (G.span_c + G.block_c - 1) // G.block_c
    spans: tl.constexpr = G.c // G.span_c
    channel = tl.program_id(0) % blocks * G.block_c
    span = tl.program_id(0) // blocks % spans
    split = (tl.program_id(0) // blocks // spans).to(tl.int64)
    R = P.to(tl.int64) * (G.h * G.w)

    for block in range(G.span_blocks):
        index = span * G.span_blocks + block
        _, _, m, m_live = relation_channels(index, G)
        offsets, mask = projection_tile(m, m_live, channel, G)
        u = tl.load(projections[0] + offsets, mask, other=0.0)
        v = tl.load(projections[1] + offsets, mask, other=0.0)
        u_bias = tl.load(projections[2] + m, m_live, other=0.0)[:, None]
        v_bias = tl.load(projections[3] + m, m_live, other=0.0)[:, None]
        du, du_bias = tl.full(u.shape, 0.0, tl.float32), tl.full(m.shape, 0.0, tl.float32)
        dv, dv_bias = du, du_bias
        for start in steps(split * G.block_rows, R, splits * G.block_rows):
            p, position = locate(start, G.block_rows, G.h * G.w)
            live = p < P
            queries = (p * (G.h * G.w) + position) * G.c
            right = queries + span * G.span_c
            right_tile = load(query + right, live, channel, G.span_c, G.block_c)
            dright = sum_so_far(dquery + right, live & (block > 0), channel, G)
            for t in steps(0, C, 1):
                pairs = ((p * C + t) * (G.h * G.w) + position) * G.c
                left = pairs + span * G.span_c
                left_tile = load(prototypes + left, live, channel, G.span_c, G.block_c)
                dleft = sum_so_far(dprototypes + left, live & (block > 0), channel, G)
                dz = relation_gradient(grad, taps, tap_count, p * C + t, position, live, index, G)
                if blocks == 1:  # the tiles at hand are the whole span
                    zeros = tl.full(dz.shape, 0.0, tl.float32)
                    a = activate(dot(u, tl.trans(left_tile), zeros, G.products), u_bias)
                    b = activate(dot(v, tl.trans(right_tile), zeros, G.products), v_bias)
                else:
                    a, b = factors(
                        prototypes + pairs, query + queries, live, projections, index, G, True
                    )
                da, db = tl.where(a <= 0, 0.0, dz * b), tl.where(b <= 0, 0.0, dz * a)
                dleft, du, du_bias = through_projection(da, left_tile, u, dleft, du, du_bias, G)
                dright, dv, dv_bias = through_projection(db, right_tile, v, dright, dv, dv_bias, G)
                store(dprototypes + left, live, channel, G.span_c, tl.trans(dleft))
            store(dquery + right, live, channel, G.span_c, tl.trans(dright))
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
def through_tap(z, grads, live, x, kx, first, acc, G: tl.constexpr):
    """acc + Z·grad, where tap kx takes the row at x to the output at x - kx."""
    live &= (x >= kx) & (x - kx < G.out_w)
    return dot(z, load(grads - kx * G.o, live, first, G.o, G.block_o), acc, G.products)


@triton.jit(do_not_specialize=["P", "C", "splits"])
def gpbp_bwd_conv_kernel(
    grad, prototypes, query, projections, dtaps, P, C, splits, G: tl.constexpr
):
    """A program owns one kernel row's taps for a block of Z's channels and a block of output
    channels, and a share of the rows. `dtaps` holds partial sums: [splits, 3, 3, M, O]."""
    blocks: tl.constexpr = (G.o + G.block_o - 1) // G.block_o
    index = tl.program_id(0) % G.blocks
    first = tl.program_id(0) // G.blocks % blocks * G.block_o
    ky = tl.program_id(0) // (G.blocks * blocks) % 3
    split = tl.program_id(0) // (G.blocks * blocks * 3)
    tiles = tl.cdiv(P.to(tl.int64) * (G.out_h * G.line), G.block_rows).to(tl.int32)

    sum0 = tl.full((G.block_m, G.block_o), 0.0, tl.float32)
    sum1, sum2 = sum0, sum0
    for step in steps(split, tiles * C, splits):
        p, y, x = line_rows((step // C).to(tl.int64) * G.block_rows, G)
        pair = p * C + step % C
        position, inside = input_position(y, x, p < P, ky, G)
        left = prototypes + (pair * (G.h * G.w) + position) * G.c
        right = query + (p * (G.h * G.w) + position) * G.c
        a, b = factors(left, right, inside, projections, index, G, True)
        z = (a * b).to(query.dtype.element_ty)  # [block_m, rows]
        # Z isn't 0 in the padding, but the gradient that it meets there is read as 0.
        grads = grad + (pair * (G.out_h * G.out_w) + (y * G.out_w + x)) * G.o
        sum0 = through_tap(z, grads, inside, x, 0, first, sum0, G)
        sum1 = through_tap(z, grads, inside, x, 1, first, sum1, G)
        sum2 = through_tap(z, grads, inside, x, 2, first, sum2, G)

    _, _, m, m_live = relation_channels(index, G)
    rows = dtaps + ((split * 3 + ky).to(tl.int64) * 3 * G.m + m) * G.o
    store(rows, m_live, first, G.o, sum0)
    store(rows + G.m * G.o, m_live, first, G.o, sum1)
    store(rows + 2 * G.m * G.o, m_live, first, G.o, sum2)


@functools.cache
def fit_warps(tiling: Tiling, G: GpbpSizes) -> Tiling:
    """A warp takes 16 channels of Z or more, so a narrow block gets more programs of fewer."""
    warps = min(tiling.config.warps, max(MIN_WARPS, G.block_m // 16))
    return replace(tiling, config=tiling.config.with_warps(warps))


@functools.cache
def fit_rows(G: GpbpSizes) -> GpbpSizes:
    """On a wide block of features, the sums for U and V take the registers of half the rows."""
    return replace(G, block_rows=max(MIN_BLOCK, G.block_rows // 2)) if G.block_c > 32 else G


class GpbpBackward:
    def __init__(self, x: Bilinear, ways: int) -> None:
        queries = x.features.shape[:2].numel()
        tiling, G = gpbp_tiling("gpbp_bwd", x)
        tiling, G = fit_warps(tiling, G), fit_rows(G)
        owners = G.c // G.span_c * cdiv(G.span_c, G.block_c)
        self.G, self.splits = G, tiling.splits(owners, cdiv(queries * G.h * G.w, G.block_rows))
        self.to_inputs = tiling.launch(gpbp_bwd_kernel, owners * self.splits, x.features)
        self.counts = queries, ways
        if x.conv_weight is not None:
            tiling, G = gpbp_tiling("gpbp_bwd_conv", x)
            tiling, owners = fit_warps(tiling, G), 3 * G.blocks * cdiv(G.o, G.block_o)
            splits = tiling.splits(owners, cdiv(queries * G.out_h * G.line, G.block_rows) * ways)
            self.to_conv = tiling.launch(gpbp_bwd_conv_kernel, owners * splits, x.features)
            self.conv_sizes = splits, G

    def __call__(self, prototypes: Tensor, x: Bilinear, grad: Tensor) -> Gradients:
        """Those of prototypes, features, u, v, their biases, and the conv's weight and bias."""
        query, u, weight, G = x.features, x.u, x.conv_weight, self.G
        taps = None if weight is None else weight.permute(2, 3, 1, 0).contiguous()
        # A gradient that the kernel adds to is summed in float32.
        summed = torch.float32 if G.span_blocks > 1 else prototypes.dtype
        dprototypes, dquery = (t.new_empty(t.shape, dtype=summed) for t in (prototypes, query))
        partial = x.u_bias.new_empty((self.splits, 2, u.numel() + G.m))
        inputs = grad, prototypes, query, projections_of(x)
        self.to_inputs(*inputs, taps, dprototypes, dquery, partial, 9, *self.counts, self.splits, G)

        sums = partial.sum(0)
        # Copies, because an op's results may not share storage.
        du, dv = (row[: -G.m].view(u.shape).to(u.dtype, copy=True) for row in sums)
        du_bias, dv_bias = (row[-G.m :].clone() for row in sums)
        dweight = dbias = None
        if weight is not None:
            dtaps = weight.new_empty((self.conv_sizes[0], 3, 3, G.m, G.o), dtype=torch.float32)
            self.to_conv(*inputs, dtaps, *self.counts, *self.conv_sizes)
            dweight = weight.new_empty(weight.shape).copy_(dtaps.sum(0).permute(3, 2, 0, 1))
            dbias = grad.sum((0, 1, 2, 3, 4), dtype=torch.float32)
        dprototypes, dquery = dprototypes.to(query.dtype), dquery.to(query.dtype)
        return dprototypes, dquery, du, dv, du_bias, dv_bias, dweight, dbias
