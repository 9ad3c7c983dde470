"""Matrix products, with the layouts of the PTX manual's "Matrix Fragments" sections.

A warp's 32 lanes form 8 groups of 4. A register holds one TF32 element, or two of 16 bits.
"""

import numpy as np

from .memory import SEVERAL
from .numbers import BITS, decode
from .threads import WARP, executes
from .transfers import finished_groups

WARPGROUP = 4 * WARP
DEPTH_BYTES = 32  # the inner side of a wgmma, in every type


def _fragments(threads, registers, kind):
    """[warp, group, lane in the group, register, element]"""
    bits = np.stack([threads.bits(register, "b32") for register in registers], 1)
    return decode(bits.view(BITS[kind]), kind).reshape(-1, 8, 4, len(registers), 4 // _size(kind))


def _size(kind):
    return BITS[kind].itemsize


def _left(threads, registers, kind):
    """A, [warp, 16, depth]. Registers alternate between rows 0–7 and rows 8–15."""
    x = _fragments(threads, registers, kind)
    x = x.reshape(*x.shape[:3], -1, 2, x.shape[-1])
    return np.einsum("wglkhe->whgkle", x).reshape(len(x), 16, -1)


def _right(threads, registers, kind):
    """B, [warp, depth, 8]. A group holds a column."""
    x = _fragments(threads, registers, kind)
    return np.einsum("wglke->wkleg", x).reshape(len(x), -1, 8)


def _product(a, b):
    """Rounded once, so that a product and its transpose have the same bits, as on a GPU."""
    return (a.astype(np.float64) @ b.astype(np.float64)).astype(np.float32)


def _accumulate(threads, product, results, addends, keep=True):
    """`product` is [warp, 16, n]. Four registers hold 8 columns: two of a row, two 8 rows below."""
    product = product.reshape(threads.count // WARP, 2, 8, -1, 4, 2)
    product = np.einsum("whgnle->nhewgl", product).reshape(len(results), threads.count)
    before = np.stack([threads.get(register, "f32") for register in addends])
    for register, values in zip(results, product + np.where(keep, before, 0), strict=True):
        threads.set(register, values, "f32")


def _operand_type(instruction):
    result, kind = instruction.types[:2]
    if result != "f32" or kind not in ("f16", "bf16", "tf32"):
        raise NotImplementedError(f"a product of {kind} into {result}")
    return kind


@executes("mma")
def warp_product(threads, instruction):
    kind, (results, a, b, addends) = _operand_type(instruction), instruction.operands
    _accumulate(
        threads, _product(_left(threads, a, kind), _right(threads, b, kind)), results, addends
    )


def _described(threads, descriptor, length, kind, transposed):
    """The [length, depth] matrix in shared memory that a wgmma's descriptor points at.

    It is stored in tiles of 8 lines, each as wide as the swizzle, whose 16-byte pieces are permuted
    by the line's number. A line runs along the depth, or along the length if `transposed`.
    Without a swizzle a line is one such piece.
    """
    start, leading, stride = (16 * (descriptor >> shift & 0x3FFF) for shift in (0, 16, 32))
    width = (16, 128, 64, 32)[descriptor >> 62]
    if width > 16 and descriptor >> 49 & 7:
        raise NotImplementedError("a swizzled wgmma operand with a base offset")
    size = _size(kind)
    along, deep = np.ogrid[:length, : DEPTH_BYTES // size]
    if transposed:
        if width == 16:  # the two offsets then trade places
            leading, stride = stride, leading
        tile, byte = divmod(along * size, width)
        addresses = start + tile * leading + deep // 8 * stride + deep % 8 * width + byte
    else:
        tile, byte = divmod(deep * size, width)
        addresses = start + tile * leading + along // 8 * stride + along % 8 * width + byte
    addresses ^= addresses // 128 % (width // 16) * 16
    index = threads.shared.span(addresses.ravel(), size)
    data = threads.shared.read(index, SEVERAL)
    threads.shared.multiplying[index] += 1
    threads.products[-1].append(index)
    return decode(data.view(BITS[kind]), kind).reshape(length, -1)


@executes("wgmma")
def warpgroup_product(threads, instruction):
    """The product is taken at once, but its operands count as being read until the wait."""
    action = instruction.modifiers[0]
    if action == "commit_group":
        threads.products.append([])
    elif action == "wait_group":
        for index in finished_groups(threads.products, instruction):
            threads.shared.multiplying[index] -= 1
            threads.shared.check(index, SEVERAL, writing=False)
    elif action == "mma_async":
        kind, (results, a, b, keep, *flags) = _operand_type(instruction), instruction.operands
        a_sign, b_sign, *transposed = map(int, flags)
        # TF32 has neither flag, and an A in registers has none of its own.
        a_transposed, b_transposed = [0, 0, *transposed][-2:]

        def matrices(register, length, transposed):
            descriptors = threads.get(register, "b64")[::WARPGROUP].tolist()
            return np.stack([_described(threads, d, length, kind, transposed) for d in descriptors])

        b = matrices(b, 2 * len(results), b_transposed).swapaxes(1, 2)
        a = _left(threads, a, kind) if isinstance(a, list) else matrices(a, 64, a_transposed)
        product = a_sign * b_sign * _product(a.reshape(len(b), 64, -1), b)
        _accumulate(threads, product, results, results, threads.bits(keep, "pred"))
