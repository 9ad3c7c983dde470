"""The forward pass on narrow maps (Eq. 6): flash attention, with the mean over shots in registers.

In float32, scores and sums stay in the units of the packed operands, and only results are scaled
back. The weights are scaled to at most 2^TOP, which keeps their low parts clear of underflow.
"""

# mypy: allow-untyped-defs

import triton
import triton.language as tl

from ..parts import add_product, inner
from ..tiles import steps
from .episode import COUNTS, LOWEST, Counts, class_supports, drop, round_up, share_of
from .packing import load_queries, load_support, row_units, support_units, tile
from .results import finish

TOP = tl.constexpr(15)


@triton.jit
def program_tile(N, ROWS: tl.constexpr, A: tl.constexpr):
    """This program's episode and class, and its first row within the window."""
    tiles, index = round_up(N.size, A.row_multiple) // ROWS, tl.program_id(0) // N.C
    return (index // tiles).to(tl.int64), tl.program_id(0) % N.C, index % tiles * ROWS


@triton.jit
def class_softmaxes(shots, A: tl.constexpr):
    """A class's number of softmaxes, and the number of supports that each spans."""
    if A.single:
        return 1, 1
    elif A.joint:
        return tl.minimum(shots, 1), shots
    else:
        return shots, 1


@triton.jit
def row_rates(X, b, rows, s, N, A: tl.constexpr):
    """Each row's `X.rate`, for scores in the units of the packed operands."""
    if A.parts == 1:
        return tl.full(rows.shape, X.rate, tl.float32)
    else:
        units = tl.load(row_units(X, b, rows, N, A))
        rates = X.rate * units * tl.load(support_units(X, b, s, N, A))
        return tl.maximum(rates, 1e-37)  # never 0, as absent keys score -inf


@triton.jit
def without_absent(X, scores, support, start, N, A: tl.constexpr):
    """-inf for padding and masked keys. With no mask, only a support's last tile pays for it."""
    keys = tl.arange(0, scores.shape[1])[None, :]
    if X.biases is not None:
        scores += tl.load(X.biases + (support * round_up(N.m, A.key_multiple) + start) + keys)
    elif N.m - start < scores.shape[1]:
        scores = tl.where(keys < N.m - start, scores, -float("inf"))
    return scores


@triton.jit
def accumulate(acc, weights, operand, A: tl.constexpr):
    if A.long:
        return acc + add_product(None, weights, operand)
    else:
        return add_product(acc, weights, operand)


@triton.jit
def attend(
    X, b, t, first, stats, results, N, ROWS: tl.constexpr, KEYS: tl.constexpr, A: tl.constexpr
):
    """Class t's prototypes in episode b, for ROWS rows from the window's row `first`.

    Unless they are None, each softmax leaves its highest score and its largest weight in `stats`
    [B, S, 2, rows], and its own result, without dropout's boost, in `results` [B, S, rows, c].
    Both have the window's padded rows.
    """
    rows = N.low + first + tl.arange(0, ROWS)
    query = load_queries(X, b, N.low + first, N, ROWS, A)
    first_support, shots = class_supports(X, t, N)
    softmaxes, span = class_softmaxes(shots, A)
    share = share_of(X, b * N.S + first_support, shots, N, A)
    if X.seed is not None:
        share *= X.boost

    mean = tl.full((ROWS, A.padded_c), 0.0, tl.float32)
    for i in steps(0, softmaxes, 1):
        s = first_support + i
        rates = row_rates(X, b, rows, s, N, A)
        highest, total = tl.full((ROWS,), LOWEST, tl.float32), tl.zeros((ROWS,), tl.float32)
        acc = tl.full((ROWS, A.padded_c), 0.0, tl.float32)
        for k in steps(0, span, 1):
            support = b * N.S + s + k
            tl.assume(N.m > 0)  # or else ptxas waits after every wgmma
            for start in steps(0, N.m, KEYS):
                key, value = load_support(X, support, start, N, KEYS, A)
                scores = without_absent(X, inner(query, key), support, start, N, A)
                before = highest
                highest = tl.maximum(before, tl.max(scores, 1))
                # Subtracting before scaling is exact, however large the logits are.
                exponents = (scores - highest[:, None]) * rates[:, None]
                weights = tl.exp2(exponents + TOP if A.parts == 2 else exponents)
                decay = tl.exp2((before - highest) * rates)
                total = total * decay + tl.sum(weights, 1)
                keys = start + tl.arange(0, KEYS)
                weights = drop(X, weights, rows[:, None], support, keys[None, :], N)
                acc = accumulate(acc * decay[:, None], weights, value, A)

        inverse = 1 / total
        if X.biases is not None:
            inverse = tl.where(total == 0, 0.0, inverse)  # no key is left
        if A.parts == 2:
            aligned = acc * (inverse * tl.load(support_units(X, b, s, N, A) + 1))[:, None]
            inverse *= 2.0**TOP
        else:
            aligned = acc * inverse[:, None]
        mean = aligned * share if A.single else mean + aligned * share

        pitch = round_up(N.size, A.row_multiple)
        if stats is not None:
            saved = stats + (b * N.S + s) * 2 * pitch + first + tl.arange(0, ROWS)
            tl.store(saved, highest)
            tl.store(saved + pitch, inverse)
        if results is not None:
            place = (b * N.S + s) * pitch + first
            tl.store(tile(results, place, ROWS, A.padded_c, A.padded_c), aligned)
    return mean


@triton.jit(do_not_specialize=COUNTS)
def tomm_fwd_kernel(
    X, out, Y, stats, results, C, S, shots, P, n, m, R, low, size,
    ROWS: tl.constexpr, KEYS: tl.constexpr, A: tl.constexpr,
):  # fmt: skip
    """A program owns a tile of rows and a class."""
    N = Counts(C, S, shots, P, n, m, R, low, size)
    b, t, first = program_tile(N, ROWS, A)
    mean = attend(X, b, t, first, stats, results, N, ROWS, KEYS, A)
    finish(out, Y, mean, b, t, first + tl.arange(0, ROWS), 0, N, A.c)
