"""From a run folder to its model."""

import inspect
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from toan.errors import InputError
from toan.models import MODELS, FewShotModel, as_few_shot, create_model
from toan.models.create import set_backend
from toan.models.encoders import CUSTOM, PAPER_IMAGE_SIZE
from toan.runs import record
from toan.runs.folder import CONFIG, WEIGHTS, locate, read_config, read_weights
from toan.runs.origins import remember
from toan.runs.weights import fit
from toan.runtime.compute import BACKEND

# By name, since importing torch.compile's wrapper takes a second.
_PARALLEL = ("DataParallel", "DistributedDataParallel")
_WRAPPERS = ("OptimizedModule", *_PARALLEL)


def unwrap(model: nn.Module) -> nn.Module:
    """The model inside torch.compile, DataParallel or DistributedDataParallel."""
    while type(model).__name__ in _WRAPPERS:
        (inner,) = model.children()
        hooks = [*model._forward_hooks, *model._forward_pre_hooks]
        if set(hooks) - {*inner._forward_hooks, *inner._forward_pre_hooks}:
            break  # the wrapper's own hooks are a part of the model
        model = inner
    return model


def load(
    run: str | os.PathLike[str],
    *,
    backend: str = "auto",
    backbone: nn.Module | None = None,
    model: nn.Module | type[nn.Module] | None = None,
) -> Any:
    """The model of a run folder, or of "bitomm-cub" or "toan-cub", on the CPU and in eval mode.

    A run holds no code. If its `backbone` or its whole `model` was your own, pass one that is built
    alike: it gets the run's weights, and stays on its device. A class is built with the run's
    arguments. A model that doesn't compute what the run's did is refused, and left as it was.
    """
    folder = locate(run)
    config = read_config(folder)
    weights, notes = _weights_of(folder, config)
    if model is None or isinstance(model, type):
        record.check_size(config["model"], weights, folder / WEIGHTS)
        with torch.random.fork_rng(devices=[]):  # the initial weights are thrown away
            model = build(config, folder, backend, backbone, pretrained=False, own_class=model)
    elif backbone is not None or not isinstance(model, nn.Module):
        raise InputError("model must be a torch.nn.Module, and then backbone must be left out")
    module = unwrap(model)
    _check(module, folder, config, weights, notes)
    if backend != "auto":
        set_backend(module, BACKEND.check("backend", backend))
    _adopt(module, run, config, weights, notes)
    return model.eval()


def load_weights(run: str | os.PathLike[str], model: nn.Module) -> None:
    """Give a run's weights to a model that they fit, whatever it computes: a start for training."""
    config = read_config(Path(run))
    _adopt(unwrap(model), run, config, *_weights_of(locate(run), config))


def check_model(run: Path, model: nn.Module) -> None:
    """Refuse a model that is not the one which `run` has trained so far. It is left as it was."""
    if (run / WEIGHTS).exists():
        config = read_config(run)
        _check(unwrap(record.bare(model)), run, config, *_weights_of(run, config))


def _check(
    module: nn.Module,
    folder: Path,
    config: Mapping[str, Any],
    weights: Mapping[str, Tensor],
    notes: Mapping[str, Any],
) -> None:
    size = getattr(module, "image_size", config["model"].get("image_size"))
    model = as_few_shot(module, size)
    # Format 1 has no probe, only the class and the arguments. Of a wrapped model, not even those.
    described = model.config if config["model"].get("class") in _WRAPPERS else config["model"]
    stored = notes.get("record", {"model": described})
    record.check(model, stored, folder / WEIGHTS, weights=weights)


def _adopt(
    module: nn.Module,
    run: str | os.PathLike[str],
    config: dict[str, Any],
    weights: Mapping[str, Tensor],
    notes: Mapping[str, Any],
) -> None:
    module.load_state_dict(fit(module, weights, locate(run) / WEIGHTS))
    remember(module, run, config, notes)
    if not hasattr(module, "image_size"):
        module.image_size = config["model"].get("image_size", PAPER_IMAGE_SIZE)


def _weights_of(folder: Path, config: Mapping[str, Any]) -> tuple[dict[str, Any], dict[str, Any]]:
    weights, notes = read_weights(folder)
    # Format 1 stored a model in a parallel wrapper under the wrapper's names.
    if config["model"].get("class") in _PARALLEL and "record" not in notes:
        weights = {name.removeprefix("module."): value for name, value in weights.items()}
    return weights, notes


def build(
    config: Mapping[str, Any],
    run: Path,
    backend: str,
    backbone: nn.Module | None = None,
    pretrained: bool = True,
    own_class: type[nn.Module] | None = None,
) -> Any:
    """The model that a run's configuration describes, with new weights.

    The configuration only names a class of the user's own. Its code comes from `own_class`.
    """
    options: dict[str, Any] = {**config["model"], "backend": backend, "pretrained": pretrained}
    name, class_name = options.pop("name"), options.pop("class", None)
    try:
        if name == CUSTOM and own_class is None:
            raise InputError(
                f"it is a {class_name} of your own, and a run holds no code: pass "
                f"--model FILE.py:{class_name}, or in Python, pass one as the model"
            )
        if own_class is not None and own_class is not MODELS.get(name):
            if own_class.__name__ != class_name:
                raise InputError(f"its class is {class_name or name}, not {own_class.__name__}")
            if not issubclass(own_class, FewShotModel):
                return _without_arguments(own_class)
        if backbone is not None:
            if options.get("backbone") != CUSTOM:
                raise InputError(f"its backbone is {options.get('backbone')}, so leave out yours")
            options["backbone"] = backbone
        return create_model(own_class or name, **options)
    except InputError as error:
        raise InputError(f"can't build the model of {run / CONFIG}: {error}") from None


def _without_arguments(own_class: type[nn.Module]) -> nn.Module:
    try:
        inspect.signature(own_class).bind()
    except TypeError as error:
        raise InputError(
            f"only a FewShotModel's arguments are recorded, and {own_class.__name__} is {error}: "
            "in Python, build one and pass it as the model"
        ) from None
    return own_class()
