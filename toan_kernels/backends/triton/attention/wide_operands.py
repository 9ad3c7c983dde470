"""Lays out wide maps as the matrices that cuBLAS and the wide kernels multiply.

Channels come last and are padded with zeros, and so are a support's keys. Masked keys are zeros.

A float32 is a high and a low half-precision part. For cuBLAS a left factor is laid out as (low,
high, high) and a right one as (high, low, high) along the inner axis, so that one call makes all
three products. Those parts are bfloat16, which has float32's range and needs no scale. The softmax
magnifies the logits' error, so their factors are the float16 parts of `parts`, with three more bits
in each, and a unit for each row.

Two bfloat16 parts hold 16 bits, too few for a prototype that nearly equals a distance's target. So
there a second call adds the next three products, of *fine* factors: (low, rest, high) and (low,
high, rest).
"""

# mypy: allow-untyped-defs

from dataclasses import dataclass
from typing import NamedTuple

import triton
import triton.language as tl
from torch import Tensor

from ..parts import split_rows, store_parts
from ..tiles import load
from .episode import COUNTS, Counts, class_of, class_rows, taking_part
from .layout import read_rows

KEY_MULTIPLE = tl.constexpr(8)  # cuBLAS's fast kernels want rows of a multiple of 16 bytes
INTERPRETED = tl.constexpr(triton.knobs.runtime.interpret)
BLOCK = tl.constexpr(128)  # channels that a program takes, unless it must find a row's unit
# `M` is a support's padded keys. One product takes a *group* of `K` consecutive padded keys.
WIDE_COUNTS = [*COUNTS, "M", "K"]


class Options(NamedTuple):
    """`X` in the kernels for wide maps."""

    offsets: Tensor | None
    key_mask: Tensor | None
    seed: Tensor | None
    rate: float
    threshold: float
    boost: float


@dataclass(frozen=True)
class Sizes:
    """`A` in the kernels for wide maps."""

    d: int  # channels of queries and keys
    c: int  # channels of values
    padded_d: int
    padded_c: int
    parts: int  # of a factor for cuBLAS: 3 in float32
    single: bool  # whether each class is one support
    joint: bool  # whether a softmax spans a labelled class's supports
    negate: bool  # whether the scale is negative
    lay_rows: int  # that a program lays out


@triton.jit
def bfloat16_parts(x):
    """High, low and the rest."""
    high = to_bfloat16(x)
    low = to_bfloat16(x - high.to(tl.float32))
    return high, low, to_bfloat16(x - high.to(tl.float32) - low.to(tl.float32))


@triton.jit
def to_bfloat16(x):
    if INTERPRETED:  # its casts truncate
        x = ((x.to(tl.int32, bitcast=True) + 0x8000) & -0x10000).to(tl.float32, bitcast=True)
    return x.to(tl.bfloat16)


@triton.jit
def store_right(
    target, x, rows, live, channel, run, PADDED: tl.constexpr, FINE: tl.constexpr = False
):
    """Rows of a right factor. In float32, one part of `run` rows is followed by their next."""
    channels = channel + tl.arange(0, x.shape[1])[None, :]
    mask = live[:, None] & (channels < PADDED)
    if x.dtype == tl.float32:
        high, low, rest = bfloat16_parts(x)
        to = target + (rows + rows // run * 2 * run).to(tl.int64)[:, None] * PADDED + channels
        step = tl.cast(run, tl.int64) * PADDED
        tl.store(to, low if FINE else high, mask)
        tl.store(to + step, high if FINE else low, mask)
        tl.store(to + 2 * step, rest if FINE else high, mask)
    else:
        tl.store(target + rows.to(tl.int64)[:, None] * PADDED + channels, x, mask)


@triton.jit
def lay_tile(
    X, source, target, units, fine, index, count, N, M, run,
    WIDTH: tl.constexpr, PADDED: tl.constexpr, CHANNELS_FIRST: tl.constexpr, A: tl.constexpr,
):  # fmt: skip
    """The index-th tile of `count` rows: of supports, or with M as None of queries.

    With `units` they become a factor of the logits in float32, and else a right factor, with its
    `fine` one unless that is None.
    """
    CHANNELS: tl.constexpr = BLOCK if units is None else triton.next_power_of_2(PADDED)
    BLOCKS: tl.constexpr = (PADDED + CHANNELS - 1) // CHANNELS
    rows = index // BLOCKS * A.lay_rows + tl.arange(0, A.lay_rows)
    channel, owned = index % BLOCKS * CHANNELS, rows < count
    if M is None:
        images, positions, length, live = (rows // N.n).to(tl.int64), rows % N.n, N.n, owned
    else:
        images, positions, length = (rows // M).to(tl.int64), rows % M, N.m
        live = taking_part(X, images, tl.where(owned, positions, N.m), N)
    x = read_rows(source, images, positions, live, length, channel, WIDTH, CHANNELS, CHANNELS_FIRST)
    if units is None:
        store_right(target, x, rows, owned, channel, run, PADDED)
        if fine is not None:
            store_right(fine, x, rows, owned, channel, run, PADDED, True)
    else:
        operand, row_units = split_rows(x)
        channels = tl.arange(0, CHANNELS)[None, :]
        to = target + rows.to(tl.int64)[:, None] * (2 * PADDED) + channels
        store_parts(to, PADDED, operand, owned[:, None] & (channels < PADDED))
        tl.store(units + rows, row_units, owned)


@triton.jit(do_not_specialize=[*WIDE_COUNTS, "B", "query_tiles", "key_tiles"])
def tomm_lay_kernel(
    X, query, key, value, queries, keys, values, query_units, key_units, fine_values,
    C, S, shots, P, n, m, R, low, size, M, K, B, query_tiles, key_tiles,
    QUERY_FIRST: tl.constexpr, KEY_FIRST: tl.constexpr, VALUE_FIRST: tl.constexpr, A: tl.constexpr,
):  # fmt: skip
    """Three tensors in one launch, since a launch takes as long as a small tensor does. One that
    isn't wanted has no programs."""
    N, index = Counts(C, S, shots, P, n, m, R, low, size), tl.program_id(0)
    if index < query_tiles:
        lay_tile(
            X, query, queries, query_units, None, index, B * R, N, None, 1,
            A.d, A.padded_d, QUERY_FIRST, A,
        )  # fmt: skip
    elif index < query_tiles + key_tiles:
        lay_tile(
            X, key, keys, key_units, None, index - query_tiles, B * S * M, N, M, K,
            A.d, A.padded_d, KEY_FIRST, A,
        )  # fmt: skip
    elif values is not None:
        lay_tile(
            X, value, values, None, fine_values, index - query_tiles - key_tiles, B * S * M, N,
            M, K, A.c, A.padded_c, VALUE_FIRST, A,
        )  # fmt: skip


@triton.jit(do_not_specialize=WIDE_COUNTS)
def tomm_lay_grad_kernel(
    X, grad, grads, C, S, shots, P, n, m, R, low, size, M, K, WHOLE: tl.constexpr, A: tl.constexpr
):
    """A window of the prototypes' gradient, as a right factor [B, groups, rows] for each group."""
    N = Counts(C, S, shots, P, n, m, R, low, size)
    BLOCKS: tl.constexpr = (A.padded_c + BLOCK - 1) // BLOCK
    channel, tiles = tl.program_id(0) % BLOCKS * BLOCK, tl.cdiv(size, A.lay_rows)
    group = tl.program_id(0) // BLOCKS // tiles
    local = tl.program_id(0) // BLOCKS % tiles * A.lay_rows + tl.arange(0, A.lay_rows)
    support = group * K // M
    b, t = (support // S).to(tl.int64), class_of(X, support % S, N)
    x = load(class_rows(grad, b, t, local, N, A.c, WHOLE), local < size, channel, A.c, BLOCK)
    target = grads + group.to(tl.int64) * size * (A.parts * A.padded_c)
    store_right(target, x, local, local < size, channel, 1, A.padded_c)
