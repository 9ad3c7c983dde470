"""What the torch back end asks of PyTorch on a GPU. Meta tensors stand in for a GPU's."""

import sys

import pytest
import torch
import torch.nn.functional as F

import toan_kernels as tk
from benchmarks.speed.baselines import best_ops
from benchmarks.speed.baselines.variant import Variant
from toan_kernels.inputs import Attention

from .accuracy import Target, check, relative_error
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
    assert out.shape == (2, 2, 3, 70, c)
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


@pytest.mark.parametrize(
    ("keys", "gradient", "batch"), [(70, True, 3), (70, False, 1), (141, True, 1)]
)
def test_off_the_cpu_a_backward_pass_takes_the_queries_as_a_batch(
    sdpa_calls, keys, gradient, batch
):
    query, key = (
        torch.empty(1, 3, m, 8, device="meta", requires_grad=gradient) for m in (70, keys)
    )
    forms.sdpa(Attention(query, key, key, None, None, None, 1, False, 1.0, 0.0))
    assert [len(operand) for operand in sdpa_calls[0]] == [batch] * 3


OPTIONS = {
    "shots": {},
    "joint": dict(softmax="joint", lead=(2,), mask=True),
    "labels": dict(labels=(1, 0, 1), lead=(2,), mask=True),
}


@pytest.mark.parametrize("options", OPTIONS.values(), ids=OPTIONS)
def test_results_by_pairs(monkeypatch, sdpa_calls, options):
    monkeypatch.setattr(forms, "_by_pairs", lambda x: True)
    check(Target("torch"), Case("tomm", queries=3, key_size=(9, 9), **options))
    assert len(sdpa_calls[0][0]) == 3 * (2 if "lead" in options else 1)


@pytest.fixture
def half_products(monkeypatch):
    """Stands in for a GPU's `bmm`, which can multiply half types into float32."""
    calls, bmm = [], torch.bmm

    def into_float32(left, right, out_dtype):
        calls.append(left.dtype)
        return bmm(left.to(out_dtype), right.to(out_dtype))

    monkeypatch.setattr(forms, "multiplies_into_float32", lambda like: like.itemsize == 2)
    monkeypatch.setattr(torch, "bmm", into_float32)
    return calls


@pytest.mark.parametrize("options", OPTIONS.values(), ids=OPTIONS)
def test_results_of_products_in_half_types(half_products, options):
    check(Target("torch", dtype=torch.bfloat16), Case("tomm", dropout=0.3, **options))
    assert set(half_products) == {torch.bfloat16}


def test_products_in_half_types_keep_the_logits_and_have_second_derivatives(half_products):
    query, key = ((3 + torch.randn(shape)).bfloat16() for shape in ((2, 9, 64), (2, 1, 9, 64)))

    def results(backend, query, key):
        out = tk.tomm(query.requires_grad_(), key, key - 3, layout="tokens", backend=backend)
        (first,) = torch.autograd.grad(out.square().sum(), query, create_graph=True)
        return out, torch.autograd.grad(first.square().sum(), query)[0]

    got, truth = results("torch", query, key), results("reference", query.double(), key.double())
    assert half_products and relative_error(got[0], truth[0]) < torch.finfo(torch.bfloat16).eps
    assert relative_error(got[1], truth[1]) < 0.2


@pytest.mark.parametrize("form", best_ops.ATTENTION)
def test_the_benchmarks_forms_agree_with_the_reference(form):
    tensors = {name: x.float() for name, x in Case("tomm").tensors().items()}
    got = best_ops.tomm(Variant(attention=form), *(x.movedim(-3, -1) for x in tensors.values()))
    assert relative_error(got.movedim(-1, -3), tk.tomm(**tensors, backend="reference")) < 1e-5
