"""Lists a map-style Dataset: each item's label, and whether its pixels are drawn at random."""

import math
import os
import warnings
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace
from typing import Any, NamedTuple

from torch import Tensor

from toan.data.entries import Entry, Item, LabelledImage, Photo, image_of, label_of, pixel_digest
from toan.data.generators import next_numbers, seeded
from toan.data.images import Source, read_image
from toan.data.wrappers import source_of
from toan.errors import InputError
from toan.files import user_path
from toan.runtime.console import progress_bar

COMPARED_SIZE = 96  # items are compared at this side, since the model's is not known yet
PROBES = 16  # items, spread over the Dataset, that are read again to check it
SHARED_SEED = 0


def list_dataset(dataset: Any) -> list[LabelledImage]:
    """Read every item for its label, as the Dataset gives it. No pixels are kept."""
    items = [Item(dataset, position) for position in range(len(dataset))]
    with progress_bar("labelling", len(items), "image", leave=False, delay=1) as progress:
        listed = []
        for item in items:
            listed.append(_list_item(item))
            progress.update()
    labels = [each.label for each in listed]
    probes = items[:: max(math.ceil(len(items) / PROBES), 1)]
    if probes and all(_is_scaled_twice(item.source()) for item in probes):
        raise InputError(
            f"the images of the {type(dataset).__name__} are black, with no value above 1 / 255. "
            "Were they divided by 255 twice? ToTensor already scales to [0, 1]"
        )
    entries: Sequence[Entry]
    if not _is_repeatable(probes):
        warnings.warn(
            f"the {type(dataset).__name__} draws from a random generator of its own, which can't "
            "be seeded from outside, so results will not repeat exactly. To have them repeat, "
            "draw from the global generator of torch, random or numpy.random",
            stacklevel=2,
        )
        entries = [replace(item, random=True, repeatable=False) for item in items]
    elif any(each.has_random_label for each in listed):
        entries = items  # a fresh draw could be of another class, so each item keeps its first
    else:
        entries = _without_doubtful_copies([each.entry for each in listed])
    return list(map(LabelledImage, entries, labels))


class _Listed(NamedTuple):
    entry: Entry
    label: Any
    has_random_label: bool = False


def _list_item(item: Item) -> _Listed:
    with seeded(item.position):
        undisturbed = next_numbers()
    with seeded(item.position):
        row = item.dataset[item.position]
        is_random = next_numbers() != undisturbed
    image, label = image_of(row, item), label_of(row, item)
    if is_random:
        # Under one seed, copies of an image get the same flip or crop.
        row = item.row(SHARED_SEED)
        entry = replace(item, content=_content(image_of(row, item)), random=True)
        return _Listed(entry, label, has_random_label=label_of(row, item) != label)
    if isinstance(image, str | os.PathLike):
        return _Listed(Photo(user_path(image)), label)
    return _Listed(replace(item, content=_content(image)), label)


def _content(image: Source) -> bytes | None:
    try:
        return pixel_digest(read_image(image, COMPARED_SIZE))
    except InputError:  # it is raised again, with the item's name, if the item's class is used
        return None


def _without_doubtful_copies(entries: list[Entry]) -> list[Entry]:
    """A random item keeps its `content` only if all the items that share it have its source.

    An equal draw proves nothing: a crop of two different photos may hit the plain background of
    both, and `torch.rand` makes every image from the seed alone.
    """
    alike = defaultdict(list)
    for entry in entries:
        if isinstance(entry, Item) and entry.content:
            alike[entry.content].append(entry)
    result = list(entries)
    for items in alike.values():
        drawn = [item for item in items if item.random]
        if drawn and len(items) > 1 and not _have_one_source(items):
            for item in drawn:
                result[item.position] = replace(item, content=None)
    return result


def _have_one_source(items: Sequence[Item]) -> bool:
    first, *others = items
    source = source_of(first.dataset, first.position)
    return all(source_of(item.dataset, item.position) == source for item in others)


def _is_scaled_twice(image: Source) -> bool:
    if not (isinstance(image, Tensor) and image.is_floating_point() and image.numel()):
        return False
    return bool(image.min() >= 0 and 0 < image.max() < 1.5 / 255)


def _is_repeatable(items: Sequence[Item]) -> bool:
    """Whether each item gives the same image twice, under one seed."""
    repeatable = True
    for item in items:
        first, second = item.row(), item.row()
        if repr(label_of(first, item)) != repr(label_of(second, item)):
            raise InputError(f"{item} has another label each time that it is read")
        if _content(image_of(first, item)) != _content(image_of(second, item)):
            repeatable = False
    return repeatable
