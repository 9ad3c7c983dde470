"""What every conv does between its float32 sums and the next conv's operands.

Float16 has TF32's ten bits and twice its speed, but little range. In *scaled* form a tensor is
stored times the power of two that brings its *limit*, a proven bound on its values, just under
2^15. A row of weights has its own scale, and a layer's limit follows from that of its input.
"""

# mypy: allow-untyped-defs

from functools import lru_cache, partial
from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor
from triton.language.extra.cuda import gdc_wait

from .. import launch
from ..scales import scale_for, unit_for
from ..tiles import round_to_tf32

WIDTH = tl.constexpr(64)  # channels of every map
MOST = tl.constexpr(77)  # a scale's largest exponent, so that its products stay in range
MOST_GRIDS = 256  # that a `Launcher` remembers


class Launcher:
    """A kernel's `Launch` for any number of programs. Its last argument is `OVERLAP`.

    No kernel is specialised on a count, so one binary serves all. Every program has four warps:
    two small programs on an SM beat one large one.
    """

    def __init__(self, kernel: Any, device: torch.device, stages: int = 3) -> None:
        compiled = not triton.knobs.runtime.interpret
        self.overlap = compiled and launch.describe(device).arch >= 90  # see `follow`
        options = {"num_warps": 4, "num_stages": stages, "launch_pdl": self.overlap}
        make = partial(launch.Launch, kernel, device=device, **options)
        self.launch_of = lru_cache(MOST_GRIDS)(make)

    def __call__(self, programs: int, *args: Any) -> None:
        self.launch_of(programs)(*args, self.overlap)


def aligned(tensor: Tensor, dtype: torch.dtype) -> Tensor:
    """As a kernel was compiled for: of this type, contiguous, and on a 16-byte boundary."""
    return launch.aligned((tensor if tensor.dtype == dtype else tensor.to(dtype)).contiguous())


@triton.jit
def follow(OVERLAP: tl.constexpr):
    """With `launch_pdl` (sm_90 and up) a kernel starts before the one ahead of it has ended.

    This waits for that end, so it must come before the kernel's first load or store.
    """
    if OVERLAP:
        gdc_wait()


@triton.jit
def higher(a, b):
    return tl.maximum(a, b, tl.PropagateNan.ALL)


@triton.jit
def within(index, SIZE: tl.constexpr):
    return index.to(tl.uint32) < SIZE


@triton.jit
def activate(x, SLOPE: tl.constexpr):
    return higher(x, 0.0) if SLOPE == 0 else tl.where(x > 0, x, x * SLOPE)


@triton.jit
def as_operand(x, TYPE: tl.constexpr):
    """Tensor cores cut float32 down to TF32. Rounding it first, as cuDNN does, errs far less."""
    if tl.float32 == TYPE:
        x = round_to_tf32(x)
    return x.to(TYPE)


@triton.jit
def gain_and_bias(figures, limit, next_limit):
    """[1, WIDTH] each, for the sums of a layer whose `figures` the fold has made.

    `limit` is the input's and `next_limit` takes the output's; either is None if that is not
    scaled. The gain is positive, so the pool may come before it and the activation after it.
    """
    channels = tl.arange(0, WIDTH)
    gain, bias = tl.full((WIDTH,), 1.0, tl.float32), tl.load(figures + channels)
    if limit is not None:
        gain = tl.load(figures + WIDTH + channels) * unit_for(limit, MOST=MOST)
    if next_limit is not None:
        bound = tl.max(tl.load(figures + 2 * WIDTH + channels) * limit + tl.abs(bias))
        tl.store(next_limit, bound, tl.program_id(0) == 0)
        scale = scale_for(bound, MOST=MOST)
        gain, bias = gain * scale, bias * scale
    return gain[None, :], bias[None, :]
