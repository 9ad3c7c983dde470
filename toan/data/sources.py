"""Images without labels, in the forms that users hold them."""

import os
from collections.abc import Iterable, Iterator, Mapping, Sized
from pathlib import Path
from typing import Any, TypeGuard

import numpy as np
from PIL import Image
from torch import Tensor
from torch.utils.data import Dataset, IterableDataset

from toan.data.entries import Item, image_of
from toan.data.folders import OnError, list_images
from toan.data.images import Source
from toan.errors import InputError
from toan.files import user_path

Sources = Source | Iterable["Sources"] | Dataset[Any]


class DatasetImages:
    """The images of a Dataset, whose items may also have labels. Each is read when it is used."""

    def __init__(self, dataset: Any) -> None:
        self.dataset = dataset

    def __len__(self) -> int:
        return len(self.dataset)

    def __iter__(self) -> Iterator[Source]:
        for position in range(len(self)):
            row = self.dataset[position]
            yield from each_image(image_of(row, Item(self.dataset, position)))


def is_dataset(data: object) -> bool:
    """Whether it is a map-style Dataset: PyTorch's, or Hugging Face's, which is no subclass."""
    if isinstance(data, IterableDataset | Mapping) or not isinstance(data, Sized):
        return False
    return isinstance(data, Dataset) or isinstance(getattr(data, "features", None), Mapping)


def each_image(images: Sources, on_error: OnError = None) -> Iterator[Source]:
    """One image at a time. A folder stands for the images under it, a 4-D array for its rows.

    With `on_error`, a folder that can't be listed is reported to it and left out.
    """
    if isinstance(images, str | os.PathLike):
        yield from _images_at(images, on_error)
    elif _is_one_image(images):
        yield images
    elif is_dataset(images):
        yield from DatasetImages(images)
    elif isinstance(images, Iterable) and not isinstance(images, bytes | Mapping):
        for item in images:
            yield from each_image(item, on_error)
    else:
        raise InputError(
            "an image must be a path, a PIL image, a tensor or an array, "
            f"got {type(images).__name__}"
        )


def _is_one_image(images: object) -> TypeGuard[Source]:
    if isinstance(images, np.ndarray):  # it may also hold paths
        return images.ndim in (2, 3) and images.dtype.kind in "biuf"
    return isinstance(images, Image.Image) or (isinstance(images, Tensor) and images.ndim != 4)


def _images_at(path: str | os.PathLike[str], on_error: OnError) -> list[Path]:
    path = user_path(path)
    try:
        found = list_images(path, on_error) if os.path.isdir(path) else [path]
        if not found:
            raise InputError(f"the folder {path} holds no images")
    except InputError as error:
        if on_error is None:
            raise
        on_error(error)
        return []
    return found
