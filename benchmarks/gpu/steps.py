"""The report's training and races. Each makes its own imports, so that it fails alone."""

import json
import math
import os
import tempfile
from pathlib import Path
from typing import Any

from .jobs import Send

# Two runs from one seed share their first weights, so their first losses differ only by rounding.
# Then they drift apart, however right both are, and can be compared only by what they learn.
FIRST_LOSS_TOLERANCE = 0.02
ACCURACY_TOLERANCE = 3.0  # points, beyond the two tests' intervals
# In the order in which they run. The time may end before the last.
EAGER, COMPILED, REST = RACES = (
    "races without torch.compile",
    "races with torch.compile",
    "races of the sweep and the paper's tables",
)


def training(backend: str, rehearse: bool, send: Send) -> None:
    """Train and test on generated images, on `backend` and on the reference, from one seed.

    Not on `auto`: it would time its kernels while the checks share the GPU, and keep the outcome.
    """
    import toan
    from benchmarks.speed.timing import Setup, type_name
    from toan.data import write_synthetic

    shared: dict[str, Any]
    settings: dict[str, Any]
    if rehearse:
        shared, tests = dict(device="cpu", ways=2, queries=1), 2
        settings = dict(bilinear_dim=16, image_size=48, episodes=2)
    else:
        shared, tests = dict(device="cuda", ways=5, queries=15), 100
        precision = type_name(Setup.best_device().dtype)
        settings = dict(bilinear_dim=1024, precision=precision, episodes=400)

    results = {}
    settings |= dict(val_episodes=0, log_every=1)
    with tempfile.TemporaryDirectory() as folder:
        os.environ["TOAN_CACHE"] = str(Path(folder, "cache"))
        data = write_synthetic(Path(folder, "images"))
        for name in (backend, "reference"):
            run = Path(folder, name)
            toan.train("toan", data, out=run, backend=name, **shared, **settings)
            lines = (run / "metrics.jsonl").read_text().splitlines()
            losses = [json.loads(line)["loss"] for line in lines]
            tested = toan.evaluate(run, data, backend=name, episodes=tests, **shared)
            results[name] = dict(losses=losses, accuracy=tested.accuracy, ci95=tested.ci95)
            send(("training", {name: results[name]}))
    compare_runs(backend, results[backend], results["reference"])


def compare_runs(backend: str, got: dict[str, Any], wanted: dict[str, Any]) -> None:
    first, true_first = got["losses"][0], wanted["losses"][0]
    if not abs(first - true_first) <= FIRST_LOSS_TOLERANCE * true_first:
        raise AssertionError(
            f"the first loss is {first:.4f} on {backend} and {true_first:.4f} on the reference"
        )
    if not all(map(math.isfinite, got["losses"])):
        raise AssertionError(f"a loss on {backend} is not finite")
    lowest = wanted["accuracy"] - wanted["ci95"] - got["ci95"] - ACCURACY_TOLERANCE
    if not got["accuracy"] >= lowest:
        raise AssertionError(
            f"the accuracy is {got['accuracy']:.1f}% on {backend} and "
            f"{wanted['accuracy']:.1f}% on the reference"
        )


def races(title: str, skip: list[str], rehearsed: str | None, send: Send) -> None:
    """One of RACES, through `auto`, or in a rehearsal on the back end `rehearsed`."""
    import torch

    from benchmarks.speed.episodes import WHOLE_MODEL
    from benchmarks.speed.ops import OPS
    from benchmarks.speed.paper import TABLES
    from benchmarks.speed.suite import Suite, works
    from benchmarks.speed.timing import Setup

    if rehearsed:
        torch.backends.cudnn.allow_tf32 = False  # as in the CPU's PyTorch, which is the judge
        setup = Setup(backend=rehearsed, tiny=True, compile=False, quick=True)
    else:
        setup = Setup.best_device(compile=title == COMPILED)
    headlines = [OPS[0], WHOLE_MODEL[0], WHOLE_MODEL[-1], OPS[1]]
    eager = list(dict.fromkeys([*headlines, *WHOLE_MODEL, *OPS]))
    rest = [work for work in works(setup) if work not in eager]
    planned: list[Any] = {EAGER: eager, COMPILED: headlines, REST: rest}[title]
    if rehearsed:  # a row of each kind; the interpreter has no bfloat16
        planned = [work for work in planned if not work.dtype][: 3 if title == EAGER else 1]
    suite = Suite(setup)
    send(("planned", [str(work) for work in planned]))
    for work in planned:
        if str(work) not in skip:
            send(("started", str(work)))
            suite.race(work)
            send(("raced", suite.results))
    for table in TABLES:
        if suite.take_turns(table):
            send(("raced", suite.results))
