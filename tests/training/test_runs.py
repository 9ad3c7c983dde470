"""The run folder's format."""

import json
import os
import shutil
import zlib
from pathlib import Path

import numpy as np
import pytest
import safetensors.numpy
import torch

from toan import runs
from toan.errors import InputError

# Runs as format 1 stores them, with the tensors' names and shapes and the logits that they gave.
# Never regenerate this file: a failure here means that users' runs would load wrongly.
FORMAT_1 = json.loads((Path(__file__).parent / "format_1.json").read_text())


def numbers(name, shape):
    """Values that depend on nothing but a name: RandomState's streams are frozen."""
    values = np.random.RandomState(zlib.crc32(name.encode())).uniform(-1, 1, shape)
    if name.endswith("num_batches_tracked"):
        return np.zeros(shape, np.int64)
    if len(shape) > 1:
        return np.float32(values * np.sqrt(6 / np.prod(shape[1:])))
    is_shift = name.endswith(("bias", "running_mean"))
    return np.asarray(0.1 * values + (not is_shift), np.float32)


def write_format_1(run, pinned):
    config = FORMAT_1["config"] | {"model": pinned["model"]}
    (run / "config.json").write_text(json.dumps(config))
    shapes = FORMAT_1["encoders"][pinned["encoder"]] | pinned["tensors"]
    tensors = {name: numbers(name, shape) for name, shape in shapes.items()}
    notes = {"toan": '{"episode": 6, "val_accuracy": 50.0}'}
    safetensors.numpy.save_file(tensors, run / "weights.safetensors", notes)


@torch.no_grad()
def logits_of(model):
    size = model.image_size
    images = np.random.RandomState(0).uniform(0, 1, (6, 3, size, size))
    images *= np.random.RandomState(1).uniform(0, 1, (6, 3, 1, 1))
    images = torch.from_numpy(images).float()
    return model(images[:4].unflatten(0, (2, 2)), None, images[4:])


@pytest.mark.parametrize("pinned", FORMAT_1["runs"], ids=lambda run: run["model"]["name"])
def test_format_1_gives_the_logits_that_it_always_gave(tmp_path, pinned):
    write_format_1(tmp_path, pinned)
    expected = torch.tensor(pinned["logits"])
    error = (logits_of(runs.load(tmp_path)) - expected).abs().max()
    assert error < 1e-2 * (expected.max() - expected.min())


def test_format_1_is_evaluated_and_unknown_keys_are_ignored(toan, data, tmp_path):
    write_format_1(tmp_path, FORMAT_1["runs"][0])
    config = runs.read_config(tmp_path)
    config["later"] = config["training"]["later"] = config["split"]["later"] = 1
    (tmp_path / "config.json").write_text(json.dumps(config))
    result = toan(
        "evaluate", tmp_path, data, "--ways", 2, "--queries", 1, "--episodes", 2, "--json"
    )
    assert (result.json()["classes"], result.json()["trained_episodes"]) == (5, 6)


def test_a_new_run_holds_all_that_format_1_did(trained):
    config = runs.read_config(trained)
    assert config["format"] == runs.FORMAT
    for section in ("training", "data", "split"):
        assert config[section].keys() >= FORMAT_1["config"][section].keys()
    files = {path.name for path in trained.iterdir()} - {"tensorboard"}
    assert files == {
        "config.json",
        "weights.safetensors",
        "checkpoint.safetensors",
        "metrics.jsonl",
    }

    tensors, notes = runs.read_tensors(trained / "checkpoint.safetensors")
    assert notes.keys() == set(FORMAT_1["checkpoint_notes"]) - {"metrics_bytes"}
    assert sorted(name for name in tensors if "output.bias" in name) == [
        "adam/score.output.bias/exp_avg",
        "adam/score.output.bias/exp_avg_sq",
        "adam/score.output.bias/step",
        "best/score.output.bias",
        "model/score.output.bias",
    ]


def test_load_needs_two_files_and_gives_eval_mode(trained, tmp_path):
    for name in ("config.json", "weights.safetensors"):
        shutil.copy(trained / name, tmp_path)
    model = runs.load(str(tmp_path), backend="reference")
    assert not any(layer.training for layer in model.modules())
    assert model.align.backend == "reference"
    torch.testing.assert_close(model.state_dict(), runs.read_weights(trained)[0], rtol=0, atol=0)


def test_loading_draws_no_random_numbers_from_the_caller(trained):
    state = torch.get_rng_state()
    runs.load(trained)
    assert torch.equal(torch.get_rng_state(), state)


def test_a_configuration_that_an_editor_saved_opens(trained, tmp_path):
    run = shutil.copytree(trained, tmp_path / "run")
    text = (run / "config.json").read_text()
    (run / "config.json").write_text(text, encoding="utf-8-sig", newline="\r\n")
    assert runs.read_config(run) == runs.read_config(trained)


def edit(change):
    def damage(run):
        config = runs.read_config(run)
        change(config)
        (run / "config.json").write_text(json.dumps(config))

    return damage


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (shutil.rmtree, "no such folder"),
        (lambda run: (run / "config.json").unlink(), "it has no config.json"),
        (lambda run: (run / "weights.safetensors").unlink(), "has no weights.safetensors"),
        (lambda run: os.truncate(run / "config.json", 50), "config.json is damaged"),
        (lambda run: (run / "config.json").write_bytes(b"\x80\x81"), "config.json is damaged"),
        (lambda run: (run / "config.json").write_text("[]"), "no format version"),
        (lambda run: os.truncate(run / "weights.safetensors", 0), "safetensors is damaged"),
        (lambda run: os.truncate(run / "weights.safetensors", 99_999), "safetensors is damaged"),
        (lambda run: torch.save({}, run / "weights.safetensors"), "safetensors is damaged"),
        (edit(lambda c: c.update(format=3, model=None)), "has format 3.*upgrade toan"),
        (edit(lambda c: c["data"].update(marks={"train": 3})), "data.marks doesn't list"),
        (edit(lambda c: c["training"].update(resize="92")), "resize is not a positive"),
        (edit(lambda c: c.pop("split")), "split is missing"),
        (edit(lambda c: c["split"].update(test=3)), "split.test is missing or not a list"),
        (edit(lambda c: c["model"].update(later=1)), "config.json.*no option 'later'"),
        (edit(lambda c: c["model"].update(bilinear_dim=32)), r"doesn't fit.*is \[16, 16"),
    ],
)
def test_damage_is_named(trained, tmp_path, damage, message):
    run = shutil.copytree(trained, tmp_path / "run")
    damage(run)
    with pytest.raises(InputError, match=message):
        runs.load(run)
