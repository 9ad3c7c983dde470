"""`nearest`'s backward pass, which reads only the keys that won.

A *match* is one entry of the result. A row gathers its own matches. For the keys, the matches are
sorted by key, so that each key sums its own in a fixed order, with no atomics.
"""

# mypy: allow-untyped-defs

from dataclasses import dataclass

import torch
import triton
import triton.language as tl
from torch import Tensor

from toan_kernels.inputs import Search

from .launch import Launch, block, cdiv
from .tiles import class_start, load, steps, store

SORTED = 2**20  # matches that are sorted at a time, in about 32 MiB
WIDTH = 64  # the most channels in a block


@dataclass(frozen=True)
class GradientSizes:
    """What a kernel is compiled for; `N` in its code."""

    d: int
    k: int
    euclidean: bool
    block_rows: int
    block_d: int


@triton.jit
def times(grad, slope, N: tl.constexpr):
    """Matches' gradients [rows] times their scores' slopes [rows, channels].

    At a distance of 0, its square root sends back inf or NaN. As in cdist, that gives 0.
    """
    terms = grad[:, None] * slope
    if N.euclidean:
        terms = tl.where((slope * slope != 0) | (tl.abs(terms) < float("inf")), terms, 0.0)
    return terms


@triton.jit(do_not_specialize=["rows", "P", "C", "S", "n", "m"])
def nearest_bwd_query_kernel(
    query, key, offsets, indices, grad, dquery, winners, rows, P, C, S, n, m, N: tl.constexpr
):
    """A program owns a tile of rows and a block of channels.

    `winners` takes each match's key, counted through all episodes, or -1.
    """
    blocks: tl.constexpr = (N.d + N.block_d - 1) // N.block_d
    channel = tl.program_id(0) % blocks * N.block_d
    row = (tl.program_id(0) // blocks).to(tl.int64) * N.block_rows + tl.arange(0, N.block_rows)
    live = row < rows
    p, position = row // n, row % n
    queries = load(query + row * N.d, live, channel, N.d, N.block_d).to(tl.float32)
    acc = tl.full((N.block_rows, N.block_d), 0.0, tl.float32)
    for step in steps(0, C * N.k, 1):
        t = step // N.k
        match = ((p * C + t) * n + position) * N.k + step % N.k
        index = tl.load(indices + match, live, other=-1)
        winner = (p // P * S + class_start(offsets, S // C, t)) * m + index
        tl.store(winners + match, tl.where(index >= 0, winner, -1), live & (channel == 0))
        slope = load(key + winner * N.d, index >= 0, channel, N.d, N.block_d).to(tl.float32)
        if N.euclidean:
            slope = tl.where(index[:, None] >= 0, 2 * (slope - queries), 0.0)
        acc += times(tl.load(grad + match, index >= 0, other=0.0), slope, N)
    store(dquery + row * N.d, live, channel, N.d, acc)


@triton.jit(do_not_specialize=["first_match", "C", "n"])
def nearest_bwd_key_kernel(
    query, key, grad, order, starts, dkey, first_match, C, n, N: tl.constexpr
):
    """A program owns a key and a block of channels, and adds that key's matches to `dkey`.

    They are order[starts[key] : starts[key + 1]], counted from `first_match`.
    """
    blocks: tl.constexpr = (N.d + N.block_d - 1) // N.block_d
    channel = tl.program_id(0) % blocks * N.block_d
    own = (tl.program_id(0) // blocks).to(tl.int64)
    low, high = tl.load(starts + own), tl.load(starts + own + 1)
    if low < high:
        channels = channel + tl.arange(0, N.block_d)
        place, inside = own * N.d + channels, channels < N.d
        keys = tl.load(key + place, inside, other=0.0).to(tl.float32)
        acc = tl.full((N.block_rows, N.block_d), 0.0, tl.float32)
        for start in steps(low, high, N.block_rows):
            i = start + tl.arange(0, N.block_rows)
            match = first_match + tl.load(order + i, i < high, other=0)
            row = match // N.k // n // C * n + match // N.k % n
            slope = load(query + row * N.d, i < high, channel, N.d, N.block_d).to(tl.float32)
            if N.euclidean:
                slope = tl.where(i[:, None] < high, 2 * (slope - keys[None, :]), 0.0)
            acc += times(tl.load(grad + match, i < high, other=0.0), slope, N)
        tl.store(dkey + place, tl.load(dkey + place, inside) + tl.sum(acc, 0), inside)


class NearestBackward:
    def __init__(self, x: Search) -> None:
        (B, P, n, d), (_, S, m, _), C = x.query.shape, x.key.shape, x.ways
        self.keys = B * S * m
        self.index_type = torch.int32 if self.keys < 2**31 else torch.int64
        device, width = x.query.device, block(d, WIDTH)
        N = GradientSizes(d, x.k, x.euclidean, 32, width)
        programs = cdiv(B * P * n, N.block_rows) * cdiv(d, width)
        self.to_query = Launch(nearest_bwd_query_kernel, programs, device, num_stages=1)
        self.query_sizes = B * P * n, P, C, S, n, m, N

        programs = self.keys * cdiv(d, width)
        self.to_keys = {
            first: Launch(nearest_bwd_key_kernel, programs, device, num_warps=2, num_stages=1)
            for first in range(0, B * P * C * n * x.k, SORTED)
        }
        self.key_sizes = C, n, GradientSizes(d, x.k, x.euclidean, 16, width)

    def __call__(self, x: Search, indices: Tensor, grad: Tensor) -> tuple[Tensor, Tensor]:
        """The gradients of query and key."""
        dquery = torch.empty_like(x.query)
        winners = indices.new_empty(grad.numel(), dtype=self.index_type)
        self.to_query(x.query, x.key, x.offsets, indices, grad, dquery, winners, *self.query_sizes)
        dkey = torch.zeros_like(x.key, dtype=torch.float32)
        every_key = torch.arange(self.keys + 1, dtype=self.index_type, device=x.key.device)
        for first, launch in self.to_keys.items():
            by_key, order = winners[first : first + SORTED].sort(stable=True)
            starts = torch.searchsorted(by_key, every_key, out_int32=True)
            launch(x.query, x.key, grad, order, starts, dkey, first, *self.key_sizes)
        return dquery, dkey.to(x.key.dtype)
