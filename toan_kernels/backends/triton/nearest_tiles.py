"""What the kernels of `nearest` share: their operands, their classes, and scores as integers.

A *row* is one position of one query. An episode has R rows, and counts its keys along one axis.
"""

# mypy: allow-untyped-defs

from dataclasses import dataclass

import triton
import triton.language as tl

from .parts import split_rows, store_parts
from .tiles import class_start

LOWEST = tl.constexpr(-(2**31))  # in place of a score: no key
HIGHEST = tl.constexpr(2**31 - 1)
TINY = tl.constexpr(2.0**-50)  # covers what a norm loses when its squares underflow
INTERPRETED = tl.constexpr(triton.knobs.runtime.interpret)


@dataclass(frozen=True)
class NearestSizes:
    """What the kernels are compiled for; `N` in their code."""

    d: int
    padded: int  # the channels of an operand, which has zeros after the first d
    parts: int  # of an operand: 2 for float32 as high and low, or else 1
    width: int  # channels in one step of a product
    k: int
    euclidean: bool


@triton.jit
def ordered(bits):
    """A float's bits as an integer of the same order, and back again. −0 becomes 0."""
    return tl.where(bits < 0, LOWEST - bits, bits)


@triton.jit
def pack(bits, indices):
    """An int64 that is greater for a higher `ordered` score, and then for a lower index."""
    return (bits.to(tl.int64) << 32) | (HIGHEST - indices)


@triton.jit
def unpack(packed):
    return (packed >> 32).to(tl.int32), HIGHEST - packed.to(tl.int32)


@triton.jit
def class_keys(offsets, way, shots, m):
    """A class's first key in its episode, and how many it has."""
    first = class_start(offsets, shots, way)
    return first * m, (class_start(offsets, shots, way + 1) - first) * m


@triton.jit
def prepare(source, operand, units, norms, tile, count, ROWS: tl.constexpr, N: tl.constexpr):
    row = tile.to(tl.int64) * ROWS + tl.arange(0, ROWS)
    channel = tl.arange(0, triton.next_power_of_2(N.padded))[None, :]
    live = row < count
    x = tl.load(source + row[:, None] * N.d + channel, live[:, None] & (channel < N.d), other=0.0)
    if norms is not None:
        wide = x.to(tl.float32)
        square = tl.sum(wide * wide, 1)
        # Where the squares overflow, nothing is known of a score, and NaN ranks first.
        norm = tl.where(square < 1e37, square, float("nan"))
        if not N.euclidean:
            norm = tl.sqrt(norm) + tl.where(tl.max(tl.abs(wide), 1) > 0, TINY, 0.0)
        tl.store(norms + row, norm, live)
    if operand is not None:
        if units is None:
            parts = (x,)
        else:
            parts, unit = split_rows(x)
            tl.store(units + row, unit, live)
        addresses = operand + row[:, None] * (N.parts * N.padded) + channel
        store_parts(addresses, N.padded, parts[: N.parts], live[:, None] & (channel < N.padded))


@triton.jit(do_not_specialize=["rows", "keys"])
def nearest_prepare_kernel(
    query, query_operand, query_units, query_norms, key, key_operand, key_units, key_norms,
    rows, keys, ROWS: tl.constexpr, N: tl.constexpr,
):  # fmt: skip
    """Writes those of these that aren't None, for each row and each key.

    The operand is the vector as the tensor cores read it: padded, and for float32 in float16 parts
    that count in `units`. The norm is squared in a euclidean search.
    """
    tile, query_tiles = tl.program_id(0), tl.cdiv(rows, ROWS).to(tl.int32)
    if tile < query_tiles:
        prepare(query, query_operand, query_units, query_norms, tile, rows, ROWS, N)
    else:
        prepare(key, key_operand, key_units, key_norms, tile - query_tiles, keys, ROWS, N)
