"""TOMM's backward pass. Both kernels make the attention weights again from the saved statistics.

With weights W and dW = dropout(grad·valueᵀ), the logits' gradient is W ⊙ (dW - delta), where delta
is the sum of W ⊙ dW over a softmax's keys. For wide maps the scores and grad·valueᵀ are stored.
"""

# mypy: allow-untyped-defs

from collections.abc import Callable

import triton
import triton.language as tl
from torch import Tensor

from toan_kernels.inputs import Attention

from .launch import cdiv
from .tiles import class_start, dot, load, steps, store
from .tomm_call import Call, Operands, Products, Window
from .tomm_tiles import (
    COUNTS,
    class_of,
    class_rows,
    class_softmaxes,
    class_tile,
    drop,
    key_tile,
    products,
    query_rows,
    score,
    shots_present,
    window_rows,
)


@triton.jit
def weight_gradient(
    X, stored, rows, grads, keys, keys_live, KEYS_FIRST: tl.constexpr, A: tl.constexpr
):
    tile = products(stored, rows, grads, X.value, keys, keys_live, A.c, A.block_c, KEYS_FIRST, A)
    return drop(X, tile, rows, keys, KEYS_FIRST)


@triton.jit
def row_weights(X, rows, keys, keys_live, highest, inverse, A: tl.constexpr):
    """W: [rows, keys]."""
    scores = tl.where(keys_live[None, :], score(X, rows, keys, keys_live, False, A), -float("inf"))
    return tl.exp2((scores - highest[:, None]) * X.rate) * inverse[:, None]


@triton.jit(do_not_specialize=COUNTS)
def tomm_bwd_query_kernel(
    P, C, S, low, size, X, grad, stored, stats, deltas, out, dquery, scale,
    WHOLE: tl.constexpr, A: tl.constexpr,
):  # fmt: skip
    """A program owns a tile of rows and a block of query channels. It also writes delta.

    `out` is None, or prototypes that are each one softmax's result.
    """
    channel = tl.program_id(0) % A.d_blocks * A.block_d
    rows, _ = class_tile(tl.program_id(0) // A.d_blocks, P, 1, low, size, A)

    # Large scores may round otherwise here than they did going forward, and a row of the logits'
    # gradient sums to 0 only if delta comes from the same weights. Only full float32 can tell.
    exact: tl.constexpr = X.query.dtype.element_ty == tl.float32 and A.products != "tf32"

    acc = tl.full((A.block_rows, A.block_d), 0.0, tl.float32)
    for t in steps(0, C, 1):
        first, softmaxes, length = class_softmaxes(X, t, A)
        shots = shots_present(X, rows.b * S + first, softmaxes, A)
        grads = class_rows(grad, rows, t, C, WHOLE, A)
        for i in steps(0, softmaxes, 1):
            s, saved = rows.b * S + first + i, rows.live & (length > 0)
            highest = tl.load(stats + s * 2 * rows.R + rows.row, saved, other=0.0)
            inverse = tl.load(stats + (s * 2 + 1) * rows.R + rows.row, saved, other=0.0)

            if out is not None:
                results = load(class_rows(out, rows, t, C, True, A), rows.live, 0, A.c, A.block_c)
                delta = tl.sum(
                    results.to(tl.float32) * load(grads, rows.live, 0, A.c, A.block_c), 1
                )
            else:
                delta = tl.full((A.block_rows,), 0.0, tl.float32)
                total = delta
                for start in steps(0, length, A.block_keys):
                    keys, live = key_tile(X, s, start, length, A)
                    weights = row_weights(X, rows, keys, live, highest, inverse, A)
                    dweights = weight_gradient(X, stored, rows, grads, keys, live, False, A)
                    delta += tl.sum(weights * dweights, 1)
                    total += tl.sum(weights, 1)
                if exact:
                    delta /= tl.where(total == 0, 1.0, total)
            tl.store(deltas + s * size + rows.local, delta, saved & (channel == 0))

            for start in steps(0, length, A.block_keys):
                keys, live = key_tile(X, s, start, length, A)
                weights = row_weights(X, rows, keys, live, highest, inverse / shots, A)
                dweights = weight_gradient(X, stored, rows, grads, keys, live, False, A)
                tile = load(X.key + keys * A.d, live, channel, A.d, A.block_d)
                dscores = (weights * (dweights - delta[:, None])).to(tile.dtype)
                acc = dot(dscores, tile, acc, A.products)
    store(query_rows(dquery, rows, A.d), rows.live, channel, A.d, acc * scale)


@triton.jit
def add_share(sums, owned, started, block, WIDTH: tl.constexpr, BLOCK: tl.constexpr, tile):
    """Add to a block of partial sums, which an earlier window may have `started`."""
    tile += load(sums, owned & started, block * BLOCK, WIDTH, BLOCK)
    store(sums, owned, block * BLOCK, WIDTH, tile)


@triton.jit(do_not_specialize=[*COUNTS, "splits"])
def tomm_bwd_key_kernel(
    P, C, S, low, size, X, grad, stored, stats, deltas, dkey, dvalue, splits, scale,
    WHOLE: tl.constexpr, A: tl.constexpr,
):  # fmt: skip
    """A program owns a tile of one support's keys, a block of channels and a share of the rows.

    dkey and dvalue are partial sums: [B, S, splits, m, channels]. Tiles are made as [keys, rows]
    and never transposed, which Triton 3.4 to 3.7.0 miscompiles on Hopper.
    """
    blocks: tl.constexpr = max(A.d_blocks, A.c_blocks)
    key_tiles: tl.constexpr = (A.m + A.block_keys - 1) // A.block_keys
    block = tl.program_id(0) % blocks
    first_key = tl.program_id(0) // blocks % key_tiles * A.block_keys
    partial = (tl.program_id(0) // blocks // key_tiles).to(tl.int64)
    support, split = partial // splits, partial % splits
    b, s = support // S, (support % S).to(tl.int32)
    # Where keys and values differ in width, the last programs repeat a block of the narrower.
    key_channel = tl.minimum(block, A.d_blocks - 1) * A.block_d if A.d_blocks > 1 else 0
    value_channel = tl.minimum(block, A.c_blocks - 1) * A.block_c if A.c_blocks > 1 else 0

    t = class_of(X, C, s)
    first, softmaxes, _ = class_softmaxes(X, t, A)
    in_class = (first <= s) & (s < class_start(X.offsets, X.shots, t + 1))  # unless labels are bad
    slot = b * S + first if A.joint else support
    keys, live = key_tile(X, support, first_key, A.m, A)

    dkeys = tl.full((A.block_keys, A.block_d), 0.0, tl.float32)
    dvalues = tl.full((A.block_keys, A.block_c), 0.0, tl.float32)
    # Where the loop might not run at all, ptxas waits after every wgmma in it.
    tl.assume(split * A.block_rows < size)
    for start in steps(split * A.block_rows, size, splits * A.block_rows):
        rows = window_rows(b, start, P, low, size, A)
        grads, saved = class_rows(grad, rows, t, C, WHOLE, A), rows.live & in_class
        highest = tl.load(stats + slot * 2 * rows.R + rows.row, saved, other=0.0)[None, :]
        inverse = tl.load(stats + (slot * 2 + 1) * rows.R + rows.row, saved, other=0.0)[None, :]
        delta = tl.load(deltas + slot * size + rows.local, saved, other=0.0)[None, :]

        # A key that takes no part may overflow here, but only into its own row of the sums.
        weights = tl.exp2((score(X, rows, keys, live, True, A) - highest) * X.rate) * inverse
        grad_tile = load(grads, rows.live, value_channel, A.c, A.block_c)
        kept = drop(X, weights, rows, keys, True).to(grad_tile.dtype)
        dvalues = dot(kept, grad_tile, dvalues, A.products)
        dweights = weight_gradient(X, stored, rows, grads, keys, live, True, A)
        tile = load(query_rows(X.query, rows, A.d), rows.live, key_channel, A.d, A.block_d)
        dkeys = dot((weights * (dweights - delta)).to(tile.dtype), tile, dkeys, A.products)

    share = 1 / shots_present(X, b * S + first, softmaxes, A).to(tl.float32)
    j = first_key + tl.arange(0, A.block_keys)
    sums, owned, live = partial * A.m + j, j < A.m, (live & in_class)[:, None]
    dkeys = tl.where(live, dkeys * (share * scale), 0.0)
    add_share(dkey + sums * A.d, owned, low > 0, block, A.d, A.block_d, dkeys)
    dvalues = tl.where(live, dvalues * share, 0.0)
    add_share(dvalue + sums * A.c, owned, low > 0, block, A.c, A.block_c, dvalues)


class BackwardPass:
    """The gradients of query, key and value, in `at_least` windows.

    The prototypes' gradient is `whole`, or else made a window at a time.
    """

    def __init__(self, call: Call, like: Tensor, whole: bool, at_least: int = 1) -> None:
        self.call, self.whole = call, whole
        (query_tiling, Q), (key_tiling, K) = map(call.tiling, ("tomm_bwd_query", "tomm_bwd_key"))
        self.Q, self.K, blocks = Q, K, max(K.d_blocks, K.c_blocks)
        wide = max(blocks, Q.d_blocks, Q.c_blocks) > 1
        self.windows = call.windows(key_tiling, 2 if wide else 0, at_least)
        # Delta is grad·out where a prototype is one softmax's result. But stored products are less
        # to read, and full float32 needs the kernel's own weights.
        self.reads_out = whole and Q.joint and not wide and call.precision != "float32"

        owners = call.B * call.S * cdiv(call.m, K.block_keys) * blocks
        shortest = self.windows[0].size
        self.splits = key_tiling.splits(owners, cdiv(shortest, K.block_rows))
        self.steps = []
        for window in self.windows:
            programs = call.B * cdiv(window.size, Q.block_rows) * Q.d_blocks
            to_query = query_tiling.launch(tomm_bwd_query_kernel, programs, like)
            to_keys = key_tiling.launch(tomm_bwd_key_kernel, owners * self.splits, like)
            makers = None
            if wide:
                makers = Products(call, window, like), Products(call, window, like, whole)
            self.steps.append((to_query, to_keys, makers))

    def __call__(
        self,
        x: Attention,
        stats: Tensor,
        out: Tensor | None,
        grad: Tensor | Callable[[Window, Operands], Tensor],
    ) -> tuple[Tensor, Tensor, Tensor]:
        call, shares = self.call, (self.call.B, self.call.S, self.splits, self.call.m)
        dquery = x.query.new_empty(x.query.shape)
        dkey, dvalue = stats.new_empty((*shares, call.d)), stats.new_empty((*shares, call.c))
        for window, (to_query, to_keys, makers) in zip(self.windows, self.steps, strict=True):
            X = call.operands(x, None if makers is None else makers[0](x))
            grads = grad if isinstance(grad, Tensor) else grad(window, X)
            stored = None if makers is None else makers[1](x, grads)
            deltas = stats.new_empty((call.B, call.S, window.size))
            both = *call.counts(window), X, grads, stored, stats, deltas
            to_query(*both, out, dquery, call.scale, self.whole, self.Q)
            to_keys(*both, dkey, dvalue, self.splits, call.scale, self.whole, self.K)
            del X, grads, stored, both  # the next window's take their place
        return dquery, dkey.sum(2).to(x.key.dtype), dvalue.sum(2).to(x.key.dtype)
