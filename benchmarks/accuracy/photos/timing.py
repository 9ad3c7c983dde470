"""Time a photo in `toan predict`, against a checkout that has neither votes nor half precision.

Each contender is a process that holds a loaded classifier. They take turns on the same photos, and
each turn's time is divided by the baseline's in that round. The examples are groceries, on which
the tokens vote.
"""

import argparse
import json
import os
import statistics
import subprocess
import sys
import tempfile
from contextlib import ExitStack
from pathlib import Path

import torch

from benchmarks.accuracy.photos.features import EXAMPLES, Store, opened
from toan import Classifier, runs
from toan.prediction import stored
from toan.prediction.encoded import Encoded
from toan.prediction.examples import ExamplePhoto, Examples
from toan.prediction.loading import DEFAULT
from toan.runs import record

SIZES = (250, 5000)  # examples
PHOTOS = 16  # in a turn

# It uses only what every release has. For each line that it reads, it prints a turn's seconds.
WORKER = """
import json, sys, time, toan
file, options, *photos = sys.argv[1:]
classifier = toan.Classifier.load(file, **json.loads(options))
for _ in sys.stdin:
    cpu, wall = time.process_time(), time.perf_counter()
    classifier.predict(photos)
    print(time.process_time() - cpu, time.perf_counter() - wall, flush=True)
"""


def examples(groceries: Encoded, count: int) -> Examples:
    """The groceries' classes, and more that are made from them by shuffling their channels."""
    features, tokens = (x[:, :EXAMPLES].flatten(0, 1) for x in groceries[:2])
    generator, parts = torch.Generator().manual_seed(0), [(features, tokens)]
    while len(parts) * len(features) < count:
        orders = [
            torch.randperm(n, generator=generator) for n in (len(features[0]), tokens.size(3))
        ]
        parts.append((features[:, orders[0]], tokens[..., orders[1]]))
    encoded = Encoded(*(torch.cat(part)[:count] for part in zip(*parts, strict=True)))
    photos = [ExamplePhoto(None, None, None, None)] * count
    classes = tuple(range(count // EXAMPLES))
    return Examples(classes, torch.arange(count) // EXAMPLES, encoded, photos)


def write_classifiers(support: Examples, old: Path, new: Path) -> None:
    """The same examples in format 1 and in today's."""
    model, count = opened(DEFAULT), len(support.labels)
    content = stored.Stored(
        model.config, None, record.take(model, elsewhere=True), support, True, None
    )
    stored.write(new, content, thumbnails=False)
    if Classifier.load(new)._scorer.votes is None:
        raise SystemExit("the tokens don't vote on these examples, so their time can't be measured")
    tensors = {
        "features": support.encoded.features,
        "labels": support.labels,
        "thumbnails": torch.zeros(1, dtype=torch.uint8),
        "thumbnail_ends": torch.zeros(count, dtype=torch.int64),
    }
    notes = {"classifier": 1, "model": model.config, "pretrained": True}
    runs.write_tensors(old, tensors, notes | {"classes": support.classes, "paths": [None] * count})


def race(
    contenders: dict[str, tuple[Path, Path, dict[str, bool]]], photos: list[Path], rounds: int
) -> dict[str, list[tuple[float, ...]]]:
    """CPU and wall seconds of each turn. A contender is (checkout, file, `load`'s options)."""
    times: dict[str, list[tuple[float, ...]]] = {name: [] for name in contenders}
    with ExitStack() as stack:
        workers = {}
        for name, (checkout, file, options) in contenders.items():
            command = [sys.executable, "-c", WORKER, file, json.dumps(options), *photos]
            environment = os.environ | {"PYTHONPATH": str(checkout)}
            pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
            worker = subprocess.Popen(command, cwd=checkout, env=environment, **pipes)
            workers[name] = stack.enter_context(worker)
        for _ in range(1 + rounds):
            for name, worker in workers.items():
                print(file=worker.stdin, flush=True)
                times[name].append(tuple(map(float, worker.stdout.readline().split())))
    return {name: turns[1:] for name, turns in times.items()}  # the first turn calibrates


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, help="holds groceries224")
    parser.add_argument("cache", type=Path, help="for features")
    parser.add_argument("baseline", type=Path, help="a checkout of an earlier release")
    parser.add_argument("--rounds", type=int, default=7)
    args = parser.parse_args()
    store, ours = Store(args.data.resolve(), args.cache), Path(__file__).parents[3]
    photos = [files[-1] for files in store.files("groceries")[:PHOTOS]]

    print("examples  contender  ms a photo  wall ratio (range)  CPU ratio (range)")
    for count in SIZES:
        with tempfile.TemporaryDirectory() as folder:
            old, new = Path(folder, "old.toan"), Path(folder, "new.toan")
            write_classifiers(examples(store.encoded("groceries"), count), old, new)
            contenders = {
                "baseline": (args.baseline.resolve(), old, {}),
                "default": (ours, new, {}),
                "--no-half": (ours, new, {"half": False}),
            }
            times = race(contenders, photos, args.rounds)
        for name, turns in times.items():
            milliseconds = 1000 * statistics.median(wall for _, wall in turns) / PHOTOS
            line = f"{count:8}  {name:9}  {milliseconds:10.0f}"
            for clock in (1, 0):  # wall, then CPU
                pairs = zip(turns, times["baseline"], strict=True)
                ratios = [turn[clock] / baseline[clock] for turn, baseline in pairs]
                line += (
                    f"  {statistics.median(ratios):.2f} ({min(ratios):.2f} to {max(ratios):.2f})"
                )
            print(line, flush=True)


if __name__ == "__main__":
    main()
