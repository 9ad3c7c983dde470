"""The squared distance of TOMM's prototypes from a target, taken while they are in registers."""

# mypy: allow-untyped-defs

import triton
import triton.language as tl

from .tiles import load, store
from .tomm_tiles import COUNTS, attend, class_rows, class_tile, query_rows


@triton.jit(do_not_specialize=COUNTS)
def tomm_distance_kernel(
    P, C, S, low, size, X, target, weights, grad, squares, residuals, stats, A: tl.constexpr
):
    """A program owns a tile of rows, one class and a block of value channels.

    Going forward, `squares` takes its share of each row's weighted distance. Given `grad`, it takes
    that of the weights' gradient, and the window's `residuals` take the prototypes' gradient.
    """
    block = tl.program_id(0) % A.c_blocks
    channel = block * A.block_c
    rows, t = class_tile(tl.program_id(0) // A.c_blocks, P, C, low, size, A)
    difference = attend(X, rows, t, S, channel, stats, A)
    difference -= load(query_rows(target, rows, A.c), rows.live, channel, A.c, A.block_c)
    weight = tl.full((A.block_rows,), 1.0, tl.float32)
    if weights is not None:
        weight = tl.load(query_rows(weights, rows, 1), rows.live, other=0.0)
    factor = weight
    if grad is not None:
        factor = tl.load(grad + rows.p * C + t, rows.live, other=0.0)
        residual = difference * (2 * factor * weight)[:, None]
        store(class_rows(residuals, rows, t, C, False, A), rows.live, channel, A.c, residual)
    if squares is not None:
        places = ((rows.p * C + t) * A.c_blocks + block) * A.n + rows.position
        tl.store(squares + places, factor * tl.sum(difference * difference, 1), rows.live)
