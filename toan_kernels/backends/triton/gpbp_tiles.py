"""Tiles of the relation tensor Z = relu(U·prototypes + bias) ⊙ relu(V·query + bias) (Eq. 7–11).

Groups too narrow to fill a tile are taken several at a time, as one *span* whose projection is
block-diagonal. A block of Z's channels lies in one span, and reads only that span's features.

For one class, the *lines* of all queries' results form one axis of rows. Without the conv a line is
a row of the map. With it, there is a line for each row of the output, as long as a padded row of
the input: row (y, x) stands for Z[y + ky - padding, x - padding] under kernel row ky.
"""

# mypy: allow-untyped-defs

import functools
from dataclasses import dataclass

import triton
import triton.language as tl

from toan_kernels.inputs import Bilinear

from .launch import Tiling, block, cdiv, conv_precision, tiling_for
from .tiles import divide, dot, load, locate


@dataclass(frozen=True, eq=False)
class GpbpSizes:
    """What the GPBP kernels are compiled for; `G` in their code."""

    h: int
    w: int
    c: int  # feature channels: in all, in a span, in a group
    span_c: int
    group_c: int
    m: int  # channels of Z: likewise
    span_m: int
    group_m: int
    o: int  # the conv's output channels; 0 without a conv
    padding: int
    out_h: int
    out_w: int
    line: int  # rows in a line
    products: tl.constexpr
    block_rows: int
    block_c: int
    block_m: int
    block_o: int
    span_blocks: int  # blocks of Z's channels: in a span, in all
    blocks: int


def gpbp_tiling(kernel: str, x: Bilinear) -> tuple[Tiling, GpbpSizes]:
    tiling = tiling_for(kernel, x.u.device, conv_precision(x.u.dtype), x.u.shape[1])
    return tiling, sizes_of(tiling, x)


def sizes_of(tiling: Tiling, x: Bilinear) -> GpbpSizes:
    o = 0 if x.conv_weight is None else x.conv_weight.shape[0]
    return gpbp_sizes(tiling, *x.features.shape[2:], *x.u.shape, o, x.padding)


@functools.cache
def gpbp_sizes(
    tiling: Tiling, h: int, w: int, c: int, m: int, group_c: int, o: int, padding: int
) -> GpbpSizes:
    groups = c // group_c
    group_m = m // groups
    config = tiling.config
    most = max(1, min(config.relations // group_m, config.width // group_c))
    merged = max(k for k in range(1, most + 1) if groups % k == 0)
    block_m = block(merged * group_m, config.relations)
    span_blocks = cdiv(merged * group_m, block_m)
    padding, shrink = (padding, 2) if o else (0, 0)
    return GpbpSizes(
        h=h,
        w=w,
        c=c,
        span_c=merged * group_c,
        group_c=group_c,
        m=m,
        span_m=merged * group_m,
        group_m=group_m,
        o=o,
        padding=padding,
        out_h=h + 2 * padding - shrink,
        out_w=w + 2 * padding - shrink,
        line=w + 2 * padding,
        products=tiling.products,
        block_rows=config.rows,
        block_c=block(merged * group_c, config.width),
        block_m=block_m,
        block_o=block(o, config.width),
        span_blocks=span_blocks,
        blocks=span_blocks * groups // merged,
    )


@triton.jit
def relation_channels(index, G: tl.constexpr):
    """The index-th block of Z's channels: its span, its first channel in the span, and the
    channels themselves with their mask."""
    span, start = index // G.span_blocks, index % G.span_blocks * G.block_m
    local = start + tl.arange(0, G.block_m)
    live = local < G.span_m if G.span_m % G.block_m != 0 else tl.full(local.shape, 1, tl.int1)
    return span, start, span * G.span_m + local, live


@triton.jit
def projection_tile(m, m_live, start, G: tl.constexpr):
    """Offsets into U or V, and their mask, for channels `m` and a span's features from `start`."""
    features = start + tl.arange(0, G.block_c)[None, :]
    mask = m_live[:, None]
    if G.span_m != G.group_m:
        features -= (m % G.span_m // G.group_m * G.group_c)[:, None]
        mask &= (features >= 0) & (features < G.group_c)
    elif G.group_c % G.block_c != 0:
        mask &= features < G.group_c
    return m[:, None].to(tl.int64) * G.group_c + features, mask


@triton.jit
def activate(projected, biases):
    # Triton would turn `+ biases` into the dot's starting value, and stall the dot on that load.
    return tl.maximum(projected - (-biases), 0.0, propagate_nan=tl.PropagateNan.ALL)


@triton.jit
def project(rows, live, weight, bias, index, G: tl.constexpr, CHANNELS_FIRST: tl.constexpr):
    """relu(weight·rows + bias) for a block of Z's channels: [rows, block_m], or its transpose."""
    span, _, m, m_live = relation_channels(index, G)
    biases = tl.load(bias + m, m_live, other=0.0)
    if CHANNELS_FIRST:
        acc, biases = tl.full((G.block_m, G.block_rows), 0.0, tl.float32), biases[:, None]
    else:
        acc, biases = tl.full((G.block_rows, G.block_m), 0.0, tl.float32), biases[None, :]
    for start in range(0, G.span_c, G.block_c):
        features = load(rows + span * G.span_c, live, start, G.span_c, G.block_c)
        offsets, mask = projection_tile(m, m_live, start, G)
        weights = tl.load(weight + offsets, mask, other=0.0)
        if CHANNELS_FIRST:
            acc = dot(weights, tl.trans(features), acc, G.products)
        else:
            acc = dot(features, tl.trans(weights), acc, G.products)
    return activate(acc, biases)


@triton.jit
def factors(
    prototypes, queries, live, projections, index, G: tl.constexpr, CHANNELS_FIRST: tl.constexpr
):
    """The two tiles whose product is Z. `projections` is (u, v, u_bias, v_bias)."""
    u, v, u_bias, v_bias = projections
    left = project(prototypes, live, u, u_bias, index, G, CHANNELS_FIRST)
    return left, project(queries, live, v, v_bias, index, G, CHANNELS_FIRST)


@triton.jit
def line_rows(start, G: tl.constexpr):
    """Query, line and place in the line of a tile's rows."""
    p, local = locate(start, G.block_rows, G.out_h * G.line)
    y, x = divide(local, G.line)
    return p, y, x


@triton.jit
def input_position(y, x, live, ky, G: tl.constexpr):
    """The position in the map that rows stand for under kernel row ky, and whether there is one."""
    y, x = y + ky - G.padding, x - G.padding
    if G.padding != 0:
        live &= (y >= 0) & (y < G.h) & (x >= 0) & (x < G.w)
    return y * G.w + x, live
