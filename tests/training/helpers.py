import json
import multiprocessing
import signal
from typing import NamedTuple
from unittest import mock

import numpy as np
import torch
from PIL import Image

from toan import runs

SIZE = 24  # the smallest image that TOAN takes
EPISODE = ["--ways", "3", "--queries", "2", "--device", "cpu"]
MODEL = ["--image-size", str(SIZE), "--bilinear-dim", "16"]
SCHEDULE = ["--episodes", "8", "--halve-every", "4", "--val-every", "4", "--val-episodes", "6"]
TINY = [*EPISODE, *MODEL, *SCHEDULE, "--save-every", "2", "--log-every", "1"]
FAST = [*EPISODE, *MODEL, "--recipe", "fast", "--episodes", "4", "--pretrain", "2"]
FAST += ["--val-episodes", "6", "--log-every", "1"]
PAIRS = [*EPISODE, "--model", "bitomm", "--image-size", "48", "--recipe", "pairs"]
PAIRS += ["--episodes", "9", "--val-episodes", "6", "--log-every", "1"]


class Result(NamedTuple):
    status: int
    out: str
    err: str

    def ok(self):
        assert self.status == 0, self.err
        return self

    def json(self):
        return json.loads(self.ok().out)

    def fails(self, *words, status=2):
        """The command's last line is its error, and holds these words."""
        assert (self.status, self.out) == (status, ""), self
        message = self.err.splitlines()[-1]
        assert message.startswith("toan")
        for word in words:
            assert str(word) in message


def write_classes(folder, names, images=6, size=SIZE, seed=0):
    """Each class is a faint colour under heavy noise: learnable, but not at once."""
    rng = np.random.default_rng(seed)
    for name in names:
        (folder / name).mkdir(parents=True)
        colour = rng.uniform(100, 156, 3)
        for number in range(images):
            pixels = colour + rng.normal(0, 10, 3) + rng.normal(0, 30, (size, size, 3))
            Image.fromarray(pixels.clip(0, 255).astype(np.uint8)).save(
                folder / name / f"{number}.png"
            )
    return folder


def write_split(folder, **parts):
    folder.mkdir()
    for part, numbers in parts.items():
        (folder / f"{part}.txt").write_text("".join(f"c{i:02}\n" for i in numbers))
    return folder


def read_metrics(run):
    """Every line, less the clock."""
    lines = (run / "metrics.jsonl").read_text().splitlines()
    return [{k: v for k, v in json.loads(line).items() if k != "seconds"} for line in lines]


def snapshot(run):
    return {path: path.read_bytes() for path in run.rglob("*") if path.is_file()}


def assert_same_training(run, expected):
    """Bit for bit: the chosen weights, the last weights and the optimiser's state."""
    assert (run / runs.WEIGHTS).read_bytes() == (expected / runs.WEIGHTS).read_bytes()
    ours, theirs = (runs.read_tensors(r / "checkpoint.safetensors")[0] for r in (run, expected))
    torch.testing.assert_close(ours, theirs, rtol=0, atol=0)


def keywords(**changes):
    """`toan.train`'s keywords for a run of a few episodes."""
    short = {"ways": 3, "queries": 2, "episodes": 6, "val_episodes": 4, "log_every": 1}
    return {**short, "device": "cpu", **changes}


def stop_after(episode):
    """An `on_log` that presses Ctrl-C, so the step after this episode's is the last."""

    def on_log(metrics):
        if metrics["episode"] == episode:
            signal.raise_signal(signal.SIGINT)

    return on_log


def data_parallel(module):
    """On a machine with a GPU, `nn.DataParallel` would move the module there."""
    with mock.patch("torch.cuda.is_available", lambda: False):
        return torch.nn.DataParallel(module)


def start_process(target, *args):
    """A real process, forked from a server that has already paid for the imports."""
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(
        ["toan.cli", "torch._dynamo", "torch.utils.tensorboard", "pytest"]
    )
    process = context.Process(target=target, args=args, daemon=True)
    process.start()
    return process


def exit_code(process):
    process.join(300)
    if process.is_alive():
        process.kill()
        raise AssertionError("the process hung")
    return process.exitcode
