"""An image that has not been decoded yet: a file, an item of a Dataset, or one in memory."""

import hashlib
import os
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

from toan.data.generators import seeded
from toan.data.images import Box, Pixels, Source, read_image
from toan.errors import InputError

DIGEST_BYTES = 16
# The keys of a row that is a dict, as Hugging Face's data sets and their tutorials name them.
IMAGE_KEYS = ("image", "img", "pixel_values")
LABEL_KEYS = ("label", "labels", "target")


def pixel_digest(pixels: Pixels) -> bytes:
    return hashlib.sha256(pixels.tobytes()).digest()[:DIGEST_BYTES]


@dataclass(frozen=True, slots=True)
class Photo:
    """A file, and the box to cut from it."""

    path: Path
    box: Box | None = None

    def source(self) -> Source:
        return self.path

    def read(self, size: int) -> Pixels:
        return read_image(self.path, size, self.box)

    def digest(self, pixels: Pixels) -> bytes:
        """A value that only copies share, given the pixels that `read` returned."""
        return pixel_digest(pixels)

    def __str__(self) -> str:
        return str(self.path)


@dataclass(frozen=True, slots=True, eq=False)
class InMemory:
    """A PIL image, a tensor or an array."""

    image: Source
    name: str
    path = None

    def source(self) -> Source:
        return self.image

    def read(self, size: int) -> Pixels:
        return _read(self.image, size, self)

    def digest(self, pixels: Pixels) -> bytes:
        return pixel_digest(pixels)

    def __str__(self) -> str:
        return self.name


@dataclass(frozen=True, slots=True, eq=False)
class Item:
    """An item of a map-style Dataset. It is read under a seed, so a random transform repeats."""

    dataset: Any
    position: int
    content: bytes | None = None  # a digest that its copies share, whatever their transforms draw
    random: bool = False  # whether its pixels are drawn at random
    repeatable: bool = True  # False if they come from a generator that can't be seeded
    path = None

    def row(self, seed: int | None = None) -> Any:
        """What the Dataset returns. Without a seed, each item has a fixed draw of its own."""
        with seeded(self.position if seed is None else seed):
            return self.dataset[self.position]

    def source(self, seed: int | None = None) -> Source:
        return image_of(self.row(seed), self)

    def read(self, size: int, seed: int | None = None) -> Pixels:
        return _read(self.source(seed), size, self)

    def digest(self, pixels: Pixels) -> bytes:
        if not self.random:
            return pixel_digest(pixels)
        # With the position, since another photo may give the same pixels in one draw.
        own = hashlib.sha256(f"{self.position}:".encode() + pixels.tobytes())
        return self.content or own.digest()[:DIGEST_BYTES]

    def __str__(self) -> str:
        return f"item {self.position} of the {type(self.dataset).__name__}"


Entry = Photo | InMemory | Item


class LabelledImage(NamedTuple):
    image: Entry
    label: Any


def image_of(row: Any, name: object) -> Any:
    """The image of a Dataset's row, which is a pair, a dict, or the image itself."""
    if isinstance(row, Mapping):
        return row[_only_key(row, IMAGE_KEYS, "image", name)]
    return row[0] if isinstance(row, tuple | list) and row else row


def label_of(row: Any, name: object) -> Any:
    """The label of a Dataset's row, as a Python value."""
    if isinstance(row, Mapping):
        label = row[_only_key(row, LABEL_KEYS, "label", name)]
    elif isinstance(row, tuple | list) and len(row) >= 2:
        label = row[1]
    else:
        kind = "path" if isinstance(row, str | os.PathLike) else type(row).__name__
        raise InputError(
            f"{name} is a {kind}; expected (image, label), or labels beside the images"
        )
    if getattr(label, "shape", None) == (1,):  # as in MedMNIST
        label = label[0]
    return plain_label(label)


def plain_label(label: Any) -> Any:
    """NumPy's and PyTorch's values as Python's."""
    return label.tolist() if hasattr(label, "tolist") else label


def _only_key(row: Mapping[Any, Any], keys: tuple[str, ...], role: str, name: object) -> str:
    found = [key for key in keys if key in row]
    if len(found) != 1:
        raise InputError(
            f"{name} has the keys {list(row)}, and its {role} must be under exactly one of "
            f"{list(keys)}; rename a column, or pass [(row[IMAGE], row[LABEL]) for row in data]"
        )
    return found[0]


def _read(image: Source, size: int, name: object) -> Pixels:
    try:
        return read_image(image, size)
    except InputError as error:
        raise InputError(f"{name}: {error}") from error
