"""In eval mode a model plans once, and its plan never hides a change."""

import copy
import gc
import pickle
import weakref
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn.utils import parametrizations

from toan.models import MODELS, create_model, set_backend
from toan.models.inference import plan
from toan_kernels.backends.cpu import encoder as cpu_encoder
from toan_kernels.backends.cpu import winograd

from ..kernels.test_plans import count_calls
from .episodes import VARIANTS, describe, episode, error, small, uneven
from .test_parts import Adapted

pytestmark = pytest.mark.usefixtures("no_gradients")


@pytest.fixture
def no_gradients():
    with torch.no_grad():
        yield


@pytest.fixture
def made(monkeypatch):
    """Each plan that is made."""
    plans, construct = [], plan.Plan.__init__

    def record(self, *arguments):
        construct(self, *arguments)
        plans.append(self)

    monkeypatch.setattr(plan.Plan, "__init__", record)
    return plans


def unplanned(model, support, labels, query):
    """The model's own layers and its own `logits`, in float64."""
    twin = copy.deepcopy(model).double()
    set_backend(twin, "reference")
    with torch.enable_grad():
        return twin(support.double(), labels, query.double().requires_grad_()).detach()


def test_a_repeated_call_of_toan_makes_at_most_700_calls():
    model = create_model("toan", backend="cpu").eval()
    support, query, _ = episode(model, ways=5, shots=1, queries=75)
    assert count_calls(lambda: model(support, None, query)) <= 700


@pytest.mark.parametrize("options", VARIANTS, ids=describe)
def test_a_plan_gives_the_logits_of_the_models_own_lines(options):
    model = small(**options).eval()
    support, labels, query, _ = uneven(model, queries=2)
    assert error(model(support, labels, query), unplanned(model, support, labels, query)) < 2e-5


def test_one_plan_serves_every_call_and_outlasts_training(made):
    model = small().eval()
    support, query, query_labels = episode(model)
    model(support, None, query)
    model(*uneven(model, queries=1)[:3])
    model.compare(model.encode(support[:, 0])[:, None], None, model.encode(query))
    with torch.enable_grad():
        model.train().loss(support, None, query, query_labels).backward()
        torch.optim.SGD(model.parameters(), 0.1).step()
    logits = model.eval()(support, None, query)
    assert len(made) == 1 and made[0].encoder and made[0].head
    assert error(logits, unplanned(model, support, None, query)) < 1e-5
    with torch.autocast("cpu", torch.bfloat16):
        assert model.encode(query).dtype == torch.bfloat16
    assert model.encode(query).dtype == torch.float32 and len(made) == 2


def set_data(tensor, data):
    tensor.data = data


def halve_the_output(layer):
    return layer.register_forward_hook(lambda layer, inputs, out: out / 2)


def halve_every_conv():
    def hook(layer, inputs, out):
        return out / 2 if isinstance(layer, nn.Conv2d) else out

    return nn.modules.module.register_module_forward_hook(hook)


def as_an_attribute(layer):
    weight = 2 * layer.weight
    del layer.weight
    layer.weight = weight


class Halved(nn.BatchNorm2d):
    def forward(self, maps):
        return super().forward(maps) / 2


# Each takes a conv block.
CHANGES = {
    "in place": lambda b: b.conv.weight.mul_(2),
    "through data": lambda b: b.conv.weight.data.mul_(2),
    "a statistic through data": lambda b: b.norm.running_var.data.mul_(4),
    "new data": lambda b: set_data(b.conv.weight, 2 * b.conv.weight.data),
    "a view at the same address": lambda b: set_data(b.conv.weight, b.conv.weight.data.mT),
    "a vector with gaps": lambda b: set_data(b.norm.weight, torch.rand(64, 2)[:, 0]),
    "an expanded vector": lambda b: set_data(b.norm.bias, b.norm.bias.data[:1].expand(64)),
    "swapped": lambda b: torch.utils.swap_tensors(b.norm.bias, nn.Parameter(torch.ones(64))),
    "a new parameter": lambda b: setattr(b.norm, "weight", nn.Parameter(torch.rand(64))),
    "a new buffer": lambda b: setattr(b.norm, "running_mean", torch.rand(64)),
    "a tensor attribute": lambda b: as_an_attribute(b.conv),
    "no bias": lambda b: setattr(b.conv, "bias", None),
    "eps": lambda b: setattr(b.norm, "eps", 1.0),
    "slope": lambda b: setattr(b, "slope", 0.5),
    "mode": lambda b: b.norm.train(),
    "class": lambda b: setattr(b.norm, "__class__", Halved),
    "layer": lambda b: setattr(b, "conv", Adapted(b.conv).eval()),
    "forward": lambda b: setattr(b.norm, "forward", torch.tanh),
    "parametrised": lambda b: parametrizations.spectral_norm(b.conv).eval(),
    "hook": lambda b: halve_the_output(b.norm),
    "global hook": lambda b: halve_every_conv(),
}


def check_a_change_is_seen(model, block, change, bound):
    support, query, _ = episode(model, 2, 1, 2)
    before = model(support, None, query)
    handle = CHANGES[change](model.get_submodule(block))
    try:
        expected = (
            unplanned(model, support, None, query) if change != "a tensor attribute" else None
        )
        logits = model(support, None, query)
    finally:
        if isinstance(handle, torch.utils.hooks.RemovableHandle):
            handle.remove()
    if expected is None:  # a module with such a tensor can't be converted to float64
        layer = model.get_submodule(block).conv
        layer.weight = nn.Parameter(layer.weight)
        expected = unplanned(model, support, None, query)
    assert error(logits, expected) < bound < error(before, expected) / 3


@pytest.mark.parametrize("change", CHANGES)
@pytest.mark.parametrize("block", ["encoder.backbone.1", "score.block1"])
def test_a_change_after_the_plan_is_seen(block, change):
    check_a_change_is_seen(small(image_size=26).eval(), block, change, 1e-5)


def test_a_new_back_end_or_method_is_seen(made):
    model = small(image_size=26).eval()
    support, query, _ = episode(model)
    model(support, None, query)
    set_backend(model, "reference")
    model(support, None, query)
    assert [found.encoder is None for found in made] == [False, True]
    model.logits = lambda support, labels, query, ways: query.new_ones(len(query), ways)
    assert (model(support, None, query) == 1).all()


@pytest.mark.parametrize("array", [np.zeros, torch.zeros])
def test_an_attribute_may_be_replaced_by_an_array(array):
    model = small(image_size=26).eval()
    support, query, _ = episode(model)
    model.notes = 0
    expected = model(support, None, query)
    for size in (2, 2, 3):
        model.notes = array(size)
        assert torch.equal(model(support, None, query), expected)


def test_a_gradient_is_recorded_wherever_one_is_wanted(made):
    model = small(image_size=26).eval().requires_grad_(False)
    support, query, _ = episode(model)
    with torch.enable_grad():
        assert not model(support, None, query).requires_grad and len(made) == 1
        assert model(support, None, query.clone().requires_grad_()).requires_grad
        model.encoder.backbone[2].conv.weight.requires_grad_()
        assert model(support, None, query).requires_grad


def test_a_plan_made_in_inference_mode_serves_outside_it():
    model = small(image_size=26).eval()
    support, query, _ = episode(model)
    with torch.inference_mode():
        expected = model(support, None, query)
    logits = model(support, None, query)
    assert torch.equal(logits, expected) and not logits.is_inference()


def test_other_weights_for_one_call_are_used_and_not_kept():
    model, other = small(image_size=26).eval(), create_model(image_size=26, bilinear_dim=16).eval()
    support, query, _ = episode(model)
    own = model(support, None, query)
    lent = torch.func.functional_call(model, other.state_dict(), (support, None, query))
    assert torch.equal(lent, other(support, None, query))
    assert torch.equal(model(support, None, query), own)


@pytest.mark.parametrize("clone", [copy.deepcopy, lambda model: pickle.loads(pickle.dumps(model))])
def test_a_copy_plans_for_its_own_weights(clone):
    model = small(image_size=26).eval()
    support, query, _ = episode(model)
    size, before = len(pickle.dumps(model)), model(support, None, query)
    twin = clone(model)
    twin.relate.u.weight.mul_(2)
    assert error(twin(support, None, query), unplanned(twin, support, None, query)) < 1e-5
    assert torch.equal(model(support, None, query), before)
    assert len(pickle.dumps(model)) == size


@pytest.mark.parametrize("name", MODELS)
def test_a_planned_model_is_freed_at_once(name):
    model = small(name, image_size=26).eval()
    support, query, _ = episode(model, 2, 1, 1)
    gc.disable()
    try:
        model(support, None, query)
        replaced = weakref.ref(model.encoder.mean)
        model.double()
        assert replaced() is None
        model(support, None, query)
        weight = weakref.ref(next(model.parameters()))
        del model
        assert weight() is None
    finally:
        gc.enable()


def test_threads_share_a_model():
    model = small(image_size=26).eval()
    episodes = [episode(model, 2, 1, 1 + seed % 3, seed) for seed in range(12)]
    call = torch.no_grad()(lambda x: model(x[0], None, x[1]))
    with ThreadPoolExecutor(4) as pool:
        found = list(pool.map(call, episodes))
    assert all(map(torch.equal, found, map(call, episodes)))


def test_the_cpu_transforms_each_weight_once_however_many_parts_a_batch_has(monkeypatch):
    model = small("protonet", image_size=26).eval()
    images = episode(model, queries=7)[1]
    expected, transform, calls = model.encode(images), winograd._transformed, []
    monkeypatch.setattr(cpu_encoder, "PIXELS", 26**2)
    monkeypatch.setattr(winograd, "_transformed", lambda *a: calls.append(1) or transform(*a))
    assert torch.equal(model.encode(images), expected)
    assert len(calls) == 3


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize(
    ("name", "backbone", "size"),
    [("protonet", "convnet128", 21), ("dn4", "convnet64", 19), ("cosine", "conv4", 35)],
)
def test_the_cpus_encoder_equals_its_blocks(name, backbone, size, dtype, made):
    model = small(name, backbone=backbone, image_size=size).eval()
    images = episode(model)[1]
    with torch.autocast("cpu", torch.bfloat16, enabled=dtype != torch.float32):
        features = model.encode(images)
    assert made[0].encoder and features.dtype == dtype
    expected = model.double().encoder(images.double())
    assert error(features, expected) < (1e-5 if dtype == torch.float32 else 1e-2)
