"""Powers of two that bring float32 values into float16's range, found on the device.

float16 has the ten mantissa bits of TF32 and twice its speed, but it ends at 65,504. So an operand
is multiplied by a *scale*, the largest power of two that keeps a bound on its values under 2^TOP.
That loses no digits, and the float32 sums of its products are multiplied by the *unit*, 1 / scale.

A scale and its unit are always normal float32 numbers. A bound that is 0 or denormal gets the
largest scale, and one that is infinite or NaN gets that of the largest finite number.
"""

# mypy: allow-untyped-defs

import triton
import triton.language as tl

from .tiles import steps

CHUNK = tl.constexpr(4096)  # values that a program reads at a time in `largest_magnitude`


@triton.jit
def power(exponent):
    """2^exponent in float32, where an exponent outside [-126, 127] counts as the nearer end."""
    return ((tl.minimum(tl.maximum(exponent, -126), 127) + 127) << 23).to(tl.float32, bitcast=True)


@triton.jit
def exponent_for(bound, TOP: tl.constexpr = 15, MOST: tl.constexpr = 126):
    """The largest e in [-126, MOST] with |bound| · 2^e < 2^TOP, for a float32 bound.

    A lower MOST leaves room to multiply scales by each other.
    """
    stored = tl.minimum(bound.to(tl.int32, bitcast=True) >> 23 & 255, 254)  # the exponent + 127
    return tl.minimum(tl.maximum(TOP + 126 - stored, -126), MOST)


@triton.jit
def scale_for(bound, TOP: tl.constexpr = 15, MOST: tl.constexpr = 126):
    return ((127 + exponent_for(bound, TOP, MOST)) << 23).to(tl.float32, bitcast=True)


@triton.jit
def unit_for(bound, TOP: tl.constexpr = 15, MOST: tl.constexpr = 126):
    return ((127 - exponent_for(bound, TOP, MOST)) << 23).to(tl.float32, bitcast=True)


@triton.jit
def magnitude(x):
    """|x|, but 0 for infinities and NaN, whose scale would flush every other value to 0."""
    return tl.where(tl.abs(x) < float("inf"), tl.abs(x), 0.0)


@triton.jit
def largest_magnitude(values, count, share=0, SHARES: tl.constexpr = 1, UNROLL: tl.constexpr = 1):
    """The largest `magnitude` among `count` consecutive float32 values.

    Where SHARES programs divide the values among them, it is the largest in this `share`.
    """
    largest = tl.zeros((CHUNK,), tl.float32)
    for start in steps(share * CHUNK, count, SHARES * CHUNK, loop_unroll_factor=UNROLL):
        index = start + tl.arange(0, CHUNK)
        largest = tl.maximum(largest, magnitude(tl.load(values + index, index < count, other=0.0)))
    return tl.max(largest)
