"""Test several runs on the same episodes, and print a Markdown, CSV or LaTeX table."""

import argparse
import os
import re
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

from toan import runs
from toan.cli import flags
from toan.cli.evaluate import add_images
from toan.errors import InputError
from toan.evaluation.api import evaluate
from toan.evaluation.protocol import Protocol
from toan.evaluation.result import Result
from toan.evaluation.table import Table
from toan.runtime.console import remark
from toan.runtime.user_code import import_class

FORMATS = {"markdown": Table.markdown, "csv": Table.csv, "latex": Table.latex}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("data", metavar="DATA", type=flags.path, help=flags.DATA_HELP)
    parser.add_argument(
        "runs",
        metavar="[NAME=]RUN",
        nargs="+",
        help=f"{flags.RUN_HELP}. Runs that differ only in their seed share a row",
    )
    parser.add_argument("--format", choices=FORMATS, default="markdown", help="(markdown)")
    parser.add_argument("--versus", metavar="NAME", help="add paired differences from this row")
    parser.add_argument(
        "--model",
        metavar="FILE.py:CLASS",
        action="append",
        default=[],
        help="the class of runs that trained a model of your own; once for each class",
    )
    add_images(parser)
    parser.add_argument(
        "--shots",
        metavar="N",
        type=flags.at_least(1),
        nargs="+",
        default=[1, 5],
        help="a column for each (1 5)",
    )
    flags.add_options(parser, {k: o for k, o in Protocol.options().items() if k != "shots"})
    flags.add_compute(parser)


def run(args: argparse.Namespace) -> None:
    rows = group_runs(args.runs)
    if args.versus is not None and args.versus not in rows:
        raise InputError(f"--versus must be a row's name, one of {list(rows)}; got {args.versus!r}")
    folders = [folder for row in rows.values() for folder in row]
    # All are loaded first, so that a run which can't be is named before the tests' minutes pass.
    sources = {folder: _source_of(folder, args.model) for folder in folders}
    settings = flags.keywords(args, "data", "runs", "format", "versus", "model", "shots")

    results: dict[str, dict[int, list[Result]]] = {name: {} for name in rows}
    for shots in dict.fromkeys(args.shots):
        first = None
        for name, row in rows.items():
            results[name][shots] = []
            for folder in row:
                remark(f"Testing {folder}, {shots}-shot")
                result = evaluate(
                    _load(folder, sources[folder]), args.data, shots=shots, **settings
                )
                first = first or result
                try:
                    first.check_same_episodes(result)
                except InputError as error:
                    raise InputError(
                        f"{folders[0]} and {folder} can't share a table, because {error}"
                    ) from None
                results[name][shots].append(result)
    print(FORMATS[args.format](Table.of(results, args.versus)))


def _source_of(folder: Path, sources: Sequence[str]) -> str | None:
    """The one of the --model flags with which a run loads. Two files may name their class alike."""
    class_name = runs.read_config(folder)["model"].get("class")
    namesakes = [source for source in sources if source.rpartition(":")[2] == class_name]
    candidates: list[str | None] = [*(namesakes or sources)] if class_name else []
    *others, last = candidates or [None]
    for source in others:
        with suppress(InputError):
            _load(folder, source)
            return source
    _load(folder, last)
    return last


def _load(folder: Path, source: str | None) -> Any:
    """The file is run anew each time, so that an import inside a method finds its neighbours."""
    return runs.load(folder, model=None if source is None else import_class(source))


def group_runs(words: Sequence[str]) -> dict[str, list[Path]]:
    """The rows by name, each with its runs. A word is RUN or NAME=RUN."""
    rows: list[tuple[str | None, list[Path]]] = []
    places = set()
    for name, folder in map(_name_and_run, words):
        if (place := runs.locate(folder).resolve()) in places:
            raise InputError(f"{folder} is given twice")
        places.add(place)
        namesakes = [row for row_name, row in rows if row_name == name]
        if row := next((row for row in namesakes if _is_another_seed(folder, row)), None):
            row.append(folder)
        elif name is not None and namesakes:
            raise InputError(
                f"the row {name} is for one model's seeds, but {folder} has the same seed as one "
                f"of its runs, or other settings than {namesakes[0][0]}"
            )
        else:
            rows.append((name, [folder]))

    names = [name or _common_name(row) for name, row in rows]
    return {
        name if given or names.count(name) == 1 else str(row[0]): row
        for name, (given, row) in zip(names, rows, strict=True)
    }


def _name_and_run(word: str) -> tuple[str | None, Path]:
    """A folder's own name may hold "=", as lr=0.1 does, and so may a row's."""
    cuts = [(None, word)] + [(word[: m.start()], word[m.end() :]) for m in re.finditer("=", word)]
    for name, path in cuts:
        if path and os.path.isdir(runs.locate(path)):
            return name or None, flags.path(path)
    return None, flags.path(word)


def _is_another_seed(folder: Path, row: Sequence[Path]) -> bool:
    config, *others = (runs.read_config(run) for run in (folder, *row))
    seeds = [other["training"]["seed"] for other in others]
    return config["training"]["seed"] not in seeds and _seedless(config) == _seedless(others[0])


def _seedless(config: dict[str, Any]) -> dict[str, Any]:
    """All that makes two runs the same experiment."""
    return {
        "model": config["model"],
        "training": config["training"] | {"seed": None},
        "data": (config["data"]["cropped"], config["data"].get("fingerprints")),
        "classes": (config["split"]["train"], config["split"]["val"]),
        "parent": config.get("init", {}).get("sha256"),
    }


def _common_name(row: Sequence[Path]) -> str:
    """The name is mine for runs/mine-seed0 and runs/mine-seed1, and for mine/0 and mine/1."""
    places = [os.path.abspath(folder) for folder in row]
    if len(row) == 1:
        return os.path.basename(places[0])
    start = os.path.commonprefix(places)  # noqa: RUF071 (it may end inside a name)
    return os.path.basename(re.sub(r"([\W_]seed)?[\W_]*\d*$", "", start)) or str(row[0])
