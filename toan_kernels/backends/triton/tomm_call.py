"""What the host does for every pass of attention: sizes, operands, scratch and launches.

The positions of all of an episode's queries form one axis of *rows*, so only its last tile is
padded. A program's sums cover one block of channels. Where a map has several blocks, each would
need all the logits, so those are made once and *stored*. A pass that needs such scratch takes the
rows a *window* at a time: scratch then grows with the number of SMs, and not with the episode.
"""

import functools
import math
from dataclasses import dataclass
from itertools import pairwise
from typing import Any, NamedTuple

import torch
import triton.language as tl
from torch import Tensor

from toan_kernels.inputs import Attention

from .launch import MAX_ROWS, Launch, Tiling, block, cdiv, matmul_precision, tiling_for
from .tomm_tiles import tomm_products_kernel

# Bytes for each SM. With 6,400 keys of 384 channels, a window then has about two programs for each.
STORED_BYTES = 2 << 20


class Operands(NamedTuple):
    """What every attention kernel reads; `X` in their code."""

    query: Tensor
    key: Tensor
    value: Tensor
    offsets: Tensor | None
    key_mask: Tensor | None
    seed: Tensor | None
    scores: Tensor | None  # a window's, if stored
    shots: int
    rate: float  # weights are exp2((score - highest) * rate)
    threshold: float  # dropout's, of 2^24. As an integer, Triton would specialise on it
    boost: float  # of the weights that dropout keeps


@dataclass(frozen=True, eq=False)
class TommSizes:
    """What the attention kernels are compiled for; `A` in their code."""

    n: int  # positions of a query
    m: int  # positions of a support
    d: int  # channels of queries and keys
    c: int  # channels of values
    joint: bool  # one softmax for each class
    negate: bool  # the scale's sign goes to the scores, so that the highest is the highest logit
    products: tl.constexpr
    block_rows: int
    block_keys: int
    block_d: int
    block_c: int
    d_blocks: int
    c_blocks: int


@functools.cache
def _sizes(
    tiling: Tiling, n: int, m: int, d: int, c: int, joint: bool, negate: bool, short: bool
) -> TommSizes:
    config = tiling.config
    keys = block(m, config.keys) if short else config.keys
    block_d, block_c = block(d, config.width), block(c, config.width)
    blocks = config.rows, keys, block_d, block_c, cdiv(d, block_d), cdiv(c, block_c)
    return TommSizes(n, m, d, c, joint, negate, tiling.products, *blocks)


class Window(NamedTuple):
    low: int
    size: int


class Call:
    """An attention's sizes and options, from which each of its passes is planned."""

    def __init__(self, x: Attention) -> None:
        self.B, self.P, self.n, self.d = x.query.shape
        _, self.S, self.m, self.c = x.value.shape
        self.C, self.R = x.ways, self.P * self.n
        self.device, self.precision = x.query.device, matmul_precision(x.query.dtype)
        self.joint = x.joint or self.S == self.C  # the same at one shot, where it saves registers
        self.shares_softmax = x.joint and self.S != self.C  # whether one spans several supports
        self.scale, p = x.scale, x.dropout_p
        rate = max(abs(x.scale) * math.log2(math.e), 1e-30)  # never 0: padded keys score -inf
        self.numbers = x.shots, rate, float(round(p * 2**24)), 1 / (1 - p)

    def tiling(self, kernel: str) -> tuple[Tiling, TommSizes]:
        tiling = tiling_for(kernel, self.device, self.precision, max(self.d, self.c))
        # The key kernel's warps share the keys, so it has no use for a shorter tile of them.
        return tiling, self.sizes(tiling, shorten=kernel != "tomm_bwd_key")

    def sizes(self, tiling: Tiling, shorten: bool = True) -> TommSizes:
        """With `shorten`, a tile of keys is no longer than a softmax needs."""
        short = shorten and not self.shares_softmax
        return _sizes(tiling, self.n, self.m, self.d, self.c, self.joint, self.scale < 0, short)

    def operands(self, x: Attention, scores: Tensor | None = None) -> Operands:
        return Operands(*x[:6], scores, *self.numbers)

    def windows(self, tiling: Tiling, stored: int, at_least: int = 1) -> list[Window]:
        """Windows of about one size, for a pass that stores so many products of a row and a key."""
        needed = cdiv(4 * stored * self.B * self.S * self.m * self.R, STORED_BYTES * tiling.sms)
        count = max(1, min(max(needed, at_least), self.R // MAX_ROWS))
        ends = [self.R * i // count for i in range(count + 1)]
        return [Window(low, high - low) for low, high in pairwise(ends)]

    def counts(self, window: Window) -> tuple[int, ...]:
        """Every attention kernel's first arguments."""
        return self.P, self.C, self.S, *window

    def class_programs(self, window: Window, A: TommSizes) -> int:
        """One for each tile of rows, class and block of value channels."""
        return self.B * self.C * cdiv(window.size, A.block_rows) * A.c_blocks


class Products:
    """Stores a window's unscaled logits, or grad·valueᵀ. `whole` is as in `class_rows`."""

    def __init__(self, call: Call, window: Window, like: Tensor, whole: bool = True) -> None:
        tiling, self.A = call.tiling("tomm_products")
        pitch = cdiv(window.size, MAX_ROWS) * MAX_ROWS
        self.call, self.counts, self.whole = call, call.counts(window), whole
        self.shape = call.B, call.S, call.m, pitch
        programs = call.B * call.S * cdiv(call.m, self.A.block_keys) * (pitch // self.A.block_rows)
        self.launch = tiling.launch(tomm_products_kernel, programs, like)

    def __call__(self, x: Attention, grad: Tensor | None = None) -> Tensor:
        out = x.query.new_empty(self.shape, dtype=torch.float32)
        self.launch(*self.counts, self.call.operands(x), grad, out, self.whole, self.A)
        return out


class ForwardPass:
    """By a kernel that takes `class_programs`, and whose last arguments are statistics and `A`."""

    def __init__(self, call: Call, name: str, kernel: Any, like: Tensor) -> None:
        tiling, self.A = call.tiling(name)
        self.call, stored = call, self.A.c_blocks > 1
        self.windows: list[tuple[tuple[int, ...], Launch, Products | None]] = [
            (
                call.counts(window),
                tiling.launch(kernel, call.class_programs(window, self.A), like),
                Products(call, window, like) if stored else None,
            )
            for window in call.windows(tiling, 1 if stored else 0)
        ]

    def __call__(self, x: Attention, *args: Any) -> Tensor:
        """Returns the statistics."""
        call = self.call
        # A shared softmax fills only the slot of its first support.
        new = x.query.new_zeros if call.shares_softmax else x.query.new_empty
        stats = new((call.B, call.S, 2, call.R), dtype=torch.float32)
        for counts, launch, products in self.windows:
            X = Operands(*x[:6], None if products is None else products(x), *call.numbers)
            launch(*counts, X, *args, stats, self.A)
            del X  # the next window's scores take its place
        return stats
