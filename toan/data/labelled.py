"""Which image has which label. Folders, Datasets, dicts and lists all come through here."""

import os
import warnings
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from torch import Tensor
from torch.utils.data import DataLoader, Dataset, IterableDataset

from toan.data.catalog import Catalog
from toan.data.class_names import name_labels
from toan.data.datasets import list_dataset
from toan.data.entries import Entry, InMemory, Item, LabelledImage, Photo, label_of, plain_label
from toan.data.folders import visible
from toan.data.formats import SUFFIXES
from toan.data.layouts import open_folder, refuse_crop
from toan.data.listings import PART_NAMES
from toan.data.names import ByName, canonical, name_some
from toan.data.sources import each_image, is_dataset
from toan.errors import InputError
from toan.files import user_path

Data = str | os.PathLike[str] | Dataset[Any] | Sequence[Any] | Mapping[Any, Any]


def labelled_images(
    data: Any, labels: Iterable[Any] | None = None, name: str = "the data"
) -> list[LabelledImage]:
    """Every image with its label, in the data's order. Copies are still there: see `distinct`.

    Args:
        data: a folder in any layout; {label: images}; a Dataset or a list whose rows are
            (image, label) or dicts; or images, if `labels` has one label for each.
        name: what messages call `data`.
    """
    if labels is not None:
        entries, labels = _entries(data, name), [plain_label(label) for label in labels]
        if len(labels) != len(entries):
            raise InputError(f"{name} has {len(entries)} images, but {len(labels)} labels")
        images = list(map(LabelledImage, entries, labels))
    elif isinstance(data, str | os.PathLike):
        images = _of_groups(open_folder(user_path(data)).files, name)
        _warn_of_loose_images(user_path(data), images)
    elif isinstance(data, Mapping):
        groups = {label: _class_entries(label, group, name) for label, group in data.items()}
        images = _of_groups(groups, name)
    else:
        images, _ = _of_rows(data, name)
    if not images:
        raise InputError(f"{name} has no images")
    return images


def open_dataset(path: Data, crop: bool = False, split: object = None) -> Catalog:
    """Group what `labelled_images` takes by class name, for training and testing.

    With `crop`, photos are cut to their bounding boxes. `split` is what `resolve_split` will get:
    a flat folder of images without CSV files of its own takes its labels from that one's.
    """
    if isinstance(path, str | os.PathLike):
        return open_folder(user_path(path), crop, split)
    refuse_crop(crop, "a torch Dataset")
    kind = type(path).__name__
    ids: dict[str, str] = {}
    if isinstance(path, Mapping):
        images = labelled_images(path, name=f"the {kind}")
    else:
        images, ids = _of_rows(path, f"the {kind}")
    names = [_class_name(image) for image in images]
    numbers = {
        n for n, image in zip(names, images, strict=True) if not isinstance(image.label, str)
    }
    words = {canonical(image.label) for image in images if isinstance(image.label, str)}
    if both := sorted(numbers & words):
        raise InputError(
            f"the {kind} has the labels {name_some(both)} both as numbers and as text; "
            "use one type if they are the same classes, and other labels if they are not"
        )
    files = ByName((name, [image.image]) for name, image in zip(names, images, strict=True))
    return Catalog(kind, Path(f"the {kind}"), files, ids=ids, is_folder=False, numbered=not words)


def _of_rows(data: Any, name: str) -> tuple[list[LabelledImage], dict[str, str]]:
    """A Dataset's images under their classes' names, and the name of each number if it has one."""
    _check_has_rows(data, name)
    rows = list_dataset(data)
    if not rows:
        raise InputError(f"{name} has no images")
    names = name_labels(data, [row.label for row in rows])
    images = [LabelledImage(row.image, label) for row, label in zip(rows, names, strict=True)]
    pairs = {
        (str(int(row.label)), canonical(label))
        for row, label in zip(rows, names, strict=True)
        if isinstance(label, str) and not isinstance(row.label, str)
    }
    ids = dict(pairs)
    # The parts of a ConcatDataset may number a class differently, and a name may be a number too.
    is_one_to_one = len(pairs) == len(set(ids.values()))
    if not is_one_to_one or any(label.isdecimal() for label in ids.values()):
        return images, {}
    return images, ids


def _class_name(image: LabelledImage) -> str:
    label = image.label
    if isinstance(label, list) and len(label) == 1:
        label = label[0]
    if isinstance(label, int) or (isinstance(label, float) and label.is_integer()):
        return str(int(label))
    if isinstance(label, str):
        return label
    raise InputError(f"{image.image} has the label {label!r}; expected an integer or a string")


def _entries(images: Any, name: str) -> list[Entry]:
    if is_dataset(images):
        return [Item(images, position) for position in range(len(images))]
    return [
        Photo(image) if isinstance(image, Path) else InMemory(image, f"image {number} of {name}")
        for number, image in enumerate(each_image(images))
    ]


def _class_entries(label: Any, images: Any, name: str) -> list[Entry]:
    """The images under one key of {label: images}."""
    is_part = any(str(label).lower() in names for names in PART_NAMES.values())
    if is_part and is_dataset(images) and _has_several_labels(images):  # such as a DatasetDict
        raise InputError(
            f"{name} maps {label!r} to a Dataset of several classes, but a key is one class's "
            f"label; pass data[{label!r}], or a ConcatDataset of the parts"
        )
    return _entries(images, f"{label!r} in {name}")


def _has_several_labels(dataset: Any) -> bool:
    labels = set()
    for position in range(len(dataset)):
        item = Item(dataset, position)
        row = item.row()
        if isinstance(row, Mapping) or (isinstance(row, tuple | list) and len(row) > 1):
            labels.add(repr(label_of(row, item)))
        if len(labels) > 1:
            return True
    return False


def _of_groups(groups: Mapping[Any, Iterable[Entry]], name: str) -> list[LabelledImage]:
    if empty := [str(label) for label, group in groups.items() if not group]:
        raise InputError(f"{name} has no images of {name_some(empty)}; add some, or remove it")
    return [
        LabelledImage(entry, plain_label(label))
        for label, group in groups.items()
        for entry in group
    ]


def _warn_of_loose_images(folder: Path, images: list[LabelledImage]) -> None:
    used = {image.image.path for image in images}
    paths = [folder / entry.name for entry in visible(folder) if entry.is_file()]
    if loose := [p.name for p in paths if p.suffix.lower() in SUFFIXES and p not in used]:
        warnings.warn(f"left out {name_some(loose)} of {folder}: in no class folder", stacklevel=3)


def _check_has_rows(data: Any, name: str) -> None:
    if isinstance(data, DataLoader):
        raise InputError(f"{name} is a DataLoader; pass its .dataset")
    if hasattr(data, "iloc"):
        raise InputError(f"{name} is a pandas table; pass list(zip(its images, its labels))")
    is_map = hasattr(data, "__len__") and hasattr(data, "__getitem__")
    is_pixels = isinstance(data, Tensor) or (isinstance(data, np.ndarray) and data.ndim > 2)
    if is_pixels or isinstance(data, IterableDataset | bytes) or not is_map:
        raise InputError(
            f"{name} needs labels: expected a folder of class folders, {{label: images}}, or "
            "rows of (image, label) in a list or a Dataset with __len__ and __getitem__, "
            f"got {type(data).__name__}"
        )
