"""Outputs and all gradients against float64: every option, tile remainders, random shapes."""

import random
from dataclasses import replace

import pytest
import torch
import torch.nn.functional as F

from .accuracy import assert_within_bounds, check
from .cases import OPS, Case

ONE_PAIR = dict(queries=1, ways=1, shots=1)
UNEVEN = dict(labels=(2, 0, 2, 1, 2, 0), ways=3)

ATTENTION_OPTIONS = {
    "one-shot": dict(shots=1),
    "three-shots": dict(shots=3, queries=3),
    "joint": dict(softmax="joint", shots=3),
    "scale": dict(scale=0.6),
    "negative-scale": dict(scale=-0.3, softmax="joint"),
    "labels": UNEVEN,
    "labels-joint": dict(**UNEVEN, softmax="joint"),
    "leading-axes": dict(lead=(2, 2), queries=1),
    "leading-axis-labels": dict(lead=(2,), queries=1, **UNEVEN),
    "other-key-size": dict(key_size=(3, 7)),
    "wide-key": dict(key_channels=40, channels=8),
    "wide-value": dict(key_channels=8, channels=40),
}
DISTANCE_OPTIONS = {
    "no-weights": dict(weights=False),
    "query-as-target": dict(target=False),
    "all-defaults": dict(target=False, value=False, weights=False),
}
POOLING_OPTIONS = {
    "one-group": dict(groups=1),
    "odd-groups": dict(channels=15, groups=3, bilinear_dim=21),
    "one-channel-a-group": dict(channels=6, groups=6, bilinear_dim=18),
    "one-output-a-group": dict(channels=20, groups=4, bilinear_dim=4),
    "wide-groups": dict(channels=48, groups=2, bilinear_dim=200, queries=1),
    "no-biases": dict(biases=()),
    "u-bias-only": dict(biases=("u_bias",)),
    "v-bias-only": dict(biases=("v_bias",)),
    "two-episodes": dict(lead=(2,), queries=1, ways=3),
}
CONV_OPTIONS = {
    "padded": dict(padding=1),
    "no-conv-bias": dict(conv_bias=False),
    "one-output": dict(conv=1, conv_bias=False),
    "many-outputs": dict(conv=83, padding=1, queries=1),
    "3x3": dict(size=(3, 3)),
    "1x1-padded": dict(size=(1, 1), padding=1, queries=5),
    "one-row-padded": dict(size=(1, 11), padding=1),
    "one-column": dict(size=(11, 3)),
    "7x9-padded": dict(size=(7, 9), padding=1, queries=1),
    "19x19-padded": dict(size=(19, 19), key_size=(3, 3), padding=1, **ONE_PAIR),
    "long-rows": dict(size=(3, 150), key_size=(3, 3), **ONE_PAIR),
    "long-columns-padded": dict(size=(150, 2), key_size=(3, 3), padding=1, **ONE_PAIR),
}
MAPS = {
    "7x9": dict(size=(7, 9), queries=3, ways=1),
    "18x18-on-19x19": dict(size=(18, 18), key_size=(19, 19), **ONE_PAIR),
    "19x19": dict(size=(19, 19), **ONE_PAIR),
    "21x21": dict(size=(21, 21), **ONE_PAIR),
    "54x54-on-3x3": dict(size=(54, 54), key_size=(3, 3), **ONE_PAIR),
}
CHANNELS = {
    f"{c}-channels": dict(key_channels=c, channels=c, groups=groups, queries=1, shots=1, ways=ways)
    for c, groups, ways in [(3, 1, 2), (48, 4, 2), (64, 4, 2), (640, 4, 1), (1152, 1, 1)]
}
PAPER = dict(size=(19, 19), key_channels=64, channels=64, groups=4)


def _table(*rows):
    """Each row is a base case, and the changes to make to it, by name."""
    return [
        pytest.param(replace(base, **changes), id=f"{base.op}{'+conv' * bool(base.conv)}-{name}")
        for base, variants in rows
        for name, changes in variants.items()
    ]


def _pick(variants, *names):
    return {name: variants[name] for name in names}


@pytest.mark.parametrize(
    "case",
    _table(
        (Case("tomm"), {**ATTENTION_OPTIONS, "key-as-value": dict(value=False)}),
        (Case("tomm_distance"), ATTENTION_OPTIONS | DISTANCE_OPTIONS),
        (Case("gpbp"), POOLING_OPTIONS),
        (Case("gpbp", conv=16), POOLING_OPTIONS | CONV_OPTIONS),
    ),
)
def test_options(target, case):
    check(target, case)


@pytest.mark.parametrize(
    "case",
    _table(
        (Case("tomm"), MAPS | CHANNELS),
        (Case("tomm"), {"3x3-on-54x54": dict(size=(3, 3), key_size=(54, 54), **ONE_PAIR)}),
        (Case("tomm", softmax="joint"), {"joint-19x19": dict(size=(19, 19), queries=1, ways=1)}),
        (Case("tomm_distance"), _pick(MAPS, "7x9", "19x19") | CHANNELS),
        (Case("gpbp"), MAPS | CHANNELS),
        (Case("gpbp", conv=16), MAPS | CHANNELS),
    ),
)
def test_tile_remainders(target, case):
    check(target, case)


@pytest.mark.parametrize(
    "case",
    _table(
        (Case("tomm_gpbp"), ATTENTION_OPTIONS | POOLING_OPTIONS | MAPS | CHANNELS),
        (
            Case("tomm_gpbp", conv=16),
            _pick(ATTENTION_OPTIONS, "scale", "labels-joint", "leading-axis-labels", "wide-key")
            | _pick(POOLING_OPTIONS, "odd-groups", "wide-groups", "no-biases")
            | CONV_OPTIONS
            | MAPS
            | CHANNELS,
        ),
    ),
)
def test_fused_forward(target, case):
    # With gradients it chains tomm and gpbp, which the tests above hold on these cases.
    check(target, case, wanted=())


@pytest.mark.parametrize("size", [(4, 4), (7, 9), (18, 18)], ids=str)
@pytest.mark.parametrize("padding", [0, 1])
def test_a_pool_after_the_conv(target, size, padding):
    case = Case("tomm_gpbp", size=size, key_size=(3, 3), conv=20, padding=padding, queries=1)

    def pooled(backend, **tensors):
        if backend != "reference":
            return replace(case, pool=True)(backend, **tensors)
        out = case(backend, **tensors)
        return F.max_pool2d(out.flatten(0, 1), 2).unflatten(0, out.shape[:2])

    check(target, pooled, case.tensors(), wanted=())
    if target.full_precision and size == (7, 9):  # rounding could move a maximum, and its gradient
        check(target, pooled, case.tensors())


@pytest.mark.parametrize("conv", [{}, dict(conv=16), dict(conv=16, padding=1, conv_bias=False)])
@pytest.mark.parametrize("attention", [dict(scale=0.4), dict(**UNEVEN, softmax="joint")])
def test_fused_backward(target, attention, conv):
    check(
        target, Case("tomm_gpbp", key_size=(3, 4), key_channels=8, queries=1, **attention, **conv)
    )


@pytest.mark.parametrize(
    "case",
    _table(
        (
            Case("tomm", **PAPER),
            {"1-shot": dict(queries=7, ways=5, shots=1), "5-shot": dict(shots=5)},
        ),
        (Case("tomm_distance", **PAPER), {"5-shot": dict(shots=5)}),
        (Case("tomm"), {"54x54": dict(size=(54, 54), **ONE_PAIR)}),
        (Case("gpbp", **PAPER), {"1024": dict(bilinear_dim=1024)}),
        (
            Case("gpbp", conv=64, **PAPER),
            {"64": dict(bilinear_dim=64, queries=7, ways=5), "1024": dict(bilinear_dim=1024)},
        ),
        (Case("gpbp", conv=16), {"many-pairs": dict(queries=23, ways=13)}),
        (Case("tomm_gpbp", conv=16), {"many-pairs": dict(queries=23, ways=13)}),
        (
            Case("tomm_gpbp", conv=64, bilinear_dim=1024, **PAPER),
            {"inference": dict(size=(18, 18), key_size=(19, 19), queries=1, ways=5, shots=1)},
        ),
    ),
)
def test_full_sizes(target, case):
    if target.interpreted:
        pytest.skip("too large for the interpreter")
    check(target, case)


def random_case(seed):
    rng = random.Random(seed)
    op = OPS[seed % 3]
    groups, ways = rng.choice([1, 2, 3, 4]), rng.randint(1, 3)
    labels = [*range(ways), *rng.choices(range(ways), k=rng.randint(0, 2))]
    rng.shuffle(labels)
    padding = rng.randint(0, 1)
    return Case(
        op,
        lead=rng.choice([(), (), (1,), (2,)]),
        queries=rng.randint(1, 3),
        ways=ways,
        shots=rng.randint(1, 2),
        labels=rng.choice([None, tuple(labels)]),
        size=(rng.randint(3 - 2 * padding, 11), rng.randint(3 - 2 * padding, 11)),
        key_size=(rng.randint(1, 9), rng.randint(2, 9)),
        key_channels=rng.randint(1, 70),
        channels=groups * rng.randint(1, 20),
        softmax=rng.choice(["per_shot", "joint"]),
        bilinear_dim=groups * rng.randint(1, 24),
        groups=groups,
        conv=rng.randint(1, 70) if op != "tomm" and rng.random() < 0.7 else None,
        padding=padding,
        seed=seed,
    )


@pytest.mark.parametrize("seed", range(9))
def test_random_shapes(fast, seed):
    check(fast, random_case(seed))


@pytest.mark.parametrize("first_seed", [100, 120, 140])
def test_many_random_shapes(simd, first_seed):
    for seed in range(first_seed, first_seed + 20):
        print(case := random_case(seed))
        check(simd, case)


@pytest.mark.parametrize("fault", [1e-3, float("nan")])
def test_the_bounds_catch_one_wrong_element(fault):
    truth = {"out": torch.randn(1000, dtype=torch.float64)}
    got = {"out": truth["out"].float()}
    assert_within_bounds(got, truth)
    got["out"][-1] += fault
    with pytest.raises(AssertionError, match="out: error"):
        assert_within_bounds(got, truth)


def test_a_few_maps_take_the_tile_with_the_smallest_weights():
    from toan_kernels.backends.cpu.winograd import winograd_tile

    assert [winograd_tile(1024, maps, 16, 16) for maps in (5, 375)] == [(4, 4), (4, 8)]


def test_fresh_memory_is_poisoned():
    assert torch.empty(100).isnan().all()


@pytest.mark.parametrize(
    ("tile", "size", "padding"),
    [
        ((6, 6), (8, 8), 0),
        ((6, 6), (11, 17), 1),
        ((6, 6), (44, 152), 0),
        ((4, 8), (18, 18), 0),
        ((4, 8), (7, 15), 1),
        ((4, 8), (40, 160), 1),
        ((4, 4), (6, 150), 0),
        ((4, 4), (180, 20), 1),
    ],
)
def test_each_winograd_tile_in_whole_maps_and_bands(simd, monkeypatch, tile, size, padding):
    from toan_kernels.backends.cpu import winograd

    monkeypatch.setattr(winograd, "WEIGHT_TILES", 0)
    assert winograd.winograd_tile(80, 6, *(side + 2 * padding - 2 for side in size)) == tile
    shapes = dict(size=size, key_size=(3, 3), bilinear_dim=80, conv=16, padding=padding)
    check(simd, Case("tomm_gpbp", queries=2, ways=3, shots=1, **shapes))


@pytest.mark.parametrize("pool, slope", [(True, 0.0), (True, -0.5), (False, 0.2)])
def test_the_activation_comes_after_the_conv_and_its_pool(each, pool, slope):
    case = Case("tomm_gpbp", size=(6, 7), shots=1, conv=16, pool=pool)

    def activated(backend, **tensors):
        if backend == "reference":
            return F.leaky_relu(case(backend, **tensors), slope)
        return case(backend, **tensors, conv_slope=slope)

    check(each, activated, case.tensors(), wanted=())
    check(each, activated, case.tensors(), wanted=["conv_bias"])
