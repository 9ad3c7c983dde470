"""Labelled photos that are no examples. Only they can tell how a classifier does on new photos."""

import warnings
from collections.abc import Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import torch

from toan.data import LabelledImage, name_some
from toan.errors import InputError
from toan.prediction.confidence import Confidence
from toan.prediction.encoded import concatenated
from toan.prediction.examples import Examples
from toan.prediction.near_copies import group_near_copies
from toan.prediction.photos import class_named, label_key
from toan.prediction.scorer import FEWEST_TESTS


class Calibration(NamedTuple):
    """The photos are kept, so that the fit can follow a change of the examples."""

    photos: Examples  # with the classifier's `classes`, of which some may have no photo
    confidence: Confidence | None = None  # None until it is fitted to the present examples


def under_known_labels(
    images: Sequence[LabelledImage], classes: Sequence[Any]
) -> list[LabelledImage]:
    """Any other label is refused, since a misspelt folder would pass for so many mistakes."""
    named, keys = class_named(classes), set(map(label_key, classes))
    images = [LabelledImage(entry, named(label)) for entry, label in images]
    if others := {label_key(label): label for _, label in images if label_key(label) not in keys}:
        raise InputError(
            f"the classifier has no class {name_some([*others.values()])}; rename those labelled "
            f"photos' folders or leave them out. It has {name_some(classes)}"
        )
    return images


def without_examples(photos: Examples, examples: Examples) -> Examples:
    """As `held_out`, for photos that the user has just given: any loss is named."""
    kept = held_out(photos, examples)
    if not kept.photos:
        raise InputError(
            "every labelled photo is one of the examples, which would tell nothing about new "
            "photos; give other photos of the same classes"
        )
    if copies := len(photos.photos) - len(kept.photos):
        warnings.warn(f"left out {copies} of the labelled photos, being examples too", stacklevel=4)
    return kept


def held_out(photos: Examples, examples: Examples) -> Examples:
    """The photos that have a class of the examples and are no examples, numbered as those are."""
    number_of = {label_key(label): number for number, label in enumerate(examples.classes)}
    numbers = [number_of.get(label_key(label), -1) for label in photos.classes]
    labels = photos.labels.new_tensor(numbers)[photos.labels]
    digests = {photo.digest for photo in examples.photos_with_digests_from(photos)}
    rows = [
        row
        for row, (photo, number) in enumerate(zip(photos.photos, labels.tolist(), strict=True))
        if number >= 0 and photo.digest not in digests
    ]
    return replace(photos, classes=examples.classes, labels=labels).rows(rows)


def count_near_copies(photos: Examples, examples: Examples) -> int:
    """The photos that are nearly the same as an example, and so are labelled too easily."""
    both = concatenated([examples.encoded.without_tokens(), photos.encoded.without_tokens()])
    groups = group_near_copies(both, torch.cat([examples.labels, photos.labels]))
    return int((groups[len(examples.labels) :] < len(examples.labels)).sum())


def after_a_change(calibration: Calibration | None, examples: Examples) -> Calibration | None:
    if calibration is None:
        return None
    photos = held_out(calibration.photos, examples)
    if len(photos.photos) >= FEWEST_TESTS and len(examples.classes) > 1:
        return Calibration(photos)
    warnings.warn(
        "too few calibration photos or classes are left, so the calibration is dropped",
        stacklevel=4,
    )
    return None
