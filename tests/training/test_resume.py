"""A run that was stopped, in any way, ends as one that never was."""

import errno
import io
import itertools
import json
import multiprocessing
import os
import random
import resource
import shutil
import signal
import sys
import traceback
from pathlib import Path

import numpy as np
import pytest
import torch
from filelock import FileLock

from tests.training.helpers import (
    FAST,
    PAIRS,
    TINY,
    assert_same_training,
    exit_code,
    read_metrics,
    snapshot,
    start_process,
    write_split,
)
from toan import cli, runs
from toan.cli import main
from toan.models import TOAN
from toan.training.step import TrainStep
from toan.training.writer import RunWriter


def train_and_be_killed(args, moment, threads, environment):
    """Send this process SIGKILL at the given one of the moments at which the folder changes."""
    os.environ.update(environment)
    torch.set_num_threads(threads)
    moments, run = itertools.count(), Path(args[3])
    fsync, replace, log = os.fsync, Path.replace, RunWriter.log

    def kill(torn=None):
        if next(moments) == moment:
            if torn:
                os.truncate(torn, torn.stat().st_size - 10)
            os.kill(os.getpid(), signal.SIGKILL)

    os.fsync = lambda fd: (kill(torn=next(run.glob("*.partial"), None)), fsync(fd))
    Path.replace = lambda *paths: (replace(*paths), kill())
    RunWriter.log = lambda *line: (log(*line), kill(torn=run / "metrics.jsonl"))
    sys.exit(main(args))


def test_kill_9_at_every_moment(toan, data, trained, tmp_path):
    for moment in itertools.count():
        run = tmp_path / str(moment)
        args = ["train", str(data), "--out", str(run), *TINY]
        threads, environment = torch.get_num_threads(), dict(os.environ)
        code = exit_code(start_process(train_and_be_killed, args, moment, threads, environment))
        assert code in (0, -signal.SIGKILL)
        if (run / runs.WEIGHTS).exists():
            runs.load(run)
        toan(*args, "--resume").ok()
        assert_same_training(run, trained)
        assert read_metrics(run) == read_metrics(trained)
        assert not list(run.glob("*.partial"))
        shutil.rmtree(run)
        if code == 0:
            break
    # Two moments for the configuration, one for each line of metrics, three for each save, and
    # two for each change of the weights: at episodes 2 and 4, and at 8 if it validates better.
    changes = 3 if runs.read_weights(trained)[1]["episode"] == 8 else 2
    assert moment == 2 + 8 + 3 * 4 + 2 * changes


@pytest.fixture
def after_episode(monkeypatch):
    """Arranges to call `action(step)` once, when the given number of episodes is done."""

    def arrange(done, action):
        call, pending = TrainStep.__call__, [action]

        def step(self, episode):
            call(self, episode)
            if episode + 1 == done and pending:
                pending.pop()(self)

        monkeypatch.setattr(TrainStep, "__call__", step)

    return arrange


@pytest.fixture
def stopped(train, after_episode, tmp_path):
    after_episode(3, lambda step: signal.raise_signal(signal.SIGINT))
    train().fails("interrupted", status=130)
    return tmp_path / "run"


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM, signal.SIGHUP])
def test_a_signal_saves_first(train, trained, after_episode, tmp_path, number):
    handler = signal.getsignal(number)
    if number == signal.SIGHUP and handler == signal.SIG_IGN:
        pytest.skip("under nohup")
    after_episode(5, lambda step: signal.raise_signal(number))
    train().fails("interrupted", "episode 5", "--resume", status=130)
    assert signal.getsignal(number) is handler
    assert "Resuming after episode 5" in train("--resume").ok().err
    assert_same_training(tmp_path / "run", trained)
    assert read_metrics(tmp_path / "run") == read_metrics(trained)


def train_into_a_pipe_that_closes(args, threads, environment):
    """Ctrl-C in episode 5 of `toan train 2>&1 | tee`, which ends tee first."""
    os.environ.update(environment)
    torch.set_num_threads(threads)
    log = open(os.dup(2), "w", buffering=1)  # noqa: SIM115
    reader, pipe = os.pipe()
    os.dup2(pipe, 1), os.dup2(pipe, 2)
    call = TrainStep.__call__

    def step(self, episode):
        call(self, episode)
        if episode == 4:
            os.close(reader)
            signal.raise_signal(signal.SIGINT)

    TrainStep.__call__ = step
    # What the pipe swallows is what explains a failure.
    remark = cli.remark
    cli.remark = lambda message: (print(message, file=log), remark(message))
    try:
        status = main(args)
        sys.stdout.flush(), sys.stderr.flush()  # as Python does at exit
    except Exception:
        traceback.print_exc(file=log)
        raise
    sys.exit(status)


def test_ctrl_c_through_a_closed_pipe_saves(train, data, trained, tmp_path):
    args = ["train", str(data), "--out", str(tmp_path / "run"), *TINY, "--save-every", "8"]
    threads, environment = torch.get_num_threads(), dict(os.environ)
    assert (
        exit_code(start_process(train_into_a_pipe_that_closes, args, threads, environment)) == 130
    )
    assert "Resuming after episode 5" in train("--resume").ok().err
    assert_same_training(tmp_path / "run", trained)


@pytest.mark.parametrize(
    ("change", "lost"),
    [
        (lambda text: text.replace(b"\n", b"\r\n"), []),
        (lambda text: b"\xef\xbb\xbf" + text.replace(b"\n", b"\n\n"), []),
        (lambda text: text[:-1], []),
        (lambda text: text[:-20], [3]),
        (lambda text: text.partition(b"\n")[2] + b'{"episode": 4, "loss": 0}\n', [1]),
    ],
    ids=["crlf", "bom and blank lines", "no last newline", "cut", "shorter, but ahead"],
)
def test_metrics_that_were_cut_or_saved_again_resume_as_whole_lines(
    train, stopped, trained, change, lost
):
    path = stopped / "metrics.jsonl"
    path.write_bytes(change(path.read_bytes()))
    train("--resume").ok()
    assert read_metrics(stopped) == [m for m in read_metrics(trained) if m["episode"] not in lost]


def test_a_signal_in_the_last_save_is_not_lost(train, monkeypatch):
    save = RunWriter.save
    monkeypatch.setattr(
        RunWriter, "save", lambda *a: (signal.raise_signal(signal.SIGINT), save(*a))
    )
    train("--episodes", 2).fails("interrupted", "episode 2", status=130)


def test_a_model_that_draws_random_numbers_resumes_alike(
    train, after_episode, tmp_path, monkeypatch
):
    criterion = TOAN.criterion

    def noisy(self, logits, labels):
        return criterion(self, logits * torch.rand(()) * random.random() * np.random.rand(), labels)

    monkeypatch.setattr(TOAN, "criterion", noisy)
    train("--out", tmp_path / "whole").ok()
    after_episode(3, lambda step: signal.raise_signal(signal.SIGINT))
    train().fails("interrupted", status=130)
    train("--resume").ok()
    assert_same_training(tmp_path / "run", tmp_path / "whole")


def test_settings_left_out_are_the_runs_and_the_data_may_move(
    toan, stopped, trained, data, tmp_path
):
    moved = shutil.copytree(data, tmp_path / "moved")
    toan("train", moved, "--out", stopped, "--resume", "--device", "cpu").ok()
    assert_same_training(stopped, trained)
    assert runs.read_config(stopped) == runs.read_config(trained)


def test_a_finished_run_can_be_extended(train, trained, tmp_path):
    train("--episodes", 4).ok()
    assert "--episodes was 4" in train("--resume").ok().err
    assert_same_training(tmp_path / "run", trained)
    assert runs.read_config(tmp_path / "run") == runs.read_config(trained)


def test_resuming_with_other_settings_names_them(train, stopped, tmp_path):
    before = snapshot(stopped)
    train("--resume", "--lr", 0.01, "--groups", 2).fails(
        "--lr is 0.01, but the run has 0.001", "--groups is 2, but the run has 4"
    )
    train("--resume", "--model", "pabn").fails("--model is pabn, but the run has toan")
    train("--resume", "--episodes", 6).fails("--episodes is 6, but the run has 8")
    train("--resume", "--crop").fails("--crop")
    split = write_split(tmp_path / "split", train=range(6), val=range(6, 11), test=range(11, 16))
    train("--resume", "--split", split).fails("--split", "train classes")
    assert snapshot(stopped) == before


@pytest.mark.parametrize("part", ["train", "val"])
def test_resuming_with_other_images_says_so(toan, stopped, data, tmp_path, part):
    copy = shutil.copytree(data, tmp_path / "copy")
    folder = copy / runs.read_config(stopped)["split"][part][0]
    shutil.copy(folder / "0.png", folder / "1.png")
    toan("train", copy, "--out", stopped, "--resume", *TINY).fails(f"{part} classes", "began with")


def test_resuming_on_another_back_end_warns(train, stopped):
    assert "backend auto, now reference" in train("--resume", "--backend", "reference").ok().err


def test_a_missing_or_damaged_checkpoint_costs_no_weights(train, trained, tmp_path):
    run = shutil.copytree(trained, tmp_path / "run")
    os.truncate(run / "checkpoint.safetensors", 1000)
    train("--resume").fails("checkpoint.safetensors is damaged")
    (run / "checkpoint.safetensors").unlink()
    train("--resume").fails("no checkpoint.safetensors")
    for name in (runs.WEIGHTS, "metrics.jsonl"):
        assert (run / name).read_bytes() == (trained / name).read_bytes()


def test_lost_weights_and_metrics_do_not_stop_a_resume(train, trained, tmp_path):
    run = shutil.copytree(trained, tmp_path / "run")
    (run / runs.WEIGHTS).unlink()
    (run / "metrics.jsonl").unlink()
    train("--resume").ok()
    assert_same_training(run, trained)
    assert read_metrics(run) == []


def test_one_process_at_a_time(train, stopped):
    with RunWriter(stopped, resume=True):
        train("--resume").fails("another process")


def test_a_run_that_ends_while_another_starts_is_not_overwritten(
    train, trained, tmp_path, monkeypatch
):
    """The other command has found the folder empty, and has not yet taken the lock."""
    acquire, run = FileLock.acquire, tmp_path / "run"

    def acquire_late(*args, **keywords):
        shutil.copytree(trained, run, dirs_exist_ok=True)
        return acquire(*args, **keywords)

    monkeypatch.setattr(FileLock, "acquire", acquire_late)
    train("--seed", 1).fails("already holds a run")
    assert sorted(snapshot(run).values()) == sorted(snapshot(trained).values())


def test_resuming_a_finished_run_leaves_its_weights_file_alone(train, trained, tmp_path):
    weights = shutil.copytree(trained, tmp_path / "run") / runs.WEIGHTS
    before = weights.stat().st_ino
    train("--resume").ok()
    assert weights.stat().st_ino == before


def as_format_1(run):
    """Take out of a run what format 1 didn't have, and put in what only it had."""
    config = json.loads((run / runs.CONFIG).read_text()) | {"format": 1}
    for key in ("multi_shot_weight", "augment", "resize", "val_ways", "val_shots", "val_queries"):
        del config["training"][key]
    del config["data"]["reader"], config["data"]["marks"]
    runs.write_json(run / runs.CONFIG, config)
    for name in (runs.WEIGHTS, "checkpoint.safetensors"):
        tensors, notes = runs.read_tensors(run / name)
        notes.pop("record", None)
        tensors = {key: t.squeeze() if "log_" in key else t for key, t in tensors.items()}
        runs.write_tensors(run / name, tensors, notes | {"metrics_bytes": 100})


@pytest.mark.parametrize(
    ("flags", "some_keys"),
    [
        (TINY, ["model/score.output.bias", "adam/encoder.backbone.0.conv.weight/exp_avg"]),
        (
            FAST,
            [
                "pretrain/classifier.1.weight",
                "pretrain/adam/classifier.1.weight/step",
                "pretrain/muon/encoder.backbone.0.conv.weight",
                "muon/score.block1.conv.weight",
            ],
        ),
        (
            [*PAIRS, "--shots", 2, "--multi-shot-weight", 0],
            [
                "classifier/0.running_mean",
                "adam/classifier.1.weight/exp_avg_sq",
                "muon/refine.self_attn.in_proj_weight",
            ],
        ),
    ],
    ids=["paper", "fast", "pairs"],
)
def test_a_run_of_format_1_resumes(toan, data, after_episode, tmp_path, flags, some_keys):
    run = tmp_path / "run"
    toan("train", data, "--out", tmp_path / "whole", *flags).ok()
    after_episode(3, lambda step: signal.raise_signal(signal.SIGINT))
    toan("train", data, "--out", run, *flags).fails("interrupted", status=130)
    assert runs.read_tensors(run / "checkpoint.safetensors")[0].keys() >= set(some_keys)
    as_format_1(run)
    toan("train", data, "--out", run, "--resume", "--device", "cpu").ok()
    for name in (runs.WEIGHTS, "checkpoint.safetensors"):
        ours, theirs = (runs.read_tensors(r / name)[0] for r in (run, tmp_path / "whole"))
        ours = {key: t.view_as(theirs[key]) for key, t in ours.items()}
        torch.testing.assert_close(ours, theirs, rtol=0, atol=0)


def test_an_old_run_whose_images_are_now_read_differently_goes_on_and_says_so(toan, data, tmp_path):
    copy, run = shutil.copytree(data, tmp_path / "copy"), tmp_path / "run"
    for folder in copy.iterdir():
        shutil.copy(folder / "0.png", folder / "again.png")
    toan("train", copy, "--out", run, *TINY, "--episodes", 2).ok()
    as_format_1(run)
    config = json.loads((run / runs.CONFIG).read_text())
    config["data"]["fingerprints"]["train"] = "0" * 64  # it counted the copies too
    runs.write_json(run / runs.CONFIG, config)
    resume = ["train", copy, "--out", run, "--resume", "--device", "cpu", "--episodes"]
    assert "as they are read now" in toan(*resume, 3).ok().err
    assert "as they are read now" not in toan(*resume, 4).ok().err


def train_until_the_disk_fills(args, threads, environment, size, log):
    """After the first save, the system refuses to let a file grow past `size`."""
    os.environ.update(environment)
    torch.set_num_threads(threads)
    save, limit = RunWriter.save, (size, size)
    RunWriter.save = lambda *a: (save(*a), resource.setrlimit(resource.RLIMIT_FSIZE, limit))
    sys.stderr = io.StringIO()
    status = main(args)
    log.send(sys.stderr.getvalue())
    sys.exit(status)


# The first to fail is the checkpoint, or the third line of metrics and TensorBoard's file.
@pytest.mark.parametrize("size", [100_000, 300])
def test_a_full_disk_keeps_the_last_checkpoint(train, data, trained, tmp_path, size):
    run, (log, sender) = tmp_path / "run", multiprocessing.Pipe(duplex=False)
    args = ["train", str(data), "--out", str(run), *TINY]
    threads, environment = torch.get_num_threads(), dict(os.environ)
    assert (
        exit_code(
            start_process(train_until_the_disk_fills, args, threads, environment, size, sender)
        )
        == 1
    )
    message = log.recv().splitlines()[-1]
    assert os.strerror(errno.EFBIG) in message
    assert "checkpoint of episode 2" in message
    assert not list(run.glob("*.partial"))
    train("--resume").ok()
    assert_same_training(run, trained)
    assert read_metrics(run) == read_metrics(trained)


# Episode 5 shows in the next loss. Episode 6 ends in a save, and its own loss was finite.
@pytest.mark.parametrize("episode", [5, 6])
def test_nan_keeps_the_last_good_checkpoint(train, trained, after_episode, tmp_path, episode):
    after_episode(episode, lambda step: step.state()["model/score.output.bias"].fill_(torch.nan))
    train().fails("NaN", "checkpoint of episode 4", status=1)
    train("--resume").ok()
    assert_same_training(tmp_path / "run", trained)


def test_diverging_before_any_checkpoint_leaves_nothing(train, tmp_path):
    train("--lr", 1e30, "--save-every", 8).fails("NaN", "--lr", status=1)
    assert not any(tmp_path.iterdir())
