"""The two Triton searches: which one a call takes, how they cut their work, and what compiles."""

import pytest
import torch

from toan_kernels.backends import reference
from toan_kernels.backends.triton import launch, nearest
from toan_kernels.inputs import Search

from ..kernels.conftest import DEVICE


def search(query, key, k=2, euclidean=False, mask=None):
    return Search(query, key, None, mask, 1, k, euclidean)


def assert_same_as_reference(x, kind):
    plan = nearest.plan_nearest(x, False)
    assert type(plan) is kind
    values, indices = plan.forward(x)[0]
    truth = reference.nearest(x._replace(query=x.query.double(), key=x.key.double()))
    assert torch.equal(indices, truth[1])
    torch.testing.assert_close(values.double(), truth[0], rtol=1e-5, atol=0)
    return plan


@pytest.mark.parametrize("euclidean", [False, True])
def test_bounds_are_held_for_a_few_rows_at_a_time(monkeypatch, euclidean):
    monkeypatch.setattr(nearest, "MOST_BOUNDS", 1)
    query, key = (torch.randint(-9, 10, s, device=DEVICE) for s in [(2, 2, 70, 8), (2, 1, 12, 8)])
    x = search(query.float(), key.float(), 9, euclidean)
    assert len(assert_same_as_reference(x, nearest.BoundedSearch).passes) == 2


@pytest.mark.parametrize("euclidean", [False, True])
def test_a_class_with_more_groups_than_a_program_holds(euclidean):
    """The keys differ by less than the product's rounding, so the bounds tell nothing."""
    centre = torch.randint(4000, 8000, (4,), device=DEVICE).float()
    key = centre + torch.zeros(1, 2, 1100, 4, device=DEVICE)
    key[..., 0] += torch.rand(2, 1100, device=DEVICE).argsort(-1) / 1024
    query = centre + 2 if euclidean else torch.eye(4, device=DEVICE)[0]
    mask = torch.rand(1, 2, 1100, device=DEVICE) < 0.05
    x = search(query.view(1, 1, 1, 4), key, 9, euclidean, mask)
    assert assert_same_as_reference(x, nearest.BoundedSearch).window * 8 < 1100


def test_a_class_beyond_32_bits_of_elements():
    """Its offsets leave out all other keys, so their memory is never touched."""
    if DEVICE == "cpu":
        pytest.skip("the interpreter copies all 4 GiB")
    key = torch.empty(1, 2**17 + 1, 128, 128, dtype=torch.float16, device=DEVICE)
    last = key[:, -1:].normal_()
    offsets = torch.tensor([2**17, 2**17 + 1], dtype=torch.int32, device=DEVICE)
    x = Search(last[:, :, 5:7].clone(), key, offsets, None, 0, 1, False)
    for kind in (nearest.DotSearch, nearest.BoundedSearch):
        assert kind(x, False).forward(x)[0][1].flatten().tolist() == [5, 6]


@pytest.mark.parametrize("euclidean", [False, True])
@pytest.mark.parametrize("dtype", [torch.float16, torch.float32], ids=str)
def test_other_lengths_compile_nothing_new(monkeypatch, euclidean, dtype):
    binaries = set()

    def record(self, *args):
        function = self.kernel.fn
        free = getattr(self.kernel, "do_not_specialize", None)
        free = free or self.kernel.kwargs["do_not_specialize"]  # the interpreter's
        named = zip(function.__code__.co_varnames, args, strict=False)
        forms = [getattr(arg, "dtype", arg) for name, arg in named if name not in free]
        binaries.add((function, *forms, *self.options.items()))

    monkeypatch.setattr(launch.Launch, "__call__", record)
    counts = []
    for batch, n, ways, m in [(2, 20, 3, 101), (1, 1, 1, 1), (1, 32, 16, 128), (3, 300, 2, 1700)]:
        shapes = (batch, 8, n, 128), (batch, ways, m, 128)
        query, key = (torch.zeros(s, dtype=dtype, device=DEVICE) for s in shapes)
        x = search(query, key, 1, euclidean, key[..., 0] == 0)
        plan = nearest.plan_nearest(x, True)
        (values, _), saved = plan.forward(x)
        plan.backward(x, saved, values)
        counts.append(len(binaries))
    assert counts == counts[:1] * 4
