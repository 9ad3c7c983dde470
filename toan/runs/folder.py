"""The run folder: a JSON configuration and safetensors weights. Nothing is unpickled."""

import json
import os
from collections import Counter
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import safetensors
import safetensors.torch
import torch
from torch import Tensor

from toan.data.names import name_some
from toan.data.splits import PARTS, Split
from toan.errors import InputError
from toan.files import replacing, user_path
from toan.models import FewShotModel, module_of
from toan.runs import formats, record
from toan.runs.weights import check_fit, fit, uncompiled

CONFIG = "config.json"
WEIGHTS = "weights.safetensors"
METRICS = "metrics.jsonl"
TRAINED = Path(__file__).parents[1] / "trained"
PACKAGED = {name: TRAINED / name for name in ("bitomm-cub", "toan-cub")}
SEEN_PARTS = ("train", "val")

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


def read_config(run: Path) -> dict[str, Any]:
    """A run's configuration, checked and in today's format."""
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
    formats.check_version(version, formats.RUN_FORMAT, run)
    _check_config(config, path)
    return formats.upgrade_run(config)


def _check_config(config: dict[str, Any], path: Path) -> None:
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
    if type(config["split"].get("seed", 0)) is not int:
        raise InputError(f"{path} is damaged: split.seed is not an integer")
    data, resize = config["data"], config["training"].get("resize")
    for key in ("fingerprints", "marks"):
        if not isinstance(data.get(key, {}), dict):
            raise InputError(f"{path} is damaged: data.{key} is not an object")
    if not all(map(_is_marks, data.get("marks", {}).values())):
        raise InputError(f"{path} is damaged: data.marks doesn't list digests by class")
    if resize is not None and (type(resize) is not int or resize < 1):
        raise InputError(f"{path} is damaged: training.resize is not a positive integer")


def _is_marks(marks: Any) -> bool:
    return isinstance(marks, dict) and all(
        isinstance(digests, list) and all(isinstance(digest, str) for digest in digests)
        for digests in marks.values()
    )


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
    model: FewShotModel,
    weights: Mapping[str, Tensor],
    notes: Mapping[str, Any],
    episode: Sequence[int] | None = None,
) -> None:
    """Write a run's chosen weights, with the record of what `model` computes from them."""
    state = fit(module_of(model), weights, run / WEIGHTS)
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
    stored = formats.upgrade_scalars(target, stored)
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
