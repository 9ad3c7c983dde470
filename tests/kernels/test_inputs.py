"""Inputs that broke other kernel libraries: extreme values, strides, empty batches, aliases."""

from dataclasses import replace

import pytest
import torch

import toan_kernels as tk

from .accuracy import assert_same_bits, check, differentiate, random_loss
from .cases import GRID_LIMIT, PATHS, Case

every_path = pytest.mark.parametrize("case", PATHS.values(), ids=PATHS)
# The longest path takes every kind of argument but the prototypes.
every_argument = pytest.mark.parametrize(
    "case",
    [
        Case("tomm"),
        Case("tomm_distance"),
        Case("nearest", metric="euclidean"),
        Case("gpbp", queries=1),
        Case("tomm_gpbp", conv=16, ways=1),
    ],
    ids=lambda case: case.op,
)


def _with_logits_near(case, logit):
    """Inputs whose first channel adds `logit` to every attention logit."""
    tensors = case.tensors()
    magnitude = (abs(logit) * case.key_channels**0.5) ** 0.5
    tensors["query"][..., 0, :, :] = magnitude
    tensors["key"][..., 0, :, :] = magnitude if logit > 0 else -magnitude
    return tensors


@pytest.mark.parametrize("logit", [-120, 1e4])
@pytest.mark.parametrize("softmax", ["per_shot", "joint"])
@pytest.mark.parametrize("op", ["tomm", "tomm_distance", "tomm_gpbp"])
def test_extreme_logits(target, op, softmax, logit):
    case = Case(op, queries=1, ways=1, key_size=(19, 19), softmax=softmax)
    wanted = () if op == "tomm_gpbp" else None
    check(target, case, _with_logits_near(case, logit), extreme=True, wanted=wanted)


@pytest.mark.parametrize("softmax", ["per_shot", "joint"])
def test_shots_whose_logits_lie_far_apart(target, softmax):
    case = Case("tomm", shots=3, softmax=softmax)
    tensors = _with_logits_near(case, 120)
    tensors["key"][0, 1:, 0] *= -1
    tensors["key"][1, :2, 0] *= -1
    check(target, case, tensors, extreme=True)


@pytest.mark.parametrize("shots", [1, 3])
@pytest.mark.parametrize("softmax", ["per_shot", "joint"])
def test_one_position(target, softmax, shots):
    case = Case("tomm", queries=5, shots=shots, size=(1, 1), softmax=softmax)
    check(target, case, extreme=True)


def test_a_scale_of_zero_averages_the_values(target):
    check(target, Case("tomm", scale=0.0), extreme=True)


@pytest.mark.parametrize("conv", [None, 16])
def test_relu_passes_no_gradient_at_exactly_zero(target, conv):
    case = Case("gpbp", biases=(), conv=conv)
    tensors = case.tensors()
    tensors["prototypes"][..., 1, :] = 0
    tensors["query"][..., 2] = 0
    got = check(target, case, tensors)
    assert not got["dprototypes"][..., 1, :].any()
    assert not got["dquery"][..., 2].any()


def _channels_last(x):
    return x.movedim(-3, -1).contiguous().movedim(-1, -3) if x.dim() >= 4 else x


def _sliced(x):
    return torch.stack([torch.full_like(x, torch.nan), x], -1)[..., 1]


def _transposed(x):
    return x.transpose(0, -1).contiguous().transpose(0, -1)


def _expanded(x):
    return x[..., :1].expand_as(x) if x.dim() > 4 else x


def _odd_offset(x):
    """Channels last, so that a kernel gets this very memory, with NaN on both sides."""
    x = _channels_last(x)
    storage = x.new_full((x.numel() + 2,), torch.nan)
    return storage.as_strided(x.shape, x.stride(), 1).copy_(x)


@every_argument
@pytest.mark.parametrize("layout", [_channels_last, _sliced, _transposed, _expanded])
def test_strides(each, case, layout):
    check(
        each,
        lambda backend, **t: case(backend, **{n: layout(x) for n, x in t.items()}),
        case.tensors(),
    )


@every_path
def test_odd_storage_offset(target, case):
    case = replace(case, queries=1)

    def shifted(backend, **tensors):
        return case(backend, **{name: _odd_offset(x) for name, x in tensors.items()})

    shifted.op = case.op
    check(target, shifted, case.tensors())


@every_argument
@pytest.mark.parametrize(
    "loss",
    [torch.sum, lambda out: random_loss(torch.cat([out, torch.ones_like(out)], -1))],
    ids=["expanded", "strided"],
)
def test_gradient_layouts(each, case, loss):
    check(each, case, loss=loss)


def test_projections_shaped_as_conv_weights(each):
    case = Case("gpbp")
    tensors = case.tensors()
    check(each, case, tensors | {name: tensors[name][..., None, None] for name in "uv"})


@pytest.mark.parametrize(
    ("path", "wanted"),
    [
        ("tomm", ["query"]),
        ("tomm", ["key"]),
        ("tomm", ["value"]),
        ("tomm_distance", ["weights"]),
        ("tomm_distance", ["target", "key"]),
        ("nearest", ["query"]),
        ("nearest", ["key"]),
        ("gpbp", ["prototypes"]),
        ("gpbp", ["v", "u_bias"]),
        ("gpbp+conv", ["conv_weight"]),
        ("gpbp+conv", ["conv_bias"]),
        ("tomm_gpbp", ["query_features"]),
        ("tomm_gpbp+conv", ["key", "u"]),
    ],
)
def test_partial_gradients(each, path, wanted):
    check(each, replace(PATHS[path], queries=1), wanted=wanted)


def test_one_tensor_as_several_arguments(each):
    case = Case("tomm_gpbp", biases=())

    def aliased(backend, query, key, u):
        return case(backend, query=query, key=key, value=key, query_features=query, u=u, v=u)

    tensors = case.tensors()
    check(each, aliased, {name: tensors[name] for name in ("query", "key", "u")})


@every_path
def test_more_pairs_than_a_grid_axis_holds(each, case):
    if each.interpreted:
        pytest.skip("in the slow tier")
    check(each, replace(case, **GRID_LIMIT))


@every_path
@pytest.mark.parametrize("empty", [dict(queries=0), dict(lead=(0,))], ids=["queries", "episodes"])
def test_empty_batch(each, case, empty):
    tensors = {name: torch.randn(shape) for name, shape in replace(case, **empty).shapes().items()}
    got = check(each, case, tensors)
    assert got["out"].numel() == 0
    assert not any(result.any() for result in got.values())


@every_path
@pytest.mark.parametrize("poison", [torch.nan, torch.inf])
def test_nan_stays_in_its_query(target, case, poison):
    case = replace(case, queries=3, ways=1, shots=1, padding=1)
    tensors = target.place(case.tensors())
    clean = case(target.backend, **tensors)
    tensors["query"][1, :, 0, 0] = tensors["query"][1, :, -1, -1] = poison
    out = case(target.backend, **tensors)
    assert torch.equal(out[[0, 2]], clean[[0, 2]])
    assert not out[1].isfinite().all(), "the bad value was hidden"


@every_path
def test_nan_stays_in_its_query_gradient(each, case):
    case = replace(case, queries=3, ways=1, shots=1, padding=1)
    tensors = each.place(case.tensors())
    clean = differentiate(case, each.backend, tensors, ["query"])["dquery"]
    tensors["query"][1] = torch.nan
    got = differentiate(case, each.backend, tensors, ["query"])["dquery"]
    assert torch.equal(got[[0, 2]], clean[[0, 2]])


@every_path
def test_inputs_are_left_alone_and_results_repeat(each, case):
    case = replace(case, queries=1)
    tensors = {name: _channels_last(x) for name, x in each.place(case.tensors()).items()}
    copies = {name: x.clone() for name, x in tensors.items()}
    first = differentiate(case, each.backend, tensors)
    assert_same_bits(tensors, copies)
    assert_same_bits(differentiate(case, each.backend, tensors), first)


@pytest.mark.parametrize("dtype", [torch.int64, torch.int32, torch.uint8])
def test_labels_of_any_integer_type_give_the_ways(fast, dtype):
    tensors = fast.place(Case("tomm").tensors())
    expected = tk.tomm(**tensors, backend=fast.backend)
    shuffled = {name: tensors[name].flatten(0, 1)[[2, 0, 1, 3]] for name in ("key", "value")}
    labels = torch.tensor([1, 0, 0, 1], dtype=dtype, device=fast.device)
    out = tk.tomm(tensors["query"], **shuffled, labels=labels, backend=fast.backend)
    assert torch.equal(out, expected)
