"""`nearest` by dot products, for a small k: the best keys stay in registers as products are made.

A tile's 64 columns are dealt into four *hands*, as the tensor cores deal a row of their result to
four threads. Each hand keeps its own k best, so the loop has no traffic between threads.

Within a hand, a score's *gap* is how many float32s it lies below the highest. A gap of 28 bits and
a place of 4 make one integer, so one minimum finds a score and its key, and no bit is lost. That
fails for a negative score, for one that is 2^32 times smaller than the highest, and next to an
infinity. These seldom win. Where one does, the program searches again in a slower way that is
always right.
"""

# mypy: allow-untyped-defs, disable-error-code="assignment, annotation-unchecked"

import triton
import triton.language as tl

from .nearest_tiles import INTERPRETED, LOWEST, class_keys, ordered, pack, unpack
from .tiles import steps

KEYS = tl.constexpr(64)  # in a tile
PLACES = tl.constexpr(16)  # in a hand
WIDEST_GAP = tl.constexpr(2**28 - 1)
INFINITY = tl.constexpr(0x7F800000)  # as bits


@triton.jit
def chunks(rows, live, D: tl.constexpr):
    """D channels as tiles of 64, 32 and 16, so that 96 channels don't cost as much as 128."""
    found = ()
    for start in tl.static_range(0, D - 63, 64):
        found += (tl.load(rows[:, None] + start + tl.arange(0, 64), live[:, None], other=0.0),)
    if D & 32:
        found += (tl.load(rows[:, None] + (D & -64) + tl.arange(0, 32), live[:, None], other=0.0),)
    if D & 16:
        found += (tl.load(rows[:, None] + (D & -32) + tl.arange(0, 16), live[:, None], other=0.0),)
    return found


@triton.jit
def load_operand(rows, live, N: tl.constexpr):
    """The chunks of each part, for one step of a product."""
    parts = ()
    for part in tl.static_range(tl.constexpr(N.parts)):
        parts += (chunks(rows + part * N.padded, live, N.width),)
    return parts


@triton.jit
def multiply(left, right, total):
    for i in tl.static_range(len(left)):
        total = tl.dot(left[i], tl.trans(right[i]), total)
    return total


@triton.jit
def add_products(total, left, right, SLOW: tl.constexpr):
    """total + left·rightᵀ, which float32 takes only in a `total` of zeros."""
    if len(left) == 1:
        return multiply(left[0], right[0], total)
    else:
        # Tensor cores truncate their sums, so the small terms of all chunks go first.
        small = multiply(left[1], right[0], multiply(left[0], right[1], total))
        if SLOW:  # an infinity has no low part, and the high parts alone tell its product
            small = tl.where(tl.abs(small) < float("inf"), small, 0.0)
        return multiply(left[0], right[0], small)


@triton.jit
def products(query, live, keys, inside, SLOW: tl.constexpr, N: tl.constexpr):
    """[rows, KEYS]. `query` is the operand if one step covers it, and else its rows' addresses."""
    zeros = tl.zeros((live.shape[0], KEYS), tl.float32)
    if N.width == N.padded:
        return add_products(zeros, query, load_operand(keys, inside, N), SLOW)
    else:
        total = zeros
        for start in range(0, N.padded, N.width):
            left = load_operand(query + start, live, N)
            right = load_operand(keys + start, inside, N)
            if N.parts == 1:
                total = add_products(total, left, right, SLOW)
            else:
                total += add_products(zeros, left, right, SLOW)
        return total


@triton.jit
def deal(tile):
    """[rows, 64] → [rows, 4, 16]. On the tensor cores' layout this moves nothing."""
    ROWS: tl.constexpr = tile.shape[0]
    return tile.reshape(ROWS, KEYS // 8, 4, 2).permute(0, 2, 1, 3).reshape(ROWS, 4, PLACES)


@triton.jit
def opaque(bits, N: tl.constexpr):
    """The same integers, at no cost. With several ranks, Triton 3.8 regroups the maxima and minima
    that it can see through, and then computes them twice."""
    if INTERPRETED or N.k == 1:
        return bits
    else:
        return tl.inline_asm_elementwise("mov.b32 $0, $1;", "=r,r", [bits], bits.dtype, True, 1)


@triton.jit
def insert(best, tags, score, tag, FIRST: tl.constexpr):
    """Into a descending list, at rank FIRST or later. Of equal scores the earlier stays ahead."""
    new_best, new_tags = (), ()
    for rank in tl.static_range(len(best)):
        kept, kept_tag = best[rank], tags[rank]
        if rank >= FIRST:
            kept_tag = tl.where(score > kept, tag, kept_tag)
            kept = tl.maximum(score, kept)
        if rank > FIRST:
            kept_tag = tl.where(score > best[rank - 1], tags[rank - 1], kept_tag)
            kept = tl.minimum(best[rank - 1], kept)
        new_best += (kept,)
        new_tags += (kept_tag,)
    return new_best, new_tags


@triton.jit
def step(
    best, tags, query, live, key, key_units, key_mask, start, length,
    SLOW: tl.constexpr, N: tl.constexpr,
):  # fmt: skip
    """Takes in one tile of keys. `length` is None for a whole tile."""
    STRIDE: tl.constexpr = N.parts * N.padded
    j = start + tl.arange(0, KEYS)
    inside = tl.full((KEYS,), True, tl.int1) if length is None else j < length
    present = inside
    if key_mask is not None:
        present = tl.load(key_mask + j, inside, other=0) != 0
    if key_units is not None:
        units = tl.load(key_units + j, inside, other=0.0)
    keys = key + tl.cast(start, tl.int64) * STRIDE + tl.arange(0, KEYS) * STRIDE
    scores = products(query, live, keys, inside, SLOW, N)
    if key_units is not None:
        scores *= units[None, :]
    bits = scores.to(tl.int32, bitcast=True)  # a GPU's arithmetic has one NaN, the highest int32
    bits = deal(tl.where(present[None, :], ordered(bits) if SLOW else bits, LOWEST))
    places = tl.arange(0, PLACES)[None, None, :]
    if SLOW:
        for rank in tl.static_range(tl.constexpr(N.k)):
            top = tl.max(bits, 2)
            place = tl.min(tl.where(bits == top[:, :, None], places, PLACES), 2)
            bits = tl.where(places == place[:, :, None], LOWEST, bits)
            best, tags = insert(best, tags, top, start + place, rank)
    else:
        top = opaque(tl.max(bits, 2), N)
        gaps = tl.minimum((top[:, :, None] - bits).to(tl.uint32), WIDEST_GAP)
        packed = gaps * PLACES + places.to(tl.uint32)
        found = opaque(tl.min(packed, 2), N)
        for rank in tl.static_range(tl.constexpr(N.k)):
            if rank > 0:
                # Those already found wrap around to the top, so this takes no comparison.
                found += 1
                found += opaque(tl.min(packed - found[:, :, None], 2), N)
            score = top - (found // PLACES).to(tl.int32) if rank > 0 else top
            best, tags = insert(best, tags, score, start + (found % PLACES).to(tl.int32), rank)
    return best, tags


@triton.jit
def merge(best, tags):
    """The best of a row's four hands: ordered scores and indices, [rows, k or a few more]."""
    K: tl.constexpr = len(best)
    finds = ()
    for rank in tl.static_range(K):
        start, place = tags[rank] & -KEYS, tags[rank] & (PLACES - 1)
        index = start + (place >> 1) * 8 + tl.arange(0, 4)[None, :] * 2 + (place & 1)
        finds += (pack(best[rank], index),)
    ranks = tl.arange(0, triton.next_power_of_2(K))[None, :]
    top = tl.max(finds[0], 1)[:, None]
    result = tl.broadcast(top, ranks)[0]
    for rank in tl.static_range(1, K):
        head = tl.full(finds[0].shape, -(2**63), tl.int64)
        for i in tl.static_range(rank, -1, -1):
            head = tl.where(finds[i] < top, finds[i], head)
        top = tl.max(head, 1)[:, None]
        result = tl.where(ranks == rank, top, result)
    return unpack(result)


@triton.jit
def search(query, live, key, key_units, key_mask, length, SLOW: tl.constexpr, N: tl.constexpr):
    # Each hand's k best, as lists of [rows, 4]. A tag is a tile's first key plus a place.
    best, tags = (), ()
    for _ in tl.static_range(tl.constexpr(N.k)):
        best += (tl.full((live.shape[0], 4), LOWEST, tl.int32),)
        tags += (tl.full((live.shape[0], 4), 0, tl.int32),)
    # The last tile stands apart: the compiler would turn a branch into a mask on every tile.
    whole = 0 if SLOW else length // KEYS * KEYS
    if not SLOW:
        for start in steps(0, whole, KEYS):
            best, tags = step(
                best, tags, query, live, key, key_units, key_mask, start, None, SLOW, N
            )
    for start in steps(whole, length, KEYS, num_stages=1):
        best, tags = step(best, tags, query, live, key, key_units, key_mask, start, length, SLOW, N)
    return merge(best, tags)


@triton.jit(do_not_specialize=["R", "n", "C", "keys", "shots", "m"])
def nearest_dot_kernel(
    query, query_units, key, key_units, offsets, key_mask, values, indices,
    R, n, C, keys, shots, m, ROWS: tl.constexpr, N: tl.constexpr,
):  # fmt: skip
    """A program owns ROWS rows of an episode, and one class. `query` and `key` are operands."""
    tiles = tl.cdiv(R, ROWS)
    rest, row = tl.program_id(0) // tiles, tl.program_id(0) % tiles * ROWS + tl.arange(0, ROWS)
    episode, way, live = (rest // C).to(tl.int64), rest % C, row < R
    first, length = class_keys(offsets, way, shots, m)
    first_key = episode * keys + first
    key += first_key * (N.parts * N.padded)
    if key_units is not None:
        key_units += first_key
    if key_mask is not None:
        key_mask += first_key
    rows = query + (episode * R + row) * (N.parts * N.padded)
    left = load_operand(rows, live, N) if N.width == N.padded else rows

    bits, index = search(left, live, key, key_units, key_mask, length, False, N)
    doubtful = (bits < 0) | (bits <= tl.max(bits, 1)[:, None] - WIDEST_GAP) | (bits > INFINITY)
    if tl.max(doubtful.to(tl.int32)) > 0:
        bits, index = search(left, live, key, key_units, key_mask, length, True, N)

    scores = ordered(bits).to(tl.float32, bitcast=True)
    if query_units is not None:
        scores *= tl.load(query_units + episode * R + row, live, other=0.0)[:, None]
    ranks = tl.arange(0, bits.shape[1])[None, :]
    in_episode = ((row // n).to(tl.int64) * C + way) * n + row % n
    at = (episode * R * C + in_episode)[:, None] * N.k + ranks
    wanted = live[:, None] & (ranks < N.k)
    tl.store(values + at, tl.where(bits == LOWEST, -float("inf"), scores), wanted)
    tl.store(indices + at, tl.where(bits == LOWEST, -1, index), wanted)
