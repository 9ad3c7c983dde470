"""Writing a run folder so that a stop at any moment loses only the episodes since the last save.

The checkpoint is the one record of progress, and is replaced atomically. The weights file is made
from it, and the metrics are cut back to its episode.
"""

import codecs
import json
import os
import shutil
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout
from torch import Tensor

from toan import runs
from toan.data.folders import is_junk
from toan.errors import InputError
from toan.files import PARTIAL, replacing
from toan.models import FewShotModel
from toan.runs import METRICS

CHECKPOINT = "checkpoint.safetensors"
LOCK = ".lock"
TENSORBOARD = "tensorboard"


class Stopped(RuntimeError):
    """Training failed on the way. The message says why, and what is saved."""


class Diverged(Stopped):
    """Resuming would only compute the same again."""


@dataclass
class Progress:
    """The notes of a checkpoint."""

    episode: int = 0
    seconds: float = 0.0
    best_episode: int | None = None
    best_accuracy: float | None = None
    computed_with: dict[str, Any] = field(default_factory=dict)


def section(tensors: Mapping[str, Tensor], prefix: str) -> dict[str, Tensor]:
    return {name.removeprefix(prefix): t for name, t in tensors.items() if name.startswith(prefix)}


def read_checkpoint(run: Path) -> tuple[Progress, dict[str, Tensor], dict[str, Tensor]]:
    """Progress, the state of training, and the best weights. All empty before the first save."""
    path = run / CHECKPOINT
    if not path.exists():
        if (run / runs.WEIGHTS).exists():
            raise InputError(f"{run} has weights but no {CHECKPOINT}, so it can't be resumed")
        return Progress(), {}, {}
    tensors, notes = runs.read_tensors(path)
    try:
        progress = Progress(**{key: notes[key] for key in asdict(Progress())})
    except KeyError as error:
        raise InputError(f"{path} is damaged: its header has no {error}") from None
    state = {name: t for name, t in tensors.items() if not name.startswith("best/")}
    return progress, state, section(tensors, "best/")


class RunWriter:
    """Holds a run folder, and its lock, for the length of a `with` block.

    If a new run fails before its first checkpoint, the folder is left as it was found.
    """

    def __init__(self, run: Path, resume: bool) -> None:
        self.run, self.saved_episode = run, 0
        self._board: Any = None
        self._weights_episode: int | None = None  # of the weights file
        _is_new(run, resume)  # before anything is written into a folder that is not ours
        self._made_folder = not run.exists()
        run.mkdir(parents=True, exist_ok=True)
        self._lock = FileLock(run / LOCK)
        try:
            self._lock.acquire(blocking=False)
        except Timeout:
            raise InputError(f"another process is training {run}") from None
        try:
            # Again, because another process may have held the folder since the first look.
            self._new = _is_new(run, resume)
            self._metrics = (run / METRICS).open("ab")
        except BaseException:
            self._unlock()
            raise

    def __enter__(self) -> "RunWriter":
        return self

    def __exit__(self, *exception: object) -> None:
        with suppress(OSError):  # a failure to write has been reported, and would only repeat
            if self._board:
                self._board.close()
        with suppress(OSError):
            self._metrics.close()
        if failed := self._new and not (self.run / CHECKPOINT).exists():
            shutil.rmtree(self.run / TENSORBOARD, ignore_errors=True)
            (self.run / METRICS).unlink(missing_ok=True)
            (self.run / runs.CONFIG).unlink(missing_ok=True)
        self._unlock()
        if failed and self._made_folder:
            with suppress(OSError):  # someone else's file has appeared in it
                self.run.rmdir()

    def start(self, config: Mapping[str, Any], episode: int) -> None:
        """Bring the configuration and the metrics into line with the checkpoint of `episode`."""
        self.saved_episode, self._settings = episode, config["training"]
        with self._writing():
            runs.write_json(self.run / runs.CONFIG, config)
            self._cut_metrics(episode)
            with suppress(InputError):  # a missing or damaged file is written again
                self._weights_episode = runs.read_weights(self.run)[1].get("episode")
            if episode < self._settings["episodes"]:
                self._board = _tensorboard(self.run / TENSORBOARD, first_step=episode + 1)

    def log(self, episode: int, values: Mapping[str, float]) -> None:
        with self._writing():
            self._metrics.write(json.dumps({"episode": episode, **values}).encode() + b"\n")
            self._metrics.flush()
            if self._board:
                for name, value in values.items():
                    self._board.add_scalar(name, value, episode)

    def save(
        self, progress: Progress, state: Mapping[str, Tensor], best: Mapping[str, Tensor]
    ) -> None:
        tensors = {**state, **{f"best/{name}": tensor for name, tensor in best.items()}}
        with self._writing():
            if self._board:
                self._board.flush()
            os.fsync(self._metrics.fileno())
            runs.write_tensors(self.run / CHECKPOINT, tensors, asdict(progress))
        self.saved_episode = progress.episode

    def write_weights(
        self, model: FewShotModel, progress: Progress, weights: Mapping[str, Tensor]
    ) -> None:
        """`weights` are the best so far, or the last if there has been no validation."""
        episode = progress.episode if progress.best_episode is None else progress.best_episode
        if episode == self._weights_episode:  # left as it is, since runs know it by its digest
            return
        notes = {"episode": episode, "val_accuracy": progress.best_accuracy}
        shape = self._settings["ways"], self._settings["shots"], self._settings["queries"]
        with self._writing():
            runs.write_weights(self.run, model, weights, notes, episode=shape)
        self._weights_episode = episode

    def kept(self) -> str:
        """A sentence on what a stop leaves."""
        if not self.saved_episode:
            return "There was no checkpoint yet"
        return f"{self.run} keeps its checkpoint of episode {self.saved_episode}"

    @contextmanager
    def _writing(self) -> Iterator[None]:
        """Report a failure to write. An error about a file elsewhere is the model's own."""
        try:
            yield
        except OSError as error:
            file = os.path.abspath(str(error.filename or self.run))
            if not Path(file).is_relative_to(os.path.abspath(self.run)):
                raise
            cause = f"can't write to {self.run}: {error.strerror or error}"
            raise Stopped(f"{cause}. {self.kept()}") from error

    def _cut_metrics(self, episode: int) -> None:
        """Keep the whole lines up to `episode`, however the file was cut or saved since."""
        path = self.run / METRICS
        content = path.read_bytes()
        lines = content.removeprefix(codecs.BOM_UTF8).splitlines()
        kept = b"".join(line + b"\n" for line in lines if _is_line_up_to(line, episode))
        if content.startswith(kept):
            self._metrics.truncate(len(kept))
            return
        self._metrics.close()
        with replacing(path) as file:
            file.write(kept)
        self._metrics = path.open("ab")

    def _unlock(self) -> None:
        with suppress(OSError):
            (self.run / LOCK).unlink()  # while it is held, or it might be the next holder's
        self._lock.release()


def _is_new(run: Path, resume: bool) -> bool:
    """False for a run that is to be resumed. A folder that holds anything else is refused."""
    if run.exists() and not run.is_dir():
        raise InputError(f"--out {run} is a file; give a new folder")
    if (run / runs.CONFIG).exists():
        if not resume:
            raise InputError(f"{run} already holds a run: add --resume, or choose another --out")
        runs.read_config(run)
        return False
    if run.exists() and not all(map(_is_leftover, run.iterdir())):
        raise InputError(f"{run} holds files that aren't a run's; give a new folder as --out")
    return True


def _tensorboard(folder: Path, first_step: int) -> Any:
    """None if TensorBoard isn't installed, or the path isn't UTF-8, which it needs."""
    with suppress(ImportError, UnicodeError):
        from torch.utils.tensorboard import SummaryWriter

        return SummaryWriter(folder, purge_step=first_step)
    return None


def _is_line_up_to(line: bytes, episode: int) -> bool:
    try:
        return bool(json.loads(line)["episode"] <= episode)
    except (ValueError, LookupError, TypeError):
        return False


def _is_leftover(path: Path) -> bool:
    """Whether a file manager, or a run killed before it wrote its configuration, left this."""
    empty_metrics = path.name == METRICS and path.stat().st_size == 0
    ours = empty_metrics or path.name in (LOCK, runs.CONFIG + PARTIAL, f".{runs.CONFIG}.lock")
    return ours or is_junk(path.name) or path.name.lower() == "desktop.ini"
