"""Attention stays within its bounds on huge logits. tests/ptx runs the same inputs in bfloat16."""

import numpy as np
import pytest
import torch
from triton.runtime import interpreter

from tests.kernels.accuracy import Target, assert_same_bits, check, differentiate
from tests.kernels.cases import Case

from .outliers import Outliers

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
TYPES = [torch.float32, torch.float16] + [torch.bfloat16] * (DEVICE == "cuda")
CASES = {
    "narrow": Case("tomm", key_size=(5, 14), shots=1),
    "shots": Case("tomm", ways=2, shots=2, dropout=0.25),
    "wide": Case("tomm", key_channels=136, shots=1),
}


@pytest.fixture(autouse=True)
def products_as_on_a_gpu(monkeypatch):
    """There a product and its transpose have the same bits, which the backward pass counts on."""

    def create_dot(a, b, acc, *options):
        product = a.data.astype(np.float64) @ b.data.astype(np.float64) + acc.data
        return interpreter.TensorHandle(product.astype(np.float32), acc.dtype.scalar)

    monkeypatch.setattr(interpreter.interpreter_builder, "create_dot", create_dot)


@pytest.mark.parametrize("dtype", TYPES, ids=str)
@pytest.mark.parametrize("case", CASES.values(), ids=CASES)
def test_outliers(case, dtype):
    Outliers(case).check(Target("triton", DEVICE, dtype))


@pytest.mark.parametrize("dtype", TYPES, ids=str)
@pytest.mark.parametrize("shift", [torch.relu, lambda x: x + 10], ids=["relu", "offset"])
def test_features_with_a_common_mean(dtype, shift):
    """The keys' mean multiplies whatever a row of the logits' gradient fails to cancel."""
    case = Case("tomm", queries=1, ways=1, shots=1, key_size=(16, 16))
    check(Target("triton", DEVICE, dtype), case, {n: shift(x) for n, x in case.tensors().items()})


@pytest.mark.parametrize("channels", [16, 136])
def test_a_huge_masked_key_and_value_cost_the_others_no_digits(channels):
    case, target = (
        Case("tomm", mask=True, channels=channels, ways=1, shots=3),
        Target("triton", DEVICE),
    )
    tensors, mask = case.tensors(), case.key_mask()[:, :, None]
    padded = tensors | {name: tensors[name].where(mask, 1e30) for name in ("key", "value")}
    assert_same_bits(differentiate(case, "triton", target.place(padded)), check(target, case))
