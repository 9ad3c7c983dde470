"""`nearest`: each row's k best keys of a class, kept in registers as the products are made.

A score and its key's index are packed into one int64 that orders as the pair does, so one maximum
finds the best key, with ties to the lowest index.

A euclidean search can't trust 2q·k − |q|² − |k|², which cancels near zero. It uses that only as an
upper bound, and takes the differences themselves for each key that the bound lets through.
"""

# mypy: allow-untyped-defs

import functools
from dataclasses import dataclass

import torch
import triton
import triton.language as tl
from torch import Tensor

from toan_kernels.inputs import Search

from .launch import Tiling, block, cdiv, tiling_for
from .tiles import class_start, inner, load, steps

MOST_K = 32  # more would not fit in registers
ABSENT = tl.constexpr(-(2**63))  # packed: no key. Up to ABSENT + MOST_K is below any real one
LAST_INDEX = tl.constexpr(2**31 - 1)
MERGED = 256  # the most candidates that a row has in the merge


@dataclass(frozen=True, eq=False)
class NearestSizes:
    """What the `nearest` kernels are compiled for; `N` in their code."""

    d: int
    k: int
    euclidean: bool
    slack: float  # the most that 2q·k − |q|² − |k|² can be off, as a share of |q|² + |k|²
    products: tl.constexpr
    block_rows: int
    block_keys: int
    block_d: int
    block_k: int


def nearest_tiling(kernel: str, x: Search) -> tuple[Tiling, NearestSizes]:
    """Float32 never takes TF32, whose rounding would pick other keys."""
    precision, d = "float32" if x.query.dtype == torch.float32 else "half", x.query.shape[-1]
    tiling = tiling_for(kernel, x.query.device, precision, d)
    return tiling, _sizes(tiling, d, x.k, x.euclidean)


@functools.cache
def _sizes(tiling: Tiling, d: int, k: int, euclidean: bool) -> NearestSizes:
    config = tiling.config
    slack = 2**-14 + d * 2**-22  # for products of split float32s, and for each step of the sum
    blocks = config.rows, config.keys, block(d, config.width), triton.next_power_of_2(k)
    return NearestSizes(d, k, euclidean, slack, tiling.products, *blocks)


@triton.jit
def pack(scores, indices):
    """NaN comes first, as in torch.topk, and −0 equals 0."""
    bits = tl.where(scores == 0, 0, scores.to(tl.int32, bitcast=True))
    ordered = tl.where(bits < 0, bits ^ 0x7FFFFFFF, bits)  # negative floats count the other way
    ordered = tl.where(scores != scores, 0x7FFFFFFF, ordered)
    return (ordered.to(tl.int64) << 32) | (LAST_INDEX - indices)


@triton.jit
def unpack(packed):
    ordered, present = (packed >> 32).to(tl.int32), (packed >> 32) != (ABSENT >> 32)
    scores = tl.where(ordered < 0, ordered ^ 0x7FFFFFFF, ordered).to(tl.float32, bitcast=True)
    indices = LAST_INDEX - packed.to(tl.int32)
    return tl.where(present, scores, -float("inf")), tl.where(present, indices, -1)


@triton.jit
def squared_distances(a, b, live, N: tl.constexpr):
    """Between each of the rows `a` and its own of the rows `b`."""
    total = tl.full((N.block_rows,), 0.0, tl.float32)
    for start in range(0, N.d, N.block_d):
        difference = load(a, live, start, N.d, N.block_d).to(tl.float32)
        difference -= load(b, live, start, N.d, N.block_d).to(tl.float32)
        total += tl.sum(difference * difference, 1)
    return total


@triton.jit(do_not_specialize=["R", "C", "S", "m", "splits"])
def nearest_search_kernel(
    query, key, offsets, key_mask, query_norms, key_norms, found, R, C, S, m, splits,
    N: tl.constexpr,
):  # fmt: skip
    """A program owns a tile of an episode's R rows, one class and a share of that class's keys.

    `found` takes the best k of each share, packed and in no order: [B, C, R, splits, k].
    """
    tiles = tl.cdiv(R, N.block_rows)
    tile, rest = tl.program_id(0) % tiles, tl.program_id(0) // tiles
    split, t, b = rest % splits, rest // splits % C, (rest // splits // C).to(tl.int64)
    row = tile.to(tl.int64) * N.block_rows + tl.arange(0, N.block_rows)
    live = row < R
    queries = query + (b * R + row) * N.d
    first = class_start(offsets, S // C, t)
    length = (class_start(offsets, S // C, t + 1) - first) * m
    first_key = (b * S + first) * m

    # Each place starts with a value of its own, so that the lowest names a single place. The places
    # beyond k, and all of a row that isn't live, hold a value that no key can displace.
    places = tl.arange(0, N.block_k)[None, :]
    best = tl.where(live[:, None] & (places < N.k), places.to(tl.int64) + ABSENT, 2**63 - 1)
    worst = tl.min(best, 1)
    for start in steps(split * N.block_keys, length, splits * N.block_keys):
        j = start + tl.arange(0, N.block_keys)
        present = j < length
        if key_mask is not None:
            present &= tl.load(key_mask + first_key + j, present, other=0) != 0
        scores = tl.full((N.block_rows, N.block_keys), 0.0, tl.float32)
        keys = key + (first_key + j) * N.d
        scores = inner(queries, live, keys, present, scores, N.d, N.block_d, N.products)
        if N.euclidean:
            of_rows = tl.load(query_norms + b * R + row, live, other=0.0)[:, None]
            of_keys = tl.load(key_norms + first_key + j, present, other=0.0)[None, :]
            squares = of_rows * of_rows + of_keys * of_keys
            # Where the squares overflow, nothing is known of the distance.
            scores = tl.where(squares < 1e38, 2 * scores - (1 - N.slack) * squares, float("nan"))
        candidates = tl.where(present[None, :], pack(scores, j[None, :]), ABSENT)

        top = tl.max(candidates, 1)
        while tl.max((top > worst).to(tl.int32)) > 0:
            entrant = top
            if N.euclidean:
                _, index = unpack(top)
                matches = key + (first_key + index) * N.d
                distances = squared_distances(queries, matches, top > worst, N)
                entrant = tl.where(top > worst, pack(-distances, index), ABSENT)
            best = tl.where(best == worst[:, None], tl.maximum(entrant, worst)[:, None], best)
            worst = tl.min(best, 1)
            top = tl.max(tl.where(candidates < top[:, None], candidates, ABSENT), 1)

    shares = found + (((b * C + t) * R + row) * splits + split) * N.k
    tl.store(shares[:, None] + places, best, live[:, None] & (places < N.k))


@triton.jit(do_not_specialize=["rows", "P", "C", "n", "count"])
def nearest_merge_kernel(
    found, values, indices, rows, P, C, n, count,
    ROWS: tl.constexpr, COUNT: tl.constexpr, N: tl.constexpr,
):  # fmt: skip
    """A program owns ROWS rows of the result, and puts the best of their `count` finds in order."""
    row = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)
    live = row < rows
    position, t, p, b = row % n, row // n % C, row // n // C % P, row // n // C // P
    finds = found + (((b * C + t) * P + p) * n + position) * count
    places = tl.arange(0, COUNT)[None, :]
    candidates = tl.load(finds[:, None] + places, live[:, None] & (places < count), other=ABSENT)
    for rank in range(N.k):
        top = tl.max(candidates, 1)
        score, index = unpack(top)
        tl.store(values + row * N.k + rank, score, live)
        tl.store(indices + row * N.k + rank, index, live)
        candidates = tl.where(candidates < top[:, None], candidates, ABSENT)


class NearestForward:
    def __init__(self, x: Search) -> None:
        (B, P, n, _), (_, S, m, _), C = x.query.shape, x.key.shape, x.ways
        tiling, N = nearest_tiling("nearest_search", x)
        owners = B * C * cdiv(P * n, N.block_rows)
        # With few rows, programs share out a class's keys, so that every SM has work.
        splits = min(tiling.splits(owners, cdiv(S * m, C * N.block_keys)), MERGED // N.block_k)
        self.found, self.shape = (B, C, P * n, splits, x.k), (B, P, C, n, x.k)
        self.search = tiling.launch(nearest_search_kernel, owners * splits, x.query)
        self.search_sizes = P * n, C, S, m, splits, N

        # Two sizes of tile, so that the number of queries can change with no new compilation.
        count = N.block_k if splits == 1 else MERGED
        rows, tile = B * P * C * n, min(256, 8 * MERGED // count)
        self.merge = tiling.launch(nearest_merge_kernel, cdiv(rows, tile), x.query)
        self.merge_sizes = rows, P, C, n, splits * x.k, tile, count, N

    def __call__(self, x: Search) -> tuple[Tensor, Tensor]:
        found = x.query.new_empty(self.found, dtype=torch.int64)
        norms: list[Tensor | None] = [None, None]
        if x.euclidean:
            norms = [torch.linalg.vector_norm(t, dim=-1, dtype=torch.float32) for t in x[:2]]
        self.search(x.query, x.key, x.offsets, x.key_mask, *norms, found, *self.search_sizes)
        values = x.query.new_empty(self.shape, dtype=torch.float32)
        indices = torch.empty_like(values, dtype=torch.int64)
        self.merge(found, values, indices, *self.merge_sizes)
        return values, indices
