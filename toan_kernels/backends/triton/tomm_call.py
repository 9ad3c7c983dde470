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

from .launch import MAX_ROWS, Plan, block, cdiv, launch, matmul_precision, plan_for
from .tomm_tiles import tomm_products_kernel

# Bytes for each SM. With 6,400 keys of 384 channels, a window then has about two programs for each.
STORED_BYTES = 2 << 20


class Operands(NamedTuple):
    """What every attention kernel reads; `X` in their code."""

    query: Tensor
    key: Tensor
    value: Tensor
    offsets: Tensor
    key_mask: Tensor | None
    seed: Tensor | None
    scores: Tensor | None  # a window's, if stored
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
    plan: Plan, n: int, m: int, d: int, c: int, joint: bool, negate: bool, short: bool
) -> TommSizes:
    config = plan.config
    keys = block(m, config.keys) if short else config.keys
    block_d, block_c = block(d, config.width), block(c, config.width)
    blocks = config.rows, keys, block_d, block_c, cdiv(d, block_d), cdiv(c, block_c)
    return TommSizes(n, m, d, c, joint, negate, plan.products, *blocks)


class Window(NamedTuple):
    low: int
    size: int


class Call:
    """One forward or backward pass over `x`."""

    def __init__(self, x: Attention) -> None:
        self.x = x
        self.B, self.P, self.n, self.d = x.query.shape
        _, self.S, self.m, self.c = x.value.shape
        self.C, self.R = x.offsets.shape[0] - 1, self.P * self.n
        self.precision = matmul_precision(x.query.dtype)
        self.shares_softmax = x.joint and self.S != self.C  # do several supports?

    def plan(self, kernel: str) -> tuple[Plan, TommSizes]:
        plan = plan_for(kernel, self.x.query.device, self.precision, max(self.d, self.c))
        # The key kernel's warps share the keys, so it has no use for a shorter tile of them.
        return plan, self.sizes(plan, shorten=kernel != "tomm_bwd_key")

    def sizes(self, plan: Plan, shorten: bool = True) -> TommSizes:
        """With `shorten`, a tile of keys is no longer than a softmax needs."""
        joint = self.x.joint or self.S == self.C  # the same at one shot, where it saves registers
        short = shorten and not self.shares_softmax
        return _sizes(plan, self.n, self.m, self.d, self.c, joint, self.x.scale < 0, short)

    def operands(self, scores: Tensor | None = None) -> Operands:
        x, p = self.x, self.x.dropout_p
        rate = max(abs(x.scale) * math.log2(math.e), 1e-30)  # never 0: padded keys score -inf
        tensors = x.query, x.key, x.value, x.offsets, x.key_mask, x.seed if p else None, scores
        return Operands(*tensors, rate, float(round(p * 2**24)), 1 / (1 - p))

    def windows(self, plan: Plan, stored: int, at_least: int = 1) -> list[Window]:
        """Windows of about one size, for a pass that stores so many products of a row and a key."""
        needed = cdiv(4 * stored * self.B * self.S * self.m * self.R, STORED_BYTES * plan.sms)
        count = max(1, min(max(needed, at_least), self.R // MAX_ROWS))
        if count == 1:
            return [Window(0, self.R)]
        ends = [self.R * i // count for i in range(count + 1)]
        return [Window(low, high - low) for low, high in pairwise(ends)]

    def launch(self, kernel: Any, programs: int, plan: Plan, window: Window, *args: Any) -> None:
        launch(kernel, programs, plan, self.x.query, self.P, self.C, self.S, *window, *args)

    def products(self, window: Window, grad: Tensor | None = None, whole: bool = True) -> Tensor:
        """A window's unscaled logits, or grad·valueᵀ. `whole` is as in `class_rows`."""
        plan, A = self.plan("tomm_products")
        pitch = cdiv(window.size, MAX_ROWS) * MAX_ROWS
        out = self.x.query.new_empty((self.B, self.S, self.m, pitch), dtype=torch.float32)
        programs = self.B * self.S * cdiv(self.m, A.block_keys) * (pitch // A.block_rows)
        self.launch(
            tomm_products_kernel, programs, plan, window, self.operands(), grad, out, whole, A
        )
        return out

    def empty_stats(self) -> Tensor:
        # A shared softmax fills only the slot of its first support.
        new = self.x.query.new_zeros if self.shares_softmax else self.x.query.new_empty
        return new((self.B, self.S, 2, self.R), dtype=torch.float32)

    def class_programs(self, window: Window, A: TommSizes) -> int:
        """One for each tile of rows, class and block of value channels."""
        return self.B * self.C * cdiv(window.size, A.block_rows) * A.c_blocks

    def attend(self, kernel: Any, plan: Plan, A: TommSizes, *args: Any) -> None:
        """A forward pass, by a kernel that takes `class_programs`."""
        stored = A.c_blocks > 1
        for window in self.windows(plan, 1 if stored else 0):
            X = self.operands(self.products(window) if stored else None)
            self.launch(kernel, self.class_programs(window, A), plan, window, X, *args, A)
            del X  # the next window's scores take its place
