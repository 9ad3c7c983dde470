"""A setting is checked alike as a flag and in config.json, and the split has a seed of its own."""

import argparse
import json
import shutil

import pytest

from tests.training.helpers import EPISODE, SIZE, snapshot
from toan import runs
from toan.cli import train as command
from toan.models import FewShotModel, create


def edit(run, change):
    config = json.loads((run / "config.json").read_text())
    change(config)
    (run / "config.json").write_text(json.dumps(config))


@pytest.mark.parametrize(
    ("section", "key", "value", "words"),
    [
        ("training", "val_every", 0, "training.val_every must be a positive integer, got 0"),
        ("training", "lr", "1e-4", "training.lr must be a number above 0"),
        ("training", "lr", 1e39, "training.lr"),
        ("training", "clip", float("nan"), "training.clip"),
        ("training", "ways", 2.5, "training.ways"),
        ("training", "precision", "half", "training.precision must be one of"),
        ("training", "recipe", None, "training.recipe"),
        ("model", "backbone", 3, "backbone must be one of"),
        ("model", "groups", "4", "groups must be a positive integer"),
        ("split", "val", [7], "7 is not a string"),
        ("split", "val", ["c00", "c00"], "'c00' twice"),
        ("split", "seed", "0", "seed"),
        ("data", "fingerprints", [], "fingerprints"),
    ],
)
def test_an_edited_value_is_named(toan, data, trained, tmp_path, section, key, value, words):
    run = shutil.copytree(trained, tmp_path / "run")
    edit(run, lambda config: config[section].update({key: value}))
    before = snapshot(run)
    toan("train", data, "--out", run, "--resume", "--episodes", 10).fails("config.json", words)
    assert snapshot(run) == before


@pytest.mark.parametrize("rate", ["1e39", "inf", "nan", "0"])
def test_a_rate_that_float32_cannot_hold(train, rate):
    train("--lr", rate).fails("--lr", "above 0 and below 3.4e+38")


def test_the_split_seed(toan, train, data, tmp_path):
    def split_of(*flags):
        run = tmp_path / "-".join(map(str, flags))
        train("--out", run, "--episodes", 1, "--val-episodes", 0, *flags).ok()
        return runs.read_config(run)["split"], run

    assert split_of("--seed", 1)[0] == split_of("--seed", 2)[0] == split_of("--split-seed", 0)[0]
    drawn, old = split_of("--seed", 1, "--split-seed", 1)
    fixed, run = split_of("--seed", 2, "--split-seed", 1)
    assert drawn == fixed
    assert drawn["test"] != split_of("--seed", 1, "--split-seed", 2)[0]["test"]

    edit(old, lambda config: config["split"].pop("seed"))  # as the first release wrote it
    for folder in (old, run):
        resume = ("train", data, "--out", folder, "--resume")
        toan(*resume, "--split-seed", 2).fails("--split-seed is 2, but the run has 1")
        toan(*resume, "--split-seed", 1, "--episodes", 2).ok()
        test = ("evaluate", folder, data, *EPISODE, "--episodes", 2, "--json")
        assert toan(*test).json() == toan(*test, "--split-seed", 1).json()
        assert toan(*test, "--split-seed", 2).json()["training_classes"]


class Tempered(FewShotModel):
    builtin_name = "tempered"

    def __init__(self, encoder="conv4", *, temperature=2.0, squared=True):
        super().__init__(encoder)
        self.temperature, self.power = temperature, 1 + squared

    def logits(self, support, labels, query, ways):
        differences = (query[:, None] - support.mean(1)).flatten(2)
        return -differences.abs().pow(self.power).mean(2) / self.temperature


def test_a_new_heads_options_become_flags(toan, data, tmp_path, monkeypatch):
    monkeypatch.setitem(create.MODELS, "tempered", Tempered)
    parser = argparse.ArgumentParser()
    command.add_arguments(parser)
    assert "(2.0 in tempered)" in " ".join(parser.format_help().split())

    train = ("train", data, "--out", tmp_path / "run", "--image-size", SIZE, "--episodes", 1)
    train += (*EPISODE, "--model", "tempered")
    toan(*train, "--groups", 2).fails("Tempered has no option 'groups'")
    toan(*train, "--temperature", 0.5, "--no-squared").ok()
    model = runs.load(tmp_path / "run")
    assert (model.temperature, model.power) == (0.5, 1)
