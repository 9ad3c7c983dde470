"""Training and testing the rows of a table."""

import json
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

import torch

from toan import runs
from toan.data import SPLIT_SEED, load_images, open_dataset, resolve_split
from toan.errors import InputError
from toan.evaluation.api import evaluate
from toan.evaluation.protocol import Protocol
from toan.models import create_model
from toan.reproduce.tables import CLASS_COUNTS, SHOTS, Row, Table
from toan.runtime.compute import Compute
from toan.runtime.console import remark
from toan.training.api import train
from toan.training.settings import Settings

PAPER = "paper"  # the name of the papers' own recipe


@dataclass(frozen=True)
class Options:
    """All that can differ from the paper's experiment. None is the paper's, or the recipe's."""

    split: str | None = None
    split_seed: int = SPLIT_SEED
    crop: bool = False
    recipe: str = PAPER
    episodes: int | None = None
    pretrain: int | None = None
    val_episodes: int | None = None
    precision: str | None = None
    train_shots: int | None = None
    queries: int | None = None
    test_episodes: int | None = None
    statistics: str = Protocol.statistics
    seed: int = 0


class Experiment:
    """One table on one data set. Each cell is a run under `out`, named after its settings.

    So a cell that several tables hold is trained once, and a second call goes on where one stopped.
    """

    def __init__(
        self, table: Table, data: Path, dataset: str | None, out: Path, options: Options
    ) -> None:
        self.table, self.data, self.out, self.options = table, data, out, options
        self.catalog = open_dataset(data, options.crop, options.split)
        by_size = {count: name for name, count in CLASS_COUNTS.items()}
        self.dataset = dataset or by_size.get(len(self.catalog.classes), "")
        self.split_name = options.split or table.default_split(self.dataset, self.catalog)
        self.split = resolve_split(self.catalog, self.split_name, options.split_seed)
        self.episodes = options.episodes or (Settings.episodes if options.recipe == PAPER else None)
        self.test_episodes = options.test_episodes or min(
            options.episodes or Protocol.episodes, Protocol.episodes
        )

    def setting(self) -> dict[str, Any]:
        """What all the cells have in common, and what a file of results must share with them."""
        options = self.options
        return {
            "dataset": self.dataset,
            "data": self.catalog.name,
            "files": sum(map(len, self.catalog.files.values())),
            "cropped": options.crop,
            "split": self.split.source,
            "recipe": options.recipe,
            "episodes": self.episodes,
            "pretrain": options.pretrain,
            "val_episodes": options.val_episodes,
            "precision": options.precision,
            "train_shots": options.train_shots,
            "queries": [self.queries(shots) for shots in SHOTS],
            "test_episodes": self.test_episodes,
            "statistics": options.statistics,
            "seed": options.seed,
        }

    def queries(self, shots: int) -> int:
        return self.options.queries or self.table.queries[SHOTS.index(shots)]

    def check(self, shots: int) -> None:
        """Refuse now what would otherwise fail only in testing, after days of training."""
        split, ways = self.split, self.table.ways
        if len(split.test) < ways:
            raise InputError(
                f"the table needs {ways} test classes, and the split has {len(split.test)}: "
                f"{split.source}"
            )
        size, name = min(
            (len(self.catalog.files[c]), c) for c in split.train + split.val + split.test
        )
        if size < shots + self.queries(shots):
            raise InputError(
                f"class {name!r} has {size} images, too few for {shots} shots and "
                f"{self.queries(shots)} queries; lower --queries, or leave it out of the --split"
            )

    def measure(self, row: Row, shots: int, compute: Compute) -> dict[str, Any]:
        """Train a cell's run, or the rest of it, and test it."""
        options, training = self.options, self._training(shots)
        folder = self._folder(row, training)
        remark(f"\n{folder}")
        # Every argument is given, or a recipe might choose a smaller model than the row's.
        model = create_model(**row.model)
        arguments = dict(model.config)
        run = train(
            arguments.pop("name"),
            self.data,
            out=folder,
            resume=True,
            split=self.split_name,
            split_seed=options.split_seed if self.split.drawn else None,
            crop=options.crop,
            **_keywords(compute),
            **arguments,
            **training,
        )
        assert run is not None  # only torchrun's other processes get None
        result = self._test(folder, shots, model.image_size, compute)
        device = compute.select_device()
        return {
            "accuracy": round(result["accuracy"], 2),
            "ci95": round(result["ci95"], 2),
            "parameters": sum(parameter.numel() for parameter in model.parameters()),
            "val_accuracy": None if run.val_accuracy is None else round(run.val_accuracy, 2),
            "best_episode": run.best_episode,
            "training_seconds": round(run.seconds),
            "device": torch.cuda.get_device_name(device) if device.type == "cuda" else device.type,
        }

    def _training(self, shots: int) -> dict[str, Any]:
        """The keywords of `train` for the column of `shots`."""
        options = self.options
        shots = options.train_shots or shots
        # Other recipes train on episodes of their own shapes.
        episode = {"ways": self.table.ways, "queries": self.queries(shots)}
        return {
            **(episode if options.recipe == PAPER else {}),
            "shots": shots,
            "recipe": options.recipe,
            "episodes": self.episodes,
            "pretrain": options.pretrain,
            "val_episodes": options.val_episodes,
            "precision": options.precision,
            "seed": options.seed,
        }

    def _folder(self, row: Row, training: dict[str, Any]) -> Path:
        options = self.options
        split = Path(self.split_name).resolve().name if self.split_name else "default"
        setting = [self.catalog.name, split]
        if options.crop:
            setting.append("cropped")
        setting.append(f"seed{options.seed}")
        if self.split.drawn and options.split_seed != options.seed:
            setting.append(f"splitseed{options.split_seed}")
        if self.episodes is not None:
            setting.append(f"{self.episodes}ep")
        if options.recipe != PAPER:
            setting.append(options.recipe)
        for key in ("pretrain", "val_episodes", "precision"):
            if training[key] is not None:
                setting.append(f"{key}={training[key]}")

        arguments = [f"{key}={value}" for key, value in sorted(row.model.items()) if key != "name"]
        episode = f"{training['shots']}shot"
        if options.recipe == PAPER:
            episode = f"{training['ways']}way{episode}{training['queries']}q"
        return self.out / "-".join(setting) / "-".join([row.model["name"], *arguments, episode])

    def _test(self, run: Path, shots: int, image_size: int, compute: Compute) -> dict[str, Any]:
        """The result is kept in the run's folder, under a name that holds all that decides it."""
        protocol = Protocol(
            ways=self.table.ways,
            shots=shots,
            queries=self.queries(shots),
            episodes=self.test_episodes,
            statistics=self.options.statistics,
            seed=self.options.seed,
        )
        images = load_images(self.catalog, self.split.test, image_size).fingerprint[:8]
        episode = f"{protocol.ways}way{shots}shot{protocol.queries}q"
        saved = run / f"test-{episode}-{protocol.episodes}-{protocol.statistics}-{images}.json"
        if not saved.exists():
            result = evaluate(run, self.data, **_keywords(compute), **vars(protocol))
            runs.write_json(saved, asdict(result))
        try:
            return dict(json.loads(saved.read_bytes()))
        except ValueError as error:
            raise InputError(f"{saved} is damaged ({error}); remove it to test again") from None


def _keywords(compute: Compute) -> dict[str, Any]:
    return {"backend": compute.backend, "device": compute.device, "no_graphs": not compute.graphs}
