"""The run folder: a JSON configuration and safetensors weights. Nothing is unpickled.

Every release opens the runs of all earlier ones. So keys may be added, and readers ignore those
that they don't know, but changing the meaning of a key, a tensor or a model option's default needs
a new FORMAT and code here that still reads the old one.
"""

import inspect
import json
import os
from collections import Counter
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import safetensors
import safetensors.torch
import torch
from torch import Tensor, nn

from toan import record
from toan.data.names import canonical, name_some
from toan.data.splits import PARTS, Split
from toan.errors import InputError
from toan.files import replacing, user_path
from toan.models import MODELS, FewShotModel, Model, as_few_shot, create_model, from_format_1
from toan.models.create import set_backend
from toan.models.encoders import CUSTOM, PAPER_IMAGE_SIZE
from toan.runtime.compute import BACKEND
from toan.weights import check_fit, fit, uncompiled

FORMAT = 2
CONFIG = "config.json"
WEIGHTS = "weights.safetensors"
METRICS = "metrics.jsonl"
PACKAGED = {name: Path(__file__).with_name("trained") / name for name in ("bitomm-cub", "toan-cub")}
SEEN_PARTS = ("train", "val")

_ORIGIN = "_toan_origin"  # the attribute of a layer that holds its Origin
# By name, since importing torch.compile's wrapper takes a second.
_PARALLEL = ("DataParallel", "DistributedDataParallel")
_WRAPPERS = ("OptimizedModule", *_PARALLEL)

# What every configuration holds, whatever else it does.
_REQUIRED = {
    "model": dict,
    "model.name": str,
    "training": dict,
    "training.episodes": int,
    "training.seed": int,
    "data": dict,
    "data.cropped": bool,
    "split": dict,
    "split.source": str,
    "split.train": list,
    "split.val": list,
    "split.test": list,
}


def locate(run: str | os.PathLike[str]) -> Path:
    """The folder of a run. A packaged run's name stands for it, unless a local folder has it."""
    run = user_path(run)
    return run if run.is_dir() else PACKAGED.get(str(run), run)


class Origin(NamedTuple):
    """What a trained or loaded model knows of its run, so that it is tested as the run would be."""

    run: str
    config: dict[str, Any]
    seen: dict[str, list[str]]  # the classes that trained or chose its weights, or its ancestors'
    episode: int | None


def origin(model: nn.Module) -> Origin | None:
    """The run of a model, or of the first part of it that has one, with all that any part saw."""
    marks = (vars(layer).get(_ORIGIN) for layer in model.modules())
    found = list({id(mark): mark for mark in marks if mark is not None}.values())
    if not found:
        return None
    seen = {part: sorted({c for mark in found for c in mark.seen[part]}) for part in SEEN_PARTS}
    return found[0]._replace(seen=seen)


def remember(
    model: nn.Module,
    run: str | os.PathLike[str],
    config: dict[str, Any],
    notes: Mapping[str, Any] | None = None,
) -> None:
    """Mark a model as `run`'s. `notes` are those of the run's weights, if it has been given them.

    Every layer is marked, so that a wrapper, or another model built on its encoder, knows too.
    """
    notes = notes or {}
    validated = notes.get("val_accuracy") is not None
    own = {"train": config["split"]["train"], "val": config["split"]["val"] if validated else []}
    parent = config.get("init", {})
    seen = {p: sorted(set(map(canonical, [*own[p], *parent.get(p, ())]))) for p in SEEN_PARTS}
    mark = Origin(os.fspath(run), config, seen, notes.get("episode"))
    for layer in model.modules():
        vars(layer)[_ORIGIN] = mark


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
        if CUSTOM not in (config["model"]["name"], config["model"].get("backbone")):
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


def read_config(run: Path) -> dict[str, Any]:
    run = locate(run)
    path = run / CONFIG
    if not path.is_file():
        cause = f"it has no {CONFIG}" if run.is_dir() else "there is no such folder"
        raise InputError(
            f"{run} is not a run: {cause}. Give a folder that `toan train` wrote, "
            f"or the packaged {', '.join(PACKAGED)}"
        )
    try:
        config = json.loads(path.read_bytes())
    except ValueError as error:
        raise InputError(f"{path} is damaged: {error}") from None
    version = config.get("format") if isinstance(config, dict) else None
    if type(version) is not int or version < 1:
        raise InputError(f"{path} is not a run's configuration: it has no format version")
    if version > FORMAT:
        raise InputError(
            f"{run} has format {version}, and this release reads up to {FORMAT}: upgrade toan"
        )
    for key, kind in _REQUIRED.items():
        section, _, name = key.partition(".")
        if not isinstance(config[section].get(name) if name else config.get(section), kind):
            raise InputError(f"{path} is damaged: {key} is missing or not a {kind.__name__}")
    parent = config.get("init", {"train": [], "val": []})
    if not (isinstance(parent, dict) and all(type(parent.get(p)) is list for p in SEEN_PARTS)):
        raise InputError(f"{path} is damaged: init doesn't list its train and val classes")
    names = [name for part in PARTS for name in config["split"][part]]
    for name in (*names, *(name for part in SEEN_PARTS for name in parent[part])):
        if not isinstance(name, str):
            raise InputError(f"{path} is damaged: the class name {name!r} is not a string")
    if repeated := [name for name, count in Counter(names).items() if count > 1]:
        raise InputError(f"{path} is damaged: its split lists {name_some(repeated)} twice")
    if (
        type(split_seed(config)) is not int
        or type(config["data"].get("fingerprints", {})) is not dict
    ):
        raise InputError(f"{path} is damaged: a seed is no integer, or data.fingerprints no object")
    if version == 1:
        config |= {"format": FORMAT, "model": from_format_1(config["model"])}
    return config


def split_seed(config: Mapping[str, Any]) -> int:
    """Runs that don't record one drew their split with the seed of their training."""
    return config["split"].get("seed", config["training"]["seed"])


def recorded_split(config: Mapping[str, Any]) -> Split:
    return Split(**{key: config["split"][key] for key in (*PARTS, "source")})


def read_weights(run: Path) -> tuple[dict[str, Tensor], dict[str, Any]]:
    """A run's chosen weights, and the episode and validation accuracy that they come from."""
    run = locate(run)
    if not (run / WEIGHTS).exists():
        raise InputError(
            f"{run} has no {WEIGHTS}. If its training was stopped, `toan train --resume` writes it"
        )
    return read_tensors(run / WEIGHTS)


def write_weights(
    run: Path,
    model: Model,
    weights: Mapping[str, Tensor],
    notes: Mapping[str, Any],
    episode: Sequence[int] | None = None,
) -> None:
    """Write a run's chosen weights, with the record of what `model` computes from them."""
    state = fit(record.bare(model), weights, run / WEIGHTS)
    taken = record.take(model, weights=state, episode=episode)
    write_tensors(run / WEIGHTS, uncompiled(weights), {**notes, "record": taken})


def read_tensors(path: Path) -> tuple[dict[str, Tensor], dict[str, Any]]:
    """The tensors of a file, and the notes that `write_tensors` stored beside them."""
    content = path.read_bytes()  # safetensors itself opens only paths that are valid UTF-8
    try:
        tensors = safetensors.torch.load(content)
        header = json.loads(content[8 : 8 + int.from_bytes(content[:8], "little")])
        notes = json.loads((header.get("__metadata__") or {}).get("toan", "{}"))
        if not isinstance(notes, dict):
            raise ValueError("its notes are not a JSON object")
        return tensors, notes
    except (safetensors.SafetensorError, ValueError) as error:
        raise InputError(f"{path} is damaged: {error}") from None


def restore(target: Mapping[str, Tensor], stored: Mapping[str, Tensor], path: Path) -> None:
    """Copy in place: CUDA graphs hold the target's addresses, and Adam relies on its strides."""
    check_fit(target, stored, path)
    for name, tensor in target.items():
        tensor.copy_(stored[name])


def write_tensors(path: Path, tensors: Mapping[str, Tensor], notes: Mapping[str, Any]) -> None:
    # Copies, because safetensors refuses weights that are tied.
    dense = {
        name: tensor.detach().to("cpu", memory_format=torch.contiguous_format, copy=True)
        for name, tensor in tensors.items()
    }
    with replacing(path) as file:
        # One key only: safetensors orders several at random, and equal runs should be equal files.
        file.write(safetensors.torch.save(dense, {"toan": json.dumps(notes)}))


def write_json(path: Path, content: Mapping[str, Any]) -> None:
    with replacing(path) as file:
        file.write(json.dumps(content, indent=2).encode() + b"\n")
