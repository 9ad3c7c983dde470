"""`toan train`: the protocol, the flags, and what bad input does."""

import json
import math
import shutil
from dataclasses import asdict

import pytest
import torch

from tests.training.helpers import (
    EPISODE,
    SIZE,
    TINY,
    read_metrics,
    snapshot,
    write_classes,
    write_split,
)
from toan import runs
from toan.data import EpisodeSampler, load_images, open_dataset
from toan.models import MODELS, create_model
from toan.training.recipes import RECIPES, Start
from toan.training.settings import Settings
from toan.training.step import TrainStep


def test_defaults_are_the_papers_protocol():
    settings = RECIPES["paper"].settings({}, Start())
    assert settings == Settings(augment=False)
    protocol = dict(ways=5, shots=1, queries=15, episodes=300_000, episodes_per_step=1, clip=0.5)
    assert asdict(settings).items() >= protocol.items()
    rates = [RECIPES["paper"].share_of_rate(settings, e) for e in (0, 99_999, 100_000, 299_999)]
    assert (settings.lr, rates) == (1e-3, [1, 1, 0.5, 0.25])


@pytest.mark.parametrize(("clip", "per_step"), [(0.01, 1), (0, 2)])
def test_training_is_the_textbook_loop(train, data, tmp_path, clip, per_step):
    train("--clip", clip, "--episodes-per-step", per_step, "--val-episodes", 0).ok()
    config = runs.read_config(tmp_path / "run")

    torch.manual_seed(0)
    model = create_model(**config["model"])
    images = load_images(open_dataset(data), config["split"]["train"], SIZE)
    sampler = EpisodeSampler(images, 3, 1, 2, seed=0)
    optimizer = torch.optim.Adam(model.parameters(), torch.tensor(1e-3), fused=True)
    schedule = torch.optim.lr_scheduler.StepLR(optimizer, 4 // per_step, 0.5)
    losses = []
    for first in range(0, 8, per_step):
        optimizer.zero_grad()
        losses.append(0)
        for support, query, labels in map(sampler.episode, range(first, first + per_step)):
            loss = model.loss(support, None, query, labels) / per_step
            loss.backward()
            losses[-1] += loss.item()
        torch.nn.utils.clip_grad_norm_(model.parameters(), clip or math.inf)
        optimizer.step()
        schedule.step()

    assert [line["loss"] for line in read_metrics(tmp_path / "run")] == pytest.approx(losses)
    ours = runs.load(tmp_path / "run")
    torch.testing.assert_close(dict(ours.named_parameters()), dict(model.named_parameters()))


def test_it_learns(train, toan, data, tmp_path):
    train("--episodes", 60, "--halve-every", 100, "--val-every", 30, "--save-every", 30).ok()
    result = toan("evaluate", tmp_path / "run", data, *EPISODE, "--episodes", 60, "--json").json()
    assert result["accuracy"] - 2 * result["ci95"] > 100 / 3


def test_the_best_validation_is_kept(train, toan, data, tmp_path, monkeypatch):
    def step(self, episode, call=TrainStep.__call__):
        call(self, episode)
        if episode >= 8:  # from here on the model only guesses
            self.state()["model/score.output.weight"].zero_()

    monkeypatch.setattr(TrainStep, "__call__", step)
    run = tmp_path / "run"
    train("--episodes", 11, "--val-every", 2).ok()
    scores = {m["episode"]: m["val_accuracy"] for m in read_metrics(run) if "val_accuracy" in m}
    assert list(scores) == [2, 4, 6, 8, 10, 11]
    best = max(scores, key=scores.get)
    assert best != 11
    result = toan("evaluate", run, data, *EPISODE, "--classes", "val", "--episodes", 6, "--json")
    assert result.json()["trained_episodes"] == best
    assert result.json()["accuracy"] == scores[best]


def test_validation_does_not_change_training(train, trained, tmp_path):
    train("--val-episodes", 0).ok()
    last = runs.read_tensors(trained / "checkpoint.safetensors")[0]
    for name, tensor in runs.read_weights(tmp_path / "run")[0].items():
        assert torch.equal(tensor, last[f"model/{name}"])


@pytest.mark.parametrize(("val", "validations"), [([], 0), ([6], 0), ([6, 7], 2)])
def test_few_or_no_validation_classes(train, tmp_path, val, validations):
    split = write_split(tmp_path / "split", train=range(6), val=val, test=range(8, 12))
    result = train("--split", split).ok()
    assert sum("val_accuracy" in line for line in read_metrics(tmp_path / "run")) == validations
    assert ("the last weights" in result.out) == (validations == 0)


def test_progress_goes_to_stderr(train):
    result = train().ok()
    assert all(word in result.err for word in ("loss=", "accuracy=", "8/8", "uncropped"))
    assert len(result.out.splitlines()) == 2


def test_it_says_what_it_does_before_it_reads_the_data(toan, tmp_path):
    first_line = toan("train", tmp_path / "nowhere", "--out", tmp_path / "run").err.splitlines()[0]
    assert "reading the images" in first_line


def test_a_line_of_metrics_averages_its_episodes(train, trained, tmp_path):
    train("--log-every", 4, "--save-every", 8).ok()
    each, lines = read_metrics(trained), read_metrics(tmp_path / "run")
    assert [(line["episode"], line["lr"]) for line in lines] == [(4, 1e-3), (8, 5e-4)]
    for key in ("loss", "accuracy"):
        assert lines[1][key] == pytest.approx(sum(line[key] for line in each[4:]) / 4)


def test_tensorboard_gets_the_metrics(trained):
    events = pytest.importorskip("tensorboard.backend.event_processing.event_accumulator")
    scalars = events.EventAccumulator(str(trained / "tensorboard")).Reload().Scalars("loss")
    expected = {line["episode"]: line["loss"] for line in read_metrics(trained)}
    assert {event.step: event.value for event in scalars} == pytest.approx(expected)


def test_mixed_precision_is_near_float32_and_keeps_float32_weights(train, trained, tmp_path):
    train("--precision", "bfloat16", "--episodes", 2).ok()
    mixed, full = read_metrics(tmp_path / "run")[0]["loss"], read_metrics(trained)[0]["loss"]
    assert mixed != full
    assert mixed == pytest.approx(full, rel=0.05)
    weights, _ = runs.read_weights(tmp_path / "run")
    assert {t.dtype for t in weights.values() if t.is_floating_point()} == {torch.float32}


@pytest.mark.parametrize("name", MODELS)
def test_every_model_trains_and_is_tested(toan, data, tmp_path, name):
    run, common = tmp_path / "run", [*EPISODE, "--shots", 2, "--episodes", 2]
    options = ["--model", name, "--image-size", SIZE, "--val-episodes", 0]
    toan("train", data, "--out", run, *common, *options).ok()
    assert toan("evaluate", run, data, *common, "--json").json()["model"] == name


def test_model_options_reach_the_run(train, tmp_path):
    options = dict(
        backbone="resnet64", groups=2, key_channels=8, embedding="separate", grouping="learned"
    )
    train("--episodes", 1, *(f"--{k.replace('_', '-')}={v}" for k, v in options.items())).ok()
    assert runs.load(tmp_path / "run").config.items() >= options.items()


def test_the_run_records_how_it_was_split(trained):
    split = json.loads((trained / "config.json").read_text())["split"]
    assert "seed 0" in split["source"]
    assert sorted(split["train"] + split["val"] + split["test"]) == [f"c{i:02}" for i in range(16)]


@pytest.mark.parametrize(
    ("flags", "words"),
    [
        (["--ways", 7], ["train classes", "7 classes"]),
        (["--queries", 6], ["7 images", "has 6"]),
        (["--split", "nowhere"], ["nowhere"]),
        (["--crop"], ["bounding boxes"]),
        (["--model", "protonet"], ["bilinear_dim"]),
        (["--groups", 3], ["groups=3"]),
        (["--image-size", 8], ["too small"]),
        (["--device", "cuda:99"], ["cuda:99", "cpu"]),
        (["--episodes-per-step", 3], ["multiple", 9]),
        (["--val-episodes", 1], ["--val-episodes"]),
        (["--episodes", 0], ["--episodes", "1 or more"]),
        (["--save-every", "1e3"], ["--save-every", "whole number"]),
        (["--lr", "nan"], ["--lr", "above 0"]),
    ],
)
def test_bad_input_is_named_and_leaves_nothing(train, tmp_path, flags, words):
    train(*flags).fails(*words)
    assert not any(tmp_path.iterdir())


def test_a_back_end_that_cannot_run_is_named_and_leaves_nothing(train, tmp_path, monkeypatch):
    monkeypatch.setenv("TRITON_INTERPRET", "0")
    train("--backend", "triton").fails("the triton back end can't run")
    assert not any(tmp_path.iterdir())


def test_a_missing_data_set_leaves_an_empty_out_folder_usable(toan, train, tmp_path):
    (tmp_path / "run").mkdir()
    toan("train", tmp_path / "nowhere", "--out", tmp_path / "run").fails("nowhere")
    assert not any((tmp_path / "run").iterdir())
    train("--episodes", 1).ok()


def test_a_small_validation_class_is_named_before_training(toan, data, tmp_path):
    copy = shutil.copytree(data, tmp_path / "copy")
    write_classes(copy, ["c16"], images=2, seed=1)
    split = write_split(tmp_path / "split", train=range(6), val=[6, 7, 16], test=[8, 9])
    result = toan("train", copy, "--out", tmp_path / "run", "--split", split, *TINY)
    result.fails("val classes", "'c16' has 2")


def test_a_run_is_never_overwritten(train, trained, tmp_path):
    run = shutil.copytree(trained, tmp_path / "run")
    before = snapshot(run)
    train().fails("already holds a run", "--resume")
    assert snapshot(run) == before


@pytest.mark.parametrize("resume", [[], ["--resume"]])
@pytest.mark.parametrize("file", ["notes.txt", "config.json", "metrics.jsonl"])
def test_other_files_are_never_overwritten(train, tmp_path, file, resume):
    (tmp_path / "run").mkdir()
    (tmp_path / "run" / file).write_text('{"mine": 1}')
    train(*resume).fails(tmp_path / "run")
    assert snapshot(tmp_path) == {tmp_path / "run" / file: b'{"mine": 1}'}


def test_out_is_neither_a_file_nor_inside_the_data(train, data, tmp_path):
    (tmp_path / "run").write_text("mine")
    train().fails("is a file")
    train("--out", data / "runs" / "a").fails("inside the data set")
    assert not (data / "runs").exists()
