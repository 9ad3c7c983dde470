"""A classifier's model, from each of the ways to name one."""

import copy
import os
from pathlib import Path

import torch
from torch import nn

from toan import runs
from toan.errors import InputError
from toan.evaluation.accuracy import has_two_steps
from toan.models import Foreign, Model, as_few_shot, create_model
from toan.models.encoders import CUSTOM
from toan.prediction import encoding
from toan.prediction.encoded import directions
from toan.prediction.stored import Stored
from toan.runs import record
from toan.runs.weights import fit

ModelSource = nn.Module | str | os.PathLike[str]

DEFAULT = "dinov2"
# What a short name stands for must never change; a better default gets a new name.
SHORT_NAMES = {DEFAULT: ("timm:vit_small_patch14_reg4_dinov2.lvd142m", 224)}

# Format 1 has no digest of its backbone, so a few of its thumbnails are encoded again. A backbone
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


def is_default(model: Model) -> bool:
    return (model.config.get("backbone"), model.image_size) == SHORT_NAMES[DEFAULT]


def open_model(model: ModelSource, backend: str = "auto", image_size: int | None = None) -> Model:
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


def skipping_nothing(model: Model) -> Model:
    """`encode` and `compare` would skip a hook on the model, or a `forward` of its own.

    Such a model is called whole instead, and an example's features are its pixels.
    """
    if has_two_steps(model):
        return model
    whole = model if isinstance(model, Foreign) else Foreign(model, model.image_size)
    whole.two_steps, whole.feature_shape = False, (3, model.image_size, model.image_size)
    return whole


def stored_model(stored: Stored, path: Path, own: nn.Module | None, backend: str) -> Model:
    """The model that encoded a saved classifier's examples. `own` is its code, where not ours."""
    config, weights = stored.config, stored.weights
    record.check_size(config, None, path)
    if own is None:
        model = _build(stored, path, backend)
    elif weights is None:
        raise InputError(f"{path} uses {config.get('backbone')}; load it without a model")
    else:
        model = open_model(own, image_size=config.get("image_size"))
        if stored.record is not None:  # format 1 always holds what `encode` gave
            model = skipping_nothing(model)
        record.check(model, {"model": config}, path)  # names another class before its weights
    if weights is not None:
        module = record.bare(model)
        module.load_state_dict(fit(module, weights, path))
    _check_shapes(stored, model, path)
    record.check(model, stored.record, path)
    if stored.record is None and weights is None:
        _check_thumbnails(stored, model, path)
    return model


def _build(stored: Stored, path: Path, backend: str) -> Model:
    config, weights = stored.config, stored.weights
    if CUSTOM in (config.get("name"), config.get("backbone")):
        raise InputError(
            f"{path} holds the weights of your own module, but not its code: "
            "pass a model like it, as in toan.Classifier.load(path, model=my_model)"
        )
    if weights is None and not (
        config.get("name") == "cosine" and is_pretrained(config.get("backbone"))
    ):
        raise InputError(
            f"can't build the model of {path}: it has no weights, and no timm backbone"
        )
    record.check_size(config, weights, path)
    try:
        return create_model(**config, backend=backend, pretrained=weights is None).eval()
    except (InputError, TypeError) as error:
        raise InputError(f"can't build the model of {path}: {error}") from None


def _check_shapes(stored: Stored, model: Model, path: Path) -> None:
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


def _check_thumbnails(stored: Stored, model: Model, path: Path) -> None:
    examples = stored.examples
    step = max(1, len(examples.photos) // CHECKED_THUMBNAILS)
    pixels, numbers = [], []
    for number in range(0, len(examples.photos), step)[:CHECKED_THUMBNAILS]:
        if (image := examples.photos[number].thumbnail_pixels(model.image_size)) is not None:
            pixels.append(image)
            numbers.append(number)
    if not pixels:
        return
    now = directions(encoding.encode(model, torch.stack(pixels)).features)
    then = directions(examples.encoded.features[numbers])
    if (now * then).sum(1).max() < LEAST_COSINE:
        raise InputError(
            f"{path} was made with other weights than {stored.config['backbone']} now has, so its "
            "features don't match them. Put back that version, or make it again from its photos"
        )
