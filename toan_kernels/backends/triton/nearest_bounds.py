"""`nearest` in two passes: a bound from one product, and then exact scores for a few keys.

The first pass is a plain half-precision matrix product, also for float32. For each row and each
*group* of neighbouring keys it writes a number that no score of the group can exceed. The second
pass takes the scores themselves, from the inputs, for the group with the highest bound, and goes on
until no group's bound can beat the k best. So rounding in the product costs time only, and a
distance is summed from differences, which keeps it accurate near zero.

Groups ignore the classes. One that holds keys of two classes bounds both.
"""

# mypy: allow-untyped-defs

import triton
import triton.language as tl

from .nearest_tiles import HIGHEST, INTERPRETED, LOWEST, class_keys, ordered, pack, unpack
from .tiles import steps

KEYS = tl.constexpr(128)  # in a tile of the product
ABSENT = tl.constexpr(-(2**63))  # packed: no key. Up to ABSENT + k is below any real one


@triton.jit
def larger(a, b):
    return tl.maximum(a, b, propagate_nan=tl.PropagateNan.ALL)


@triton.jit
def highest_or_nan(scores):
    """Along the last of three axes."""
    if INTERPRETED:  # it would call `larger` for each element in turn
        any_nan = tl.max((scores != scores).to(tl.int32), 2) > 0
        return tl.where(any_nan, float("nan"), tl.max(scores, 2))
    else:
        return tl.reduce(scores, 2, larger)


@triton.jit(do_not_specialize=["first_row", "held", "R", "keys", "groups"])
def nearest_bound_kernel(
    query, query_units, query_norms, key, key_units, key_norms, key_mask, bounds,
    first_row, held, R, keys, groups, D,
    SLACK: tl.constexpr, ROWS: tl.constexpr, GROUP: tl.constexpr, N: tl.constexpr,
):  # fmt: skip
    """`bounds` [B, held, groups] takes the rows from `first_row` on. D is the operands' width.

    Programs that run together share their keys, which so are read from memory once.
    """
    row_tiles, key_tiles = tl.cdiv(held, ROWS), tl.cdiv(keys, KEYS)
    rest = tl.program_id(0) // row_tiles
    tile, episode = rest % key_tiles, (rest // key_tiles).to(tl.int64)
    # Beyond the end the last row or key is repeated, which changes no maximum and needs no mask.
    row = tl.program_id(0) % row_tiles * ROWS + tl.arange(0, ROWS)
    i = episode * R + tl.minimum(first_row + row, R - 1)
    j = episode * keys + tl.minimum(tile * KEYS + tl.arange(0, KEYS), keys - 1)
    of_keys = ((1 - SLACK) if N.euclidean else SLACK) * tl.load(key_norms + j)
    products = tl.zeros((ROWS, KEYS), tl.float32)
    for start in steps(0, D, N.width):
        channel = start + tl.arange(0, N.width)[None, :]
        left = tl.load(query + i[:, None] * D + channel)
        right = tl.load(key + j[:, None] * D + channel)
        products = tl.dot(left, tl.trans(right), products)
    if key_units is not None:
        products = products * tl.load(query_units + i)[:, None] * tl.load(key_units + j)[None, :]
    if N.euclidean:
        scores = 2 * products - of_keys[None, :]
    else:
        scores = products + tl.load(query_norms + i)[:, None] * of_keys[None, :]
    if key_mask is not None:
        scores = tl.where(tl.load(key_mask + j)[None, :] != 0, scores, -float("inf"))
    highest = highest_or_nan(scores.reshape(ROWS, KEYS // GROUP, GROUP))
    if N.euclidean:
        highest -= (1 - SLACK) * tl.load(query_norms + i)[:, None]
    group = tile * (KEYS // GROUP) + tl.arange(0, KEYS // GROUP)[None, :]
    bounds += (episode * held + row)[:, None] * groups
    tl.store(bounds + group, highest, (row < held)[:, None])


@triton.jit
def exact_scores(queries, keys, N: tl.constexpr):
    """Of each row [rows] with its own keys [rows, keys], both given by their addresses."""
    WIDTH: tl.constexpr = N.width
    UNROLLED: tl.constexpr = min(8, N.padded // WIDTH)
    sums = tl.zeros((keys.shape[0], keys.shape[1], WIDTH), tl.float32)
    for span in range(0, N.d, UNROLLED * WIDTH):
        for step in tl.static_range(UNROLLED):
            channel = span + step * WIDTH + tl.arange(0, WIDTH)[None, None, :]
            if N.d % (UNROLLED * WIDTH) == 0:
                right = tl.load(keys[:, :, None] + channel).to(tl.float32)
                left = tl.load(queries[:, None, None] + channel).to(tl.float32)
            else:
                right = tl.load(keys[:, :, None] + channel, channel < N.d, 0.0).to(tl.float32)
                left = tl.load(queries[:, None, None] + channel, channel < N.d, 0.0).to(tl.float32)
            if N.euclidean:
                sums += (right - left) * (right - left)
            else:
                sums += right * left
    return -tl.sum(sums, 2) if N.euclidean else tl.sum(sums, 2)


@triton.jit
def ordinal(scores):
    """`ordered`, where every NaN comes first, as in torch.topk."""
    return tl.where(scores != scores, HIGHEST, ordered(scores.to(tl.int32, bitcast=True)))


@triton.jit
def any_above(a, b):
    return tl.max((a > b).to(tl.int32)) > 0


@triton.jit(do_not_specialize=["first_row", "held", "R", "n", "C", "keys", "shots", "m", "groups"])
def nearest_refine_kernel(
    query, key, offsets, key_mask, bounds, values, indices, first_row, held, R, n, C, keys, shots,
    m, groups, ROWS: tl.constexpr, GROUP: tl.constexpr, WINDOW: tl.constexpr, N: tl.constexpr,
):  # fmt: skip
    """A program owns ROWS rows of an episode and one class, and holds WINDOW bounds of each."""
    tiles = tl.cdiv(held, ROWS)
    rest, slot = tl.program_id(0) // tiles, tl.program_id(0) % tiles * ROWS + tl.arange(0, ROWS)
    episode, way = (rest // C).to(tl.int64), rest % C
    row = first_row + slot
    live = ((slot < held) & (row < R))[:, None]
    queries = query + (episode * R + tl.minimum(row, R - 1)) * N.d
    bounds += (episode * held + slot)[:, None] * groups
    first, length = class_keys(offsets, way, shots, m)
    end = first + length

    # Each place starts with a value of its own, so that the lowest names a single place.
    places = tl.arange(0, triton.next_power_of_2(N.k))[None, :]
    best = tl.where(live & (places < N.k), places.to(tl.int64) + ABSENT, 2**63 - 1)
    worst = tl.min(best, 1)
    for window in steps(first // GROUP, tl.cdiv(end, GROUP), WINDOW):
        group = window + tl.arange(0, WINDOW)[None, :]
        hopes = tl.load(bounds + group, live & (group * GROUP < end), other=-float("inf"))
        # A bound is −inf only where every key is masked.
        hopes = tl.where(hopes != -float("inf"), pack(ordinal(hopes), group * GROUP), ABSENT)
        hope = tl.max(hopes, 1)
        while any_above(hope, worst):
            j = tl.where(hope > worst, unpack(hope)[1], end)[:, None] + tl.arange(0, GROUP)[None, :]
            present = (j >= first) & (j < end)
            at = episode * keys + tl.maximum(tl.minimum(j, end - 1), 0)
            if key_mask is not None:
                present &= tl.load(key_mask + at) != 0
            scores = exact_scores(queries, key + at * N.d, N)
            entrants = tl.where(present, pack(ordinal(scores), j), ABSENT)
            top = tl.max(entrants, 1)
            if N.k == 1:
                best = tl.maximum(best, top[:, None])
                worst = tl.min(best, 1)
            else:
                while any_above(top, worst):
                    best = tl.where(best == worst[:, None], tl.maximum(top, worst)[:, None], best)
                    worst = tl.min(best, 1)
                    top = tl.max(tl.where(entrants < top[:, None], entrants, ABSENT), 1)
            hope = tl.max(tl.where(hopes < hope[:, None], hopes, ABSENT), 1)

    ahead = (best[:, None, :] > best[:, :, None]) & (places < N.k)[:, None, :]
    in_episode = ((row // n).to(tl.int64) * C + way) * n + row % n
    at = (episode * R * C + in_episode)[:, None] * N.k + tl.sum(ahead.to(tl.int32), 2)
    bits, index = unpack(best)
    scores, wanted = ordered(bits).to(tl.float32, bitcast=True), live & (places < N.k)
    tl.store(values + at, tl.where(bits == LOWEST, -float("inf"), scores), wanted)
    tl.store(indices + at, tl.where(bits == LOWEST, -1, index - first), wanted)
