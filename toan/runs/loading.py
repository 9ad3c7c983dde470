"""From a run folder to its model."""

import inspect
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from torch import Tensor, nn

from toan.errors import InputError
from toan.models import FewShotModel, as_few_shot, create_model, module_of
from toan.models.create import set_backend
from toan.models.encoders import CUSTOM, PAPER_IMAGE_SIZE
from toan.models.options import ENCODER_OPTIONS, LITERALS, own_keywords
from toan.models.timm_backbone import STORED
from toan.runs import formats, record
from toan.runs.folder import CONFIG, WEIGHTS, locate, read_config, read_weights
from toan.runs.origins import remember
from toan.runs.weights import fit, uncompiled
from toan.runtime.compute import BACKEND
from toan.runtime.console import remark
from toan.runtime.generators import restoring_generators
from toan_kernels.private import has_hooks


def unwrap(model: nn.Module) -> nn.Module:
    """The model inside torch.compile, DataParallel or DistributedDataParallel."""
    # A wrapper's own hooks are a part of the model.
    while type(model).__name__ in formats.WRAPPERS and not has_hooks(model):
        (model,) = model.children()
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
        with restoring_generators():  # the initial weights are thrown away
            model = build(config["model"], folder / CONFIG, model, backend, backbone)
    elif backbone is not None or not isinstance(model, nn.Module):
        raise InputError("model must be a torch.nn.Module, and then backbone must be left out")
    module = unwrap(model)
    _check(module, folder, config, weights, notes)
    if backend != "auto":
        set_backend(module, BACKEND.check("backend", backend))
    _adopt(module, run, config, weights, notes)
    return model.eval()


def load_weights(run: str | os.PathLike[str], model: nn.Module) -> None:
    """Give a run's weights to a model that they fit, whatever it computes."""
    config = read_config(Path(run))
    _adopt(unwrap(model), run, config, *_weights_of(locate(run), config))


def load_start(run: str | os.PathLike[str], model: nn.Module) -> None:
    """As `load_weights`. A `FewShotModel` that has another head than the run's gets its encoder."""
    module, config = unwrap(model), read_config(Path(run))
    weights, notes = _weights_of(locate(run), config)
    try:
        fit(module, weights, locate(run) / WEIGHTS)
    except InputError:
        if not isinstance(module, FewShotModel):
            raise
        encoder = {k: v for k, v in uncompiled(weights).items() if k.startswith("encoder.")}
        _adopt(nn.ModuleDict({"encoder": module.encoder}), run, config, encoder, notes)
        remark(f"The model has another head than {run}, so only its encoder starts from there.")
    else:
        _adopt(module, run, config, weights, notes)


def check_model(run: Path, model: nn.Module) -> None:
    """Refuse a model that is not the one which `run` has trained so far. It is left as it was."""
    if (run / WEIGHTS).exists():
        config = read_config(run)
        _check(unwrap(module_of(model)), run, config, *_weights_of(run, config))


def _check(
    module: nn.Module,
    folder: Path,
    config: Mapping[str, Any],
    weights: Mapping[str, Tensor],
    notes: Mapping[str, Any],
) -> None:
    size = getattr(module, "image_size", config["model"].get("image_size"))
    record.check(as_few_shot(module, size), notes["record"], folder / WEIGHTS, weights=weights)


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
    return formats.upgrade_run_weights(config, *read_weights(folder))


def build(
    config: Mapping[str, Any],
    path: Path,
    own_class: type[nn.Module] | None,
    backend: str,
    backbone: nn.Module | None = None,
    pretrained: bool = False,
) -> Any:
    """The model that the file at `path` describes by `config`, with new weights.

    A file only names a class of the user's own. Its code comes from `own_class`.
    """
    options = dict(config)
    name, class_name = options.pop("name", None), options.pop("class", None)
    try:
        if name == CUSTOM and own_class is None:
            raise InputError(
                f"it is a {class_name} of your own, and the file holds no code: pass "
                f"--model FILE.py:{class_name}, or in Python, pass one as model="
            )
        if own_class is not None and not issubclass(own_class, FewShotModel):
            return _without_arguments(own_class)
        if own_class is not None:  # the probe will tell whether an argument that it lacks mattered
            known = {"backbone", *ENCODER_OPTIONS, LITERALS, *own_keywords(own_class)}
            options = formats.upgrade_arguments(options, own_class)
            options = {key: value for key, value in options.items() if key in known}
        if backbone is not None:
            if options.get("backbone") != CUSTOM:
                raise InputError(f"its backbone is {options.get('backbone')}, so leave out yours")
            options["backbone"] = backbone
        options |= {"backend": backend, "pretrained": pretrained or STORED}
        return create_model(own_class or name, **options)
    except InputError as error:
        raise InputError(f"can't build the model of {path}: {error}") from None


def _without_arguments(own_class: type[nn.Module]) -> nn.Module:
    try:
        inspect.signature(own_class).bind()
    except TypeError as error:
        raise InputError(
            f"only a FewShotModel's arguments are recorded, and {own_class.__name__} is {error}: "
            "in Python, build one and pass it as the model"
        ) from None
    return own_class()
