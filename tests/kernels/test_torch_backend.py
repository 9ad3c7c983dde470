"""What the torch back end asks of PyTorch on a GPU. Meta tensors stand in for a GPU's."""

import sys

import pytest
import torch
import torch.nn.functional as F

import toan_kernels as tk
from toan_kernels.inputs import Attention

from .cases import Case

forms = sys.modules["toan_kernels.backends.torch.tomm"]


@pytest.fixture
def sdpa_calls(monkeypatch):
    calls, sdpa = [], F.scaled_dot_product_attention

    def spy(query, key, value, *args, **kwargs):
        calls.append((query, key, value))
        return sdpa(query, key, value, *args, **kwargs)

    monkeypatch.setattr(F, "scaled_dot_product_attention", spy)
    return calls


@pytest.mark.parametrize("joint", [False, True])
@pytest.mark.parametrize(("d", "c"), [(64, 64), (64, 32), (3, 21)])
def test_off_the_cpu_sdpa_gets_dense_operands_of_aligned_widths(sdpa_calls, d, c, joint):
    shapes = (2, 3, 70, d), (2, 4, 70, d), (2, 4, 70, c), (3,)
    tensors = [torch.empty(shape, device="meta", dtype=torch.float16) for shape in shapes]
    out = forms.sdpa(Attention(*tensors, None, None, 2, joint, 1.0, 0.0))
    assert out.shape == (2, 2, 3 * 70, c)
    (operands,) = sdpa_calls
    assert all(x.is_contiguous() and x.shape[-1] % 8 == 0 for x in operands)
    assert all(0 not in x.stride() for x in operands)


@pytest.mark.parametrize(
    ("device", "channels", "fused"), [("cpu", 16, True), ("cpu", 24, False), ("meta", 16, False)]
)
def test_sdpa_is_used_only_where_it_is_known_to_be_fused(sdpa_calls, device, channels, fused):
    tensors = Case("tomm", key_size=(9, 9), channels=channels).tensors()
    tk.tomm(**{name: x.to(device) for name, x in tensors.items()}, backend="torch")
    assert bool(sdpa_calls) == fused
