"""Follows an item through PyTorch's Subset, ConcatDataset and StackDataset to its own Dataset."""

import bisect
import hashlib
import sys
from pathlib import Path
from typing import Any

from torch.utils.data import ConcatDataset, StackDataset, Subset

from toan.data.entries import LABEL_KEYS

Wrapper = Subset | ConcatDataset | StackDataset
PLAIN_READERS = (Subset.__getitem__, ConcatDataset.__getitem__, StackDataset.__getitem__)


def unwrap(dataset: Any, position: int) -> tuple[list[Any], int]:
    """The Datasets that an item comes through, outermost first, and its place in the last."""
    layers = [dataset]
    while isinstance(dataset, Wrapper):
        if isinstance(dataset, Subset):
            dataset, position = dataset.dataset, int(dataset.indices[position])
        elif isinstance(dataset, ConcatDataset):
            part = bisect.bisect_right(dataset.cumulative_sizes, position)
            start = dataset.cumulative_sizes[part - 1] if part else 0
            dataset, position = dataset.datasets[part], position - start
        else:  # a StackDataset's row has one item of each Dataset, so one of them holds the labels
            columns: Any = dataset.datasets
            keys = (
                [key for key in LABEL_KEYS if key in columns] if isinstance(columns, dict) else [1]
            )
            if not keys or len(columns) < 2:
                break
            dataset = columns[keys[0]]
        position %= len(dataset)  # a Subset may count from the end
        layers.append(dataset)
    return layers, position


def are_plain(wrappers: list[Any]) -> bool:
    """False if one is a subclass with its own `__getitem__`, which may change what it passes on."""
    return all(type(wrapper).__getitem__ in PLAIN_READERS for wrapper in wrappers)


def file_of(dataset: Any, position: int) -> Path | None:
    """The file that an item is made from, if it is an item of torchvision's ImageFolder."""
    (*wrappers, innermost), position = unwrap(dataset, position)
    folders = sys.modules.get("torchvision.datasets.folder")  # whoever has an ImageFolder has it
    is_folder = folders and type(innermost).__getitem__ is folders.DatasetFolder.__getitem__
    if is_folder and are_plain(wrappers):
        return Path(innermost.samples[position][0])
    return None


def source_of(dataset: Any, position: int) -> object:
    """A value that is equal for two items only if they are known to be made from one image."""
    if file := file_of(dataset, position):
        return hashlib.sha256(file.read_bytes()).digest()
    (*wrappers, innermost), inner_position = unwrap(dataset, position)
    # Through a StackDataset, `unwrap` follows the label and not the image.
    if are_plain(wrappers) and not any(isinstance(each, StackDataset) for each in wrappers):
        return id(innermost), inner_position
    return id(dataset), position
