"""What all kernels of attention know of an episode: its rows, its classes and its dropout.

The positions of all of an episode's queries form one axis of *rows*. A pass whose scratch would
grow with the episode takes the rows a *window* at a time. Supports and their keys are counted
through all episodes.

In the kernels `N` is a call's `Counts`, `A` holds what they are compiled for, and `X` holds the
operands, with `offsets`, `key_mask` and `seed` as in `inputs.Attention`.
"""

# mypy: allow-untyped-defs

import math
from itertools import pairwise
from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl

from toan_kernels.inputs import Attention

from ..launch import Tiling, cdiv, tiling_for
from ..tiles import steps

# Bytes of a window's scratch for each SM. An H100 takes the paper's episodes in one window.
WINDOW_BYTES = 2 << 20
# The same for the prototypes' gradient in `tomm_distance`, which is meant to stay in L2.
RESIDUAL_BYTES = 64 << 10
# Tensor cores truncate their sums, so in float32 a sum errs by 3.6e-9 for each term that it takes.
MOST_TERMS = 4096
MOST_POSITIONS = 2**30  # rows, and a softmax's keys, are counted in 32 bits
# Stands for the highest score before any key has had one. Unlike -inf it can be subtracted.
LOWEST = tl.constexpr(-3.4e38)


class Counts(NamedTuple):
    """The sizes that no kernel is compiled for, so that token lengths may vary."""

    C: Any
    S: Any
    shots: Any  # 0 with labels
    P: Any
    n: Any
    m: Any
    R: Any  # rows of an episode
    low: Any  # the window's first row
    size: Any  # and its number of rows


COUNTS = list(Counts._fields)


def counts_of(x: Attention) -> Counts:
    """With one window of all the rows. Under a joint softmax a class's even shots count as one
    long support, since they follow each other in memory."""
    (_, queries, n, _), (_, supports, m, _) = x.query.shape, x.key.shape
    shots = x.shots
    if x.joint and shots:
        supports, shots, m = x.ways, 1, shots * m
    if max(queries * n, m) >= MOST_POSITIONS:
        raise ValueError(
            f"the triton back end takes under {MOST_POSITIONS} query positions in an episode, and "
            f"as many keys in a softmax: got {queries * n} and {m}"
        )
    return Counts(x.ways, supports, shots, queries, n, m, queries * n, 0, queries * n)


def tiling_of(kernel: str, x: Attention) -> Tiling:
    """Float32 keeps all its digits even where PyTorch's switch allows TF32."""
    precision = "float32" if x.query.dtype == torch.float32 else "half"
    channels = max(x.query.shape[-1], x.value.shape[-1])
    return tiling_for(kernel, x.query.device, precision, channels)


def windows_of(
    x: Attention, row_bytes: int, tile_rows: int, distance: bool, most_rows: int = MOST_POSITIONS
) -> list[Counts]:
    """Windows of about one size, for a pass in which a row needs so many bytes of scratch.

    A window is a whole number of tiles, so its scratch is that of one tile at least.
    """
    N, sms = counts_of(x), tiling_of("tomm_fwd", x).sms
    most_rows = min(most_rows, WINDOW_BYTES * sms // row_bytes)
    if distance:
        residual_bytes = len(x.value) * N.C * x.value.shape[-1] * x.value.itemsize
        most_rows = min(most_rows, RESIDUAL_BYTES * sms // residual_bytes)
    tiles = cdiv(N.R, tile_rows)
    count = 1 if most_rows >= N.R else cdiv(tiles, max(1, most_rows // tile_rows))
    ends = [min(tiles * i // count * tile_rows, N.R) for i in range(count + 1)]
    return [N._replace(low=low, size=high - low) for low, high in pairwise(ends)]


def factors_of(x: Attention) -> tuple[float, float, float]:
    """`rate`, `threshold` and `boost`, which end each kernel's `X`.

    A weight is exp2((score - the highest score) · rate), where a score has the scale's sign.
    Dropout keeps a weight whose hash of 24 bits reaches the threshold, and multiplies it by the
    boost. The threshold is a float because Triton would compile anew for some integers.
    """
    rate = max(abs(x.scale) * math.log2(math.e), 1e-30)  # never 0, as absent keys score -inf
    return rate, float(round(x.dropout_p * 2**24)), 1 / (1 - x.dropout_p)


@triton.jit
def round_up(count, MULTIPLE: tl.constexpr):
    return (count + (MULTIPLE - 1)) // MULTIPLE * MULTIPLE


@triton.jit
def locate_rows(b, rows, N):
    """The query of each of episode b's rows, counted through all episodes, and its position."""
    query = (rows.to(tl.uint32) // N.n.to(tl.uint32)).to(tl.int32)
    return b * N.P + query, rows - query * N.n


@triton.jit
def class_rows(tensor, b, t, local, N, WIDTH: tl.constexpr, WHOLE: tl.constexpr):
    """Some of a window's rows for class t, in a WHOLE [B, P, C, n, WIDTH] or in the window's own
    [B, C, rows, WIDTH]."""
    if WHOLE:
        query, position = locate_rows(b, N.low + local, N)
        return tensor + ((query * N.C + t) * N.n + position) * WIDTH
    else:
        return tensor + ((b * N.C + t) * N.size + local) * WIDTH


@triton.jit
def class_supports(X, t, N):
    """Class t's first support within an episode, and its number of shots."""
    if X.offsets is None:
        return t * N.shots, N.shots
    else:
        first = tl.load(X.offsets + t)
        return first, tl.load(X.offsets + t + 1) - first


@triton.jit
def class_of(X, s, N):
    """The class of an episode's support s. Unchecked labels can leave s outside it."""
    if X.offsets is None:
        t = s // N.shots
    else:
        t = tl.full((), 0, tl.int32)
        for start in steps(1, N.C, 128):
            classes = start + tl.arange(0, 128)
            firsts = tl.load(X.offsets + classes, classes < N.C, other=s + 1)
            t += tl.sum((firsts <= s).to(tl.int32))
    return t


@triton.jit
def share_of(X, support, shots, N, A: tl.constexpr):
    """Each softmax's share of the mean of the class that begins at `support`.

    A wholly masked shot counts as absent.
    """
    if A.single or A.joint:
        return 1.0
    else:
        present = shots
        if X.key_mask is not None:
            for shot in steps(0, shots, 1):
                keys_left = tl.full((), 0, tl.int32)
                for start in steps(0, N.m, 512):
                    live = taking_part(X, support + shot, start + tl.arange(0, 512), N)
                    keys_left += tl.sum(live.to(tl.int32))
                present -= (keys_left == 0).to(tl.int32)
        return 1 / tl.maximum(present, 1).to(tl.float32)


@triton.jit
def taking_part(X, support, keys, N):
    """Whether a support has each of these keys, and the mask leaves it."""
    live = keys < N.m
    if X.key_mask is not None:
        live &= tl.load(X.key_mask + support * N.m + keys, live, other=0) != 0
    return live


@triton.jit
def mix(x):
    x = (x ^ (x >> 16)) * 0x21F0AAAD
    x = (x ^ (x >> 15)) * 0x735A2D97
    return x ^ (x >> 15)


@triton.jit
def drop(X, tile, rows, support, keys, N):
    """The tile with 0 where dropout drops a weight, and with no boost.

    `rows` and `keys` lie along its two axes. As in `reference.kept`, the mask is a hash of both, so
    any kernel can draw any tile of it.
    """
    if X.seed is not None:
        row = mix(rows.to(tl.uint32) ^ tl.load(X.seed).to(tl.uint32))
        first_key = (support * N.m).to(tl.uint32)
        column = mix((first_key + keys.to(tl.uint32)) ^ tl.load(X.seed + 1).to(tl.uint32))
        tile = tl.where((mix(row ^ column) >> 8) >= tl.cast(X.threshold, tl.uint32), tile, 0.0)
    return tile
