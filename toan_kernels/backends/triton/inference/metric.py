"""The steps of the heads that have no weights: metrics of whole maps, and unit descriptors."""

# mypy: allow-untyped-defs

from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
import triton
import triton.language as tl
from torch import Tensor

from toan_kernels.backends.steps import CheckedStep, Weights

from ..launch import cdiv
from .operands import Launcher, aligned, follow, higher

SIDE = tl.constexpr(16)  # queries, and classes, in a tile of products
DEPTH = tl.constexpr(128)  # values of each map in one step of the loop
SPAN = tl.constexpr(512)  # and in one program. An episode has few tiles, so they are split
PAIRS = tl.constexpr(32)  # that one program finishes
TILE = 4096  # values that one program normalises
EPSILON = tl.constexpr(1e-12)  # as in F.normalize


@triton.jit(do_not_specialize=["P", "C"])
def products_kernel(classes, queries, sums, P, C, LENGTH: tl.constexpr, OVERLAP: tl.constexpr):
    """A program owns a tile of pairs and one span. `sums` is [spans, 3, P, C]: a·a, a·b, b·b."""
    follow(OVERLAP)
    SPANS: tl.constexpr = (LENGTH + SPAN - 1) // SPAN
    span, tile, across = tl.program_id(0) % SPANS, tl.program_id(0) // SPANS, tl.cdiv(C, SIDE)
    p, t = tile // across * SIDE + tl.arange(0, SIDE), tile % across * SIDE + tl.arange(0, SIDE)
    ab = tl.zeros((SIDE, SIDE), tl.float32)
    aa, bb = tl.zeros((SIDE, DEPTH), tl.float32), tl.zeros((SIDE, DEPTH), tl.float32)
    for start in range(0, SPAN, DEPTH):
        along = span * SPAN + start + tl.arange(0, DEPTH)[None, :]
        a = tl.load(classes + t[:, None] * LENGTH + along, (t[:, None] < C) & (along < LENGTH), 0.0)
        b = tl.load(queries + p[:, None] * LENGTH + along, (p[:, None] < P) & (along < LENGTH), 0.0)
        ab = tl.dot(b, tl.trans(a), ab, input_precision="ieee")
        aa += a.to(tl.float32) * a.to(tl.float32)
        bb += b.to(tl.float32) * b.to(tl.float32)
    pair = sums + (span * 3 * P + p[:, None]) * C + t[None, :]
    live = (p[:, None] < P) & (t[None, :] < C)
    tl.store(pair, tl.sum(aa, 1)[None, :], live)
    tl.store(pair + P * C, ab, live)
    tl.store(pair + 2 * P * C, tl.sum(bb, 1)[:, None], live)


@triton.jit(do_not_specialize=["pairs"])
def metric_kernel(
    sums, out, pairs,
    SPANS: tl.constexpr, COSINE: tl.constexpr, FACTOR: tl.constexpr, OVERLAP: tl.constexpr,
):  # fmt: skip
    """A program adds up the spans of `PAIRS` pairs, always in the same order."""
    follow(OVERLAP)
    pair = tl.program_id(0) * PAIRS + tl.arange(0, PAIRS)
    aa = tl.zeros((64, PAIRS), tl.float32)
    ab, bb = aa, aa
    for start in range(0, SPANS, 64):
        span = start + tl.arange(0, 64)[:, None]
        shares, live = sums + span * 3 * pairs + pair[None, :], (span < SPANS) & (pair < pairs)
        aa += tl.load(shares, live, other=0.0)
        ab += tl.load(shares + pairs, live, other=0.0)
        bb += tl.load(shares + 2 * pairs, live, other=0.0)
    if COSINE:
        lengths = tl.sqrt_rn(higher(tl.sum(aa, 0), EPSILON))
        result = tl.sum(ab, 0) / lengths / tl.sqrt_rn(higher(tl.sum(bb, 0), EPSILON))
    else:
        result = tl.sum(aa - 2 * ab + bb, 0)
    tl.store(out + pair, FACTOR * result, pair < pairs)


class Metric(CheckedStep):
    """(prototypes [C, …], queries [P, …]), each of `length` values → [P, C] in float32: `factor`
    times their cosines, or else times their squared distances."""

    def __init__(
        self, length: int, cosine: bool, factor: float, device: torch.device, dtype: torch.dtype
    ) -> None:
        self.dtype = dtype
        self.length, self.cosine, self.factor = length, cosine, factor
        self.jobs, self.constants = [], (length, cosine, factor)
        self.spans = cdiv(length, SPAN.value)
        self.multiply = Launcher(products_kernel, device)
        self.finish = Launcher(metric_kernel, device)

    def __call__(self, weights: Weights, *inputs: Any) -> Tensor:
        prototypes, queries = aligned(inputs[0], self.dtype), aligned(inputs[1], self.dtype)
        P, C = queries.shape[0], prototypes.shape[0]
        sums = queries.new_empty((self.spans, 3, P, C), dtype=torch.float32)
        tiles = cdiv(P, SIDE.value) * cdiv(C, SIDE.value)
        self.multiply(tiles * self.spans, prototypes, queries, sums, P, C, self.length)
        out = sums.new_empty((P, C))
        constants = self.spans, self.cosine, self.factor
        self.finish(cdiv(P * C, PAIRS.value), sums, out, P * C, *constants)
        return out

    def sample(self, draw: Callable[..., Tensor]) -> tuple[Any, ...]:
        """The maps differ in their means, so that no two pairs have the same result."""
        return tuple(draw(count, self.length) - draw(count, 1) for count in (3, 17))

    def formula(self, weights: Weights, *inputs: Any) -> Tensor:
        a, b = inputs[0].flatten(1), inputs[1].flatten(1)[:, None]
        metric = F.cosine_similarity(a, b, dim=-1) if self.cosine else (a - b).square().sum(-1)
        return self.factor * metric


@triton.jit(do_not_specialize=["count"])
def directions_kernel(
    rows, out, count,
    CHANNELS: tl.constexpr, BLOCK: tl.constexpr, ROWS: tl.constexpr, OVERLAP: tl.constexpr,
):  # fmt: skip
    """A program owns `ROWS` whole rows."""
    follow(OVERLAP)
    row = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)[:, None]
    channels = tl.arange(0, BLOCK)[None, :]
    offsets, live = row * CHANNELS + channels, (row < count) & (channels < CHANNELS)
    tile = tl.load(rows + offsets, live, other=0.0).to(tl.float32)
    lengths = higher(tl.sqrt_rn(tl.sum(tile * tile, 1)), EPSILON)
    tl.store(out + offsets, tile / lengths[:, None], live)


class Directions(CheckedStep):
    """Rows […, channels] → each divided by its length, in the same type."""

    def __init__(self, channels: int, device: torch.device, dtype: torch.dtype) -> None:
        self.dtype = dtype
        block = triton.next_power_of_2(channels)
        self.channels, self.rows = channels, max(1, TILE // block)
        self.jobs, self.constants = [], (channels, block, self.rows)
        self.launch = Launcher(directions_kernel, device)

    def __call__(self, weights: Weights, *inputs: Any) -> Tensor:
        rows = aligned(inputs[0], self.dtype)
        out, count = torch.empty_like(rows), rows.numel() // self.channels
        self.launch(cdiv(count, self.rows), rows, out, count, *self.constants)
        return out

    def sample(self, draw: Callable[..., Tensor]) -> tuple[Any, ...]:
        return (draw(self.rows + 3, self.channels),)

    def formula(self, weights: Weights, *inputs: Any) -> Tensor:
        return F.normalize(inputs[0], dim=-1)
