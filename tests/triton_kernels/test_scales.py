"""The powers of two that bring float32 values into float16's range."""

import math

import pytest
import torch
import triton
import triton.language as tl

from toan_kernels.backends.triton import scales

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
LARGEST = torch.finfo(torch.float32).max


@triton.jit
def scales_kernel(bounds, out, TOP: tl.constexpr, MOST: tl.constexpr):
    bound = tl.load(bounds + tl.arange(0, 8))
    tl.store(out + tl.arange(0, 8), scales.scale_for(bound, TOP, MOST))
    tl.store(out + tl.arange(8, 16), scales.unit_for(bound, TOP, MOST))
    tl.store(out + tl.arange(16, 24), scales.power(scales.exponent_for(bound, TOP, MOST)))


@triton.jit
def largest_kernel(values, count, out, SHARES: tl.constexpr):
    share = tl.program_id(0)
    tl.store(out + share, scales.largest_magnitude(values, count, share, SHARES))


def scales_of(bounds, top, most=126):
    out = torch.empty(3, 8, device=DEVICE)
    scales_kernel[(1,)](torch.tensor(bounds, device=DEVICE), out, top, most)
    assert (out[0] * out[1] == 1).all() and out[0].equal(out[2])
    return out[0].tolist()


@pytest.mark.parametrize("top", [0, 4, 15])
def test_a_scale_brings_its_bound_just_under_the_top(top):
    bounds = [1e-30, 1e-6, 0.99999994, 1.0, -3.0, 65504.0, 1e6, 1e37]
    for bound, scale in zip(bounds, scales_of(bounds, top), strict=True):
        assert 2 ** (top - 1) <= abs(bound) * scale < 2**top
        assert math.log2(scale).is_integer()


@pytest.mark.parametrize("most", [77, 126])
def test_bounds_at_the_ends_of_float32(most):
    bounds = [0.0, -0.0, 1e-45, 1e-39, LARGEST, math.inf, math.nan, -math.nan]
    assert scales_of(bounds, 15, most) == [2.0**most] * 4 + [2.0**-113] * 4


def test_the_largest_magnitude_leaves_out_what_is_not_finite():
    values = torch.ones(3 * 4096 + 8, device=DEVICE)
    values[[5, 6, 4096, 3 * 4096 - 1, -2, -1]] = torch.tensor(
        [math.nan, -math.inf, 2.0, -7.0, -3.0, 9.0], device=DEVICE
    )
    out = torch.empty(2, device=DEVICE)
    largest_kernel[(2,)](values, len(values) - 1, out, 2)
    assert out.tolist() == [7.0, 3.0]
