"""toan.train and toan.evaluate, on our models and on other people's."""

import copy
import json
import signal
from concurrent.futures import ThreadPoolExecutor
from dataclasses import asdict

import numpy as np
import pytest
import safetensors.torch
import torch
import torch.nn.functional as F
from PIL import Image
from torch import nn

from tests.training.helpers import SIZE, assert_same_training, read_metrics, snapshot
from toan import InputError, create_model, evaluate, load, runs, train
from toan.training.step import TrainStep

EPISODE = {"ways": 3, "queries": 2}
SHORT = {**EPISODE, "episodes": 4, "val_every": 2, "val_episodes": 4, "log_every": 1}


class Nearest(nn.Module):
    """A researcher's model, which knows nothing of toan."""

    def __init__(self):
        super().__init__()
        self.net = nn.Sequential(nn.Conv2d(3, 8, 3), nn.BatchNorm2d(8), nn.AdaptiveAvgPool2d(1))
        self.tied, self.unused = self.net[0], nn.Linear(1, 1)
        self.loss = nn.MSELoss()  # a layer, and not the method of that name

    def forward(self, support, labels, query):
        features = self.net(torch.cat([support, query])).view(-1, 8)
        return nearest(features[: len(support)], labels, features[len(support) :])


def nearest(support, labels, query):
    members = F.one_hot(labels).T.float()
    return -(query[:, None] - members @ support / members.sum(1, keepdim=True)).square().sum(2)


class TwoSteps(nn.Module):
    image_size = SIZE

    def __init__(self):
        super().__init__()
        self.layer, self.encoded = nn.Linear(3, 8), 0

    def encode(self, images):
        self.encoded += len(images)
        return self.layer(images.mean((2, 3)))

    def compare(self, support, labels, query):
        return nearest(support, labels, query)

    def forward(self, support, labels, query):
        return self.compare(self.encode(support), labels, self.encode(query))

    def loss(self, support, labels, query, query_labels):
        return 100 + F.cross_entropy(self(support, labels, query), query_labels)


def seeded(make, *args, **options):
    torch.manual_seed(0)
    return make(*args, **options)


def backbone():
    return nn.Sequential(nn.Conv2d(3, 8, 4, stride=4), nn.BatchNorm2d(8), nn.ReLU())


@pytest.fixture(scope="module")
def pairs(data):
    """The folder's images as a map-style Dataset."""
    return [(Image.open(path).copy(), path.parent.name) for path in sorted(data.glob("*/*.png"))]


def test_the_functions_do_what_the_commands_do(toan, data, pairs, tmp_path):
    short = SHORT | {"val_episodes": 0}  # or a module's first weights would compete too
    flags = [word for key, value in short.items() for word in (f"--{key.replace('_', '-')}", value)]
    options = {"image_size": SIZE, "bilinear_dim": 16}
    command = tmp_path / "command"
    toan("train", data, "--out", command, "--image-size", SIZE, "--bilinear-dim", 16, *flags).ok()
    printed = toan(
        "evaluate", command, data, "--ways", 3, "--queries", 2, "--episodes", 6, "--json"
    )

    model = seeded(create_model, **options)
    run = train(model, data, out=tmp_path / "module", **short)
    assert_same_training(run.path, command)
    assert runs.read_config(run.path) == runs.read_config(command)
    assert (run.episodes, run.best_episode) == (4, None)
    assert not model.training
    torch.testing.assert_close(model.state_dict(), load(run).state_dict(), rtol=0, atol=0)
    for tested in (model, run, load(run)):
        assert asdict(evaluate(tested, data, **EPISODE, episodes=6)) == printed.json()

    run = train("toan", pairs, out=tmp_path / "dataset", **options, **short)
    assert_same_training(run.path, command)
    assert evaluate(run, pairs, **EPISODE, episodes=6).accuracy == printed.json()["accuracy"]


@pytest.mark.parametrize("recipe", ["paper", "fast"])
def test_any_module_trains_resumes_and_loads(data, tmp_path, monkeypatch, recipe):
    settings = {**SHORT, "recipe": recipe, "image_size": SIZE, "val_episodes": 0}
    model = seeded(Nearest)
    first = copy.deepcopy(model.state_dict())
    whole = train(model, data, out=tmp_path / "whole", **settings)
    assert not torch.equal(model.net[0].weight, first["net.0.weight"])
    Nearest().load_state_dict(safetensors.torch.load_file(whole.path / "weights.safetensors"))

    call = TrainStep.__call__
    with monkeypatch.context() as patch:
        patch.setattr(TrainStep, "__call__", lambda *a: (call(*a), signal.raise_signal(2)))
        with pytest.raises(KeyboardInterrupt, match="checkpoint of episode 1"):
            train(seeded(Nearest), data, out=tmp_path / "run", **settings)
    with pytest.raises(InputError, match="TwoSteps, but the run has Nearest"):
        train(TwoSteps(), data, out=tmp_path / "run", resume=True)
    run = train(Nearest(), data, out=tmp_path / "run", resume=True)
    assert_same_training(run.path, whole.path)

    with pytest.raises(InputError, match="a Nearest of your own"):
        load(run)
    results = [
        evaluate(m, data, **EPISODE, episodes=9) for m in (model, load(run, model=Nearest()))
    ]
    assert results[0] == results[1]
    assert (results[0].part, results[0].classes) == ("test", 5)
    assert results[0].accuracy > 60  # chance is 33


def test_a_modules_own_loss_and_two_steps_are_used(data, tmp_path):
    model = TwoSteps()
    run = train(model, data, out=tmp_path / "run", **SHORT)
    assert all(100 < line["loss"] < 102 for line in read_metrics(run.path))
    model.encoded = 0
    result = evaluate(model, data, **EPISODE, episodes=40)
    # A probe, one episode both ways to see that they agree, and each test image once.
    assert model.encoded == 2 + 2 * 9 + 5 * 6
    whole = evaluate(model, data, **EPISODE, episodes=40, statistics="batch")
    assert result.accuracy == whole.accuracy


def test_a_backbone_of_ones_own(toan, data, tmp_path):
    model = create_model(backbone=backbone(), image_size=SIZE, bilinear_dim=16)
    run = train(model, data, out=tmp_path / "run", recipe="fast", pretrain=2, **SHORT)
    loaded = load(run, backbone=backbone())
    torch.testing.assert_close(loaded.state_dict(), model.state_dict(), rtol=0, atol=0)
    toan("evaluate", run.path, data).fails("backbone=")
    toan("train", data, "--out", run.path, "--resume").fails("backbone=")
    with pytest.raises(InputError, match="doesn't fit"):
        load(run, backbone=nn.Conv2d(3, 8, 4, stride=4))
    with pytest.raises(InputError, match="its backbone is convnet64"):
        load("toan-cub", backbone=backbone())


def test_a_loaded_model_is_fine_tuned_as_with_init(data, trained, tmp_path):
    settings = {**SHORT, "recipe": "fast", "split_seed": 1}
    expected = train(None, data, out=tmp_path / "init", init=trained, **settings)
    model = load(trained)
    run = train(model, data, out=tmp_path / "run", **settings)
    assert_same_training(run.path, expected.path)
    assert (
        runs.read_config(run.path)["init"]["train"] == runs.read_config(trained)["split"]["train"]
    )
    with pytest.warns(UserWarning, match="training classes|chosen on"):
        assert evaluate(model, data, **EPISODE, episodes=2, classes="test").training_classes


@pytest.mark.parametrize("statistics", ["running", "batch"])
def test_evaluating_leaves_no_trace(data, statistics):
    model = create_model("relationnet", image_size=SIZE)
    model.score.eval()
    before, random = copy.deepcopy(model), torch.get_rng_state()
    for backend in ("auto", "reference"):
        options = {"episodes": 2, "statistics": statistics, "backend": backend}
        assert evaluate(model, data, **EPISODE, **options).part == "test"
    torch.testing.assert_close(model.state_dict(), before.state_dict(), rtol=0, atol=0)
    assert [m.training for m in model.modules()] == [m.training for m in before.modules()]
    assert model.relate.backend == "auto"
    assert torch.equal(torch.get_rng_state(), random)


def test_training_in_a_thread_with_numpy_scalars_keeps_the_random_state(data, tmp_path):
    model, random = TwoSteps(), torch.get_rng_state()
    settings = {key: np.int64(value) for key, value in SHORT.items()} | {"lr": np.float32(0.5)}
    with ThreadPoolExecutor(1) as pool:
        run = pool.submit(train, model, data, out=tmp_path / "run", **settings).result()
    assert torch.equal(torch.get_rng_state(), random)
    assert runs.read_config(run.path)["training"]["lr"] == 0.5
    result = evaluate(model, data, ways=np.int32(2), queries=np.uint8(1), episodes=2)
    assert json.loads(json.dumps(asdict(result)))["ways"] == 2


def test_another_dataset_that_also_counts_from_zero_is_not_the_runs_own(pairs, tmp_path):
    numbered, model = [(image, int(name[1:])) for image, name in pairs], TwoSteps()
    train(model, numbered, out=tmp_path / "run", **SHORT)
    assert evaluate(model, numbered, **EPISODE, episodes=2).part == "test"
    others = [(image.rotate(90), label) for image, label in numbered[:36]]
    with pytest.warns(UserWarning, match="count as new"):
        result = evaluate(model, others, **EPISODE, episodes=2)
    assert (result.part, result.classes) == ("all", 6)


class Transposed(Nearest):
    def forward(self, *episode):
        return super().forward(*episode).T


@pytest.mark.parametrize(
    ("model", "settings", "message"),
    [
        (TwoSteps, {"ways": 1}, "ways must be a whole number of 2 or more, got 1"),
        (TwoSteps, {"episodes": 1e3}, "episodes must be a positive integer"),
        (TwoSteps, {"shots": True}, "shots must be a positive integer"),
        (TwoSteps, {"shot": 1}, "no setting 'shot'"),
        (TwoSteps, {"image_size": 50}, f"image_size is 50, but the model has {SIZE}"),
        (TwoSteps, {"backend": "gpu"}, "backend must be one of"),
        (TwoSteps, {"split_seed": -1}, "split_seed must be a whole number"),
        (Transposed, {"image_size": SIZE}, r"\[queries, ways\] = \[6, 3\], got \[3, 6\]"),
    ],
)
def test_bad_keywords_are_named_and_nothing_is_written(data, tmp_path, model, settings, message):
    with pytest.raises(InputError, match=message):
        train(model(), data, out=tmp_path / "run", **SHORT | settings)
    assert not (tmp_path / "run").exists()
    with pytest.raises(InputError, match=message.replace("a positive integer", "")):
        evaluate(model(), data, **EPISODE | settings)


def test_a_module_has_no_encoder_to_pretrain(data, tmp_path):
    with pytest.raises(InputError, match="leave out --pretrain"):
        train(TwoSteps(), data, out=tmp_path / "run", recipe="fast", pretrain=2, **SHORT)


def test_a_refused_resume_changes_neither_the_run_nor_the_model(data, trained):
    model, files = create_model("protonet", image_size=SIZE), snapshot(trained)
    before = copy.deepcopy(model.state_dict())
    with pytest.raises(InputError, match="--model is protonet, but the run has toan"):
        train(model, data, out=trained, resume=True)
    assert snapshot(trained) == files
    torch.testing.assert_close(model.state_dict(), before, rtol=0, atol=0)
