"""TOMM's forward pass (Eq. 6): flash attention, with the mean over shots kept in registers.

The positions of all of an episode's queries form one axis of rows, so only its last tile is padded.
"""

# mypy: allow-untyped-defs

import math
from dataclasses import dataclass

import torch
import triton
import triton.language as tl
from torch import Tensor

from .launch import Plan, block, launch, plan_for
from .tiles import dot, inner, load, locate, steps, store


@dataclass(frozen=True)
class Attention:
    """What the attention kernels are compiled for; `A` in their code."""

    area: int  # positions of a query
    n: int  # positions of a support
    d: int  # channels of queries and keys
    c: int  # channels of values
    joint: bool  # one softmax for each class
    negate: bool  # the scale's sign goes to the scores, so that the highest is the highest logit
    tf32: bool
    block_rows: int
    block_keys: int
    block_d: int
    block_c: int


def attention_for(
    query: Tensor, value: Tensor, ways: int, joint: bool, scale: float, plan: Plan
) -> Attention:
    h, w, d = query.shape[-3:]
    supports, n, c = value.shape[-3:]
    joint = joint or supports == ways  # the same at one shot, where it saves an accumulator
    config = plan.config
    blocks = config.rows, config.keys, block(d, config.width), block(c, config.width)
    return Attention(h * w, n, d, c, joint, scale < 0, plan.tf32, *blocks)


def softmax_rate(scale: float) -> float:
    """Weights are exp2((score - highest) * rate). Never 0, as padded keys score -inf."""
    return max(abs(scale) * math.log2(math.e), 1e-30)


@triton.jit
def class_softmaxes(offsets, t, A: tl.constexpr):
    """Class t's first support, its number of softmaxes, and the number of keys in each.

    A class's supports are adjacent, so a joint softmax is one over a longer run of keys.
    """
    first = tl.load(offsets + t)
    shots = tl.load(offsets + t + 1) - first
    if A.joint:
        return first, tl.full((), 1, tl.int32), shots * A.n
    else:
        return first, shots, tl.full((), A.n, tl.int32)


@triton.jit
def score(a, a_live, b, b_live, A: tl.constexpr):
    """Unscaled logits of queries `a` on keys `b`, or of keys `a` for queries `b`: [a, b]."""
    scores = tl.full((a.shape[0], b.shape[0]), 0.0, tl.float32)
    scores = inner(a, a_live, b, b_live, scores, A.d, A.block_d, A.tf32)
    if A.negate:
        scores = -scores
    return scores


@triton.jit
def attend(queries, live, supports, channel, rate, stats, R, A: tl.constexpr):
    """The prototypes of a tile of query rows, for block_c channels from `channel`.

    `supports` is key, value and what `class_softmaxes` gives, with `first` counted from the start
    of `key`. `stats` is None, or points at these rows in [supports, 2, R], where each softmax
    leaves its highest score and the inverse of its sum.
    """
    key, value, first, softmaxes, length = supports
    mean = tl.full((A.block_rows, A.block_c), 0.0, tl.float32)
    for i in steps(0, softmaxes, 1):
        s = first + i
        highest = tl.full((A.block_rows,), -float("inf"), tl.float32)
        total = tl.full((A.block_rows,), 0.0, tl.float32)
        aligned = tl.full((A.block_rows, A.block_c), 0.0, tl.float32)
        for start in steps(0, length, A.block_keys):
            j = start + tl.arange(0, A.block_keys)
            keys, keys_live = s * A.n + j, j < length
            scores = score(queries, live, key + keys * A.d, keys_live, A)  # [rows, keys]
            scores = tl.where(keys_live[None, :], scores, -float("inf"))
            before = highest
            highest = tl.maximum(before, tl.max(scores, 1))
            # Subtracting before scaling is exact, however large the logits are.
            weights = tl.exp2((scores - highest[:, None]) * rate)
            decay = tl.exp2((before - highest) * rate)
            total = total * decay + tl.sum(weights, 1)
            values = load(value + keys * A.c, keys_live, channel, A.c, A.block_c)
            aligned = dot(weights.to(values.dtype), values, aligned * decay[:, None], A.tf32)
        inverse = 1 / tl.where(length > 0, total, 1.0)  # bad labels may leave a class empty
        mean += aligned * (inverse / softmaxes)[:, None]
        if stats is not None:
            writer = live & (channel == 0) & (length > 0)
            tl.store(stats + s * 2 * R, highest, writer)
            tl.store(stats + (s * 2 + 1) * R, inverse, writer)
    return mean


@triton.jit
def class_tile(index, P, C, A: tl.constexpr):
    """Episode, class and first row of the index-th tile. Neighbours share their keys."""
    tiles = tl.cdiv(P.to(tl.int64) * A.area, A.block_rows)
    return index // tiles // C, index // tiles % C, index % tiles * A.block_rows


@triton.jit(do_not_specialize=["P", "C", "S"])
def tomm_fwd_kernel(query, key, value, offsets, out, stats, P, C, S, rate, A: tl.constexpr):
    """A program owns a tile of rows, one class and a block of value channels."""
    blocks: tl.constexpr = (A.c + A.block_c - 1) // A.block_c
    channel = tl.program_id(0) % blocks * A.block_c
    b, t, start = class_tile(tl.program_id(0) // blocks, P, C, A)
    R = P.to(tl.int64) * A.area
    row = start + tl.arange(0, A.block_rows)
    first, softmaxes, length = class_softmaxes(offsets, t, A)
    queries, live = query + (b * R + row) * A.d, row < R
    supports = key, value, b * S + first, softmaxes, length
    mean = attend(queries, live, supports, channel, rate, stats + row, R, A)
    p, position = locate(start, A.block_rows, A.area)
    store(out + (((b * P + p) * C + t) * A.area + position) * A.c, live, channel, A.c, mean)


def tomm_forward(
    query: Tensor, key: Tensor, value: Tensor, offsets: Tensor, joint: bool, scale: float
) -> tuple[Tensor, Tensor]:
    B, P, h, w, _ = query.shape
    S, C = key.shape[1], len(offsets) - 1
    plan = plan_for("tomm_fwd", query)
    A = attention_for(query, value, C, joint, scale, plan)
    out = query.new_empty(B, P, C, h, w, A.c)
    # Zeros, because a joint softmax fills only the slot of its class's first support.
    stats = query.new_zeros(B, S, 2, P * A.area, dtype=torch.float32)
    programs = B * C * triton.cdiv(P * A.area, A.block_rows) * triton.cdiv(A.c, A.block_c)
    args = query, key, value, offsets, out, stats, P, C, S, softmax_rate(scale), A
    launch(tomm_fwd_kernel, programs, plan.config, *args)
    return out, stats
