"""Device functions that work on two 16-bit numbers at a time.

Triton converts float32 to 16 bits one number at a time, and compares and selects in float32. With
these instructions `gpbp_roll_inputs_kernel` took 355 µs on an H100, and without them 489. The
interpreter has no assembly, so it gets the same results from plain Triton.
"""

# mypy: allow-untyped-defs

import triton
import triton.language as tl

ASSEMBLY = tl.constexpr(not triton.knobs.runtime.interpret)


@triton.jit
def convert_pairs(x, INSTRUCTION: tl.constexpr, TYPE: tl.constexpr):
    PAIR: tl.constexpr = ".bf16x2" if TYPE.is_bf16() else ".f16x2"
    CODE: tl.constexpr = INSTRUCTION + PAIR + ".f32 $0, $2, $1;"
    return tl.inline_asm_elementwise(CODE, "=r,r,r", [x], TYPE.value, True, 2)


@triton.jit
def narrow(x, TYPE: tl.constexpr):
    """float32 in a 16-bit type."""
    return convert_pairs(x, "cvt.rn", TYPE) if ASSEMBLY else x.to(TYPE)


@triton.jit
def narrow_relu(x, TYPE: tl.constexpr):
    """The ReLU of float32, in a 16-bit type. NaN stays NaN."""
    if ASSEMBLY:
        return convert_pairs(x, "cvt.rn.relu", TYPE)
    else:
        return tl.maximum(x, 0.0, propagate_nan=tl.PropagateNan.ALL).to(TYPE)


@triton.jit
def gate(x, by):
    """x, but 0 where `by` <= 0. It needs sm_90."""
    if ASSEMBLY:
        PAIR: tl.constexpr = "bf16x2" if x.dtype == tl.bfloat16 else "f16x2"
        TEST: tl.constexpr = "{.reg .b32 m; mov.b32 m, 0; set.gtu.u32." + PAIR + " m, $2, m;"
        CODE: tl.constexpr = TEST + " and.b32 $0, $1, m;}"
        return tl.inline_asm_elementwise(CODE, "=r,r,r", [x, by], x.dtype, True, 2)
    else:
        return tl.where(by <= 0, 0.0, x).to(x.dtype)
