"""PTX's types. Registers hold bits; `decode` and `encode` turn them into values and back.

The value of a 16-bit float is a float32, and that of a pair (bf16x2) has an axis of two more.
"""

import numpy as np

TYPES = {
    f"{kind}{8 * size}": np.dtype(f"{code}{size}")
    for kind, code in (("b", "u"), ("u", "u"), ("s", "i"))
    for size in (1, 2, 4, 8)
}
TYPES |= {"pred": np.dtype(bool), "f32": np.dtype("f4"), "f64": np.dtype("f8")}
NARROW_FLOATS = {"f16": "u2", "bf16": "u2", "f16x2": "u4", "bf16x2": "u4", "tf32": "u4"}
TYPES |= {kind: np.dtype(code) for kind, code in NARROW_FLOATS.items()}
TYPES["s16x2"] = np.dtype("u4")

# The unsigned type that holds each type's bits.
BITS = {kind: np.dtype(f"u{dtype.itemsize}") for kind, dtype in TYPES.items()}
BITS["pred"] = TYPES["pred"]

TF32_BITS = 0xFFFFE000  # tensor cores ignore the last 13 bits of a float32


def decode(bits, kind):
    if kind.endswith("x2"):
        return decode(np.ascontiguousarray(bits)[..., None].view("u2"), kind[:-2])
    if kind not in NARROW_FLOATS:
        return bits.view(TYPES[kind])
    if kind == "f16":
        return bits.view("f2").astype("f4")
    return (bits.astype("u4") << 16 if kind == "bf16" else bits & TF32_BITS).view("f4")


def encode(values, kind):
    """Rounds to the nearest value: ties go to even, and in TF32 away from zero."""
    if kind.endswith("x2"):
        return np.ascontiguousarray(encode(values, kind[:-2])).view("u4")[..., 0]
    if kind not in NARROW_FLOATS:
        return values.astype(TYPES[kind], copy=False).view(BITS[kind])
    if kind == "f16":
        return values.astype("f2").view("u2")
    bits = np.where(np.isnan(values), np.nan, values).astype("f4").view("u4")
    if kind == "tf32":
        return (bits + 0x1000) & TF32_BITS
    return ((bits + 0x7FFF + (bits >> 16 & 1)) >> 16).astype("u2")


def literal(text, kind):
    """The bits of a constant such as -1, 0x10U or 0f3F800000."""
    number = int(text[2:], 16) if text[:2] in ("0f", "0d") else int(text.rstrip("U"), 0)
    return BITS[kind].type(number % 256 ** BITS[kind].itemsize)
