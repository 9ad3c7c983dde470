"""The models' planned inference on the Triton back end: on a GPU, or else in the interpreter."""

import copy
import gc
import weakref
from collections import Counter
from contextlib import nullcontext
from inspect import isfunction
from itertools import pairwise
from types import ModuleType

import numpy as np
import pytest
import torch
from torch.nn import Parameter
from torch.utils._python_dispatch import TorchDispatchMode
from triton.runtime import KernelInterface

import toan
from toan.models import base, blocks, create_model, set_backend
from toan_kernels import private
from toan_kernels.backends import first_use, select
from toan_kernels.backends.first_use import gpu
from toan_kernels.backends.triton import launch
from toan_kernels.backends.triton.inference import encoder, metric, stem

from ..cuda_kernel.stand_in import standing_in
from ..kernels.test_plans import count_calls, no_launches  # noqa: F401
from ..models.episodes import episode, error, small, uneven
from ..models.test_inference import CHANGES, check_a_change_is_seen, no_gradients  # noqa: F401

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
pytestmark = pytest.mark.usefixtures("no_gradients")

# A model, the smallest size at which all its steps apply, and their names.
HEADS = {
    "toan": (46, "Tail"),
    "protonet": (18, "Metric"),
    "cosine": (18, "Metric"),
    "matchingnet": (18, "Metric"),
    "relationnet": (46, "ConcatenatedBlock Tail"),
    "dn4": (15, "Directions"),
    "pabn": (18, "OuterProduct Regressor"),
    "lrpabn": (18, "LowRankProduct Regressor"),
    "bitomm": (17, "Projections Parts"),
}
BOUND = 4 * torch.finfo(torch.float16).eps  # TF32 has as many digits


@pytest.fixture(autouse=True)
def new_plans():
    """In place of the ops' check of each launch: these kernels aren't specialised on a count."""


def on_triton(name="toan", **options):
    model = small(name, backend="triton", **options)
    model.encoder.normalise_by((0.4, 0.5, 0.7), (0.4, 0.5, 0.6))
    if name == "bitomm":  # which starts with neutral layers
        for parameter in [*model.refine.parameters(), *model.norm.parameters(), model.weigh.weight]:
            parameter.add_(torch.randn_like(parameter), alpha=0.1)
        model.norm.running_mean.normal_(), model.norm.running_var.uniform_(0.5, 1.5)
    return model.to(DEVICE).eval()


def exact(model):
    twin = copy.deepcopy(model).to("cpu", torch.float64)
    set_backend(twin, "reference")
    return twin


def steps_of(model):
    return [
        " ".join(type(step).__name__ for step in plan.steps)
        for plan in model._plans.by_settings.values()
    ]


def placed(*tensors):
    return [x if x is None else x.to(DEVICE) for x in tensors]


def spread_error(logits, expected):
    """Relative to how the logits differ, which a large common part would hide."""
    return float((logits.cpu() - expected).norm() / (expected - expected.mean()).norm())


@pytest.mark.parametrize("half", [False, True])
@pytest.mark.parametrize("name", HEADS)
def test_a_model_equals_its_layers(name, half):
    size, steps = HEADS[name]
    model = on_triton(name, image_size=size)
    if half:  # with labels and uneven shots
        support, labels, query, _ = uneven(model, queries=2)
        keep = [0, 1, 2, 3]
        inputs = support[keep], labels[keep], query
    else:
        support, query, _ = episode(model, 2, 1, 2)
        inputs = support, None, query
    with torch.autocast(DEVICE, torch.float16) if half else nullcontext():
        logits = model(*placed(*inputs))
    expected = exact(model)(*inputs)
    assert steps_of(model) == [f"Encoder {steps}"] and logits.dtype == torch.float32
    assert error(logits.cpu(), expected) < BOUND and spread_error(logits, expected) < 0.05


@pytest.mark.parametrize(
    ("options", "steps"),
    [
        ({"embedding": "separate", "grouping": "learned"}, "Encoder"),
        ({"embedding": "none"}, "Encoder"),
        ({"key_channels": 24}, "Encoder"),
        ({"backbone": "convnet128"}, ""),
    ],
    ids=str,
)
def test_toan_runs_whatever_steps_fit(options, steps):
    model = on_triton(image_size=22, **options)
    support, query, _ = episode(model, 2, 1, 1)
    logits = model(*placed(support, None, query))
    assert steps_of(model) == [steps]
    assert error(logits.cpu(), exact(model)(support, None, query)) < BOUND


@pytest.mark.parametrize("name", ["toan", "lrpabn"])
def test_parts_blocks_and_two_steps_change_nothing(name, monkeypatch):
    model = on_triton(name, image_size=23)  # odd, so that a part's images are not aligned
    support, query = placed(*episode(model, 2, 1, 2)[:2])
    expected = model(support, None, query)
    features = [model.encode(x).contiguous() for x in (support[:, 0], query)]
    assert error(model.compare(features[0][:, None], None, features[1]), expected) < BOUND
    monkeypatch.setattr(encoder, "PIXELS", 23**2)
    monkeypatch.setattr(blocks, f"{'GPU' if query.is_cuda else 'CPU'}_BLOCK", 2 * 64 * 16)
    assert error(model(support, None, query), expected) < BOUND


@pytest.mark.parametrize(("name", "size"), [("protonet", 21), ("dn4", 11)])
def test_the_stem_in_one_product_equals_its_layers(name, size, monkeypatch):
    monkeypatch.setattr(stem, "takes_one_product", lambda arch: True)
    model = on_triton(name, image_size=size)
    images = episode(model, queries=2)[1]
    features = model.encode(images.to(DEVICE))
    assert error(features.cpu(), exact(model).encode(images)) < BOUND


@pytest.mark.parametrize("gain", [1e6, 1e-6])
def test_scaled_float16_holds_maps_far_outside_its_range(gain):
    model = on_triton("protonet", image_size=18)
    for block, following in pairwise(model.encoder.backbone):
        block.norm.weight *= gain
        block.norm.bias *= gain
        following.conv.weight /= gain
    images = episode(model, queries=2)[1]
    assert error(model.encode(images.to(DEVICE)).cpu(), exact(model).encode(images)) < BOUND


def test_scaled_float16_keeps_its_digits_on_trained_weights_with_room_to_spare():
    model = toan.load("bitomm-cub").eval()
    images = episode(model, queries=1)[1][..., :20, :20]
    model.image_size, model.feature_shape = 20, (64, 2, 2)
    # A silent channel with large weights after it loosens the bounds, and changes no result.
    first, second = model.encoder.backbone[:2]
    first.norm.weight[0], first.norm.bias[0] = 0, 0
    expected = exact(model).encode(images)
    second.conv.weight[:, 0] *= 20_000
    set_backend(model.to(DEVICE), "triton")
    assert error(model.encode(images.to(DEVICE)).cpu(), expected) < BOUND / 4
    assert steps_of(model)[0].startswith("Encoder")


def test_pixels_far_outside_their_range_give_no_finite_logit_in_scaled_form(monkeypatch):
    monkeypatch.setattr(base, "check_pixels", lambda *_: None)  # which a GPU skips
    model = on_triton("protonet", image_size=18)
    support, query = placed(*episode(model, 2, 1, 2)[:2])
    query[0] *= 255
    with np.errstate(all="ignore"):
        assert model(support, None, query).isfinite().tolist() == [[False] * 2, [True] * 2]


@pytest.mark.usefixtures("no_launches")
@pytest.mark.parametrize("name", HEADS)
def test_a_plan_keeps_no_memory_but_the_models_own(name):
    model = on_triton(name, image_size=HEADS[name][0])
    model(*placed(*uneven(model)[:3]))
    found, reached = [model._plans], {id(model._plans)}
    for value in found:
        if isinstance(value, torch.Tensor | type | ModuleType | weakref.ProxyType):
            continue
        for inner in (value.__closure__ or ()) if isfunction(value) else gc.get_referents(value):
            if id(inner) not in reached and not isinstance(inner, KernelInterface):
                reached.add(id(inner))
                found.append(inner)
    kept = {x.untyped_storage().data_ptr() for x in found if type(x) in (torch.Tensor, Parameter)}
    assert kept == {x.untyped_storage().data_ptr() for x in model.state_dict().values()}


@pytest.mark.skipif(DEVICE == "cpu", reason="needs a GPU")
def test_a_graph_sees_edits_and_outlives_the_plan():
    model, graph = on_triton(), torch.cuda.CUDAGraph()
    support, query = placed(*episode(model)[:2])
    model(support, None, query)
    with torch.cuda.graph(graph):
        logits = model(support, None, query)
    model._plans = None
    torch.cuda.empty_cache()
    model.encoder.backbone[1].conv.weight.data.mul_(2)
    graph.replay()
    assert torch.equal(logits, model(support, None, query))


def test_a_nan_stays_in_its_image():
    model = on_triton("protonet", image_size=18)
    support, query = placed(*episode(model, 2, 1, 2)[:2])
    query[0, 1, 5, 5] = torch.nan
    assert model(support, None, query).isnan().tolist() == [[True, True], [False, False]]


def test_without_tf32_the_convs_keep_float32s_digits(monkeypatch):
    model = on_triton("protonet", image_size=18)
    support, query, _ = episode(model, 2, 1, 1)
    model(*placed(support, None, query))
    monkeypatch.setattr(torch.backends.cudnn, "allow_tf32", False)
    logits = model(*placed(support, None, query))
    assert steps_of(model) == ["Encoder Metric", "Metric"]
    assert error(logits.cpu(), exact(model)(support, None, query)) < 2e-5


@pytest.mark.parametrize("convert", [{"memory_format": torch.channels_last}, {"dtype": torch.half}])
def test_the_fold_reads_weights_of_any_layout_and_type(convert):
    model = on_triton("protonet", image_size=18).to(**convert)
    images = episode(model, queries=2)[1]
    assert error(model.encode(images.to(DEVICE)).cpu(), exact(model).encode(images)) < BOUND
    assert steps_of(model) == ["Encoder Metric"]


@pytest.mark.skipif(DEVICE != "cpu", reason="the changes make tensors on the CPU")
@pytest.mark.parametrize(
    "change", [name for name in CHANGES if "data" in name or "a v" in name or "expanded" in name]
)
def test_a_change_of_a_tensor_after_the_plan_is_seen(change):
    check_a_change_is_seen(
        on_triton("protonet", image_size=14), "encoder.backbone.1", change, BOUND
    )


@pytest.fixture
def under_auto(monkeypatch, tmp_path):
    """A model whose `auto` is Triton's, with no verdict in memory or on disk."""
    monkeypatch.setitem(select.FAST, "cpu", "triton")
    monkeypatch.setattr(first_use, "_backends", {})
    monkeypatch.setattr(first_use, "_warned", set())
    monkeypatch.setenv("TRITON_CACHE_DIR", str(tmp_path))
    model = on_triton("protonet", image_size=14)
    set_backend(model, "auto")
    return model, *placed(*episode(model, 2, 1, 1)[:2])


def test_auto_checks_once_and_never_during_a_capture(under_auto, monkeypatch):
    (model, support, query), check, checks = under_auto, first_use.inference.check_steps, []
    monkeypatch.setattr(
        first_use.inference, "check_steps", lambda *a: checks.append(1) or check(*a)
    )
    with monkeypatch.context() as capture:
        capture.setattr(gpu, "is_capturing", lambda device: True)
        captured = model(support, None, query)
    assert steps_of(model) == [] == checks
    for same_layers in (model, copy.deepcopy(model)):
        assert error(same_layers(support, None, query), captured) < BOUND
        assert steps_of(same_layers) == ["Encoder Metric"] and checks == [1]


def test_a_wrong_kernel_gives_way_to_pytorch(under_auto, monkeypatch):
    (model, support, query), call = under_auto, metric.Metric.__call__
    monkeypatch.setattr(metric.Metric, "__call__", lambda *arguments: 1.02 * call(*arguments))
    with pytest.warns(RuntimeWarning, match="inference .* of Metric is off by 2.0e-02"):
        logits = model(support, None, query)
    assert steps_of(model) == [""]
    assert error(logits.cpu(), exact(model)(support.cpu(), None, query.cpu())) < BOUND


def table_ix(name, backend="triton"):
    """A model and its episode, as the paper times them."""
    model = create_model(name, backend=backend).to(DEVICE).eval()
    support, query = torch.zeros(5, 1, 3, 84, 84), torch.zeros(75, 3, 84, 84)
    inputs = placed(support, None, query)
    return lambda: model(*inputs)


@pytest.mark.usefixtures("no_launches")
@pytest.mark.parametrize("half", [False, True])
def test_a_repeated_call_of_toan_makes_at_most_700_calls(half):
    with torch.autocast(DEVICE, torch.float16, enabled=half):
        assert count_calls(table_ix("toan")) <= 700


class Kernels(TorchDispatchMode):
    """The names of PyTorch's ops that a GPU would launch a kernel for."""

    def __init__(self):
        super().__init__()
        self.names = []

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        name = op.overloadpacket.__name__
        if not (op.is_view or "empty" in name or name in ("_unsafe_view", "promote_types")):
            self.names.append(name)
        return op(*args, **kwargs or {})


def launches_of(call, monkeypatch):
    """Of a repeated call in half precision."""
    kernels = Kernels()
    monkeypatch.setattr(base, "check_pixels", lambda *_: None)  # which a GPU skips
    monkeypatch.setattr(private, "is_intercepted", lambda: False)  # the mode is no tracer
    monkeypatch.setattr(launch.Launch, "__call__", lambda x, *_: kernels.names.append(x.kernel))
    with torch.autocast(DEVICE, torch.float16):
        call()
        kernels.names.clear()
        with kernels:
            call()
    return Counter(getattr(name, "__name__", name) for name in kernels.names)


@pytest.mark.parametrize("name", [name for name in HEADS if name != "cosine"])
def test_an_episode_is_a_few_launches_and_no_cast(name, monkeypatch):
    launches = launches_of(table_ix(name), monkeypatch)
    assert launches["fold_kernel"] == 1 and launches["_to_copy"] == 0
    assert launches.total() <= (24 if name == "bitomm" else 12), launches


@pytest.mark.skipif(DEVICE != "cpu", reason="the driver's stand-in takes CPU tensors")
def test_toan_is_eight_launches_with_the_cuda_kernel(monkeypatch):
    on_cuda = []
    with standing_in() as driver:
        driver.cuLaunchKernel = lambda *arguments: on_cuda.append(1) or (0,)
        launches = launches_of(table_ix("toan", "cuda"), monkeypatch)
    assert launches == {"fold_kernel": 1, "stem_kernel": 1, "conv_kernel": 3, "tail_kernel": 1}
    assert len(on_cuda) == 2 * 2  # of two calls
