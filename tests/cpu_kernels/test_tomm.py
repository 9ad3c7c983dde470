"""The shapes at which the C++ attention changes how it cuts its work."""

import pytest
import torch

import toan_kernels as tk
from toan_kernels.backends.cpu.tomm import TommPlan
from toan_kernels.backends.cpu.tomm_distance import DistancePlan

from ..kernels.accuracy import assert_same_bits, check, differentiate
from ..kernels.cases import Case

both_ops = pytest.mark.parametrize("op", ["tomm", "tomm_distance"])
CUTS = {
    # 7 shots of 81 keys are chunks of 2, 2 and 3, beside a class of one.
    "chunks": dict(labels=(0, 0, 0, 1, 0, 0, 0, 0), key_size=(9, 9), queries=3, channels=80),
    "one-deep-chunk": dict(softmax="joint", shots=5, key_size=(11, 11), channels=80),
    "panels": dict(lead=(2,), key_channels=200, channels=136, queries=3, shots=3),
    "class-groups": dict(ways=11, shots=1, key_size=(1, 1), queries=3),
    # The backward pass takes classes 0, then 1 and 2.
    "turns": dict(
        lead=(2,), ways=3, labels=(2, 0, 1, 0, 2, 2, 0), key_size=(11, 11), channels=143, queries=3
    ),
}


@both_ops
@pytest.mark.parametrize("cut", CUTS.values(), ids=CUTS)
@pytest.mark.parametrize("options", [{}, dict(mask=True, dropout=0.2)], ids=["plain", "masked"])
def test_cuts(target, set_threads, op, cut, options):
    set_threads(3)
    case = Case(op, **cut, **options)
    first = check(target, case)
    assert_same_bits(differentiate(case, "cpu", target.place(case.tensors())), first)


KEPT = {
    "ragged": dict(lead=(2,), ways=3, labels=(2, 0, 1, 0, 2), key_size=(2, 3), channels=24),
    "joint": dict(softmax="joint", shots=3, key_size=(2, 2), channels=24, size=(9, 9)),
    "chunks-and-turns": dict(shots=5, key_size=(9, 9), channels=816),
}


@pytest.fixture
def kept(monkeypatch):
    """Whether each forward pass kept its weights."""
    calls, empty = [], TommPlan.empty_statistics

    def spy(plan, x):
        calls.append(plan.keep)
        return empty(plan, x)

    monkeypatch.setattr(TommPlan, "empty_statistics", spy)
    return calls


@both_ops
@pytest.mark.parametrize("shape", KEPT.values(), ids=KEPT)
@pytest.mark.parametrize("mask", [False, True])
def test_kept_weights(target, set_threads, kept, op, shape, mask):
    """The backward pass may have other threads, and so other tiles, than the forward pass."""
    case = Case(op, **shape, queries=3, mask=mask)

    def forward(backend, **tensors):
        set_threads(1)
        out = case(backend, **tensors)
        set_threads(3)
        return out

    check(target, forward, case.tensors())
    assert kept == [True]


@both_ops
@pytest.mark.parametrize(
    ("change", "wanted", "keeps"),
    [
        ({}, None, True),
        ({}, ["value"], True),
        ({}, (), False),
        (dict(channels=23), None, False),
        (dict(dropout=0.1), None, False),
    ],
)
def test_weights_are_kept_up_to_half_the_prototypes(kept, op, change, wanted, keeps):
    case = Case(op, **dict(key_size=(2, 3), channels=24) | change)
    differentiate(case, "cpu", {name: x.float() for name, x in case.tensors().items()}, wanted)
    assert any(kept) == keeps


@pytest.fixture
def saved(monkeypatch):
    """Whether each backward pass of a distance got the differences from its forward pass."""
    calls, backward = [], DistancePlan.backward

    def spy(plan, x, saved, grad):
        calls.append(saved[-1] is not None and plan.saves_differences)
        return backward(plan, x, saved, grad)

    monkeypatch.setattr(DistancePlan, "backward", spy)
    return calls


MANY_KEYS = dict(lead=(2,), ways=3, labels=(2, 0, 1, 0, 2, 2, 0), key_size=(11, 11), channels=144)


@pytest.mark.parametrize("options", [{}, dict(mask=True, dropout=0.2)], ids=["plain", "masked"])
def test_saved_differences(target, set_threads, saved, options):
    set_threads(3)
    check(target, Case("tomm_distance", **MANY_KEYS, **options))
    assert saved == [target.dtype == torch.float32]


@pytest.mark.parametrize("change", [dict(channels=143), dict(key_size=(7, 7)), dict(queries=200)])
def test_differences_are_not_saved_if_padded_or_cheap_or_large(saved, change):
    case = Case("tomm_distance", **MANY_KEYS | change)
    differentiate(case, "cpu", {name: x.float() for name, x in case.tensors().items()})
    assert saved == [False]


def test_a_compiled_graph_makes_the_differences_again(saved):
    def distance(backend, query, key):
        return tk.tomm_distance(query, key, layout="tokens", backend=backend)

    tensors = dict(query=torch.randn(2, 9, 16), key=torch.randn(3, 2, 70, 16))
    compiled = torch.compile(distance, backend="aot_eager", fullgraph=True)
    first = differentiate(compiled, "auto", tensors)
    assert_same_bits(first, differentiate(distance, "cpu", tensors))
    assert saved == [True, True]


def test_a_class_with_more_weights_than_a_tile_holds(target):
    check(target, Case("tomm_distance", ways=1, shots=33, key_size=(16, 16)))


@both_ops
def test_supports_larger_than_the_cache_take_wider_tiles(target, set_threads, op):
    set_threads(1)
    shape = dict(queries=5, size=(15, 15), ways=1, shots=3, key_size=(20, 20), key_channels=16)
    check(target, Case(op, **shape, channels=448, dropout=0.1))


@both_ops
def test_what_a_masked_key_holds_is_never_read(target, op):
    case = Case(op, mask=True, lead=(2,))
    tensors, mask = target.place(case.tensors()), case.key_mask().unsqueeze(-3)
    spoilt = tensors | {name: tensors[name].where(mask, torch.nan) for name in ("key", "value")}
    assert_same_bits(*(differentiate(case, "cpu", x) for x in (spoilt, tensors)))


@pytest.mark.parametrize("scale", [0.0, -0.5])
def test_a_mask_with_any_scale(target, scale):
    check(target, Case("tomm", mask=True, scale=scale))


def test_a_nan_stays_in_its_batch_and_leaves_nothing_behind(target):
    """Products read past the ends of their operands, in memory that later calls use again."""
    case = Case("tomm_distance", lead=(2,))
    tensors = target.place(case.tensors())
    clean = differentiate(case, "cpu", tensors)
    spoilt = {name: torch.stack([x[0] * torch.nan, x[1]]) for name, x in tensors.items()}
    for name, got in differentiate(case, "cpu", spoilt).items():
        assert got[0].isnan().all() and torch.equal(got[1], clean[name][1]), name
    assert_same_bits(differentiate(case, "cpu", tensors), clean)


def test_the_kernels_and_pytorch_share_the_amx_tiles(target, set_threads):
    set_threads(2)
    a, b = torch.randn(2, 100, 72).bfloat16()
    query, key = torch.randn(2, 8, 1, 32, 5, 5).to(target.dtype)
    first = a @ b.T, tk.tomm(query[:, 0], key, backend="cpu")
    assert torch.equal(a @ b.T, first[0])
    assert torch.equal(tk.tomm(query[:, 0], key, backend="cpu"), first[1])


def test_a_compiled_graph_keeps_the_statistics(kept):
    tensors = {name: x.float() for name, x in Case("tomm").tensors().items()}
    compiled = torch.compile(lambda _, **t: tk.tomm(**t), backend="aot_eager", fullgraph=True)
    differentiate(compiled, "auto", tensors)
    assert kept == [False], "one forward pass"
