"""A support set once it is encoded: all that a classifier keeps of its examples."""

from __future__ import annotations

import io
import math
import os
import warnings
from collections.abc import Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import torch
from PIL import Image
from torch import Tensor

from toan.data import as_float, distinct, name_some, read_image
from toan.data.entries import pixel_digest
from toan.data.images import Pixels
from toan.errors import InputError
from toan.prediction.encoded import Encoded, concatenated, directions
from toan.prediction.photos import label_key, numbered

THUMBNAIL_SIDE = 112  # about 3 KB as a JPEG


@dataclass(frozen=True, slots=True)
class ExamplePhoto:
    """Where an example came from."""

    path: Path | None  # None for an image in memory. After loading, it is `name`
    name: str | None  # all that a saved classifier holds of the path
    digest: bytes | None  # only copies share it. Format 1 has none
    thumbnail: bytes | None  # a JPEG. A saved classifier has none unless they were asked for

    def pixels(self, size: int, folders: Iterable[Path] = ()) -> Tensor | None:
        """Floats [3, size, size]: the original, or else the thumbnail, or else None.

        The original is sought at its path, and under its name in `folders`. A file counts only if
        it has the example's digest, so `size` must be the model's.
        """
        if self.digest and self.path and self.name:
            for path in (self.path, *(folder / self.name for folder in folders)):
                with suppress(InputError):
                    if os.path.isfile(path):
                        pixels = read_image(path, size)
                        if pixel_digest(pixels) == self.digest:
                            return as_float(pixels)
        return self.thumbnail_pixels(size)

    def thumbnail_pixels(self, size: int) -> Tensor | None:
        """None if there is no thumbnail, or it is damaged."""
        with suppress(OSError, Image.DecompressionBombError, InputError):
            image = Image.open(io.BytesIO(self.thumbnail or b""), formats=["JPEG"])
            if max(image.size) <= THUMBNAIL_SIDE:
                return as_float(read_image(image, size))
        return None


@dataclass(frozen=True)
class Examples:
    classes: tuple[Any, ...]
    labels: Tensor  # [S], each example's place in `classes`
    encoded: Encoded  # on the model's device, as `labels` is
    photos: Sequence[ExamplePhoto]

    def joined(self, other: Examples) -> Examples:
        """With `other`'s examples too. An equal label is the same class."""
        numbers, classes = numbered("the support set", [*self.classes, *other.classes])
        renumbered = self.labels.new_tensor(numbers[len(self.classes) :])[other.labels]
        return Examples(
            tuple(classes),
            torch.cat([self.labels, renumbered]),
            concatenated([self.encoded, other.encoded]),
            [*self.photos_with_digests_from(other), *other.photos],
        )

    def giving_way_to(self, other: Examples) -> Examples | None:
        """Without the photos that `other` has under another label. None if none are left."""
        new_keys = {
            photo.digest: label_key(other.classes[number])
            for photo, number in zip(other.photos, other.labels.tolist(), strict=True)
        }
        keys = [label_key(self.classes[number]) for number in self.labels.tolist()]
        photos = enumerate(self.photos_with_digests_from(other))
        kept = [row for row, photo in photos if new_keys.get(photo.digest, keys[row]) == keys[row]]
        left = {*(keys[row] for row in kept), *new_keys.values()}
        if emptied := [label for label in self.classes if label_key(label) not in left]:
            warnings.warn(f"removed {name_some(emptied)}, which has no example left", stacklevel=3)
        return self._only(kept) if kept else None

    def in_fixed_order(self) -> Examples:
        """By class, and within a class by digest, so that the order of arrival leaves no trace."""
        numbers = self.labels.tolist()
        keys = [(n, photo.digest or b"") for n, photo in zip(numbers, self.photos, strict=True)]
        return self.rows(sorted(range(len(keys)), key=keys.__getitem__))

    def by_label(self) -> Tensor:
        """The examples' numbers [S], by their labels and not by the order of `classes`."""

        def key(number: int) -> tuple[float, str]:
            label = self.classes[number]
            return label if isinstance(label, int | float) else math.inf, str(label)

        ranks = torch.tensor(sorted(range(len(self.classes)), key=key)).argsort()
        return ranks[self.labels.cpu()].argsort(stable=True)

    def rows(self, rows: list[int]) -> Examples:
        """These examples, with all of `classes`."""
        photos = [self.photos[row] for row in rows]
        return Examples(self.classes, self.labels[rows], self.encoded.rows(rows), photos)

    def without_copies(self, names: Sequence[object]) -> Examples:
        """Each photo counts once. `names` has the words for each example in the warning."""
        keys = [label_key(label) for label in self.classes]
        labels = [keys[number] for number in self.labels.tolist()]
        digests = [photo.digest or number for number, photo in enumerate(self.photos)]
        kept = distinct(labels, digests, names)
        return self if len(kept) == len(digests) else self._only(kept)

    def without_classes(self, labels: Sequence[Any]) -> Examples:
        number_of = {label_key(label): number for number, label in enumerate(self.classes)}
        if absent := [label for label in labels if label_key(label) not in number_of]:
            raise InputError(
                f"there is no class {name_some(absent)} to remove; "
                f"there are {name_some(self.classes)}"
            )
        gone = {number_of[label_key(label)] for label in labels}
        if len(gone) == len(self.classes):
            raise InputError("a classifier needs a class; add another before removing the last")
        return self._only(i for i, number in enumerate(self.labels.tolist()) if number not in gone)

    def nearest(self, features: Tensor, number: int) -> int:
        """The example of a class that is most like the features [1, ...] of a query."""
        members = (self.labels == number).nonzero()[:, 0]
        cosines = (directions(self.encoded.features[members]) * directions(features)).sum(1)
        return int(members[int(cosines.argmax())])

    def _only(self, kept: Iterable[int]) -> Examples:
        """These examples, and the classes that have any of them."""
        some = self.rows(list(kept))
        present, labels = some.labels.unique(return_inverse=True)
        classes = tuple(self.classes[number] for number in present.tolist())
        return replace(some, classes=classes, labels=labels)

    def photos_with_digests_from(self, other: Examples) -> list[ExamplePhoto]:
        """An example of format 1 has no digest, so its copies are known by their features."""
        photos = list(self.photos)
        unknown = [number for number, photo in enumerate(photos) if photo.digest is None]
        added = directions(other.encoded.features)
        for number in unknown:
            features = self.encoded.features[number : number + 1]
            twin = int((added * directions(features)).sum(1).argmax())
            if (features - other.encoded.features[twin]).norm() <= 1e-4 * features.norm():
                photos[number] = replace(photos[number], digest=other.photos[twin].digest)
        return photos


def relative_name(path: Path | None, label: Any, folder: Path | None = None) -> str | None:
    """A path within the examples' folder. It must say nothing of the folders above that."""
    if path is None:
        return None
    if folder is not None and path.is_relative_to(folder):
        return path.relative_to(folder).as_posix()
    in_class_folder = label_key(path.parent.name) == label_key(str(label))
    return f"{path.parent.name}/{path.name}" if in_class_folder and path.parent.name else path.name


def as_bytes(image: Tensor) -> Pixels:
    """Floats [3, H, W] in [0, 1] -> uint8 [H, W, 3]."""
    return (image * 255).round().byte().movedim(0, -1).contiguous().numpy()


def thumbnail(pixels: Pixels) -> bytes:
    image = Image.fromarray(pixels)
    image.thumbnail((THUMBNAIL_SIDE, THUMBNAIL_SIDE))
    image.save(jpeg := io.BytesIO(), "JPEG", quality=80)
    return jpeg.getvalue()
