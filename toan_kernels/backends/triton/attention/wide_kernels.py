"""The attention weights of wide maps, their gradient, and the prototypes from cuBLAS's products.

Weights and their gradients are left factors [B, groups, a window's rows, parts, K]: see
`wide_operands`. Where a tile holds all the logits of a softmax, they never leave the registers.
Otherwise a kernel makes its products twice, the first time for the softmax's sums.
"""

# mypy: allow-untyped-defs

import triton
import triton.language as tl

from ..parts import inner
from ..tiles import load, steps
from .episode import (
    LOWEST,
    Counts,
    class_of,
    class_supports,
    drop,
    round_up,
    share_of,
    taking_part,
)
from .results import finish
from .wide_operands import BLOCK, INTERPRETED, KEY_MULTIPLE, WIDE_COUNTS, bfloat16_parts

STRIP = tl.constexpr(64)
FINISH_ROWS = tl.constexpr(16)
# In float32 a product over more channels is added up outside the tensor cores, which truncate.
DEEP = tl.constexpr(1024)


@triton.jit
def load_operand(rows, low, channels, A: tl.constexpr):
    high = tl.load(rows[:, None] + channels)
    if A.parts == 1:
        return (high,)
    elif INTERPRETED:  # it can't multiply bfloat16
        return high.to(tl.float32), tl.load(rows[:, None] + low + channels).to(tl.float32)
    else:
        return high, tl.load(rows[:, None] + low + channels)


@triton.jit
def deep_inner(
    left, right, left_low, right_low, depth,
    CHANNELS: tl.constexpr, WIDTH: tl.constexpr, A: tl.constexpr,
):  # fmt: skip
    """The products of two sets of rows, whose low parts lie so far behind their high ones.

    `depth` equals CHANNELS. A loop to a constant is unrolled, which slows ptxas severalfold.
    """
    total = tl.zeros((left.shape[0], right.shape[0]), tl.float32)
    tl.assume(depth > 0)
    for start in steps(0, depth, WIDTH):
        channels = start + tl.arange(0, WIDTH)[None, :]
        a = load_operand(left, left_low, channels, A)
        b = load_operand(right, right_low, channels, A)
        total = total + inner(a, b) if A.parts > 1 and CHANNELS > DEEP else inner(a, b, total)
    return total


@triton.jit
def strips(tile):
    """A tile as strips of at most STRIP columns. Taken one by one, they don't spill."""
    if tile.shape[1] <= STRIP:
        return (tile,)
    else:
        left, right = tile.reshape(tile.shape[0], 2, tile.shape[1] // 2).permute(0, 2, 1).split()
        return strips(left) + strips(right)


@triton.jit
def left_rows(tensor, key, local, N, K, A: tl.constexpr):
    """These rows of a left factor, from a padded key that is counted through all episodes."""
    rows = (key // K).to(tl.int64) * N.size + local
    return (
        tensor + rows * (A.parts * round_up(K, KEY_MULTIPLE)) + round_up(key % K, KEY_MULTIPLE)
    )[:, None]


@triton.jit
def load_left(addresses, mask, K, POLICY: tl.constexpr, A: tl.constexpr):
    tile = tl.load(addresses, mask, other=0.0, eviction_policy=POLICY).to(tl.float32)
    if A.parts > 1:
        high = addresses + round_up(K, KEY_MULTIPLE)
        tile += tl.load(high, mask, other=0.0, eviction_policy=POLICY).to(tl.float32)
    return tile


@triton.jit
def store_left(addresses, tile, mask, K, A: tl.constexpr, FINE: tl.constexpr = False):
    if A.parts > 1:
        high, low, rest = bfloat16_parts(tile)
        tl.store(addresses, low, mask)
        tl.store(addresses + round_up(K, KEY_MULTIPLE), rest if FINE else high, mask)
        tl.store(addresses + 2 * round_up(K, KEY_MULTIPLE), high, mask)
    else:
        tl.store(addresses, tile, mask)


@triton.jit
def program_softmax(X, N, ROWS: tl.constexpr, A: tl.constexpr):
    """This program's episode, its softmax's first support and number of supports, and its rows.

    The support is counted through all episodes.
    """
    tiles, softmaxes = tl.cdiv(N.size, ROWS), N.C if A.joint else N.S
    b, s = tl.program_id(0) // tiles // softmaxes, tl.program_id(0) // tiles % softmaxes
    span = 1
    if A.joint:
        s, span = class_supports(X, s, N)
    return b, b * N.S + s, span, tl.program_id(0) % tiles * ROWS + tl.arange(0, ROWS)


@triton.jit
def score_tile(
    X, queries, keys, key_units, support, start, N, M, depth,
    KEYS: tl.constexpr, WIDTH: tl.constexpr, A: tl.constexpr,
):  # fmt: skip
    """Scores in the queries' units, with -inf for an absent key."""
    columns = start + tl.arange(0, KEYS)
    j = (support * M + tl.minimum(columns, N.m - 1)).to(tl.int64)
    right = keys + j * (min(A.parts, 2) * A.padded_d)
    scores = deep_inner(queries, right, A.padded_d, A.padded_d, depth, A.padded_d, WIDTH, A)
    if A.parts > 1:
        scores *= tl.load(key_units + j)[None, :]
    if A.negate:
        scores = -scores
    live = taking_part(X, support.to(tl.int64), columns, N)
    return tl.where(live[None, :], scores, -float("inf"))


@triton.jit
def store_weights(
    X, weights, kept, fine, tile, factor, support, start, local, N, M, K, A: tl.constexpr
):
    """`kept` takes what dropout leaves of the weights, and `fine` its fine factor. Any may be
    None."""
    pieces, i = strips(tile), tl.minimum(local, N.size - 1)
    for p in tl.static_range(len(pieces)):
        at = p * STRIP + tl.arange(0, pieces[p].shape[1])[None, :]
        mask = (local < N.size)[:, None] & (at < round_up(M - start, KEY_MULTIPLE))
        piece, key = pieces[p] * factor[:, None], support * M + start
        if weights is not None:
            store_left(left_rows(weights, key, i, N, K, A) + at, piece, mask, K, A)
        if kept is not None:
            piece = drop(X, piece * X.boost, (N.low + local)[:, None], support, start + at, N)
            store_left(left_rows(kept, key, i, N, K, A) + at, piece, mask, K, A)
        if fine is not None:
            store_left(left_rows(fine, key, i, N, K, A) + at, piece, mask, K, A, True)


@triton.jit
def weight_factor(X, share, total):
    return share / (total if X.key_mask is None else tl.where(total == 0, 1.0, total))


@triton.jit(do_not_specialize=WIDE_COUNTS)
def tomm_weights_kernel(
    X, queries, keys, query_units, key_units, weights, kept, fine,
    C, S, shots, P, n, m, R, low, size, M, K, depth,
    ONE_TILE: tl.constexpr, ROWS: tl.constexpr, KEYS: tl.constexpr, WIDTH: tl.constexpr,
    A: tl.constexpr,
):  # fmt: skip
    """A program owns a tile of rows and a softmax. The weights include the softmax's share of its
    class, so that the next product averages the shots."""
    N = Counts(C, S, shots, P, n, m, R, low, size)
    b, support, span, local = program_softmax(X, N, ROWS, A)
    # Beyond the end the last row is read again, so the loop needs no masks.
    rows = b.to(tl.int64) * R + low + tl.minimum(local, size - 1)
    queries += rows * (min(A.parts, 2) * A.padded_d)
    rates = tl.full((ROWS,), X.rate, tl.float32)
    if A.parts > 1:
        rates = tl.maximum(rates * tl.load(query_units + rows), 1e-37)
    first, class_shots = class_supports(X, class_of(X, support % S, N), N)
    share = share_of(X, (b * S + first).to(tl.int64), class_shots, N, A)
    if X.offsets is not None:  # unchecked labels can leave a support outside its class
        share = tl.where((first <= support % S) & (support % S < first + class_shots), share, 0.0)

    # Subtracting before scaling is exact, however large the logits are.
    highest = tl.full((ROWS,), LOWEST, tl.float32)
    if ONE_TILE:
        scores = score_tile(X, queries, keys, key_units, support, 0, N, M, depth, KEYS, WIDTH, A)
        highest = tl.maximum(highest, tl.max(scores, 1))
        tile = tl.exp2((scores - highest[:, None]) * rates[:, None])
        factor = weight_factor(X, share, tl.sum(tile, 1))
        store_weights(X, weights, kept, fine, tile, factor, support, 0, local, N, M, K, A)
    else:
        total = tl.zeros((ROWS,), tl.float32)
        for s in steps(support, support + span, 1):
            for start in steps(0, m, KEYS):
                scores = score_tile(
                    X, queries, keys, key_units, s, start, N, M, depth, KEYS, WIDTH, A
                )
                before = highest
                highest = tl.maximum(before, tl.max(scores, 1))
                tile = tl.exp2((scores - highest[:, None]) * rates[:, None])
                total = total * tl.exp2((before - highest) * rates) + tl.sum(tile, 1)
        factor = weight_factor(X, share, total)
        for s in steps(support, support + span, 1):
            for start in steps(0, M, KEYS):
                scores = score_tile(
                    X, queries, keys, key_units, s, start, N, M, depth, KEYS, WIDTH, A
                )
                tile = tl.exp2((scores - highest[:, None]) * rates[:, None])
                store_weights(X, weights, kept, fine, tile, factor, s, start, local, N, M, K, A)


@triton.jit
def weight_gradients(
    X, grads, values, support, start, local, N, M, K, depth,
    KEYS: tl.constexpr, WIDTH: tl.constexpr, A: tl.constexpr,
):  # fmt: skip
    """The strips of a tile of dropout(grad·valueᵀ)."""
    key, columns = support * M + start, tl.arange(0, KEYS)
    group, PITCH = (key // K).to(tl.int64), A.parts * A.padded_c
    left = grads + (group * N.size + tl.minimum(local, N.size - 1)) * PITCH
    j = group * A.parts * K + key % K + tl.minimum(columns, M - start - 1)
    low = K.to(tl.int64) * A.padded_c
    tile = deep_inner(left, values + j * A.padded_c, A.padded_c, low, depth, A.padded_c, WIDTH, A)
    if X.seed is not None:
        rows, keys = (N.low + local)[:, None], (start + columns)[None, :]
        tile = drop(X, tile * X.boost, rows, support, keys, N)
    return strips(tile)


@triton.jit
def add_sums(total, weighted, dweights, weights, support, start, local, N, M, K, A: tl.constexpr):
    """Adds a tile to each row's sum of the weights, and of their products with `dweights`."""
    saved = left_rows(weights, support * M + start, tl.minimum(local, N.size - 1), N, K, A)
    for p in tl.static_range(len(dweights)):
        at = p * STRIP + tl.arange(0, dweights[p].shape[1])[None, :]
        tile = load_left(saved + at, at < round_up(M - start, KEY_MULTIPLE), K, "", A)
        total += tl.sum(tile, 1)
        weighted += tl.sum(tile * dweights[p], 1)
    return total, weighted


@triton.jit
def store_dlogits(
    dlogits, total, weighted, dweights, weights, scale, support, start, local, N, M, K, dlogits_K,
    A: tl.constexpr,
):  # fmt: skip
    # Dividing by the rounded weights' own sum makes a row of the result add up to zero.
    mean = (weighted / tl.where(total == 0, 1.0, total))[:, None]
    key, i = support * M + start, tl.minimum(local, N.size - 1)
    saved, to = left_rows(weights, key, i, N, K, A), left_rows(dlogits, key, i, N, dlogits_K, A)
    # Several strips are read again. With equal policies the compiler would merge the two loads.
    POLICY: tl.constexpr = "evict_first" if len(dweights) > 1 else ""
    for p in tl.static_range(len(dweights)):
        at = p * STRIP + tl.arange(0, dweights[p].shape[1])[None, :]
        within = at < round_up(M - start, KEY_MULTIPLE)
        tile = load_left(saved + at, within, K, POLICY, A)
        # A key with all the weight has no gradient. A huge key or query would magnify a rounding.
        tile = tl.where(tile == total[:, None], 0.0, tile * (dweights[p] - mean) * scale)
        store_left(to + at, tile, (local < N.size)[:, None] & within, dlogits_K, A)


@triton.jit(do_not_specialize=[*WIDE_COUNTS, "dlogits_K"])
def tomm_dlogits_kernel(
    X, grads, values, weights, dlogits, scale, C, S, shots, P, n, m, R, low, size, M, K, dlogits_K,
    depth, ONE_TILE: tl.constexpr, ROWS: tl.constexpr, KEYS: tl.constexpr, WIDTH: tl.constexpr,
    A: tl.constexpr,
):  # fmt: skip
    """A program owns a tile of rows and a softmax. `dlogits` has groups of its own size."""
    N = Counts(C, S, shots, P, n, m, R, low, size)
    _, support, span, local = program_softmax(X, N, ROWS, A)
    total, weighted = tl.zeros((ROWS,), tl.float32), tl.zeros((ROWS,), tl.float32)
    if ONE_TILE:
        dweights = weight_gradients(
            X, grads, values, support, 0, local, N, M, K, depth, KEYS, WIDTH, A
        )
        total, weighted = add_sums(
            total, weighted, dweights, weights, support, 0, local, N, M, K, A
        )
        store_dlogits(
            dlogits, total, weighted, dweights, weights, scale,
            support, 0, local, N, M, K, dlogits_K, A,
        )  # fmt: skip
    else:
        for s in steps(support, support + span, 1):
            for start in steps(0, m, KEYS):
                dweights = weight_gradients(
                    X, grads, values, s, start, local, N, M, K, depth, KEYS, WIDTH, A
                )
                total, weighted = add_sums(
                    total, weighted, dweights, weights, s, start, local, N, M, K, A
                )
        for s in steps(support, support + span, 1):
            for start in steps(0, M, KEYS):
                dweights = weight_gradients(
                    X, grads, values, s, start, local, N, M, K, depth, KEYS, WIDTH, A
                )
                store_dlogits(
                    dlogits, total, weighted, dweights, weights, scale,
                    s, start, local, N, M, K, dlogits_K, A,
                )  # fmt: skip


@triton.jit(do_not_specialize=WIDE_COUNTS)
def tomm_finish_kernel(
    X, out, Y, products, C, S, shots, P, n, m, R, low, size, M, K, A: tl.constexpr
):
    """Adds up each class's `products` [B, groups, rows, padded c], a tile at a time."""
    N = Counts(C, S, shots, P, n, m, R, low, size)
    BLOCKS: tl.constexpr = (A.c + BLOCK - 1) // BLOCK
    block, tiles = tl.program_id(0) % BLOCKS, tl.cdiv(size, FINISH_ROWS)
    local = tl.program_id(0) // BLOCKS % tiles * FINISH_ROWS + tl.arange(0, FINISH_ROWS)
    b, t = tl.program_id(0) // BLOCKS // tiles // C, tl.program_id(0) // BLOCKS // tiles % C
    first, class_shots = class_supports(X, t, N)
    first += b * S
    total = tl.zeros((FINISH_ROWS, BLOCK), tl.float32)
    for group in steps(first * M // K, (first + class_shots) * M // K, 1):
        rows = products + (group.to(tl.int64) * size + local) * A.padded_c
        total += load(rows, local < size, block * BLOCK, A.padded_c, BLOCK)
    finish(out, Y, total, b.to(tl.int64), t, local, block, N, A.c)
