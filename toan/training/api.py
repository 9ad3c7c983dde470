"""`toan.train`: the command's flags as keywords, for any model and data."""

import os
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler

from toan.data import Data, SplitChoice
from toan.errors import InputError
from toan.files import user_path
from toan.models import find_model
from toan.runtime.compute import Compute
from toan.runtime.options import check_all
from toan.runtime.user_code import import_class
from toan.training.loop import Reporting
from toan.training.request import Request
from toan.training.session import train_run
from toan.training.settings import INTERVALS, Functions, Settings


@dataclass(frozen=True)
class Run:
    """A finished run. It stands for its folder wherever a path is taken."""

    path: Path
    episodes: int
    seconds: float
    best_episode: int | None  # whose weights were kept, or 0 for the first; None unvalidated
    val_accuracy: float | None  # of those weights, in percent

    def __fspath__(self) -> str:
        return os.fspath(self.path)

    def __str__(self) -> str:
        return os.fspath(self.path)


def train(
    model: nn.Module | type[nn.Module] | str | None,
    data: Data,
    *,
    out: str | os.PathLike[str],
    split: SplitChoice = None,
    split_seed: int | None = None,
    crop: bool | None = None,
    init: str | os.PathLike[str] | None = None,
    resume: bool = False,
    options: Mapping[str, Any] | None = None,
    optimizer: Callable[[list[nn.Parameter]], Optimizer] | None = None,
    scheduler: Callable[[Optimizer], LRScheduler] | None = None,
    augment: bool | Callable[[Tensor], Tensor] | None = None,
    on_log: Callable[[dict[str, float]], object] | None = None,
    backend: str = "auto",
    device: Any = "auto",
    no_graphs: bool = False,
    **settings: Any,
) -> Run | None:
    """Train as `toan train` does, and write the run folder `out`.

    Args:
        model: a module that is called as `model(support, labels, query)`. It is trained in place,
            and ends in eval mode with the run's chosen weights. Or what to build one from: a name
            for `create_model`, a class, or "FILE.py:CLASS"; its options are then keywords too.
            None is the model of `init` or of the resumed run.
        data: a folder, or a map-style torch Dataset of (image, label).
        options: the model's options, where one has the name of a keyword of this function.
        optimizer: a list of parameters -> a torch optimiser, in place of the recipe's.
        scheduler: an optimiser -> a torch scheduler, which is stepped after each update.
        augment: True, False, or a function of images [N, 3, H, W] in [0, 1].
        on_log: called with each line of metrics.jsonl, as a dict.
        settings: the command's other flags, such as `recipe`, `episodes` and `shots`.

    Returns:
        The run. Under torchrun, processes other than the first get None.
    """
    if isinstance(augment, bool):
        settings["augment"], augment = augment, None
    functions = Functions(optimizer, scheduler, augment)
    if not (on_log is None or callable(on_log)):
        raise InputError(f"on_log must be a function of a dict, got {type(on_log).__name__}")

    given = {key: value for key, value in settings.items() if value is not None}
    training, intervals = check_all(Settings.options(), given), check_all(INTERVALS, given)
    others = {key: value for key, value in given.items() if key not in training | intervals}
    options = {**others, **(options or {})}
    if isinstance(model, nn.Module) and (unknown := options.keys() - {"image_size"}):
        raise InputError(
            f"train has no setting {min(unknown)!r}; it has "
            f"{', '.join([*Settings.options(), *INTERVALS])}. A model's options go to create_model"
        )
    if isinstance(options.get("backbone"), nn.Module):
        raise InputError("give a backbone module to create_model, and that model to train")

    run, compute = user_path(out), Compute(backend, str(device), not no_graphs)
    with compute.isolated(), torch.inference_mode(False), torch.enable_grad():
        request = Request(
            model=_module_or_class(model),
            options=options,
            data=data,
            crop=crop,
            split=split,
            split_seed=split_seed,
            init=None if init is None else user_path(init),
            settings=training,
            functions=functions,
        )
        progress = train_run(request, run, resume, compute, Reporting(**intervals, on_log=on_log))
    if progress is None:
        return None
    return Run(
        run, progress.episode, progress.seconds, progress.best_episode, progress.best_accuracy
    )


def _module_or_class(model: Any) -> nn.Module | type[nn.Module] | None:
    if model is None or isinstance(model, nn.Module):
        return model
    if isinstance(model, type) and issubclass(model, nn.Module):
        return model
    if isinstance(model, str) and ":" in model:
        return import_class(model)
    return find_model(model)
