"""`--init`: a run that starts from another's weights."""

import json

import pytest
import torch

from tests.training.helpers import EPISODE, SIZE, keywords, write_split
from toan import FewShotModel, class_means, runs, train

BRIEF = [*EPISODE, "--episodes", 1, "--val-episodes", 0]


class Mine(FewShotModel):
    def logits(self, support, labels, query, ways):
        return -(query[:, None] - class_means(support, labels, ways)).abs().mean((2, 3, 4))


@pytest.fixture
def tune(toan, data, trained, tmp_path):
    return lambda *args: toan(
        "train", data, "--out", tmp_path / "run", "--init", trained, *BRIEF, *args
    )


@pytest.mark.parametrize("recipe", ["paper", "fast"])
def test_training_starts_from_the_parents_model(tune, trained, tmp_path, recipe):
    tune("--recipe", recipe, "--lr", 1e-9).ok()
    child, parent = runs.load(tmp_path / "run"), runs.load(trained)
    assert child.config == parent.config
    torch.testing.assert_close(dict(child.named_parameters()), dict(parent.named_parameters()))
    assert (
        child.score.block1.norm.num_batches_tracked > parent.score.block1.norm.num_batches_tracked
    )


def test_a_run_remembers_what_its_ancestors_saw(toan, tune, data, trained, tmp_path):
    first = runs.read_config(trained)["split"]
    unseen = [int(name[1:]) for name in first["test"]]
    split = write_split(tmp_path / "split", train=unseen[:3], val=[], test=unseen[3:])
    tune("--split", split).ok()
    tune("--split", split, "--init", tmp_path / "run", "--out", tmp_path / "third").ok()
    flags = [*EPISODE, "--classes", "all", "--episodes", 2, "--json"]
    result = toan("evaluate", tmp_path / "third", data, *flags)
    assert result.json()["training_classes"] == sorted(first["train"] + first["test"][:3])
    assert "chosen on 5 of these classes" in result.err
    assert str(tmp_path) not in json.dumps(runs.read_config(tmp_path / "third")["init"])


def test_the_parent_sets_the_model(tune, tmp_path):
    tune("--bilinear-dim", 32).fails("--init", "--bilinear-dim is 32", "has 16")
    tune("--init", tmp_path / "absent").fails("absent is not a run", "toan-cub")
    tune("--bilinear-dim", 16).ok()


def test_resuming_needs_the_parent_only_before_the_first_checkpoint(toan, tune, data, tmp_path):
    run = tmp_path / "run"
    tune().ok()
    tune("--resume", "--init", run).fails("can't resume with this --init", "trained")
    resume = ["train", data, "--out", run, "--resume", "--device", "cpu"]
    toan(*resume, "--episodes", 2).ok()
    weights = (run / runs.WEIGHTS).read_bytes()
    for path in run.glob("*.safetensors"):
        path.unlink()
    toan(*resume).fails("give its --init (trained)")
    tune("--resume", "--episodes", 2).ok()
    assert (run / runs.WEIGHTS).read_bytes() == weights


@pytest.mark.parametrize("model", ["protonet", Mine, "instance"])
def test_another_head_starts_from_the_parents_encoder(data, trained, tmp_path, model):
    model = Mine("convnet64", image_size=SIZE) if model == "instance" else model
    settings = keywords(episodes=1, val_episodes=0, lr=1e-9)
    run = train(model, data, out=tmp_path / "run", init=trained, **settings)
    child = runs.load(run, model=None if model == "protonet" else Mine)
    ours, parents = (dict(m.encoder.named_parameters()) for m in (child, runs.load(trained)))
    torch.testing.assert_close(ours, parents)
    assert runs.read_config(run.path)["init"]["train"] == runs.origin(child).seen["train"] != []


def test_another_encoder_is_refused(tune):
    tune("--model", "protonet", "--backbone", "resnet64").fails("doesn't fit", "encoder.backbone")
