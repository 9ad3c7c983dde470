"""Device functions on tiles, shared by all kernels.

Tensors have channels last, so each position is one contiguous row. A set of rows is passed as a
vector of pointers to their first channels, with a mask `live`. Rows that aren't live read as 0.
Device functions annotate only their constants, because Triton reads annotations as its own types.
"""

# mypy: allow-untyped-defs

from collections.abc import Iterator
from typing import Any

import triton
import triton.language as tl


def _interpreted_range(start: Any, stop: Any, step: Any, **hints: Any) -> Iterator[Any]:
    while start < stop:
        yield start
        start += step


# The loop for run-time bounds, which Triton 3.6's interpreter can't give to range() on NumPy 2.4.
steps = _interpreted_range if triton.knobs.runtime.interpret else tl.range


@triton.jit
def divide(x, BY: tl.constexpr):
    """Quotient and remainder of x >= 0. Unsigned, they take half the instructions."""
    quotient = (x.to(tl.uint32) // BY).to(tl.int32)
    return quotient, x - quotient * BY


@triton.jit
def locate(start, BLOCK: tl.constexpr, AREA: tl.constexpr):
    """Image (64-bit) and position of BLOCK consecutive rows, where an image has AREA rows."""
    image, position = divide((start % AREA).to(tl.int32) + tl.arange(0, BLOCK), AREA)
    return start // AREA + image.to(tl.int64), position


@triton.jit
def class_start(offsets, shots, t):
    """Class t's first support. Without labels there are no offsets."""
    if offsets is None:
        return tl.cast(t * shots, tl.int32)
    else:
        return tl.load(offsets + t)


@triton.jit
def load(rows, live, start, WIDTH: tl.constexpr, BLOCK: tl.constexpr):
    """BLOCK channels from `start` of rows that have WIDTH: [rows, BLOCK]."""
    channels = start + tl.arange(0, BLOCK)[None, :]
    mask = live[:, None]
    if WIDTH // BLOCK * BLOCK != WIDTH:  # the interpreter has no `int % constexpr`
        mask &= channels < WIDTH
    return tl.load(rows[:, None] + channels, mask, other=0.0)


@triton.jit
def store(rows, live, start, WIDTH: tl.constexpr, tile):
    channels = start + tl.arange(0, tile.shape[1])[None, :]
    tl.store(rows[:, None] + channels, tile, live[:, None] & (channels < WIDTH))


@triton.jit
def round_to_tf32(x):
    """Tensor cores drop a float32's last 13 bits, which biases every product towards 0."""
    rounded = ((x.to(tl.int32, bitcast=True) + 0x1000) & -0x2000).to(tl.float32, bitcast=True)
    return tl.where(x == x, rounded, x)  # the carry could turn a NaN into a number


@triton.jit
def dot(a, b, acc, PRODUCTS: tl.constexpr):
    """acc + a·b, in float32."""
    if PRODUCTS == "tf32":
        a, b = round_to_tf32(a), round_to_tf32(b)
    return tl.dot(a, b, acc, input_precision=PRODUCTS)


@triton.jit
def inner(
    a, a_live, b, b_live, acc, WIDTH: tl.constexpr, BLOCK: tl.constexpr, PRODUCTS: tl.constexpr
):
    """acc + the inner products of rows `a` with rows `b`: [a, b].

    At WIDTH <= BLOCK the compiler drops the loop, and hoists a load that the caller's doesn't vary.
    """
    for start in range(0, WIDTH, BLOCK):
        left, right = load(a, a_live, start, WIDTH, BLOCK), load(b, b_live, start, WIDTH, BLOCK)
        acc = dot(left, tl.trans(right), acc, PRODUCTS)
    return acc
