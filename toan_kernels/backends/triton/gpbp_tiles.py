"""Tiles of the relation tensor Z = relu(U·prototypes + bias) ⊙ relu(V·query + bias) (Eq. 7–11).

Groups too narrow to fill a tile are taken several at a time, as one *span* whose projection is
block-diagonal. A block of Z's channels lies in one span, and reads only that span's features.

The *lines* of all results form one axis of rows. Without the conv a line is a row of the map. With
it, there is a line for each row of the output, as long as a padded row of the input: row (y, x)
stands for Z[y + ky - padding, x - padding] under kernel row ky.

The fastest kernels serve only *standard* sizes, which are the paper's for M of 512 or more: 16-bit
operands, groups of 16 features that make a multiple of 128 channels of Z, and an unpadded conv with
64 outputs.
"""

# mypy: allow-untyped-defs

from dataclasses import dataclass
from typing import Any

import torch
import triton
import triton.language as tl

from toan_kernels.inputs import Bilinear

from . import launch
from .launch import Launch, Tiling, block, cdiv, configs_for, conv_precision, tiling_with
from .tiles import divide, dot, load, locate

STANDARD_GROUP, STANDARD_RELATIONS, STANDARD_OUTPUTS = 16, 128, 64
NARROW_GROUP = 32  # a group with at most this many channels of Z takes a table's `_narrow` entry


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
    standard: bool
    products: tl.constexpr
    block_rows: int
    block_c: int
    block_m: int
    block_o: int
    span_blocks: int  # blocks of Z's channels: in a span, in all
    blocks: int


def is_scaled(x: Bilinear) -> bool:
    """Whether float32 inputs run as scaled float16. PyTorch takes no TF32 on the CPU."""
    return conv_precision(x.u.dtype) == "tf32" and not launch.describe(x.u.device).interpreted


def operand_type(x: Bilinear) -> torch.dtype:
    return torch.float16 if is_scaled(x) else x.u.dtype


def gpbp_tiling(kernel: str, x: Bilinear) -> Tiling:
    """Scaled float16 takes the half types' tiles."""
    (m, group_c), c = x.u.shape, x.features.shape[-1]
    precision = "float32" if operand_type(x) == torch.float32 else "half"
    configs = configs_for(x.u.device, precision)
    config = configs[kernel]
    if group_c > config.width:
        config = configs.get(f"{kernel}_wide", config)
    elif m * group_c // c <= NARROW_GROUP:
        config = configs.get(f"{kernel}_narrow", config)
    return tiling_with(config, x.u.device, precision)


def gpbp_launch(kernel: Any, programs: int, tiling: Tiling, x: Bilinear) -> Launch:
    """`Tiling.launch` for the type that the kernel multiplies in."""
    if is_scaled(x):
        config = tiling.config
        return Launch(
            kernel, programs, x.u.device, num_warps=config.warps, num_stages=config.stages
        )
    return tiling.launch(kernel, programs, x.u)


def gpbp_sizes(tiling: Tiling, x: Bilinear) -> GpbpSizes:
    (h, w, c), (m, group_c) = x.features.shape[2:], x.u.shape
    o = 0 if x.conv_weight is None else len(x.conv_weight)
    padding, shrink = (x.padding, 2) if o else (0, 0)
    groups = c // group_c
    group_m = m // groups
    standard = (
        operand_type(x) != torch.float32
        and (group_c, o, padding) == (STANDARD_GROUP, STANDARD_OUTPUTS, 0)
        and group_m % STANDARD_RELATIONS == 0
    )
    config = tiling.config
    relations = min(config.relations, STANDARD_RELATIONS) if standard else config.relations
    most = max(1, min(relations // group_m, config.width // group_c))
    merged = max(k for k in range(1, most + 1) if groups % k == 0)
    block_m = block(merged * group_m, relations)
    span_blocks = cdiv(merged * group_m, block_m)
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
        standard=standard,
        products=tiling.products,
        block_rows=config.rows,
        block_c=block(merged * group_c, config.width),
        block_m=block_m,
        block_o=block(o, config.width),
        span_blocks=span_blocks,
        blocks=span_blocks * groups // merged,
    )


@triton.jit
def whole_rows(rows, WIDTH: tl.constexpr):
    """The offsets of these rows of a matrix: [rows, WIDTH]."""
    return rows[:, None] * WIDTH + tl.arange(0, WIDTH)[None, :]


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
def activate(projected, gain, biases):
    # Triton would turn `+ biases` into the dot's starting value, and stall the dot on that load.
    return tl.maximum(projected * gain - (-biases), 0.0, propagate_nan=tl.PropagateNan.ALL)


@triton.jit
def project(
    rows, live, weight, gain, bias, one, index, G: tl.constexpr, CHANNELS_FIRST: tl.constexpr
):
    """relu(gain·weight·rows + one·bias) for a block of Z: [rows, block_m], or transposed."""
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
    return activate(acc, gain, one * biases)


@triton.jit
def factors(
    x, gains, ones, left, right, live, index, G: tl.constexpr, CHANNELS_FIRST: tl.constexpr
):
    """The two tiles whose product is Z, for rows `left` of the prototypes and `right` of the query.

    `x` is an `Operands`. Each side has a gain for its projection, and a one for its bias.
    """
    a = project(left, live, x.u, gains[0], x.u_bias, ones[0], index, G, CHANNELS_FIRST)
    return a, project(right, live, x.v, gains[1], x.v_bias, ones[1], index, G, CHANNELS_FIRST)


@triton.jit
def line_rows(start, G: tl.constexpr):
    """The map (64-bit), the line and the place in the line of each row of a tile."""
    index, local = locate(start, G.block_rows, G.out_h * G.line)
    y, place = divide(local, G.line)
    return index, y, place


@triton.jit
def input_position(y, x, live, ky, G: tl.constexpr):
    """The position in the map that rows stand for under kernel row ky, and whether there is one."""
    y, x = y + ky - G.padding, x - G.padding
    if G.padding != 0:
        live &= (y >= 0) & (y < G.h) & (x >= 0) & (x < G.w)
    return y * G.w + x, live
