"""The backward pass on narrow maps. Both kernels make the weights again from the saved statistics.

With weights W and dW = dropout(grad·valueᵀ), the scores' gradient is W ⊙ (dW - delta), where delta
is the sum of W ⊙ dW over a softmax's keys. Where a softmax picks one key, the two must cancel
exactly, because a huge key or query magnifies whatever is left.

Every sum has one owner, and the owners' shares are added in a fixed order.
"""

# mypy: allow-untyped-defs

import triton
import triton.language as tl

from ..parts import add_product, inner, mirrored_inner, split_rows, store_parts
from ..scales import largest_magnitude, scale_for, unit_for
from ..tiles import load, steps, store
from .episode import (
    COUNTS,
    Counts,
    class_of,
    class_rows,
    class_supports,
    drop,
    round_up,
    share_of,
    taking_part,
)
from .narrow_fwd import (
    TOP,
    accumulate,
    class_softmaxes,
    program_tile,
    row_rates,
    without_absent,
)
from .packing import load_queries, load_rows, load_support, row_units, support_units, tile

SPAN = tl.constexpr(38)  # in float32's units two of dW differ by under 2^SPAN, up to 128 channels
PEAKED, COMMON = tl.constexpr(0.99), tl.constexpr(0.7)  # see `gives_delta`
SAMPLED_VALUES = tl.constexpr(16)
SUM_BLOCK = tl.constexpr(1024)

# The *terms* that the query kernel leaves for the key kernel, for each softmax and row.
DELTA = tl.constexpr(0)
SHIFT = tl.constexpr(1)  # in half types: log2 of the largest weight
RATE, TO_VALUE, TO_KEY, BOUND = map(tl.constexpr, range(1, 5))  # in float32
TERMS = tl.constexpr(5)


@triton.jit
def saved_rows(first, N, WHOLE: tl.constexpr, A: tl.constexpr):
    """Where the window's row `first` lies in `stats` and `results`, and how many rows those have.

    With WHOLE, the forward pass took the whole episode at once. `low` is already a multiple, and
    rounding it tells the compiler so.
    """
    if WHOLE:
        return round_up(N.low, A.row_multiple) + first, round_up(N.R, A.row_multiple)
    else:
        return first, round_up(N.size, A.row_multiple)


@triton.jit
def weights_and_gradient(
    X, query, grad, highest, rates, shift, rows, support, start, N,
    KEYS: tl.constexpr, A: tl.constexpr,
):  # fmt: skip
    """A tile of W, with 2^shift as each row's largest, of dW, and of the keys."""
    key, value = load_support(X, support, start, N, KEYS, A)
    scores, dweights = inner(query, key), inner(grad, value)
    scores = without_absent(X, scores, support, start, N, A)
    exponents = (scores - highest[:, None]) * rates[:, None]
    weights = tl.exp2(exponents if shift is None else exponents + shift)
    keys = start + tl.arange(0, KEYS)
    return weights, drop(X, dweights, rows[:, None], support, keys[None, :], N), key


@triton.jit
def gives_delta(X, results, largest, support, N, A: tl.constexpr):
    """Whether grad·result, which takes no product, is close enough to delta for these rows.

    It rounds otherwise than dW does. The difference outweighs the scores' gradient where one key
    has nearly all the weight, and where the values are mostly a common mean, which shows as results
    that are nearly as large as the values.
    """
    values = load_support(X, support, 0, N, SAMPLED_VALUES, A)[1][0].to(tl.float32)
    of_a_value = tl.sum(values * values) / SAMPLED_VALUES
    of_a_result = tl.sum(results * results) / results.shape[0]
    return (tl.max(largest) < PEAKED) & (of_a_result < of_a_value * COMMON)


@triton.jit
def weighted_sum(
    X, query, grad, highest, rates, rows, support, span, N, KEYS: tl.constexpr, A: tl.constexpr
):
    """Delta over the largest weight, from the very products that it is later subtracted from."""
    total = tl.zeros(rows.shape, tl.float32)
    for k in steps(0, span, 1):
        tl.assume(N.m > 0)  # or else ptxas waits after every wgmma
        for start in steps(0, N.m, KEYS):
            weights, dweights, _ = weights_and_gradient(
                X, query, grad, highest, rates, None, rows, support + k, start, N, KEYS, A
            )
            total += tl.sum(weights * dweights, 1)
    return total


@triton.jit(do_not_specialize=COUNTS)
def tomm_bwd_query_kernel(
    X, grad, stats, results, grads, terms, dquery, scale, C, S, shots, P, n, m, R, low, size,
    WHOLE: tl.constexpr, ROWS: tl.constexpr, KEYS: tl.constexpr, A: tl.constexpr,
):  # fmt: skip
    """A program makes one class's share of dquery for a tile of rows. It also packs `grad`.

    `grads`, `terms` and `dquery` have the window's padded rows. `results` may be None.
    """
    N = Counts(C, S, shots, P, n, m, R, low, size)
    b, t, first = program_tile(N, ROWS, A)
    local, padded_rows = first + tl.arange(0, ROWS), round_up(size, A.row_multiple)
    rows = low + local
    place, pitch = saved_rows(first, N, WHOLE, A)
    query = load_queries(X, b, low + first, N, ROWS, A)
    whole = load(class_rows(grad, b, t, local, N, A.c, WHOLE), local < size, 0, A.c, A.padded_c)
    if A.parts == 2:
        dout, grad_units = split_rows(whole)
    else:
        dout = (whole,)
    owned = (b * C + t) * padded_rows + first
    store_parts(tile(grads, owned, ROWS, A.padded_c, A.parts * A.padded_c), A.padded_c, dout)

    first_support, class_shots = class_supports(X, t, N)
    softmaxes, span = class_softmaxes(class_shots, A)
    scale *= share_of(X, b * S + first_support, class_shots, N, A) * X.boost
    total = tl.full((ROWS, A.padded_d), 0.0, tl.float32)
    for i in steps(0, softmaxes, 1):
        s = first_support + i
        softmax, rates = b * S + s, row_rates(X, b, rows, s, N, A)
        saved = stats + softmax * 2 * pitch + place + tl.arange(0, ROWS)
        highest, largest = tl.load(saved), tl.load(saved + pitch)

        delta, known = tl.zeros((ROWS,), tl.float32), False
        if results is not None:
            aligned = load_rows(results, softmax * pitch + place, ROWS, A.padded_c, A)[0]
            delta = tl.sum(aligned * whole.to(tl.float32), 1)
            known = gives_delta(X, aligned, largest, softmax, N, A)
        if not known:
            delta = largest * weighted_sum(
                X, query, dout, highest, rates, rows, softmax, span, N, KEYS, A
            )

        left = terms + softmax * TERMS * padded_rows + local
        if A.parts == 2:
            to_key = grad_units * tl.load(row_units(X, b, rows, N, A))
            tl.store(left + RATE * padded_rows, rates)
            tl.store(left + TO_VALUE * padded_rows, largest * grad_units)
            tl.store(left + TO_KEY * padded_rows, largest * to_key)
            # No score's gradient exceeds (1 - the largest weight) · 2^SPAN, but for rounding.
            tl.store(left + BOUND * padded_rows, (1 - largest + 2e-6) * to_key)
            shift, acc = TOP - SPAN, tl.full((ROWS, A.padded_d), 0.0, tl.float32)
        else:
            tl.store(left + SHIFT * padded_rows, tl.log2(largest))
            shift, acc = tl.log2(largest)[:, None], total
        tl.store(left + DELTA * padded_rows, delta)

        for k in steps(0, span, 1):
            tl.assume(m > 0)
            for start in steps(0, m, KEYS):
                weights, dweights, key = weights_and_gradient(
                    X, query, dout, highest, rates, shift, rows, softmax + k, start, N, KEYS, A
                )
                acc = accumulate(acc, weights * (dweights - delta[:, None]), key, A)

        if A.parts == 2:
            units = support_units(X, b, s, N, A)
            back = largest * (scale * 2.0 ** (SPAN - TOP)) * grad_units
            acc *= (back * tl.load(units + 1) * tl.load(units))[:, None]
        total = acc if A.parts == 1 or A.single else total + acc
    if A.parts == 1:
        total *= scale
    store(dquery + (owned + tl.arange(0, ROWS)) * A.d, local < size, 0, A.d, total)


@triton.jit
def store_share(X, shares, first, count, live, sums, WIDTH: tl.constexpr, LATER: tl.constexpr):
    """Stores up to `count` rows from `first`, and 0 for a key that isn't `live`. A LATER window
    adds to what the earlier ones have stored."""
    if X.key_mask is not None or X.offsets is not None:
        sums = tl.where(live[:, None], sums, 0.0)
    addresses = tile(shares, first, sums.shape[0], sums.shape[1], WIDTH)
    mask = (tl.arange(0, sums.shape[0]) < count)[:, None] & (tl.arange(0, sums.shape[1]) < WIDTH)
    if LATER:
        sums += tl.load(addresses, mask, other=0.0)
    tl.store(addresses, sums, mask)


@triton.jit(do_not_specialize=[*COUNTS, "splits"])
def tomm_bwd_key_kernel(
    X, grads, stats, terms, dkey, dvalue, scale, C, S, shots, P, n, m, R, low, size, splits,
    LATER: tl.constexpr, WHOLE: tl.constexpr, ROWS: tl.constexpr, KEYS: tl.constexpr,
    A: tl.constexpr,
):  # fmt: skip
    """A program owns a tile of one support's keys and a run of the rows.

    dkey and dvalue are the runs' shares: [B, splits, S, m, channels]. Tiles are made as
    [keys, rows] and never transposed, which Triton 3.4 to 3.7.0 miscompiles on Hopper.
    """
    N = Counts(C, S, shots, P, n, m, R, low, size)
    index, start = tl.program_id(0) // tl.cdiv(m, KEYS), tl.program_id(0) % tl.cdiv(m, KEYS) * KEYS
    s, run, b = index % S, index // S % splits, (index // S // splits).to(tl.int64)
    support, keys = b * S + s, start + tl.arange(0, KEYS)
    key, value = load_support(X, support, start, N, KEYS, A)

    t = class_of(X, s, N)
    first_support, class_shots = class_supports(X, t, N)
    owner = tl.minimum(first_support, s) if A.joint else s  # of the softmax's statistics
    tiles, padded_rows = tl.cdiv(size, ROWS).to(tl.int64), round_up(size, A.row_multiple)
    begin = (tiles * run // splits).to(tl.int32) * ROWS
    count = (tiles * (run + 1) // splits).to(tl.int32) * ROWS - begin
    # From here on rows are counted from the run's first, in 32 bits.
    place, pitch = saved_rows(begin, N, WHOLE, A)
    stats += (b * S + owner) * 2 * pitch + place
    terms += (b * S + owner) * TERMS * padded_rows + begin
    queries = X.queries + (b * round_up(R, A.row_multiple) + low + begin) * (A.parts * A.padded_d)
    grads += ((b * C + t) * padded_rows + begin) * (A.parts * A.padded_c)

    if A.parts == 2:
        # These sums run over rows, so the rows' units go into the weights, under one for the run.
        value_bound = largest_magnitude(terms + TO_VALUE * padded_rows, count)
        key_bound = largest_magnitude(terms + BOUND * padded_rows, count)
        value_scale, key_scale = scale_for(value_bound), scale_for(key_bound) * 2.0**-SPAN

    dkeys = tl.full((KEYS, A.padded_d), 0.0, tl.float32)
    dvalues = tl.full((KEYS, A.padded_c), 0.0, tl.float32)
    tl.assume(count > 0)  # or else ptxas waits after every wgmma
    for first in steps(0, count, ROWS):
        local = tl.multiple_of(first, ROWS) + tl.arange(0, ROWS)[None, :]
        rows = low + begin + local
        query = load_rows(queries, first, ROWS, A.padded_d, A)
        dout = load_rows(grads, first, ROWS, A.padded_c, A)
        # An absent key may overflow here, but only into its own row of the sums.
        if A.parts == 2:
            highest, rates = tl.load(stats + local), tl.load(terms + RATE * padded_rows + local)
            delta = tl.load(terms + DELTA * padded_rows + local)
            to_value = tl.load(terms + TO_VALUE * padded_rows + local) * value_scale
            to_key = tl.load(terms + TO_KEY * padded_rows + local) * key_scale
            scores, dweights = mirrored_inner(key, query), mirrored_inner(value, dout)
            weights = tl.exp2((scores - highest) * rates)
            kept = drop(X, weights * to_value, rows, support, keys[:, None], N)
            weights *= to_key
        else:
            scores, dweights = mirrored_inner(key, query), mirrored_inner(value, dout)
            scores -= tl.load(stats + local)
            weights = tl.exp2(scores * X.rate + tl.load(terms + SHIFT * padded_rows + local))
            kept = drop(X, weights, rows, support, keys[:, None], N)
            delta = tl.load(terms + DELTA * padded_rows + local)
        dvalues = add_product(dvalues, kept, dout)
        dweights = drop(X, dweights, rows, support, keys[:, None], N)
        dkeys = add_product(dkeys, weights * (dweights - delta), query)

    share = share_of(X, b * S + first_support, class_shots, N, A) * X.boost
    scale *= share
    if A.parts == 2:
        value_unit = tl.load(support_units(X, b, owner, N, A) + 1)
        scale = unit_for(key_bound) * (scale * 2.0**SPAN) * value_unit
        share *= unit_for(value_bound)
    # Only unchecked labels leave a support outside its class. All that it read is then garbage.
    live = (
        taking_part(X, support, keys, N) & (first_support <= s) & (s < first_support + class_shots)
    )
    first_key = index.to(tl.int64) * m + start
    store_share(X, dkey, first_key, m - start, live, dkeys * scale, A.d, LATER)
    store_share(X, dvalue, first_key, m - start, live, dvalues * share, A.c, LATER)


@triton.jit
def sum_block(shares, out, block, count, pitch, size):
    """A block of the sum of `count` shares of `size` numbers, which lie `pitch` apart."""
    index = block.to(tl.int64) * SUM_BLOCK + tl.arange(0, SUM_BLOCK)
    total = tl.zeros((SUM_BLOCK,), tl.float32)
    for i in steps(0, count, 1, loop_unroll_factor=4):
        total += tl.load(shares + i * pitch + index, index < size, other=0.0)
    tl.store(out + index, total, index < size)


@triton.jit(do_not_specialize=[*COUNTS, "splits", "key_blocks", "value_blocks"])
def tomm_bwd_sum_kernel(
    query_shares, key_shares, value_shares, dquery, dkey, dvalue,
    C, S, shots, P, n, m, R, low, size, splits, key_blocks, value_blocks, A: tl.constexpr,
):  # fmt: skip
    """Adds up a window's shares of dquery. Only the last window has blocks of dkey and dvalue."""
    rows, keys = size.to(tl.int64), S.to(tl.int64) * m
    blocks = key_blocks + value_blocks + tl.cdiv(rows * A.d, SUM_BLOCK).to(tl.int32)
    b, block = (tl.program_id(0) // blocks).to(tl.int64), tl.program_id(0) % blocks
    if block < key_blocks:
        shares, out = key_shares + b * splits * keys * A.d, dkey + b * keys * A.d
        sum_block(shares, out, block, splits, keys * A.d, keys * A.d)
    elif block < key_blocks + value_blocks:
        shares, out = value_shares + b * splits * keys * A.c, dvalue + b * keys * A.c
        sum_block(shares, out, block - key_blocks, splits, keys * A.c, keys * A.c)
    else:
        pitch = round_up(rows, A.row_multiple) * A.d
        shares, out = query_shares + b * C * pitch, dquery + (b * R + low) * A.d
        sum_block(shares, out, block - key_blocks - value_blocks, C, pitch, rows * A.d)
