"""One launch makes the operands of narrow maps: channels last, and padded with zeros.

The attention kernels then load without masks. A float32 row is stored as its high and low parts.
Each query position has a unit of its own, and a softmax has one for its keys and one for its
values. Masked keys and values are stored as zeros.
"""

# mypy: allow-untyped-defs

from dataclasses import dataclass
from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from toan_kernels.inputs import Attention

from ..launch import MIN_BLOCK, Launch, cdiv
from ..parts import load_parts, split, split_rows, store_parts
from ..scales import largest_magnitude, magnitude, scale_for, unit_for
from ..tiles import steps
from .episode import (
    COUNTS,
    Counts,
    class_supports,
    counts_of,
    factors_of,
    locate_rows,
    round_up,
    taking_part,
)
from .layout import Layout, read_rows

# The most programs for a softmax's keys. In float32 each reads them all, to find their unit.
MOST_SHARES = 8
# A tile may reach so many rows past the end of the operands. What it reads there is never stored.
SLACK = 128
# In float32, a softmax of more keys adds each tile's product outside the tensor cores, which
# truncate their sums. Up to here they cost 4e-6 at most.
LONG_SOFTMAX = 1024


class Operands(NamedTuple):
    """`X` in the kernels for narrow maps."""

    queries: Tensor  # [B, padded rows, parts, padded d]
    supports: Tensor  # [B, S, padded m]: a key's parts, and then its value's
    units: Tensor | None  # float32 [B]: of the padded rows, and then two for each support
    biases: Tensor | None  # float32 [B, S, padded m] under a mask: 0, or -inf for an absent key
    offsets: Tensor | None
    key_mask: Tensor | None
    seed: Tensor | None
    rate: float
    threshold: float
    boost: float


@dataclass(frozen=True)
class Sizes:
    """`A` in the kernels for narrow maps."""

    d: int  # channels of queries and keys
    c: int  # channels of values
    padded_d: int  # the same two, padded to powers of two
    padded_c: int
    parts: int
    row_multiple: int  # an episode's rows are padded to it
    key_multiple: int  # and a support's keys to this
    pack_rows: int  # that a program packs at a time
    single: bool  # whether each class is one support
    joint: bool  # whether a softmax spans a labelled class's supports
    long: bool  # see LONG_SOFTMAX


@triton.jit
def tile(tensor, first, ROWS: tl.constexpr, WIDTH: tl.constexpr, PITCH: tl.constexpr):
    """The addresses of ROWS rows from `first`."""
    within = tl.arange(0, ROWS)[:, None] * PITCH + tl.arange(0, WIDTH)[None, :]
    return tensor + first * PITCH + within


@triton.jit
def load_rows(tensor, first, ROWS: tl.constexpr, WIDTH: tl.constexpr, A: tl.constexpr):
    return load_parts(tile(tensor, first, ROWS, WIDTH, A.parts * WIDTH), WIDTH, A.parts)


@triton.jit
def load_queries(X, b, row, N, ROWS: tl.constexpr, A: tl.constexpr):
    return load_rows(X.queries, b * round_up(N.R, A.row_multiple) + row, ROWS, A.padded_d, A)


@triton.jit
def load_support(X, support, start, N, KEYS: tl.constexpr, A: tl.constexpr):
    """The keys from `start`, and their values."""
    PITCH: tl.constexpr = A.parts * (A.padded_d + A.padded_c)
    first = support * round_up(N.m, A.key_multiple) + start
    keys = tile(X.supports, first, KEYS, A.padded_d, PITCH)
    values = tile(X.supports + A.parts * A.padded_d, first, KEYS, A.padded_c, PITCH)
    return load_parts(keys, A.padded_d, A.parts), load_parts(values, A.padded_c, A.parts)


@triton.jit
def row_units(X, b, rows, N, A: tl.constexpr):
    """The addresses of these rows' units."""
    return X.units + b * (round_up(N.R, A.row_multiple) + 2 * N.S) + rows


@triton.jit
def support_units(X, b, s, N, A: tl.constexpr):
    """The address of the keys' unit, for the softmax that begins at episode b's support s.

    The values' unit follows it.
    """
    return row_units(X, b, round_up(N.R, A.row_multiple) + 2 * s, N, A)


@triton.jit
def read_keys(
    X, source, support, start, N,
    WIDTH: tl.constexpr, PADDED: tl.constexpr, CHANNELS_FIRST: tl.constexpr, A: tl.constexpr,
):  # fmt: skip
    keys = start + tl.arange(0, A.pack_rows)
    live = taking_part(X, support, keys, N)
    return read_rows(source, support, keys, live, N.m, 0, WIDTH, PADDED, CHANNELS_FIRST)


@triton.jit
def pack_softmax(
    X, source, b, s, span, share, shares, N,
    VALUES: tl.constexpr, CHANNELS_FIRST: tl.constexpr, NEGATE: tl.constexpr, A: tl.constexpr,
):  # fmt: skip
    """A share of the keys, or of the VALUES, of `span` supports from episode b's support s."""
    WIDTH: tl.constexpr = A.c if VALUES else A.d
    PADDED: tl.constexpr = A.padded_c if VALUES else A.padded_d
    first, padded_m = b * N.S + s, round_up(N.m, A.key_multiple)
    if A.parts == 2:
        # Every program of a softmax finds the same unit, which saves a launch.
        if X.key_mask is None:
            count = N.m.to(tl.int64) * span * WIDTH
            largest = largest_magnitude(source + first * N.m * WIDTH, count, UNROLL=6)
        else:
            largest = tl.zeros((), tl.float32)
            for k in steps(0, span, 1):
                for start in steps(0, N.m, A.pack_rows):
                    x = read_keys(X, source, first + k, start, N, WIDTH, PADDED, CHANNELS_FIRST, A)
                    largest = tl.maximum(largest, tl.max(magnitude(x)))
        unit = support_units(X, b, s, N, A) + (1 if VALUES else 0)
        tl.store(unit, unit_for(largest), (share == 0) & (span > 0))

    for k in steps(0, span, 1):
        # A second pass is rare, and keeping addresses for it would take a third more registers.
        for start in steps(share * A.pack_rows, padded_m, shares * A.pack_rows, disable_licm=True):
            keys, row = start + tl.arange(0, A.pack_rows), (first + k) * padded_m + start
            x = read_keys(X, source, first + k, start, N, WIDTH, PADDED, CHANNELS_FIRST, A)
            if NEGATE:
                x = -x
            operand = split(x * scale_for(largest)) if A.parts == 2 else (x,)
            target = X.supports + (A.parts * A.padded_d if VALUES else 0)
            addresses = tile(target, row, A.pack_rows, PADDED, A.parts * (A.padded_d + A.padded_c))
            store_parts(addresses, PADDED, operand, (keys < padded_m)[:, None])
            if X.biases is not None and not VALUES:
                biases = tl.where(taking_part(X, first + k, keys, N), 0.0, -float("inf"))
                tl.store(X.biases + row + tl.arange(0, A.pack_rows), biases, keys < padded_m)


@triton.jit
def pack_queries(X, query, b, first, N, CHANNELS_FIRST: tl.constexpr, A: tl.constexpr):
    rows, padded_rows = first + tl.arange(0, A.pack_rows), round_up(N.R, A.row_multiple)
    images, positions = locate_rows(b, rows, N)
    x = read_rows(query, images, positions, rows < N.R, N.n, 0, A.d, A.padded_d, CHANNELS_FIRST)
    if A.parts == 2:
        operand, units = split_rows(x)
        tl.store(row_units(X, b, rows, N, A), units, rows < padded_rows)
    else:
        operand = (x,)
    addresses = tile(
        X.queries, b * padded_rows + first, A.pack_rows, A.padded_d, A.parts * A.padded_d
    )
    store_parts(addresses, A.padded_d, operand, (rows < padded_rows)[:, None])


@triton.jit(do_not_specialize=[*COUNTS, "shares"])
def tomm_pack_kernel(
    X, query, key, value, C, S, shots, P, n, m, R, low, size, shares,
    QUERY_FIRST: tl.constexpr, KEY_FIRST: tl.constexpr, VALUE_FIRST: tl.constexpr,
    NEGATE: tl.constexpr, A: tl.constexpr,
):  # fmt: skip
    """The three FIRSTs say which tensors have channels first. With NEGATE the keys take the
    scale's minus sign, so that the highest score has the highest logit.

    An episode's programs for its supports come first, as they take longest.
    """
    N = Counts(C, S, shots, P, n, m, R, low, size)
    for_keys = (C if A.joint else S) * shares
    programs = 2 * for_keys + tl.cdiv(round_up(R, A.row_multiple), A.pack_rows)
    b, index = (tl.program_id(0) // programs).to(tl.int64), tl.program_id(0) % programs
    if index < 2 * for_keys:
        s, share = index % for_keys // shares, index % shares
        span = 1
        if A.joint:
            s, span = class_supports(X, s, N)
        if index < for_keys:
            pack_softmax(X, key, b, s, span, share, shares, N, False, KEY_FIRST, NEGATE, A)
        else:
            pack_softmax(X, value, b, s, span, share, shares, N, True, VALUE_FIRST, False, A)
    else:
        pack_queries(X, query, b, (index - 2 * for_keys) * A.pack_rows, N, QUERY_FIRST, A)


class Packing:
    """Packs the calls of one signature, for kernels whose tiles divide the two multiples."""

    def __init__(self, x: Attention, row_multiple: int, key_multiple: int) -> None:
        N = self.counts = counts_of(x)
        B, d, c = len(x.query), x.query.shape[-1], x.value.shape[-1]
        parts, joint = 2 if x.query.dtype == torch.float32 else 1, x.joint and not x.shots
        A = self.sizes = Sizes(
            d=d,
            c=c,
            padded_d=max(MIN_BLOCK, triton.next_power_of_2(d)),
            padded_c=max(MIN_BLOCK, triton.next_power_of_2(c)),
            parts=parts,
            row_multiple=row_multiple,
            key_multiple=key_multiple,
            pack_rows=64 if max(d, c) <= 64 else 32,
            single=N.shots == 1,
            joint=joint,
            long=parts == 2 and (joint or N.m > LONG_SOFTMAX),
        )
        self.layout, self.factors = Layout(x), factors_of(x)
        self.padded_rows = cdiv(N.R, row_multiple) * row_multiple
        padded_m = cdiv(N.m, key_multiple) * key_multiple
        self.dtype = torch.float16 if parts == 2 else x.query.dtype

        # The operands' numbers of elements, with 0 for one that is absent.
        self.queries = (B * self.padded_rows + SLACK) * parts * A.padded_d
        self.supports = (B * N.S * padded_m + SLACK) * parts * (A.padded_d + A.padded_c)
        self.units = B * (self.padded_rows + 2 * N.S) if parts == 2 else 0
        self.biases = 0 if x.key_mask is None else B * N.S * padded_m

        shares = min(cdiv(padded_m, A.pack_rows), MOST_SHARES)
        programs = 2 * (N.C if joint else N.S) * shares + cdiv(self.padded_rows, A.pack_rows)
        self.launch = Launch(tomm_pack_kernel, B * programs, x.query.device, num_warps=8)
        self.arguments = *N, shares, *self.layout.channels_first, x.scale < 0, A

    def pack(self, x: Attention) -> Operands:
        """`x` has been through `self.layout`."""
        new = x.query.new_empty
        X = Operands(
            new(self.queries, dtype=self.dtype),
            new(self.supports, dtype=self.dtype),
            new(self.units) if self.units else None,
            new(self.biases, dtype=torch.float32) if self.biases else None,
            x.offsets,
            x.key_mask,
            x.seed,
            *self.factors,
        )
        self.launch(X, x.query, x.key, x.value, *self.arguments)
        return X
