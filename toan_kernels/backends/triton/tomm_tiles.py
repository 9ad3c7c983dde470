"""Tiles of attention (Eq. 6): scores, masks, dropout, and the prototypes of a tile of rows.

`X` and `A` are tomm_call's Operands and TommSizes. Keys are counted through all episodes.
"""

# mypy: allow-untyped-defs

from typing import Any, NamedTuple

import triton
import triton.language as tl

from .launch import MAX_ROWS
from .tiles import class_start, dot, inner, load, locate, steps

PITCH = tl.constexpr(MAX_ROWS)  # stored products are padded to it, so their rows need no mask
# Every attention kernel's first arguments. `low` and `size` are its window's.
COUNTS = ["P", "C", "S", "low", "size"]


class Rows(NamedTuple):
    """A tile of an episode's rows."""

    b: Any  # the episode
    R: Any  # its number of rows
    size: Any  # the window's
    local: Any  # each row's place: in the window, in the episode, in its query
    row: Any
    position: Any
    p: Any  # each row's query, counted through all episodes
    live: Any


@triton.jit
def window_rows(b, start, P, low, size, A: tl.constexpr):
    """The tile that begins `start` rows into a window."""
    b, start = b.to(tl.int64), start.to(tl.int64)
    local = start + tl.arange(0, A.block_rows)
    p, position = locate(low + start, A.block_rows, A.n)
    return Rows(
        b, P.to(tl.int64) * A.n, size, local, low + local, position, b * P + p, local < size
    )


@triton.jit
def class_tile(index, P, C, low, size, A: tl.constexpr):
    """Rows and class of the index-th tile. Neighbours share their keys."""
    tiles = tl.cdiv(size, A.block_rows).to(tl.int64)
    rows = window_rows(index // tiles // C, index % tiles * A.block_rows, P, low, size, A)
    return rows, index // tiles % C


@triton.jit
def query_rows(tensor, rows, WIDTH: tl.constexpr):
    """These rows in a tensor that is laid out as the queries."""
    return tensor + (rows.b * rows.R + rows.row) * WIDTH


@triton.jit
def class_rows(tensor, rows, t, C, WHOLE: tl.constexpr, A: tl.constexpr):
    """These rows for class t: in a WHOLE [B, P, C, n, c], or in a window's [B, C, rows, c]."""
    if WHOLE:
        return tensor + ((rows.p * C + t) * A.n + rows.position) * A.c
    else:
        return tensor + ((rows.b * C + t) * rows.size + rows.local) * A.c


@triton.jit
def class_softmaxes(X, t, A: tl.constexpr):
    """Class t's first support, its number of softmaxes, and the number of keys in each.

    A class's supports are adjacent, so a joint softmax is one over a longer run of keys.
    """
    first = class_start(X.offsets, X.shots, t)
    shots = class_start(X.offsets, X.shots, t + 1) - first
    if A.joint:
        return first, tl.full((), 1, tl.int32), shots * A.m
    else:
        return first, shots, tl.full((), A.m, tl.int32)


@triton.jit
def shots_present(X, support, softmaxes, A: tl.constexpr):
    """What the mean over a class's softmaxes divides by, at least 1. The class begins at `support`.

    A wholly masked shot counts as absent.
    """
    count = softmaxes
    if X.key_mask is not None and not A.joint:
        for i in steps(0, softmaxes, 1):
            keys_left = tl.full((), 0, tl.int32)
            for start in range(0, A.m, 512):
                j = start + tl.arange(0, 512)
                mask = tl.load(X.key_mask + (support + i) * A.m + j, j < A.m, other=0)
                keys_left += tl.sum(mask.to(tl.int32))
            count -= (keys_left == 0).to(tl.int32)
    return tl.maximum(count, 1)


@triton.jit
def class_of(X, C, s):
    """The last class that starts at or before support s; 0 if there is none."""
    t = tl.full((), 0, tl.int32)
    if X.offsets is None:
        t += s // X.shots
    else:
        for start in steps(1, C, 128):
            classes = start + tl.arange(0, 128)
            t += tl.sum((tl.load(X.offsets + classes, classes < C, other=s + 1) <= s).to(tl.int32))
    return t


@triton.jit
def key_tile(X, support, start, length, A: tl.constexpr):
    """The keys from `start` of a run that begins at `support`, and which of them take part."""
    j = start + tl.arange(0, A.block_keys)
    keys, live = support * A.m + j, j < length
    if X.key_mask is not None:
        live &= tl.load(X.key_mask + keys, live, other=0) != 0
    return keys, live


@triton.jit
def pair(of_rows, of_keys, KEYS_FIRST: tl.constexpr):
    """Two vectors along the sides of a tile: [rows, keys], or [keys, rows]."""
    if KEYS_FIRST:
        return of_rows[None, :], of_keys[:, None]
    else:
        return of_rows[:, None], of_keys[None, :]


@triton.jit
def stored_tile(stored, rows, keys, keys_live, KEYS_FIRST: tl.constexpr):
    """Addresses and mask in [keys, padded rows]. Rows come last, so that any tile is aligned."""
    local, keys = pair(rows.local, keys, KEYS_FIRST)
    _, mask = pair(rows.live, keys_live, KEYS_FIRST)
    return stored + keys * ((rows.size + PITCH - 1) // PITCH * PITCH) + local, mask


@triton.jit
def products(
    stored, rows, left, supports, keys, keys_live,
    WIDTH: tl.constexpr, BLOCK: tl.constexpr, KEYS_FIRST: tl.constexpr, A: tl.constexpr,
):  # fmt: skip
    """Inner products of the rows at `left` with some keys or values, unless they are stored."""
    right = supports + keys * WIDTH
    if stored is not None:
        addresses, mask = stored_tile(stored, rows, keys, keys_live, KEYS_FIRST)
        return tl.load(addresses, mask, other=0.0)
    elif KEYS_FIRST:
        zeros = tl.full((A.block_keys, A.block_rows), 0.0, tl.float32)
        return inner(right, keys_live, left, rows.live, zeros, WIDTH, BLOCK, A.products)
    else:
        zeros = tl.full((A.block_rows, A.block_keys), 0.0, tl.float32)
        return inner(left, rows.live, right, keys_live, zeros, WIDTH, BLOCK, A.products)


@triton.jit(do_not_specialize=COUNTS)
def tomm_products_kernel(P, C, S, low, size, X, grad, out, WHOLE: tl.constexpr, A: tl.constexpr):
    """query·keyᵀ, or grad·valueᵀ. A program owns a tile of rows and of one support's keys."""
    key_tiles: tl.constexpr = (A.m + A.block_keys - 1) // A.block_keys
    tiles = tl.cdiv(size, PITCH) * (PITCH // A.block_rows)
    s, tile = tl.program_id(0) // key_tiles % S, tl.program_id(0) // key_tiles // S
    rows = window_rows(tile // tiles, tile % tiles * A.block_rows, P, low, size, A)
    start = tl.program_id(0) % key_tiles * A.block_keys
    keys, live = key_tile(X, rows.b * S + s, start, A.m, A)
    if grad is None:
        queries = query_rows(X.query, rows, A.d)
        result = products(None, rows, queries, X.key, keys, live, A.d, A.block_d, False, A)
    else:
        grads = class_rows(grad, rows, class_of(X, C, s), C, WHOLE, A)
        result = products(None, rows, grads, X.value, keys, live, A.c, A.block_c, False, A)
    addresses, mask = stored_tile(out, rows, keys, live, False)
    tl.store(addresses, result, mask)


@triton.jit
def score(X, rows, keys, keys_live, KEYS_FIRST: tl.constexpr, A: tl.constexpr):
    """Unscaled logits, with the scale's sign."""
    queries = query_rows(X.query, rows, A.d)
    scores = products(
        X.scores, rows, queries, X.key, keys, keys_live, A.d, A.block_d, KEYS_FIRST, A
    )
    if A.negate:
        scores = -scores
    return scores


@triton.jit
def mix(x):
    x = (x ^ (x >> 16)) * 0x21F0AAAD
    x = (x ^ (x >> 15)) * 0x735A2D97
    return x ^ (x >> 15)


@triton.jit
def drop(X, tile, rows, keys, KEYS_FIRST: tl.constexpr):
    """Dropout. It is a hash of the row and the key, so any kernel can draw any tile of it."""
    if X.seed is not None:
        row = mix((rows.row ^ tl.load(X.seed)).to(tl.uint32))
        column = mix((keys ^ tl.load(X.seed + 1)).to(tl.uint32))
        row, column = pair(row, column, KEYS_FIRST)
        kept = (mix(row ^ column) >> 8) >= tl.cast(X.threshold, tl.uint32)
        tile = tl.where(kept, tile * X.boost, 0.0)
    return tile


@triton.jit
def attend(X, rows, t, S, channel, stats, A: tl.constexpr):
    """Class t's prototypes for a tile of rows, and block_c channels from `channel`.

    Each softmax leaves its highest score and the inverse of its sum in `stats`, unless it is None.
    """
    first, softmaxes, length = class_softmaxes(X, t, A)
    shots = shots_present(X, rows.b * S + first, softmaxes, A)
    mean = tl.full((A.block_rows, A.block_c), 0.0, tl.float32)
    for i in steps(0, softmaxes, 1):
        s = rows.b * S + first + i
        highest = tl.full((A.block_rows,), -float("inf"), tl.float32)
        total = tl.full((A.block_rows,), 0.0, tl.float32)
        aligned = tl.full((A.block_rows, A.block_c), 0.0, tl.float32)
        for start in steps(0, length, A.block_keys):
            keys, live = key_tile(X, s, start, length, A)
            scores = tl.where(live[None, :], score(X, rows, keys, live, False, A), -float("inf"))
            before = highest
            highest = tl.maximum(before, tl.max(scores, 1))
            origin = finite(X, highest)
            # Subtracting before scaling is exact, however large the logits are.
            weights = tl.exp2((scores - origin[:, None]) * X.rate)
            decay = tl.exp2((before - origin) * X.rate)
            total = total * decay + tl.sum(weights, 1)
            values = load(X.value + keys * A.c, live, channel, A.c, A.block_c)
            weights = drop(X, weights, rows, keys, False).to(values.dtype)
            aligned = dot(weights, values, aligned * decay[:, None], A.products)
        inverse = 1 / tl.where(total == 0, 1.0, total)  # no key: masked, or left so by bad labels
        mean += aligned * (inverse / shots)[:, None]
        if stats is not None:
            writer = rows.live & (channel == 0) & (length > 0)
            tl.store(stats + s * 2 * rows.R + rows.row, finite(X, highest), writer)
            tl.store(stats + (s * 2 + 1) * rows.R + rows.row, inverse, writer)
    return mean


@triton.jit
def finite(X, highest):
    """Under a mask, all keys so far may have scored -inf, which can't be subtracted from them."""
    if X.key_mask is not None:
        highest = tl.where(highest == -float("inf"), 0.0, highest)
    return highest
