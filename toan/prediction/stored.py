"""The saved classifier: one safetensors file. Nothing is unpickled.

Every release opens the files of all earlier ones. So keys and tensors may be added, and readers
ignore those that they don't know, but a change of meaning needs a new FORMAT and code here that
still reads the old one. Only examples are stored: all that is fitted to them is fitted on loading.
docs/prediction.md lists the contents.
"""

import json
from itertools import pairwise
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor

from toan import runs
from toan.errors import InputError
from toan.models import from_format_1
from toan.prediction.examples import Examples

FORMAT = 2
WEIGHTS = "model."  # the start of their names


class Stored(NamedTuple):
    config: dict[str, Any]  # `create_model`'s arguments
    weights: dict[str, Tensor] | None  # None for a pretrained backbone alone, which timm keeps
    examples: Examples


def write(path: Path, stored: Stored) -> None:
    config, weights, examples = stored
    for label in examples.classes:
        if not _survives_json(label):
            raise InputError(
                f"the label {label!r} can't be saved: labels are stored as JSON, so use text, "
                "numbers, or lists and dicts of them"
            )
    tensors = {
        "features": examples.features,
        "labels": examples.labels,
        "thumbnails": torch.frombuffer(bytearray().join(examples.thumbnails), dtype=torch.uint8),
        "thumbnail_ends": torch.tensor([*map(len, examples.thumbnails)]).cumsum(0),
        **{WEIGHTS + name: tensor for name, tensor in (weights or {}).items()},
    }
    notes = {
        "classifier": FORMAT,
        "model": config,
        "pretrained": weights is None,
        "classes": examples.classes,
        "paths": [path and str(path) for path in examples.paths],
    }
    runs.write_tensors(path, tensors, notes)


def read(path: Path) -> Stored:
    if not path.is_file():
        raise InputError(f"{path} is not a saved classifier: there is no such file")
    try:
        tensors, notes = runs.read_tensors(path)
    except InputError as error:
        raise InputError(f"{path} is not a saved classifier, or is damaged") from error
    version = notes.get("classifier") if isinstance(notes, dict) else None
    if type(version) is not int or version < 1:
        raise InputError(f"{path} is not a saved classifier: it has no format version")
    if version > FORMAT:
        raise InputError(
            f"{path} has format {version}, and this release reads up to {FORMAT}: upgrade toan"
        )
    try:
        return _unpack(tensors, notes)
    except KeyError as error:
        raise InputError(f"{path} is damaged: it lacks {error}") from None
    except (TypeError, ValueError) as error:
        raise InputError(f"{path} is damaged: {error}") from None


def _unpack(tensors: dict[str, Tensor], notes: dict[str, Any]) -> Stored:
    jpegs, ends = tensors["thumbnails"].numpy().tobytes(), tensors["thumbnail_ends"].tolist()
    examples = Examples(
        tuple(notes["classes"]),
        tensors["labels"].to(torch.int64, copy=True),
        tensors["features"],
        [path and Path(path) for path in notes["paths"]],
        [jpegs[start:end] for start, end in pairwise([0, *ends])],
    )
    if examples.labels.unique().tolist() != list(range(len(examples.classes) or 1)):
        raise ValueError("its labels don't match its classes")
    if {examples.labels.shape, examples.features.shape[:1], (len(ends),)} != {
        (len(examples.paths),)
    }:
        raise ValueError("its labels, features, paths and thumbnails differ in number")
    if not examples.features.isfinite().all():
        raise ValueError("its features are not all finite")
    weights = {k.removeprefix(WEIGHTS): v for k, v in tensors.items() if k.startswith(WEIGHTS)}
    config = from_format_1(notes["model"]) if notes["classifier"] == 1 else dict(notes["model"])
    return Stored(config, None if notes["pretrained"] else weights, examples)


def _survives_json(label: Any) -> bool:
    try:
        return bool(json.loads(json.dumps(label)) == label)
    except (TypeError, ValueError):
        return False
