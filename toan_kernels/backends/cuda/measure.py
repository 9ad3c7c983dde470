"""Measures float32 inputs in one launch, so that the CUDA kernel can run them in scaled float16.

The result is one float32 tensor: `WeightSizes` of csrc/cuda/layout.cuh, the conv's unit in each of
its shares, the largest magnitude of each pair's prototype, and that of each query's features.
"""

# mypy: allow-untyped-defs

import triton
import triton.language as tl

from toan_kernels.backends.triton.scales import largest_magnitude, magnitude, unit_for

from . import variant

UNIT, ROW_SUM, BIAS = tl.constexpr(0), tl.constexpr(3), tl.constexpr(5)  # U's, and V's is the next
SHARES_AT = tl.constexpr(7)
CONV_SHARES = tl.constexpr(variant.CONV_SHARES)
PAIRS_AT = tl.constexpr(SHARES_AT.value + CONV_SHARES.value)
WEIGHT_PROGRAMS = tl.constexpr(2 + CONV_SHARES.value)

CONV_FAN = tl.constexpr(9 * variant.CHANNELS)  # the conv's weights for one channel of Z
GROUP_WIDTH = tl.constexpr(variant.CHANNELS // variant.GROUPS)
ROWS = tl.constexpr(256)  # of U or V at a time
# The kernel divides one factor of Z by Z's unit before it multiplies by the other. If that other's
# bound were 0, the unit would be so small that the quotient overflows.
LEAST_BIAS = tl.constexpr(2.0**-100)


@triton.jit
def measure_projection(weight, bias, sizes, M: tl.constexpr):
    largest, row_sum = tl.zeros((ROWS,), tl.float32), tl.zeros((ROWS,), tl.float32)
    for start in range(0, M, ROWS):
        rows = start + tl.arange(0, ROWS)[:, None]
        tile = tl.load(weight + rows * GROUP_WIDTH + tl.arange(0, GROUP_WIDTH), rows < M, other=0.0)
        largest = tl.maximum(largest, tl.max(magnitude(tile), 1))
        row_sum = tl.maximum(row_sum, tl.sum(magnitude(tile), 1))
    tl.store(sizes + UNIT, unit_for(tl.max(largest)))
    tl.store(sizes + ROW_SUM, tl.max(row_sum))
    tl.store(sizes + BIAS, tl.maximum(largest_magnitude(bias, M), LEAST_BIAS))


@triton.jit(do_not_specialize=["pairs"])
def measure_kernel(
    prototypes, features, u, v, u_bias, v_bias, conv, sizes, pairs,
    MAP: tl.constexpr, M: tl.constexpr,
):  # fmt: skip
    """A program owns U, V, a share of the conv, or the MAP values of one map."""
    program = tl.program_id(0)
    image = program.to(tl.int64) - WEIGHT_PROGRAMS
    if program == 0:
        measure_projection(u, u_bias, sizes, M)
    elif program == 1:
        measure_projection(v, v_bias, sizes + 1, M)
    elif program < WEIGHT_PROGRAMS:
        largest = largest_magnitude(conv, M * CONV_FAN, program - 2, CONV_SHARES)
        tl.store(sizes + SHARES_AT + program - 2, unit_for(largest))
    elif image < pairs:
        tl.store(sizes + PAIRS_AT + image, largest_magnitude(prototypes + image * MAP, MAP))
    else:
        tl.store(sizes + PAIRS_AT + image, largest_magnitude(features + (image - pairs) * MAP, MAP))
