"""The C++ search: how it cuts its work, and that its integer filter never loses a match."""

import pytest
import torch
import torch.nn.functional as F

from toan_kernels.backends import reference
from toan_kernels.backends.cpu import nearest
from toan_kernels.inputs import Search

from ..kernels.accuracy import relative_error

pytestmark = pytest.mark.usefixtures("float32_set")
both_metrics = pytest.mark.parametrize("euclidean", [False, True], ids=["dot", "euclidean"])


def search(query, key, k, euclidean, shots=None, mask=None):
    """`shots` has each class's number of supports; by default all are one class."""
    offsets = torch.tensor([0, *(shots or [key.shape[1]])]).cumsum(0).int()
    return Search(query, key, offsets, mask, 0, k, euclidean)


def in_float64(x):
    return x._replace(query=x.query.double(), key=x.key.double())


def integers(*shape, most=20):
    """Their scores are exact in float32, and often tie."""
    return torch.randint(-most, most + 1, shape).float()


def assert_same_as_reference(x):
    values, indices = nearest.nearest_forward(x)
    true_values, true_indices = reference.nearest(in_float64(x))
    assert torch.equal(indices, true_indices)
    torch.testing.assert_close(values.double(), true_values, rtol=0, atol=0, equal_nan=True)
    return indices


# The query's shape, the key's, each class's shots, and k.
CUTS = {
    "one-row": ((1, 1, 1, 32), (1, 1, 333, 32), None, 2),
    "few-rows": ((1, 1, 7, 16), (1, 3, 900, 16), None, 1),
    "ragged-tiles": ((2, 3, 37, 48), (2, 6, 31, 48), (1, 3, 2), 3),
    "segments": ((1, 1, 21, 16), (1, 1, 2500, 16), None, 8),
    "blocks": ((1, 2, 9, 640), (1, 7, 200, 640), (6, 1), 4),
    "heap": ((1, 1, 20, 16), (1, 2, 1300, 16), None, 50),
    "too-few-keys": ((1, 2, 9, 16), (1, 5, 3, 16), (1, 4), 10),
    "many-classes": ((1, 1, 70, 16), (1, 40, 25, 16), (1,) * 40, 1),
    "one-key-a-class": ((2, 3, 37, 80), (2, 140, 1, 80), (1,) * 140, 1),
    "two-rows-and-short-classes": ((2, 2, 1, 32), (2, 30, 3, 32), (1, 2) * 10, 2),
    "most-keys-win": ((1, 1, 131, 16), (1, 3, 4, 16), (2, 1), 3),
    "large-k": ((1, 1, 5, 16), (1, 2, 150, 16), None, 200),
    "large-k-in-blocks": ((2, 1, 3, 640), (2, 12, 90, 640), (1, 8, 3), 120),
    "large-k-in-a-heap": ((1, 1, 9, 16), (1, 1, 3300, 16), None, 100),
    "padded-channels": ((1, 2, 33, 5), (1, 2, 100, 5), (1, 1), 3),
}


@both_metrics
@pytest.mark.parametrize("cut", CUTS.values(), ids=CUTS)
@pytest.mark.parametrize("masked", [False, True], ids=["plain", "masked"])
def test_cuts(set_threads, euclidean, cut, masked):
    set_threads(3)
    query, key, shots, k = integers(*cut[0]), integers(*cut[1]), *cut[2:]
    mask = torch.rand(key.shape[:-1]) < 0.7 if masked else None
    x = search(query, key, k, euclidean, shots, mask)
    indices = assert_same_as_reference(x)

    grad, wide = torch.randn(indices.shape), in_float64(x)
    leaves = wide.query.requires_grad_(), wide.key.requires_grad_()
    truth = torch.autograd.grad(reference.nearest(wide)[0], leaves, grad.double())
    gradients = nearest.nearest_backward(x, indices, grad)
    assert max(map(relative_error, gradients, truth)) < 1e-6

    set_threads(1)
    assert all(map(torch.equal, nearest.nearest_backward(x, indices, grad), gradients))


def _near_ties(query, key):
    return query, key[:, :, :40].repeat(1, 1, 15, 1) * (1 + 1e-6 * torch.randn_like(key))


def _one_huge_channel(query, key):
    scales = torch.ones(query.shape[-1])
    scales[3] = 300
    return query * scales, key * scales


def _errors_that_add_up(query, key):
    """Every 8-bit code of a key rounds the same way, and the queries point along that error."""
    codes = torch.randint(-1, 2, key.shape) + 0.49 * torch.randn_like(key[..., :1]).sign()
    codes[..., 0] = 127
    codes[:, :, 1::2] = -codes[:, :, ::2]
    query = 1 + 0.01 * query
    query[..., 0] = 0
    return query, codes


HARD = {
    "normal": lambda q, k: (q, k),
    "near-ties": _near_ties,
    "far-from-the-origin": lambda q, k: (q + 1000, k + 1000),
    "centres-apart": lambda q, k: (q - 30, k + 50),
    "lengths-vary": lambda q, k: (q * q[..., :1].exp() ** 4, k * k[..., :1].exp() ** 2),
    "sparse": lambda q, k: (q.sub(1.5).relu(), k.sub(1.5).relu()),
    "low-rank": lambda q, k: (q[..., :2] @ k[0, 0, :2], k[..., :2] @ k[0, 0, :2]),
    "one-huge-channel": _one_huge_channel,
    "errors-that-add-up": _errors_that_add_up,
    "squares-underflow": lambda q, k: (q * 1e10, k * 1e-30),
    "products-underflow": lambda q, k: (q * 1e-21, k * 1e-21),
    "products-overflow": lambda q, k: (q * 4e18, k * 4e18),
}


@both_metrics
@pytest.mark.parametrize("change", HARD.values(), ids=HARD)
@pytest.mark.parametrize("k", [1, 3])
def test_the_filter_changes_no_bit(euclidean, change, k):
    """Calls with a few rows score every key in float32."""
    query, key = change(torch.randn(1, 1, 72, 64), torch.randn(1, 4, 600, 64))
    x = search(query, key, k, euclidean, (1, 3))
    parts = [nearest.nearest_forward(x._replace(query=few)) for few in query.split(4, 2)]
    for got, exhaustive in zip(nearest.nearest_forward(x), zip(*parts, strict=True), strict=True):
        torch.testing.assert_close(got, torch.cat(exhaustive, 3), rtol=0, atol=0, equal_nan=True)


def test_a_distance_near_zero_keeps_its_relative_accuracy():
    key = 100 * torch.randn(1, 1, 500, 96)
    query = key[:, :, :40] + 1e-3 * torch.randn(1, 1, 40, 96)
    values, indices = nearest.nearest_forward(search(query, key, 1, True))
    assert indices.flatten().tolist() == list(range(40))
    truth = -(query.double() - key[:, :, :40]).square().sum(-1).flatten()
    torch.testing.assert_close(values.flatten().double(), truth, rtol=1e-6, atol=0)


@both_metrics
@pytest.mark.parametrize("spoilt", ["query", "key", "masked key"])
def test_a_nan_ranks_first_and_spoils_nothing_else(euclidean, spoilt):
    query, key = integers(1, 1, 40, 32), integers(1, 2, 200, 32)
    mask = torch.ones(1, 2, 200, dtype=torch.bool)
    (query if spoilt == "query" else key)[0, 0, 17, 5] = -torch.nan
    mask[0, 0, 17] = spoilt != "masked key"
    assert_same_as_reference(search(query, key, 3, euclidean, (1, 1), mask))


@both_metrics
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16], ids=str)
def test_inputs_that_need_a_copy_are_taken_in_pieces(monkeypatch, euclidean, dtype):
    query, key = integers(3, 2, 45, 20).to(dtype), integers(3, 3, 70, 20).to(dtype)
    x = search(query, key, 3, euclidean, (2, 1), torch.rand(3, 3, 70) < 0.8)
    indices = assert_same_as_reference(x)
    grad = integers(*indices.shape, most=2)
    whole = nearest.nearest_backward(x, indices, grad)
    monkeypatch.setattr(nearest, "PIECE", 32 * 130)  # pieces then end within batches and classes
    assert_same_as_reference(x)
    assert all(map(torch.equal, nearest.nearest_backward(x, indices, grad), whole))
    assert [gradient.dtype for gradient in whole] == [dtype, dtype]


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
def test_every_half_is_widened_exactly(dtype):
    key = torch.arange(-(2**15), 2**15, dtype=torch.int16).view(dtype).view(1, -1, 1, 1)
    x = search(torch.ones(1, 1, 1, 1, dtype=dtype), key, 1, False, (1,) * 2**16)
    values = nearest.nearest_forward(x)[0].flatten()
    torch.testing.assert_close(values, key.flatten().float(), rtol=0, atol=0, equal_nan=True)


@both_metrics
@pytest.mark.parametrize("rows", [1, 5, 20])
@pytest.mark.parametrize("dtype", [torch.float32, torch.float16], ids=str)
def test_keys_are_copied_in_blocks_that_change_no_bit(set_threads, euclidean, rows, dtype):
    set_threads(2)
    query, key = torch.randn(2, 1, rows, 21).to(dtype), torch.randn(2, 3, 900, 21).to(dtype)
    key[0, 0, 8, 0] = torch.nan  # right after the last channel of a key that must not see it
    x = search(query, key, 2, euclidean, (1, 2))
    in_place = x._replace(query=F.pad(query.float(), (0, 11)), key=F.pad(key.float(), (0, 11)))
    for got, wanted in zip(*map(nearest.nearest_forward, (x, in_place)), strict=True):
        torch.testing.assert_close(got, wanted, rtol=0, atol=0, equal_nan=True)


def test_a_large_k_sorts_scores_that_never_tie():
    query, key = torch.ones(1, 1, 1, 1), (torch.randperm(700) - 300.0).view(1, 1, -1, 1) / 7
    assert_same_as_reference(search(query, key, 500, False))


def test_an_infinite_key_that_has_not_won_reaches_no_gradient():
    """With two keys a class, the backward pass would be a matrix product."""
    x = search(integers(1, 1, 20, 16), integers(1, 1, 2, 16), 1, True)
    x.key[0, 0, 1, 3] = torch.inf
    values, indices = nearest.nearest_forward(x)
    dquery, dkey = nearest.nearest_backward(x, indices, torch.ones_like(values))
    assert torch.equal(dquery, 2 * (x.key[:, :, :1] - x.query)) and not dkey[:, :, 1].any()


def test_unchecked_labels_may_leave_a_class_empty_and_a_support_out():
    x = search(integers(1, 1, 20, 16), integers(1, 3, 60, 16), 2, False, (0, 2))
    values, indices = nearest.nearest_forward(x)
    assert values[:, :, 0].eq(-torch.inf).all() and indices[:, :, 0].eq(-1).all()
    only_class = x._replace(key=x.key[:, :2], offsets=x.offsets[1:])
    assert torch.equal(indices[:, :, 1:], reference.nearest(only_class)[1])
    _, dkey = nearest.nearest_backward(x, indices, torch.ones_like(values))
    assert dkey[:, :2].any() and not dkey[:, 2].any()
