"""Every migration of a stored file. All other code knows only today's formats.

Every release opens the runs and classifiers of all earlier ones. So keys and tensors may be added,
and readers ignore those that they don't know, but changing the meaning of a key, a tensor or a
model option's default needs a new format number, and a function here that upgrades the old one.
"""

from collections.abc import Mapping
from pathlib import Path, PureWindowsPath
from typing import Any

from torch import Tensor
from torch.nn.parameter import is_lazy

from toan.data import canonical
from toan.errors import InputError
from toan.models.options import LITERALS, own_keywords, same_as_json

RUN_FORMAT = 2
CLASSIFIER_FORMAT = 2

# By name, since importing torch.compile's wrapper takes a second.
_PARALLEL = ("DataParallel", "DistributedDataParallel")
WRAPPERS = ("OptimizedModule", *_PARALLEL)

Config = Mapping[str, Any]


def check_version(version: int, newest: int, path: Path) -> None:
    if version > newest:
        raise InputError(
            f"{path} has format {version}, and this release reads up to {newest}: upgrade toan"
        )


def upgrade_run(config: Config) -> dict[str, Any]:
    """A run's configuration, with the keys that it may lack."""
    model = _upgrade_model(config["model"]) if config["format"] == 1 else config["model"]
    data, split = dict(config["data"]), dict(config["split"])
    data.setdefault("reader", 1)
    split.setdefault("seed", config["training"]["seed"])  # with which format 1 drew its split
    return {**config, "format": RUN_FORMAT, "model": model, "data": data, "split": split}


def upgrade_run_weights(
    config: Config, weights: dict[str, Tensor], notes: dict[str, Any]
) -> tuple[dict[str, Tensor], dict[str, Any]]:
    """Format 1 has no record, and stored a model in a parallel wrapper under the wrapper's keys."""
    if "record" in notes:
        return weights, notes
    if config["model"].get("class") in _PARALLEL:
        weights = {name.removeprefix("module."): value for name, value in weights.items()}
    return weights, notes | {"record": {"model": config["model"]}}


def upgrade_classifier(notes: dict[str, Any], labels: Tensor) -> dict[str, Any]:
    """Format 1 has whole paths, no record or digests, and features from float32."""
    if notes["classifier"] != 1:
        return notes
    model, classes, paths = _upgrade_model(notes["model"]), notes["classes"], notes["paths"]
    if len(paths) != len(labels):
        raise ValueError("its labels and photos differ in number")
    label_of = dict(enumerate(classes))
    numbers = labels.tolist()
    names = [_photo_name(p, label_of.get(n)) for p, n in zip(paths, numbers, strict=True)]
    return notes | {
        "model": model,
        "record": {"model": model},
        "names": names,
        "digests": [None] * len(names),
        "half": False,
        "spread": None,
    }


def upgrade_scalars(target: Mapping[str, Any], stored: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """Format 1 stored scalar parameters with the shape []. FSDP needs them to have [1]."""

    def upgraded(name: str, tensor: Tensor) -> Tensor:
        wanted: Any = target.get(name)
        has_shape = isinstance(wanted, Tensor) and not is_lazy(wanted)
        return tensor[None] if tensor.shape == () and has_shape and wanted.shape == (1,) else tensor

    return {name: upgraded(name, tensor) for name, tensor in stored.items()}


def upgrade_arguments(config: Config, own_class: type) -> dict[str, Any]:
    """Release 0.2.0 stored a class's arguments as JSON alone: a tuple as a list, a dict's keys as
    text. Where the class's default shows what they were, they get that form back."""
    arguments = dict(config)
    for name, default in own_keywords(own_class).items():
        if not isinstance(config.get(name), list | dict) or name in config.get(LITERALS, ()):
            continue
        if isinstance(default, tuple | dict) and same_as_json(default, config[name]):
            arguments[name] = default
        elif isinstance(default, tuple) and isinstance(config[name], list):
            arguments[name] = tuple(config[name])
    return arguments


def as_stored(config: Config, stored: Config) -> dict[str, Any]:
    """A model's configuration, under the name that format 1 gave that model in `stored`."""
    if stored.get("class") in WRAPPERS:  # it named the wrapper, and not the class inside
        return {**config, "name": stored["name"], "class": stored["class"]}
    # The command that began a run must go on with it, even if the model has since been corrected.
    if stored.get("name") == f"{config.get('name')}-format1":
        return {**config, "name": stored["name"]}
    return dict(config)


def _upgrade_model(config: Config) -> dict[str, Any]:
    """Format 1's Bi-FRN and SoSN are other models than today's of those names."""
    upgraded = dict(config)
    if config.get("name") in ("bifrn", "sosn"):
        upgraded["name"] += "-format1"
    if config.get("embedding") == "none":
        upgraded.setdefault("key_channels", 64)
    return upgraded


def _photo_name(text: str | None, label: Any) -> str | None:
    """The file's name, after its folder's if that is the class's. The path may be from Windows."""
    if not text:
        return None
    path = PureWindowsPath(text)
    in_class_folder = path.parent.name and canonical(path.parent.name) == canonical(str(label))
    return f"{path.parent.name}/{path.name}" if in_class_folder else path.name
