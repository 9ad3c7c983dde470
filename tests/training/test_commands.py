"""`toan demo`, `toan export` and `toan download`."""

import hashlib
import signal
import tarfile

import pytest
import torch

from tests.training.helpers import SIZE, snapshot, write_classes, write_split
from toan import __version__, runs
from toan.cli import COMMANDS
from toan.data import downloads, synthetic
from toan.training.step import TrainStep


@pytest.mark.parametrize("module", COMMANDS)
def test_help(toan, module):
    name = module.__name__.rpartition(".")[2]
    assert f"usage: toan {name}" in toan(name, "--help").ok().out


def test_version(toan):
    assert toan("--version").ok().out == f"toan {__version__}\n"


@pytest.mark.parametrize(
    ("command", "advice"),
    [
        (["train"], "; add --resume to go on"),
        (["reproduce", "IV", "--rows", "MatchingNet", "--shots", 1], "same command again to go on"),
        (["demo"], "its checkpoint of episode 1"),
    ],
)
def test_an_interrupted_command_advises_only_what_it_takes(
    toan, tmp_path, monkeypatch, command, advice
):
    data = write_classes(tmp_path / "data", [f"c{i:02}" for i in range(15)], images=2, size=8)
    split = write_split(tmp_path / "split", train=range(5), val=range(5, 10), test=range(10, 15))
    step = TrainStep.__call__
    monkeypatch.setattr(
        TrainStep, "__call__", lambda *a: (step(*a), signal.raise_signal(signal.SIGINT))
    )
    flags = [] if command == ["demo"] else ["--queries", 1, "--val-episodes", 0]
    flags += ["--dataset", "cub", "--split", split] if "IV" in command else []
    result = toan(*command[:2], data, *command[2:], "--out", tmp_path / "out", *flags)
    assert result.status == 130
    assert result.err.rstrip().endswith(advice)


def test_demo_says_that_its_images_are_synthetic(toan, tmp_path, monkeypatch):
    monkeypatch.setattr(synthetic, "IMAGES", 2)
    out = toan("demo", "--out", tmp_path, "--episodes", 2).ok().out
    assert "5-way 1-shot accuracy" in out
    assert "These images are synthetic" in out
    assert "on the cpu back end" in out


def test_demo_fits_a_small_folder_and_overwrites_no_run(toan, tmp_path):
    small = write_classes(tmp_path / "small", "abcde", images=3)
    demo = ["demo", small, "--out", tmp_path, "--episodes", 2]
    out = toan(*demo).ok().out
    assert "2-way 1-shot" in out
    assert "synthetic" not in out
    first = snapshot(tmp_path / "demo-1")
    assert "demo-2" in toan(*demo).ok().out
    assert snapshot(tmp_path / "demo-1") == first


def test_demo_names_a_class_with_one_image_before_training(toan, tmp_path):
    small = write_classes(tmp_path / "small", "abcd", images=3)
    for name in "efg":  # whichever part of the split it falls in
        lone = write_classes(small, name, images=1) / name
        toan("demo", small, "--out", tmp_path / "runs").fails(f"'{name}' has 1")
        (lone / "0.png").unlink()
        lone.rmdir()
    assert not (tmp_path / "runs").exists()


def test_export_has_the_runs_episode_and_logits(toan, trained, tmp_path):
    pytest.importorskip("onnxscript")
    onnxruntime = pytest.importorskip("onnxruntime")
    file = tmp_path / "model.onnx"
    toan("export", trained, "--onnx", file, "--shots", 2).ok()
    support, query = torch.rand(3, 2, 3, SIZE, SIZE), torch.rand(4, 3, SIZE, SIZE)
    inputs = {"support": support.numpy(), "query": query.numpy()}
    (logits,) = onnxruntime.InferenceSession(file).run(["logits"], inputs)
    torch.testing.assert_close(torch.from_numpy(logits), runs.load(trained)(support, None, query))
    toan("export", trained, "--onnx", file).fails("already exists")


def test_download_prints_the_folder_to_train_on(toan, data, tmp_path, monkeypatch):
    (tmp_path / "sets").mkdir()  # an archive that is already there is checked, not fetched
    with tarfile.open(tmp_path / "sets/spots.tar", "w") as archive:
        archive.add(data, "spots")
    md5 = hashlib.md5((tmp_path / "sets/spots.tar").read_bytes()).hexdigest()
    source = downloads.Source(tmp_path.as_uri(), {"spots.tar": md5}, "spots")
    monkeypatch.setitem(downloads.SOURCES, "cub", source)
    assert (
        toan("download", "cub", "--out", tmp_path / "sets").ok().out == f"{tmp_path}/sets/spots\n"
    )
    assert len(list(tmp_path.glob("sets/spots/*/*.png"))) == 96
    toan("download", "nabirds", "--out", tmp_path).fails("by hand")
