"""Products of float32 values on float16 tensor cores.

A float32 value, scaled by a power of two from `scales`, is the sum of a *high* and a *low* float16
part, which together hold 22 of its 24 bits. A product is low·high + high·low + high·high.

An *operand* is a tuple of tiles: (high, low) for float32, and the tile alone for the half types.
So one kernel serves all types. In memory a row's low part follows its high part.
"""

# mypy: allow-untyped-defs

import triton
import triton.language as tl

from .scales import scale_for, unit_for


@triton.jit
def split(x):
    """The operand for float32 values that are already scaled into float16's range."""
    high = x.to(tl.float16)
    return high, (x - high.to(tl.float32)).to(tl.float16)


@triton.jit
def split_rows(x):
    """The operand for a float32 tile, and each row's unit: a row is unit · (high + low)."""
    largest = tl.max(tl.abs(x), 1)
    return split(x * scale_for(largest)[:, None]), unit_for(largest)


@triton.jit
def load_parts(addresses, LOW: tl.constexpr, PARTS: tl.constexpr):
    """An operand whose low part, if it has one, lies LOW elements after these addresses."""
    if PARTS == 1:
        return (tl.load(addresses),)
    else:
        return tl.load(addresses), tl.load(addresses + LOW)


@triton.jit
def store_parts(addresses, LOW: tl.constexpr, operand, mask=None):
    for i in tl.static_range(len(operand)):
        tl.store(addresses + i * LOW, operand[i], mask)


@triton.jit
def inner(a, b, acc=None):
    """acc + a·bᵀ. The small terms come first, so that few sums are truncated at full size."""
    if len(a) == 2:
        acc = tl.dot(a[0], b[1].T, tl.dot(a[1], b[0].T, acc))
    return tl.dot(a[0], b[0].T, acc)


@triton.jit
def mirrored_inner(b, a, acc=None):
    """The transpose of `inner(a, b)`, to the last bit: it adds the same terms in the same order."""
    if len(a) == 2:
        acc = tl.dot(b[1], a[0].T, tl.dot(b[0], a[1].T, acc))
    return tl.dot(b[0], a[0].T, acc)


@triton.jit
def add_product(acc, weights, b):
    """acc + weights·b, for float32 `weights` within the range of b's type."""
    if len(b) == 1:
        return tl.dot(weights.to(b[0].dtype), b[0], acc)
    else:
        # A mask of bits splits in fewer instructions than converting back does.
        top = (weights.to(tl.int32, bitcast=True) & -0x2000).to(tl.float32, bitcast=True)
        high, low = top.to(tl.float16), (weights - top).to(tl.float16)
        return tl.dot(high, b[0], tl.dot(low, b[0], tl.dot(high, b[1], acc)))
