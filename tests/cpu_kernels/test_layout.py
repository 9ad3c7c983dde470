"""The kernel that moves the channels of NCHW maps last."""

import pytest
import torch

import toan_kernels as tk
from toan_kernels.backends.cpu import layout

from ..kernels.accuracy import check
from ..kernels.cases import Case


def channels_last(maps, as_rows=False):
    moved = maps.flatten(-2).mT if as_rows else maps.movedim(-3, -1)
    return layout.CpuPlan(None, False).dense(moved).view(maps.movedim(-3, -1).shape)


@pytest.fixture
def copies(monkeypatch):
    """The shapes that the kernel copied. It takes maps however few."""
    shapes, copy = [], layout.contiguous
    monkeypatch.setattr(layout, "FEWEST", 1)
    monkeypatch.setattr(layout, "contiguous", lambda x: shapes.append(x.shape) or copy(x))
    return shapes


@pytest.mark.parametrize(
    "shape", [(1, 16, 4, 4), (3, 17, 5, 5), (2, 5, 40, 1, 19), (1, 64, 19, 19), (13, 31, 33, 1)]
)
@pytest.mark.parametrize("dtype", layout.TYPES, ids=str)
@pytest.mark.parametrize("as_rows", [False, True])
def test_every_element_arrives(float32_set, set_threads, copies, shape, dtype, as_rows):
    set_threads(3)
    maps = torch.randn(shape).to(dtype)
    moved = channels_last(maps, as_rows)
    assert len(copies) == 1 and moved.is_contiguous()
    assert torch.equal(moved, maps.movedim(-3, -1))


@pytest.mark.parametrize(
    "maps",
    [torch.randn(2, 15, 5, 5), torch.randn(2, 16, 3, 5), torch.randn(2, 16, 5, 6)[..., 1:]],
    ids=["channels", "positions", "strides"],
)
def test_other_maps_are_left_to_pytorch(copies, maps):
    moved = channels_last(maps)
    assert not copies and moved.is_contiguous()
    assert torch.equal(moved, maps.movedim(-3, -1))


@pytest.mark.parametrize("op", ["tomm", "tomm_distance", "gpbp", "tomm_gpbp"])
def test_gradients_pass_through_it(target, copies, op):
    check(target, Case(op, channels=20))
    assert copies


def test_second_derivatives_after_a_change_in_place(copies):
    torch.manual_seed(0)
    query, key = torch.randn(2, 16, 5, 5, requires_grad=True), torch.randn(2, 1, 16, 5, 5)

    def second(backend):
        features = query * 1
        out = tk.tomm(features, key, backend=backend)
        features.zero_()
        (first,) = torch.autograd.grad(out.square().sum(), query, create_graph=True)
        return torch.autograd.grad(first.square().sum(), query)[0]

    torch.testing.assert_close(second("cpu"), second("reference"), rtol=1e-4, atol=1e-3)
    assert len(copies) >= 2
