"""The shapes at which the C++ attention changes how it cuts its work."""

import pytest
import torch

import toan_kernels as tk
from toan_kernels import cpu, reference
from toan_kernels.cpu import tomm as cpu_tomm
from toan_kernels.inputs import Attention, Distance

from ..kernels.accuracy import assert_same_bits, check, differentiate, relative_error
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
        lead=(2,), ways=3, labels=(2, 0, 1, 0, 2, 2, 0), key_size=(11, 11), channels=144, queries=3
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
    calls, empty = [], cpu_tomm.empty_statistics
    monkeypatch.setattr(cpu_tomm, "empty_statistics", lambda x: calls.append(x.keep) or empty(x))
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
    assert kept == [target.dtype == torch.float32]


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
    assert kept == [keeps]


@pytest.mark.parametrize("dropout_p", [0.0, 0.2])
@pytest.mark.parametrize("weighted", [False, True])
def test_kept_differences_give_the_same_gradients(float32_set, set_threads, dropout_p, weighted):
    set_threads(3)
    query, key = torch.randn(2, 3, 45, 16), torch.randn(2, 9, 100, 16)
    value, target = torch.randn(2, 9, 100, 80), torch.randn(2, 3, 45, 80)
    offsets, mask = torch.tensor([0, 2, 6, 9]).int(), torch.rand(2, 9, 100) < 0.8
    seed = torch.tensor([1, 2]) if dropout_p else None
    attention = Attention(query, key, value, offsets, mask, seed, 0, False, 0.25, dropout_p)
    x = Distance(attention, target, torch.rand(2, 3, 45) if weighted else None)
    assert cpu.keeps_differences(x)
    assert not cpu.keeps_differences(x._replace(target=target.repeat(1, 9, 1, 1)))

    differences = torch.empty(2, 3, 3, 45, 80)
    out, statistics = cpu.tomm_distance_forward(x, differences)
    torch.testing.assert_close(differences, reference.tomm(attention) - target[:, :, None])
    kept = cpu.tomm_distance_backward(x, statistics, out, differences)
    made_again = cpu.tomm_distance_backward(x, statistics, out)
    for got, expected in zip(kept, made_again, strict=True):
        assert got is expected is None or relative_error(got, expected) < 1e-6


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
