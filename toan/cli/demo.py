"""Train, test and try a small TOAN on the fused kernels, on generated images or your own."""

import argparse
from itertools import count
from pathlib import Path
from typing import Any

import torch

from toan import pictures, runs
from toan.cli import flags, predict
from toan.data import open_dataset, resolve_split, write_synthetic
from toan.errors import InputError
from toan.evaluation.api import evaluate
from toan.files import replacing
from toan.prediction import photos, report
from toan.prediction.classifier import Classifier
from toan.runtime.compute import Compute
from toan.training.api import train
from toan_kernels.backends import why_not

EPISODES = 300
TEST_EPISODES = 300
WAYS, QUERIES, BILINEAR_DIM = 5, 5, 64


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "data", metavar="DATA", nargs="?", type=flags.path, help=f"{flags.DATA_HELP} (synthetic)"
    )
    parser.add_argument("--out", type=flags.path, default="runs", help="gets a new demo-N (runs)")
    flags.add_number(parser, "--episodes", flags.at_least(2), f"of training ({EPISODES})")


def run(args: argparse.Namespace) -> None:
    data = args.data
    if data is None:
        data = write_synthetic(args.out / "synthetic")
        print(f"Drew a synthetic set of birds in {data}.", flush=True)

    # A small folder gets smaller episodes.
    catalog = open_dataset(data)
    split = resolve_split(catalog, None)
    ways = min(WAYS, len(split.train), len(split.test))
    size, name = min((len(files), name) for name, files in catalog.files.items())
    if size < 2:
        raise InputError(f"a class needs 2 images or more, but {name!r} has {size} in {data}")
    queries = min(QUERIES, size - 1)
    episodes = args.episodes or EPISODES

    # A named back end raises where auto would fall back to plain PyTorch.
    compute = Compute("triton", "cuda") if _has_fast_gpu() else Compute("cpu", "cpu")
    out = next(folder for n in count(1) if not (folder := args.out / f"demo-{n}").exists())
    common: dict[str, Any] = {"ways": ways, "queries": queries}
    common |= {"backend": compute.backend, "device": compute.device}
    trained = train("toan", data, out=out, bilinear_dim=BILINEAR_DIM, episodes=episodes, **common)
    assert trained is not None
    print(
        f"Trained {out} for {episodes:,} episodes in {trained.seconds:.0f} s, "
        f"on the {compute.backend} back end.",
        flush=True,
    )

    print(evaluate(out, data, episodes=min(episodes, TEST_EPISODES), **common))
    print(f"Guessing scores {100 / ways:.0f}%.")
    if args.data is None:
        print("These images are synthetic, so this accuracy says nothing about real photos.")
    support, query = photos.draw_episode(catalog, split.test, ways, shots=1, queries=2, seed=0)
    _show(out, support, query, compute)


def _show(
    out: Path, support: dict[str, list[Path]], query: dict[str, list[Path]], compute: Compute
) -> None:
    model = runs.load(out, backend=compute.backend).to(compute.select_device())
    classifier = Classifier(model, support)
    paths = [path for files in query.values() for path in files]
    print(f"\nFrom one example each of {len(support)} classes that training never saw:")
    predict.write(report.table_lines(classifier.predict(paths), paths, classifier.classes))

    firsts = [files[0] for files in query.values()]
    figures = {
        "predictions.png": pictures.plot_predictions(classifier, paths),
        "alignment.png": pictures.plot_alignment(model, list(support.values()), firsts),
    }
    for name, figure in figures.items():
        with replacing(out / name) as file:
            figure.savefig(file, format="png")
    print(f"\nDrew {out / 'predictions.png'} and {out / 'alignment.png'}.")


def _has_fast_gpu() -> bool:
    device = Compute().select_device()
    return device.type == "cuda" and not why_not("triton", device, torch.float32)
