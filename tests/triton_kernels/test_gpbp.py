"""GPBP at standard sizes, which have kernels of their own, and in float32 as scaled float16."""

from dataclasses import replace

import pytest
import torch

from tests.kernels.accuracy import Target, assert_same_bits, check, differentiate, relative_error
from tests.kernels.cases import STANDARD, Case
from tests.kernels.tf32 import ProductsInTf32, to_tf32
from toan_kernels.backends.plan import forget_plans
from toan_kernels.backends.triton import launch
from toan_kernels.backends.triton.gpbp import GpbpPlan
from toan_kernels.backends.triton.gpbp_bwd_rolled import RolledInputs, RolledTaps
from toan_kernels.backends.triton.gpbp_bwd_tiled import TiledInputs, TiledTaps
from toan_kernels.backends.triton.tables import shipped
from toan_kernels.backends.triton.workloads import PAPER, inputs

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
TF32, HALF = Target("triton", DEVICE, tf32=True), Target("triton", DEVICE, torch.float16)
SMALL = Case("gpbp", size=(3, 4), channels=16, groups=1, bilinear_dim=128, conv=64)
CASES = {
    "standard": SMALL,
    "padded": Case("gpbp", size=(3, 4), channels=12, groups=3, bilinear_dim=21, conv=5, padding=1),
    "no-conv": Case("gpbp", size=(3, 4), groups=1, bilinear_dim=130),
}
each_case = pytest.mark.parametrize(
    "case",
    [
        pytest.param(case, id=name, marks=() if case is SMALL else pytest.mark.slow)
        for name, case in CASES.items()
    ],
)


def pretend(monkeypatch, arch):
    """The interpreter then takes the path of that GPU, TF32 included."""
    gpu = launch.Gpu(shipped(arch), sms=3, arch=arch)
    monkeypatch.setattr(launch, "describe", lambda device: gpu)
    forget_plans()


@pytest.fixture(autouse=True)
def pytorchs_defaults(monkeypatch):
    monkeypatch.setattr(torch.backends.cudnn, "allow_tf32", True)
    if DEVICE == "cpu":
        pretend(monkeypatch, 90)
    yield
    forget_plans()


@pytest.mark.parametrize("target", [HALF, TF32], ids=str)
def test_standard_sizes(target):
    check(target, STANDARD)


@pytest.mark.slow
@pytest.mark.parametrize("target", [HALF, TF32], ids=str)
@pytest.mark.parametrize(
    "changes",
    [
        dict(channels=80, groups=5, bilinear_dim=640, size=(21, 3)),
        dict(channels=16, groups=1, bilinear_dim=256, lead=(2,), size=(3, 70)),
    ],
    ids=["tall", "wide"],
)
def test_standard_sizes_on_other_maps(target, changes):
    check(target, replace(STANDARD, queries=1, ways=1, **changes))


def test_standard_sizes_on_other_gpus(monkeypatch):
    pretend(monkeypatch, 86)
    check(TF32, replace(SMALL, bilinear_dim=256))


def test_one_pass_at_standard_sizes():
    check(HALF, replace(SMALL, op="tomm_gpbp", queries=9, size=(6, 7)), wanted=())


@pytest.mark.parametrize(
    ("arch", "tf32", "changes", "kernels"),
    [
        (90, True, {}, (RolledInputs, RolledTaps)),
        (80, True, {}, (TiledInputs, RolledTaps)),
        (90, False, {}, (TiledInputs, TiledTaps)),
        (90, True, dict(bilinear_dim=128), (TiledInputs, TiledTaps)),
        (90, True, dict(padding=1), (TiledInputs, TiledTaps)),
        (90, True, dict(queries=4_640), (RolledInputs, RolledTaps)),
        (90, True, dict(queries=4_650), (TiledInputs, TiledTaps)),  # past 32-bit offsets
    ],
)
def test_which_backward_kernels_run(monkeypatch, arch, tf32, changes, kernels):
    pretend(monkeypatch, arch)
    monkeypatch.setattr(torch.backends.cudnn, "allow_tf32", tf32)
    plan = GpbpPlan(inputs("gpbp", replace(PAPER, **changes), torch.float32), True)
    assert (type(plan.gradients.inputs), type(plan.gradients.taps)) == kernels


def loss_with(gradient):
    def loss(out):
        generator = torch.Generator().manual_seed(1)
        return (out * gradient(torch.randn(out.shape, generator=generator)).to(out)).sum()

    return loss


def scaled(case, **factors):
    return {name: x * factors.get(name, 1) for name, x in case.tensors().items()}


def assert_as_exact_as_at_scale_one(case, tensors, loss):
    """The shared check takes tiny results for zeros, which would let an underflow pass."""
    tensors = TF32.place(tensors)
    got = check(TF32, case, tensors, loss=loss)
    truth = differentiate(case, "reference", {n: x.double() for n, x in tensors.items()}, loss=loss)
    for name, true in truth.items():
        size = true.abs().max()
        assert relative_error(got[name].double() / size, true / size) < 1e-3, name


@each_case
@pytest.mark.parametrize(
    ("left", "right", "gradient"), [(1e-6, 1e-6, 1e-8), (1e6, 1e6, 1e6), (1e-6, 1e6, 1)]
)
def test_inputs_far_outside_float16(case, left, right, gradient):
    sides = dict(prototypes=left, u_bias=left, query=right, v_bias=right)
    tensors = scaled(case, **sides, conv_bias=left * right)
    assert_as_exact_as_at_scale_one(case, tensors, loss_with(lambda g: g * gradient))


@each_case
@pytest.mark.parametrize(
    "factors",
    [
        dict(prototypes=1e-6, query=1e-6),  # the biases then decide the factors
        dict(prototypes=1e6, u=1e-6, query=1e-6, v=1e6, conv_weight=1e6, conv_bias=1e6),
    ],
    ids=["tiny-features", "weights"],
)
def test_each_input_has_its_own_scale(case, factors):
    assert_as_exact_as_at_scale_one(case, scaled(case, **factors), loss_with(lambda g: g))


@pytest.mark.parametrize("case", CASES.values(), ids=CASES)
def test_a_heavy_tailed_gradient(case):
    """Log-normal over ten powers of ten."""
    loss = loss_with(lambda g: g.sign() * (4 * g.flip(-1)).exp())
    assert_as_exact_as_at_scale_one(case, case.tensors(), loss)


def uneven(case, sizes):
    """A query of each size, each with a class of each size."""
    tensors = replace(case, queries=len(sizes), ways=len(sizes), conv_bias=False).tensors()
    sizes = torch.tensor(sizes).view(-1, 1, 1, 1)
    tensors["prototypes"] *= sizes
    tensors["query"] *= sizes
    return TF32.place(tensors)


def worst_error(got, truth):
    """The largest relative error of any one map."""
    got, truth = got.double().flatten(-3), truth.flatten(-3)
    return ((got - truth).norm(dim=-1) / truth.norm(dim=-1)).max()


@pytest.mark.parametrize("case", CASES.values(), ids=CASES)
@pytest.mark.parametrize("bias", [0, 1e-6, 1])
def test_a_result_keeps_its_digits_beside_maps_of_any_size(case, bias):
    tensors = uneven(case, [1e-6, 1, 1e6])
    tensors["u_bias"] *= bias
    tensors["v_bias"] *= bias
    truth = case("reference", **{name: x.double() for name, x in tensors.items()})
    with ProductsInTf32():
        plain = case("reference", **{name: to_tf32(x) for name, x in tensors.items()})
    assert worst_error(case("triton", **tensors), truth) < 2 * worst_error(plain, truth)


@each_case
def test_a_result_has_the_same_bits_alone(case):
    tensors = uneven(case, [1e-6, 1e6])
    alone = dict(prototypes=tensors["prototypes"][:1, :1], query=tensors["query"][:1])
    assert torch.equal(case("triton", **tensors | alone), case("triton", **tensors)[:1, :1])


@pytest.mark.parametrize(("name", "ratio"), [("standard", 1e3), ("padded", 1e6)])
def test_gradients_keep_their_digits_beside_a_larger_query(name, ratio):
    case = CASES[name]
    tensors = TF32.place(case.tensors())
    tensors["prototypes"][0] *= ratio
    tensors["query"][0] *= ratio
    truth = differentiate(case, "reference", {n: x.double() for n, x in tensors.items()})
    got = differentiate(case, "triton", tensors)
    for gradient in ("dprototypes", "dquery"):
        assert relative_error(got[gradient][1], truth[gradient][1]) < 1e-3, gradient


def test_large_features_under_a_projection_of_zeros():
    check(TF32, SMALL, scaled(SMALL, query=1e6, v=0, v_bias=0))


@pytest.mark.parametrize("zeros", ["prototypes", "prototypes u_bias", "v v_bias", "conv_weight"])
def test_inputs_that_are_all_zero(zeros):
    check(TF32, SMALL, scaled(SMALL, **dict.fromkeys(zeros.split(), 0)))


@each_case
@pytest.mark.parametrize("bad", [torch.nan, torch.inf])
@pytest.mark.parametrize("where", ["prototypes", "query", "gradient"])
@pytest.mark.filterwarnings("ignore:invalid value")
def test_a_value_that_is_not_finite_shows_in_its_query_alone(case, where, bad):
    def spoil(tensor):
        tensor[0, ..., 0, 1] = bad
        return tensor

    tensors = TF32.place(case.tensors())
    clean = differentiate(case, "triton", tensors, loss=loss_with(lambda g: g))
    if where != "gradient":
        spoil(tensors[where])
    loss = loss_with(spoil if where == "gradient" else lambda g: g)
    got = differentiate(case, "triton", tensors, loss=loss)
    for name in ("out", "dprototypes", "dquery"):
        assert relative_error(got[name][1], clean[name][1]) < 1e-4, name
    assert not got["du"].isfinite().all()
    assert not got["dquery" if where == "gradient" else "out"][0].isfinite().all()


@pytest.mark.filterwarnings("ignore:invalid value")
@pytest.mark.parametrize(("target", "size"), [(HALF, 1), (TF32, 1), (TF32, 1e12)], ids=str)
def test_a_bias_of_minus_infinity_closes_its_channel(target, size):
    tensors = scaled(SMALL, prototypes=size)
    tensors["u_bias"][3] = -torch.inf
    check(target, SMALL, tensors, wanted=())


def test_a_channels_last_weight_gives_the_same_bits():
    tensors = TF32.place(SMALL.tensors())
    weight = tensors["conv_weight"].contiguous(memory_format=torch.channels_last)
    got = differentiate(SMALL, "triton", tensors | dict(conv_weight=weight))
    assert got["dconv_weight"].stride() == weight.stride()
    assert_same_bits(got, differentiate(SMALL, "triton", tensors))
