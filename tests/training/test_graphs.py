"""No host in the loop: what a CUDA graph needs of a step, and on a GPU the graph itself."""

import copy
from contextlib import nullcontext

import pytest
import torch
from torch.fx.experimental.proxy_tensor import make_fx
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only

from tests.training.helpers import SIZE, read_metrics
from toan import runs
from toan.data import EpisodeSampler, load_images, open_dataset
from toan.evaluation import accuracy as evaluation
from toan.evaluation.accuracy import episode_accuracies
from toan.models import MODELS, create_model
from toan.runtime import graphs
from toan.training.processes import Processes
from toan.training.settings import Settings
from toan.training.step import TrainStep

FAST = {"recipe": "fast", "pretrain": 2, "episodes": 9}
PAIRS = {"recipe": "pairs", "episodes": 100}

cuda = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA device")


def make_sampler(data, device, size=SIZE):
    catalog = open_dataset(data)
    sampler = EpisodeSampler(load_images(catalog, catalog.classes, size), 3, 2, 2, 0, device)
    if not sampler.resident:  # sample as on a GPU
        sampler.images = torch.tensor(sampler.images)
    return sampler


def make_step(data, device, name="toan", **settings):
    torch.manual_seed(0)
    options = {"bilinear_dim": 16} if name == "toan" else {}
    model = create_model(name, image_size=SIZE, **options).to(device)
    settings = Settings(halve_every=2, **settings)
    sampler = make_sampler(data, device, settings.resize or SIZE)
    return TrainStep(model, sampler, settings, Processes())


class Launches(TorchDispatchMode):
    """Every op, with its tensors' shapes and its other arguments: all that a graph freezes."""

    def __init__(self):
        super().__init__()
        self.calls = []

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        for x in tree_leaves((args, kwargs)):
            assert not (isinstance(x, torch.Tensor) and x.is_cpu and x.ndim), (
                f"{func} reads the host"
            )
        if func.namespace != "profiler":
            self.calls.append(
                (func, tree_map_only(torch.Tensor, torch.Tensor.size, (args, kwargs)))
            )
        if func is torch.ops.aten._fused_adam_.tensor_lr:
            return None  # it has no meta kernel, and works in place
        return func(*args, **(kwargs or {}))


@pytest.mark.parametrize(
    ("name", "settings", "episodes"),
    [
        *((name, {}, (0, 5)) for name in MODELS),
        *(("toan", FAST, episodes) for episodes in [(0, 1), (2, 5)]),
        *(("bitomm", PAIRS, episodes) for episodes in [(0, 1), (98, 99)]),
        ("bitomm", {**PAIRS, "multi_shot_weight": 1, "augment": False}, (0, 1)),
        ("toan", PAIRS, (0, 1)),
        ("protonet", {"resize": SIZE + 4}, (0, 1)),
    ],
)
def test_a_step_makes_no_host_sync_and_has_static_shapes(
    data, name, settings, episodes, monkeypatch
):
    """Meta tensors have no values, so reading one, or a shape that depends on one, raises."""
    monkeypatch.setattr(torch, "autocast", lambda *_, **__: nullcontext())  # meta has none
    step, recordings = make_step(data, "meta", name, **settings), []
    for episode in episodes:
        with Launches() as launches:
            step(episode)
        recordings.append(launches.calls)
    first, second = recordings
    assert len(first) > 100
    # Only the episode's number and the learning rates, set before the replay, may differ.
    learner = step.learners[step.stage_of(episodes[0]).objective]
    fills = 1 + len(learner.optimizer.param_groups)
    assert [func for func, _ in first[:fills]] == [torch.ops.aten.fill_.Scalar] * fills
    assert first[fills:] == second[fills:]


@pytest.fixture
def traced_graphs(monkeypatch):
    """Graphs on the CPU: a trace, like a graph, keeps the ops and their tensors, and no Python."""

    def capture(function, device, warmup):
        function()
        trace = make_fx(lambda: function())()  # in which reading a value is an error
        return torch.no_grad()(trace)

    monkeypatch.setattr("toan.models.base.check_pixels", lambda *_: None)  # only a CPU's are read
    monkeypatch.setattr(graphs, "available", lambda device: True)
    monkeypatch.setattr(graphs, "capture", capture)
    monkeypatch.setattr(evaluation, "GRAPH_EPISODES", 2)


def after_steps(step, captured, steps=4):
    stride = step.settings.episodes_per_step
    step(0)  # as in a resumed run, there is state for the warm-up to spoil
    if captured:
        step.capture()
    for episode in range(stride, steps * stride, stride):
        step(episode)
    return step.state() | {"totals": step.totals}


@pytest.mark.parametrize(
    "settings", [{}, {"episodes_per_step": 2}, FAST, {**PAIRS, "name": "bitomm", "episodes": 9}]
)
def test_a_replayed_step_equals_an_eager_one(data, traced_graphs, settings):
    eager, replayed = (
        after_steps(make_step(data, "cpu", **settings), captured, steps=9)
        for captured in (False, True)
    )
    torch.testing.assert_close(replayed, eager, rtol=0, atol=0)


@pytest.mark.parametrize("statistics", ["running", "batch"])
def test_replayed_batches_of_episodes_equal_eager_ones(data, trained, traced_graphs, statistics):
    model, sampler = runs.load(trained), make_sampler(data, "cpu")
    eager, replayed = (
        episode_accuracies(model, sampler, 11, statistics=statistics, use_graphs=use)
        for use in (False, True)
    )
    assert torch.equal(replayed, eager)


@cuda
@pytest.mark.parametrize("precision", ["float32", "bfloat16"])
def test_cuda_step_makes_no_host_sync(data, precision):
    step = make_step(data, "cuda", precision=precision)
    step(0)
    torch.cuda.set_sync_debug_mode("error")
    try:
        step(1)
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert step.is_finite()


@cuda
@pytest.mark.parametrize("precision", ["float32", "bfloat16"])
def test_cuda_graph_trains_as_eager_does(data, precision):
    eager, replayed = (
        after_steps(make_step(data, "cuda", precision=precision), captured)
        for captured in (False, True)
    )
    # Sums on a GPU have no fixed order, and Adam magnifies that in gradients near 0.
    assert replayed["totals"][0].item() == pytest.approx(eager["totals"][0].item(), rel=0.02)
    assert {t.item() for name, t in replayed.items() if name.endswith("/step")} == {4}


@cuda
@pytest.mark.parametrize(
    "settings",
    [FAST, {**PAIRS, "name": "bitomm", "episodes": 9, "multi_shot_weight": 1, "resize": SIZE + 4}],
    ids=["fast", "pairs"],
)
def test_cuda_graphs_of_all_stages_train_as_eager_does(data, settings):
    eager, replayed = (
        after_steps(make_step(data, "cuda", **settings), captured, steps=9)
        for captured in (False, True)
    )
    assert replayed["totals"][0].item() == pytest.approx(eager["totals"][0].item(), rel=0.02)


@cuda
@pytest.mark.parametrize("settings", [{}, FAST])
def test_cuda_capture_changes_nothing(data, settings):
    step = make_step(data, "cuda", **settings)
    step(0)
    before = copy.deepcopy(step.state())
    step.capture()
    torch.testing.assert_close(step.state(), before, rtol=0, atol=0)


@cuda
@pytest.mark.parametrize("statistics", ["running", "batch"])
def test_cuda_graph_evaluates_as_eager_does(data, trained, statistics):
    model, sampler = runs.load(trained).cuda(), make_sampler(data, "cuda")
    eager, replayed = (
        episode_accuracies(model, sampler, 11, statistics=statistics, use_graphs=use)
        for use in (False, True)
    )
    assert torch.equal(replayed, eager)


@cuda
@pytest.mark.parametrize("flags", [[], ["--no-graphs"]])
def test_cuda_run_follows_the_cpu(train, trained, tmp_path, flags):
    train("--device", "cuda", "--episodes", 4, *flags).ok()
    train("--device", "cuda", "--resume", *flags).ok()
    ours, theirs = ([line["loss"] for line in read_metrics(r)] for r in (tmp_path / "run", trained))
    assert ours == pytest.approx(theirs, rel=0.1)
