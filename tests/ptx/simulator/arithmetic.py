"""Instructions that stay within a thread. Approximate ones, such as ex2, are exact here."""

import operator

import numpy as np

from .numbers import BITS, TYPES
from .threads import executes


def _divide(x, y):
    return x / y if x.dtype.kind == "f" else (x - np.fmod(x, y)) // y  # integers round to zero


ELEMENTWISE = {
    "add": np.add,
    "sub": np.subtract,
    "div": _divide,
    "rem": np.fmod,
    "neg": np.negative,
    "abs": np.abs,
    "and": np.bitwise_and,
    "or": np.bitwise_or,
    "xor": np.bitwise_xor,
    "not": np.invert,
    "fma": lambda x, y, z: x.astype("f8") * y + z,
    "ex2": np.exp2,
    "lg2": np.log2,
    "rcp": np.reciprocal,
    "sqrt": np.sqrt,
    "rsqrt": lambda x: 1 / np.sqrt(x),
}
COMPARISONS = {name: getattr(operator, name) for name in ("eq", "ne", "lt", "le", "gt", "ge")}
TO_WHOLE = {"rni": np.rint, "rzi": np.trunc, "rmi": np.floor, "rpi": np.ceil}


def _sources(threads, instruction):
    return [threads.get(operand, instruction.types[-1]) for operand in instruction.operands[1:]]


def _finish(threads, instruction, values):
    if "relu" in instruction.modifiers:
        values = np.maximum(values, 0)  # NaN stays NaN
    threads.set(instruction.operands[0], values, instruction.types[0])


@executes(*ELEMENTWISE)
def elementwise(threads, instruction):
    function = ELEMENTWISE[instruction.opcode]
    _finish(threads, instruction, function(*_sources(threads, instruction)))


@executes("min", "max")
def extreme(threads, instruction):
    name = instruction.opcode
    function = getattr(np, f"{name}imum" if "NaN" in instruction.modifiers else f"f{name}")
    _finish(threads, instruction, function.reduce(_sources(threads, instruction)))


@executes("mul", "mad")
def multiply(threads, instruction):
    (kind,), (result, x, y, *addend) = instruction.types, instruction.operands
    x, y = threads.get(x, kind), threads.get(y, kind)
    width = 8 * x.itemsize
    if "wide" in instruction.modifiers:
        kind = f"{kind[0]}{2 * width}"
        product = x.astype(TYPES[kind]) * y
    elif "hi" in instruction.modifiers:
        product = (x.astype(object) * y.astype(object) >> width).astype(x.dtype)
    else:
        product = x * y
    threads.set(result, product + threads.get(*addend, kind) if addend else product, kind)


@executes("mov")
def move(threads, instruction):
    """Also packs a vector into one register, or unpacks it; its first element is the lowest."""
    (kind,), (result, source) = instruction.types, instruction.operands
    width = 8 * BITS[kind].itemsize
    if isinstance(result, list):
        for i, register in enumerate(result):
            part = threads.bits(source, kind) >> i * width // len(result)
            threads.set(register, part, f"b{width // len(result)}")
    elif isinstance(source, list):
        parts = [threads.bits(part, f"b{width // len(source)}") for part in source]
        threads.set_bits(result, np.stack(parts, 1).view(BITS[kind])[:, 0])
    else:
        threads.set_bits(result, threads.bits(source, kind))


@executes("cvt")
def convert(threads, instruction):
    values = _sources(threads, instruction)
    values = values[0] if len(values) == 1 else np.stack(values[::-1], 1)  # the first is the upper
    for rounding in TO_WHOLE.keys() & instruction.modifiers:
        values = TO_WHOLE[rounding](values)
    _finish(threads, instruction, values)


@executes("selp")
def select(threads, instruction):
    (kind,), (result, x, y, which) = instruction.types, instruction.operands
    x, y = threads.bits(x, kind), threads.bits(y, kind)
    threads.set_bits(result, np.where(threads.bits(which, "pred"), x, y))


def _compared(threads, instruction):
    if len(instruction.operands) != 3:
        raise NotImplementedError("a comparison that is combined with a predicate")
    x, y = _sources(threads, instruction)
    test, unordered = instruction.modifiers[0], (x != x) | (y != y)
    if test in ("nan", "num"):
        return unordered == (test == "nan")
    # ltu is lt, or true of NaN
    return np.where(unordered, test.endswith("u"), COMPARISONS[test[:2]](x, y))


@executes("set")
def compare_to_mask(threads, instruction):
    """Each half of the result is all ones where the comparison of those halves holds."""
    if instruction.types not in (("u32", "f16x2"), ("u32", "bf16x2")):
        raise NotImplementedError("a comparison into a register, other than of pairs")
    halves = np.where(_compared(threads, instruction), 0xFFFF, 0).astype("u2")
    threads.set_bits(instruction.operands[0], halves.view("u4")[:, 0])


@executes("setp")
def compare(threads, instruction):
    holds = _compared(threads, instruction)
    # Comparing pairs gives two results, `p|q`.
    registers = instruction.operands[0].split("|")
    for register, column in zip(registers, holds.reshape(threads.count, -1).T, strict=True):
        threads.set_bits(register, column)


@executes("shl", "shr")
def shift(threads, instruction):
    """NumPy, like PTX, shifts everything out when the distance is the width or more."""
    x = threads.get(instruction.operands[1], instruction.types[0])
    distance = np.minimum(threads.get(instruction.operands[2], "u32"), 64).astype(x.dtype)
    _finish(threads, instruction, x << distance if instruction.opcode == "shl" else x >> distance)


@executes("shf")
def funnel_shift(threads, instruction):
    low, high, distance = (x.astype("u8") for x in _sources(threads, instruction))
    distance = distance % 32 if "wrap" in instruction.modifiers else np.minimum(distance, 32)
    both, left = high << 32 | low, "l" in instruction.modifiers
    _finish(threads, instruction, both << distance >> 32 if left else both >> distance)


@executes("popc")
def count_bits(threads, instruction):
    (kind,), (result, source) = instruction.types, instruction.operands
    octets = threads.bits(source, kind)[:, None].copy().view("u1")
    threads.set(result, np.unpackbits(octets, axis=1).sum(1), "u32")


@executes("bfe")
def extract_field(threads, instruction):
    x, start, length = _sources(threads, instruction)
    width = 8 * x.itemsize
    length = np.minimum(length, width - start)
    _finish(threads, instruction, x << (width - start - length) >> (width - length))


@executes("bfi")
def insert_field(threads, instruction):
    field, x, start, length = _sources(threads, instruction)
    mask = ((np.ones_like(x) << length) - 1) << start
    _finish(threads, instruction, x & ~mask | field << start & mask)


@executes("prmt")
def permute_bytes(threads, instruction):
    """Each digit of the selector picks one of eight bytes; its high bit asks for the sign only."""
    if len(instruction.modifiers) > 1:
        raise NotImplementedError("a mode of prmt")
    x, y, selector = _sources(threads, instruction)
    digits = selector[:, None].astype("i8") >> np.array([0, 4, 8, 12])
    picked = np.take_along_axis(np.stack([x, y], 1).view("i1"), digits & 7, 1)
    _finish(threads, instruction, np.where(digits & 8, picked >> 7, picked).view("u4")[:, 0])
