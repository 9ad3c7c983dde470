"""TOMM's backward pass. Both kernels make the attention weights again from the saved statistics.

With weights W and dW = grad·valueᵀ, the logits' gradient is W ⊙ (dW - delta), where delta is the
sum of W ⊙ dW over a softmax's keys.
"""

# mypy: allow-untyped-defs

import torch
import triton
import triton.language as tl
from torch import Tensor

from .launch import launch, plan_for
from .tiles import dot, inner, load, locate, steps, store
from .tomm_fwd import attention_for, class_softmaxes, class_tile, score, softmax_rate


@triton.jit
def weights_and_gradient(rows, softmax, start, A: tl.constexpr):
    """W and dW for the tile of a softmax's keys from `start`: [rows, keys]."""
    queries, grads, live = rows
    keys, values, length, highest, inverse, rate = softmax
    j = start + tl.arange(0, A.block_keys)
    scores = score(queries, live, keys + j.to(tl.int64) * A.d, j < length, A)
    scores = tl.where((j < length)[None, :], scores, -float("inf"))
    weights = tl.exp2((scores - highest[:, None]) * rate) * inverse[:, None]
    dweights = tl.full(scores.shape, 0.0, tl.float32)
    values += j.to(tl.int64) * A.c
    return weights, inner(grads, live, values, j < length, dweights, A.c, A.block_c, A.tf32)


@triton.jit(do_not_specialize=["P", "C", "S"])
def tomm_bwd_query_kernel(
    grad, query, key, value, offsets, out, stats, dquery, deltas,
    P, C, S, scale, rate, A: tl.constexpr,
):  # fmt: skip
    """A program owns a tile of rows and a block of query channels. It also writes delta."""
    blocks: tl.constexpr = (A.d + A.block_d - 1) // A.block_d
    channel = tl.program_id(0) % blocks * A.block_d
    b, _, start = class_tile(tl.program_id(0) // blocks, P, 1, A)
    R = P.to(tl.int64) * A.area
    row = start + tl.arange(0, A.block_rows)
    queries, live = query + (b * R + row) * A.d, row < R
    p, position = locate(start, A.block_rows, A.area)

    # Large scores may round otherwise here than they did going forward, and a row of the logits'
    # gradient sums to 0 only if delta comes from the same weights. Only full float32 can tell.
    exact: tl.constexpr = query.dtype.element_ty == tl.float32 and not A.tf32

    acc = tl.full((A.block_rows, A.block_d), 0.0, tl.float32)
    for t in steps(0, C, 1):
        first, softmaxes, length = class_softmaxes(offsets, t, A)
        prototypes = (((b * P + p) * C + t) * A.area + position) * A.c
        grads = grad + prototypes
        rows = queries, grads, live
        for i in steps(0, softmaxes, 1):
            s, saved = b * S + first + i, live & (length > 0)
            highest = tl.load(stats + s * 2 * R + row, saved, other=0.0)
            inverse = tl.load(stats + (s * 2 + 1) * R + row, saved, other=0.0)
            keys, values = key + s * A.n * A.d, value + s * A.n * A.c

            delta = tl.full((A.block_rows,), 0.0, tl.float32)
            if A.joint and not exact:  # the prototype is this softmax's result: delta is grad·out
                for c in range(0, A.c, A.block_c):
                    results = load(out + prototypes, live, c, A.c, A.block_c).to(tl.float32)
                    delta += tl.sum(results * load(grads, live, c, A.c, A.block_c), 1)
            else:  # no shot's result was kept, so delta takes a pass of its own
                total = delta
                softmax = keys, values, length, highest, inverse, rate
                for key_start in steps(0, length, A.block_keys):
                    weights, dweights = weights_and_gradient(rows, softmax, key_start, A)
                    delta += tl.sum(weights * dweights, 1)
                    total += tl.sum(weights, 1)
                if exact:
                    delta /= tl.where(saved, total, 1.0)
            tl.store(deltas + s * R + row, delta, saved & (channel == 0))

            softmax = keys, values, length, highest, inverse / softmaxes, rate  # the mean's share
            for key_start in steps(0, length, A.block_keys):
                weights, dweights = weights_and_gradient(rows, softmax, key_start, A)
                j = key_start + tl.arange(0, A.block_keys)
                tile = load(keys + j.to(tl.int64) * A.d, j < length, channel, A.d, A.block_d)
                acc = dot((weights * (dweights - delta[:, None])).to(tile.dtype), tile, acc, A.tf32)
    store(dquery + (b * R + row) * A.d, live, channel, A.d, acc * scale)


@triton.jit
def class_of(offsets, C, s):
    """The last class that starts at or before support s; 0 if there is none."""
    t = tl.full((), 0, tl.int32)
    for start in steps(1, C, 128):
        classes = start + tl.arange(0, 128)
        t += tl.sum((tl.load(offsets + classes, classes < C, other=s + 1) <= s).to(tl.int32))
    return t


@triton.jit(do_not_specialize=["P", "C", "S", "splits"])
def tomm_bwd_key_kernel(
    grad, query, key, value, offsets, stats, deltas, dkey, dvalue,
    P, C, S, splits, scale, rate, A: tl.constexpr,
):  # fmt: skip
    """A program owns a tile of one support's keys, a block of channels and a share of the rows.

    dkey and dvalue are partial sums: [B, S, splits, n, channels]. Tiles are made as [keys, rows]
    and never transposed, which Triton 3.4 to 3.7.0 miscompiles on Hopper.
    """
    blocks: tl.constexpr = max(
        (A.d + A.block_d - 1) // A.block_d, (A.c + A.block_c - 1) // A.block_c
    )
    key_tiles: tl.constexpr = (A.n + A.block_keys - 1) // A.block_keys
    block = tl.program_id(0) % blocks
    j = tl.program_id(0) // blocks % key_tiles * A.block_keys + tl.arange(0, A.block_keys)
    partial = (tl.program_id(0) // blocks // key_tiles).to(tl.int64)
    support, split = partial // splits, partial % splits
    b, s = support // S, (support % S).to(tl.int32)
    # Where keys and values differ in width, the last programs repeat a block of the narrower.
    key_channel = tl.minimum(block, (A.d - 1) // A.block_d) * A.block_d if A.d > A.block_d else 0
    value_channel = tl.minimum(block, (A.c - 1) // A.block_c) * A.block_c if A.c > A.block_c else 0

    t = class_of(offsets, C, s)
    first, softmaxes, _ = class_softmaxes(offsets, t, A)
    in_class = (first <= s) & (s < tl.load(offsets + t + 1))  # only bad labels make it false
    slot = b * S + first if A.joint else support
    R = P.to(tl.int64) * A.area
    keys, values = key + (support * A.n + j) * A.d, value + (support * A.n + j) * A.c
    keys_live = j < A.n

    dkeys = tl.full((A.block_keys, A.block_d), 0.0, tl.float32)
    dvalues = tl.full((A.block_keys, A.block_c), 0.0, tl.float32)
    # Where the loop might not run at all, ptxas waits after every wgmma in it.
    tl.assume(split * A.block_rows < R)
    for start in steps(split * A.block_rows, R, splits * A.block_rows):
        row = start + tl.arange(0, A.block_rows)
        p, position = locate(start, A.block_rows, A.area)
        queries, live = query + (b * R + row) * A.d, (row < R) & in_class
        grads = grad + (((b * P + p) * C + t) * A.area + position) * A.c
        highest = tl.load(stats + slot * 2 * R + row, live, other=0.0)[None, :]
        inverse = tl.load(stats + (slot * 2 + 1) * R + row, live, other=0.0)[None, :]
        delta = tl.load(deltas + slot * R + row, live, other=0.0)[None, :]

        # A padded key may overflow here, but only into its own row, which is never stored.
        weights = tl.exp2((score(keys, keys_live, queries, live, A) - highest) * rate) * inverse
        grad_tile = load(grads, live, value_channel, A.c, A.block_c)
        dvalues = dot(weights.to(grad_tile.dtype), grad_tile, dvalues, A.tf32)
        dweights = tl.full(weights.shape, 0.0, tl.float32)
        dweights = inner(values, keys_live, grads, live, dweights, A.c, A.block_c, A.tf32)
        query_tile = load(queries, live, key_channel, A.d, A.block_d)
        dkeys = dot((weights * (dweights - delta)).to(query_tile.dtype), query_tile, dkeys, A.tf32)

    share = 1 / tl.maximum(softmaxes, 1).to(tl.float32)
    sums = partial * A.n + j
    store(dkey + sums * A.d, keys_live, block * A.block_d, A.d, dkeys * (share * scale))
    store(dvalue + sums * A.c, keys_live, block * A.block_c, A.c, dvalues * share)


def tomm_backward(
    grad: Tensor,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    offsets: Tensor,
    out: Tensor,
    stats: Tensor,
    joint: bool,
    scale: float,
) -> tuple[Tensor, Tensor, Tensor]:
    B, P, C, h, w, c = out.shape
    _, S, n, d = key.shape
    rows, rate = P * h * w, softmax_rate(scale)
    inputs = grad, query, key, value, offsets

    plan = plan_for("tomm_bwd_query", query)
    A = attention_for(query, value, C, joint, scale, plan)
    dquery, deltas = torch.empty_like(query), stats.new_empty(B, S, rows)
    programs = B * triton.cdiv(rows, A.block_rows) * triton.cdiv(d, A.block_d)
    args = *inputs, out, stats, dquery, deltas, P, C, S, scale, rate, A
    launch(tomm_bwd_query_kernel, programs, plan.config, *args)

    plan = plan_for("tomm_bwd_key", query)
    A = attention_for(query, value, C, joint, scale, plan)
    blocks = max(triton.cdiv(d, A.block_d), triton.cdiv(c, A.block_c))
    owners = B * S * triton.cdiv(n, A.block_keys) * blocks
    splits = plan.splits(owners, triton.cdiv(rows, A.block_rows))
    dkey, dvalue = stats.new_empty(B, S, splits, n, d), stats.new_empty(B, S, splits, n, c)
    tensors = *inputs, stats, deltas, dkey, dvalue
    scalars = P, C, S, splits, scale, rate, A
    launch(tomm_bwd_key_kernel, owners * splits, plan.config, *tensors, *scalars)
    return dquery, dkey.sum(2).to(key.dtype), dvalue.sum(2).to(value.dtype)
