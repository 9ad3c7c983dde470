"""The saved classifier: one safetensors file. Nothing is unpickled.

All that is fitted to the examples alone is fitted on loading. `toan.runs.formats` upgrades older
files. The tensors have a row for each example:

    features, labels    its encoding, and its place in the classes
    tokens              of a pretrained backbone. Release 0.2.0 left them out unless they voted
    layouts             bits of coarse light and dark, by which near copies are known
    thumbnails          JPEGs, end to end, with their `thumbnail_ends`; only if they were asked for

Beside them stand `calibration.*`, the features, labels and tokens of the calibration's photos, and
`model.*`, a trained model's weights. The rest is JSON, in the metadata.
"""

import json
import math
from dataclasses import asdict
from itertools import pairwise
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from toan import runs
from toan.data.entries import DIGEST_BYTES
from toan.errors import InputError
from toan.models.options import LITERALS
from toan.prediction.confidence import Confidence
from toan.prediction.encoded import Encoded
from toan.prediction.examples import ExamplePhoto, Examples
from toan.prediction.held_out import Calibration
from toan.prediction.near_copies import LAYOUT_BITS, LAYOUT_SIDE, layouts_of
from toan.runs import formats

WEIGHTS = "model."  # the start of their names
CALIBRATION = "calibration."


class Stored(NamedTuple):
    config: dict[str, Any]  # `create_model`'s arguments
    weights: dict[str, Tensor] | None  # None for a pretrained backbone alone, which timm keeps
    record: dict[str, Any]  # from `toan.runs.record.take`
    examples: Examples
    half: bool  # whether photos may be encoded in half precision
    spread: float | None  # of `encoding.spread`, if the examples were too few to do without it
    calibration: Calibration | None = None  # a fitted one, to spare scoring its photos on loading


def write(path: Path, stored: Stored, thumbnails: bool) -> None:
    examples, photos = stored.examples, stored.examples.photos
    for label in examples.classes:
        if not _survives_json(label):
            raise InputError(
                f"the label {label!r} can't be saved: labels are stored as JSON, so use text, "
                "numbers, or lists and dicts of them"
            )
    tensors = {"features": examples.encoded.features, "labels": examples.labels}
    tensors |= {WEIGHTS + name: tensor for name, tensor in (stored.weights or {}).items()}
    if examples.encoded.tokens is not None:
        tensors["tokens"] = examples.encoded.tokens
    if examples.encoded.layouts is not None:
        tensors["layouts"] = examples.encoded.layouts
    if thumbnails:
        jpegs = [photo.thumbnail or b"" for photo in photos]
        tensors["thumbnails"] = torch.tensor(np.frombuffer(b"".join(jpegs), np.uint8))
        tensors["thumbnail_ends"] = torch.tensor([len(jpeg) for jpeg in jpegs]).cumsum(0)
    config = _without_paths(stored.config)
    notes = {
        "classifier": formats.CLASSIFIER_FORMAT,
        "model": config,
        "pretrained": stored.weights is None,
        "record": stored.record | {"model": config},
        "classes": examples.classes,
        "names": [photo.name for photo in photos],
        "digests": _hex_digests(examples),
        "half": stored.half,
        "spread": stored.spread,
    }
    if stored.calibration is not None:
        labelled, confidence = stored.calibration
        assert confidence is not None
        features, tokens, _ = labelled.encoded
        parts = {"features": features, "labels": labelled.labels, "tokens": tokens}
        tensors |= {CALIBRATION + name: part for name, part in parts.items() if part is not None}
        notes["calibration"] = {"digests": _hex_digests(labelled), "fit": asdict(confidence)}
    runs.write_tensors(path, tensors, notes)


def _hex_digests(examples: Examples) -> list[str | None]:
    return [photo.digest.hex() if photo.digest else None for photo in examples.photos]


def _without_paths(config: dict[str, Any]) -> dict[str, Any]:
    """A constructor's argument may name a folder of the owner's, and this file is for sharing."""

    def has_separator(value: Any) -> bool:
        if isinstance(value, dict):
            return has_separator([*value, *value.values()])
        if isinstance(value, list):
            return any(map(has_separator, value))
        return isinstance(value, str) and ("/" in value or "\\" in value)

    kept = {k: v for k, v in config.items() if k == "backbone" or not has_separator(v)}
    if literals := {k: v for k, v in config.get(LITERALS, {}).items() if k in kept}:
        kept[LITERALS] = literals
    return kept


def read(path: Path) -> Stored:
    if not path.is_file():
        raise InputError(f"{path} is not a saved classifier: there is no such file")
    try:
        tensors, notes = runs.read_tensors(path)
    except InputError as error:
        raise InputError(f"{path} is not a saved classifier, or is damaged") from error
    version = notes.get("classifier")
    if type(version) is not int or version < 1:
        raise InputError(f"{path} is not a saved classifier: it has no format version")
    formats.check_version(version, formats.CLASSIFIER_FORMAT, path)
    try:
        return _unpack(tensors, formats.upgrade_classifier(notes, tensors["labels"]))
    except KeyError as error:
        raise InputError(f"{path} is damaged: it lacks {error}") from None
    except (AttributeError, TypeError, ValueError) as error:
        raise InputError(f"{path} is damaged: {error}") from None


def _unpack(tensors: dict[str, Tensor], notes: dict[str, Any]) -> Stored:
    names, digests, spread = notes["names"], notes["digests"], notes["spread"]
    jpegs = _thumbnails(tensors) if "thumbnails" in tensors else [None] * len(names)
    if not notes["classes"] or tensors["labels"].unique().tolist() != list(
        range(len(notes["classes"]))
    ):
        raise ValueError("its labels don't match its classes")
    _check_rows(tensors, names, digests, jpegs)
    if spread is not None and not 0 < spread < math.inf:
        raise ValueError(f"its spread is {spread}")
    for name in filter(None, names):
        if Path(name).anchor or ".." in Path(name).parts:
            raise ValueError(f"the name {name!r} leads out of the examples' folder")
    paths = notes.get("paths", names)  # where the photos are sought
    photos = [
        ExamplePhoto(Path(path) if path else None, name, _digest(digest), jpeg)
        for path, name, digest, jpeg in zip(paths, names, digests, jpegs, strict=True)
    ]
    if "layouts" not in tensors:
        pictures = [photo.thumbnail_pixels(4 * LAYOUT_SIDE) for photo in photos]
        readable = [picture for picture in pictures if picture is not None]
        if len(readable) == len(photos):
            tensors = tensors | {"layouts": layouts_of(torch.stack(readable))}
    examples, weights = _examples(tensors, notes, photos), _weights(tensors, notes)
    calibration = _calibration(tensors, notes)
    record, half = dict(notes["record"]), bool(notes["half"])
    return Stored(dict(notes["model"]), weights, record, examples, half, spread, calibration)


def _calibration(tensors: dict[str, Tensor], notes: dict[str, Any]) -> Calibration | None:
    if "calibration" not in notes:
        return None
    own = {k.removeprefix(CALIBRATION): v for k, v in tensors.items() if k.startswith(CALIBRATION)}
    digests, fit = notes["calibration"]["digests"], notes["calibration"]["fit"]
    _check_rows(own, digests)
    if not digests or not set(own["labels"].tolist()) <= set(range(len(notes["classes"]))):
        raise ValueError("its calibration's labels don't match its classes")
    for name in {"features", "tokens"} & tensors.keys():
        if (own[name].shape[1:], own[name].dtype) != (tensors[name].shape[1:], tensors[name].dtype):
            raise ValueError(f"its calibration's {name} are unlike its examples'")
    confidence = Confidence(fit["sharpness"], fit["threshold"], fit["slope"], fit["least_margin"])
    is_finite = all(map(math.isfinite, asdict(confidence).values()))
    if not (is_finite and confidence.sharpness > 0 and confidence.slope > 0):
        raise ValueError(f"its calibration is {fit}")
    photos = [ExamplePhoto(None, None, _digest(digest), None) for digest in digests]
    return Calibration(_examples(own, notes, photos), confidence)


def _check_rows(tensors: dict[str, Tensor], *lists: list[Any]) -> None:
    labels, features, tokens = tensors["labels"], tensors["features"], tensors.get("tokens")
    counts = {labels.shape, features.shape[:1], *((len(values),) for values in lists)}
    if len(counts) > 1 or (tokens is not None and tokens.shape[:1] != labels.shape):
        raise ValueError("its labels, features and photos differ in number")
    layouts = tensors.get("layouts")
    if layouts is not None and layouts.shape != (len(labels), LAYOUT_BITS):
        raise ValueError(f"its layouts are {list(layouts.shape)}")
    if not features.isfinite().all() or (tokens is not None and not tokens.isfinite().all()):
        raise ValueError("its features are not all finite")


def _examples(
    tensors: dict[str, Tensor], notes: dict[str, Any], photos: list[ExamplePhoto]
) -> Examples:
    labels = tensors["labels"].to(torch.int64, copy=True)
    encoded = Encoded(tensors["features"], tensors.get("tokens"), tensors.get("layouts"))
    return Examples(tuple(notes["classes"]), labels, encoded, photos)


def _weights(tensors: dict[str, Tensor], notes: dict[str, Any]) -> dict[str, Tensor] | None:
    if notes["pretrained"]:
        return None
    return {k.removeprefix(WEIGHTS): v for k, v in tensors.items() if k.startswith(WEIGHTS)}


def _thumbnails(tensors: dict[str, Tensor]) -> list[bytes | None]:
    jpegs, ends = tensors["thumbnails"].numpy().tobytes(), tensors["thumbnail_ends"].tolist()
    return [jpegs[start:end] or None for start, end in pairwise([0, *ends])]


def _digest(text: str | None) -> bytes | None:
    if text is None:
        return None
    if len(digest := bytes.fromhex(text)) != DIGEST_BYTES:
        raise ValueError(f"{text!r} is no digest of a photo")
    return digest


def _survives_json(label: Any) -> bool:
    try:
        return bool(json.loads(json.dumps(label)) == label)
    except (TypeError, ValueError):
        return False
