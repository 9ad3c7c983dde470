"""A classifier's model, from each of the ways to name one."""

import copy
import os
from pathlib import Path

import torch
from torch import nn

from toan import runs
from toan.errors import InputError
from toan.models import FewShotModel, as_few_shot, create_model, methods_of
from toan.models.adapter import on_whole_images
from toan.prediction import encoding
from toan.prediction.encoded import directions
from toan.prediction.stored import Stored
from toan.runs import record
from toan.runs.weights import fit

ModelSource = nn.Module | str | os.PathLike[str]
OwnModel = nn.Module | type[nn.Module] | None

DEFAULT = "dinov2"
# What a short name stands for must never change; a better default gets a new name.
SHORT_NAMES = {DEFAULT: ("timm:vit_small_patch14_reg4_dinov2.lvd142m", 224)}

# In a file with no probe of its backbone, a few of its thumbnails are encoded again. A backbone
# that gives none of them this cosine to the stored features is another one.
CHECKED_THUMBNAILS = 4
LEAST_COSINE = 0.5


def is_pretrained(model: object) -> bool:
    """Whether it names a backbone alone. A local run keeps its name, as with `toan-cub`."""
    if not isinstance(model, str):
        return False
    return model.startswith("timm:") or (model in SHORT_NAMES and not is_run(Path(model)))


def is_run(folder: Path) -> bool:
    return any(os.path.exists(folder / name) for name in (runs.CONFIG, runs.WEIGHTS))


def is_default(model: FewShotModel) -> bool:
    return (model.config.get("backbone"), model.image_size) == SHORT_NAMES[DEFAULT]


def open_model(
    model: ModelSource, backend: str = "auto", image_size: int | None = None
) -> FewShotModel:
    """A run's model, `cosine` on a pretrained backbone, or a copy of a model; in eval mode."""
    if isinstance(model, nn.Module):
        return as_few_shot(copy.deepcopy(runs.unwrap(model)), image_size).eval()
    if not isinstance(model, str | os.PathLike):
        raise InputError(
            f"model must be a run folder, {DEFAULT!r}, 'timm:NAME' or a torch.nn.Module, "
            f"got {type(model).__name__}"
        )
    if is_pretrained(model):
        backbone, size = SHORT_NAMES.get(str(model), (model, None))
        size = size if image_size is None else image_size
        return create_model("cosine", backbone=backbone, image_size=size, backend=backend).eval()
    return as_few_shot(runs.load(model, backend=backend), image_size)


def skipping_nothing(model: FewShotModel) -> FewShotModel:
    """`encode` and `compare` would skip a hook on the model, or a `forward` of its own.

    Such a model is called whole instead, and an example's features are its pixels.
    """
    return model if methods_of(model).two_steps else on_whole_images(model)


def stored_model(stored: Stored, path: Path, own: OwnModel, backend: str) -> FewShotModel:
    """The model that encoded a saved classifier's examples. `own` is its code, where not ours."""
    config, weights = stored.config, stored.weights
    record.check_size(config, weights if own is None else None, path)
    if weights is None:
        return _stored_backbone(stored, path, own, backend)
    if own is None or isinstance(own, type):
        module = runs.build(config, path, own, backend)
    else:
        module = copy.deepcopy(runs.unwrap(own))
    size = getattr(module, "image_size", config.get("image_size"))
    model = as_few_shot(module, size).eval()
    if stored.examples.encoded.features.shape[1:] == (3, model.image_size, model.image_size):
        model = skipping_nothing(model)
    record.check(model, stored.record, path, weights=weights)
    module.load_state_dict(fit(module, weights, path))
    _check_shapes(stored, model, path)
    return model


def _stored_backbone(stored: Stored, path: Path, own: OwnModel, backend: str) -> FewShotModel:
    """`cosine` on a pretrained backbone, whose weights timm keeps."""
    backbone = stored.config.get("backbone")
    if stored.config.get("name") != "cosine" or not is_pretrained(backbone):
        raise InputError(
            f"can't build the model of {path}: it has no weights, and no timm backbone"
        )
    if own is not None:
        raise InputError(f"{path} uses {backbone}; load it without a model")
    model = runs.build(stored.config, path, None, backend, pretrained=True).eval()
    _check_shapes(stored, model, path)
    try:
        record.check(model, stored.record, path)
        is_same = "probe" in stored.record or _thumbnails_match(stored, model)
    except record.OtherModel:
        is_same = False
    if not is_same:
        raise InputError(
            f"{path} was made with other weights than {backbone} now has, so its features don't "
            "match them. Put back that version, or make it again from its photos"
        )
    return model


def _check_shapes(stored: Stored, model: FewShotModel, path: Path) -> None:
    features, tokens, _ = stored.examples.encoded
    if features.shape[1:] != model.feature_shape:
        raise InputError(
            f"{path} has features of shape {list(features.shape[1:])}, "
            f"but its model makes {list(model.feature_shape)}"
        )
    if tokens is None:
        return
    blank = torch.zeros(1, 3, model.image_size, model.image_size, dtype=torch.float32)
    made = encoding.encode(model, blank, tokens=stored.weights is None).tokens
    if made is None or (made.shape[1:], made.dtype) != (tokens.shape[1:], tokens.dtype):
        raise InputError(f"{path} has tokens {list(tokens.shape[1:])} that its model doesn't make")


def _thumbnails_match(stored: Stored, model: FewShotModel) -> bool:
    examples = stored.examples
    step = max(1, len(examples.photos) // CHECKED_THUMBNAILS)
    pixels, numbers = [], []
    for number in range(0, len(examples.photos), step)[:CHECKED_THUMBNAILS]:
        if (image := examples.photos[number].thumbnail_pixels(model.image_size)) is not None:
            pixels.append(image)
            numbers.append(number)
    if not pixels:
        return True
    now = directions(encoding.encode(model, torch.stack(pixels)).features)
    then = directions(examples.encoded.features[numbers])
    return bool((now * then).sum(1).max() >= LEAST_COSINE)
