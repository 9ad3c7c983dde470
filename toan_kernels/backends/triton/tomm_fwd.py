"""TOMM's forward pass (Eq. 6): flash attention, with the mean over shots kept in registers."""

# mypy: allow-untyped-defs

import triton
import triton.language as tl

from .tiles import store
from .tomm_tiles import COUNTS, attend, class_rows, class_tile


@triton.jit(do_not_specialize=COUNTS)
def tomm_fwd_kernel(P, C, S, low, size, X, out, stats, A: tl.constexpr):
    """A program owns a tile of rows, one class and a block of value channels."""
    channel = tl.program_id(0) % A.c_blocks * A.block_c
    rows, t = class_tile(tl.program_id(0) // A.c_blocks, P, C, low, size, A)
    mean = attend(X, rows, t, S, channel, stats, A)
    store(class_rows(out, rows, t, C, True, A), rows.live, channel, A.c, mean)
