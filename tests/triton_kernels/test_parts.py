"""Products of float16 parts keep float32's precision over its whole range."""

import pytest
import torch
import triton
import triton.language as tl

from tests.kernels.accuracy import relative_error
from toan_kernels.backends.triton.parts import inner, split_rows

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"


@triton.jit
def product_kernel(left, right, out):
    square = tl.arange(0, 32)[:, None] * 32 + tl.arange(0, 32)[None, :]
    a, a_units = split_rows(tl.load(left + square))
    b, b_units = split_rows(tl.load(right + square))
    tl.store(out + square, inner(a, b) * a_units[:, None] * b_units[None, :])


@pytest.mark.parametrize("size", [1e-20, 1.0, 1e20])
def test_each_row_has_its_own_scale(size):
    left, right = torch.randn(2, 32, 32, generator=torch.Generator().manual_seed(0)).to(DEVICE)
    left *= size * torch.logspace(-8, 8, 32, device=DEVICE)[:, None]
    out = torch.empty_like(left)
    product_kernel[(1,)](left, right, out)
    truth = left.double() @ right.double().T
    norms = truth.norm(dim=1, keepdim=True)
    assert relative_error(out / norms, truth / norms) < 1e-6
