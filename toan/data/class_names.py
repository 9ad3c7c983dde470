"""The names that a Dataset gives its integer labels, through any of PyTorch's wrappers.

A name is used only where it is certain. Otherwise the label stays the number that it is.
"""

import warnings
from collections.abc import Iterable, Iterator, Mapping, Sequence
from itertools import chain
from typing import Any

from toan.data.entries import LABEL_KEYS, Item, label_of, plain_label
from toan.data.names import canonical, name_some
from toan.data.wrappers import are_plain, unwrap
from toan.errors import InputError


def name_labels(dataset: Any, labels: Sequence[Any]) -> list[Any]:
    """`labels` has the label of each item. Returns them with names in the place of numbers."""
    # The parts of a ConcatDataset number their classes apart, so each is named by itself.
    parts: dict[tuple[int, ...], tuple[list[Any], dict[int, int]]] = {}
    part_of = {}
    for position, label in enumerate(labels):
        if _is_number(label):
            layers, inner_position = unwrap(dataset, position)
            part_of[position] = key = tuple(map(id, layers))
            _, examples = parts.setdefault(key, (layers, {}))
            examples.setdefault(int(label), inner_position)
    names = {key: _names(layers, examples) for key, (layers, examples) in parts.items()}

    named = {number for key in parts if names[key] for number in parts[key][1]}
    unnamed = {number for key in parts if not names[key] for number in parts[key][1]}
    if both := sorted(named & unnamed):
        raise InputError(
            f"one part of the {type(dataset).__name__} names the labels {name_some(both)} and "
            "another does not, so they may or may not be the same classes; give each part a "
            "class_to_idx, or strings as labels"
        )
    result = list(labels)
    for position, key in part_of.items():
        result[position] = names[key].get(int(labels[position]), labels[position])
    return result


def _is_number(label: Any) -> bool:
    return isinstance(label, int) or (isinstance(label, float) and label.is_integer())


def _names(layers: list[Any], examples: Mapping[int, int]) -> dict[int, str]:
    """`examples` maps each label in use to the place of one such item in the innermost Dataset."""
    if any(getattr(layer, "target_transform", None) is not None for layer in layers):
        return {}  # the names are those of the labels before that transform
    # A subclass of a wrapper may give its items other labels.
    is_subclassed = not are_plain(layers[:-1])
    if is_subclassed and any(_label_at(layers[-1], at) != label for label, at in examples.items()):
        return _stated_names(layers[0], examples)
    for layer in reversed(layers):
        if names := _stated_names(layer, examples):
            return names
    return {}


def _stated_names(dataset: Any, used: Iterable[int]) -> dict[int, str]:
    """From Hugging Face's `features`, or torchvision's `class_to_idx` and `classes`."""
    kind = type(dataset).__name__
    if names := _feature_names(dataset):
        if -1 in used:
            raise InputError(f"the {kind} has rows with the label -1, which means that it has none")
        return _if_distinct(names)

    classes = getattr(dataset, "classes", None)
    classes = list(plain_label(classes)) if isinstance(classes, Iterable) else []
    indices = getattr(dataset, "class_to_idx", None)
    # Where `classes` has been replaced, as by readable names, class_to_idx is out of date.
    if (
        isinstance(indices, Mapping)
        and indices
        and set(map(str, classes)) <= set(map(str, indices))
    ):
        names = {plain_label(index): str(name) for name, index in indices.items()}
        if len(names) < len(indices):  # several names share a label
            return {}
        source = "class_to_idx"
    elif classes and all(str(name).isdecimal() for name in classes):
        if not _count_places(dataset, [int(str(name)) for name in classes], used):
            return {}  # `classes` only lists the labels
        names, source = dict(enumerate(map(str, classes))), "classes"
    elif classes:
        start = _first_label(dataset, len(classes), used)
        names, source = dict(enumerate(map(str, classes))), "classes"
        used = [*used, start]
    else:
        return {}
    if unknown := sorted(set(used) - names.keys()):
        warnings.warn(
            f"the {kind}'s {source} has no name for the labels {name_some(unknown)}, so its "
            "classes go by their numbers. To name them, give it a class_to_idx",
            stacklevel=2,
        )
        return {}
    return _if_distinct(names)


def _feature_names(dataset: Any) -> dict[int, str]:
    features = getattr(dataset, "features", None)
    if not isinstance(features, Mapping):
        return {}
    for key in LABEL_KEYS:
        if names := getattr(features.get(key), "names", None):
            return dict(enumerate(map(str, names)))
    return {}


def _if_distinct(names: dict[int, str]) -> dict[int, str]:
    """Two classes may have one name, as ImageNet's cranes do, and must not become one class."""
    return names if len(set(map(canonical, names.values()))) == len(names) else {}


def _count_places(dataset: Any, classes: list[int], used: Iterable[int]) -> bool:
    """Whether labels are places in a list of numbered classes, and not those numbers themselves."""
    places, numbers = range(len(classes)), set(classes)
    if any(label not in places for label in used):
        return False
    if numbers == set(places):
        return True
    for label in chain(used, _all_labels(dataset)):  # those in use may fit both readings
        if (label in places) != (label in numbers):
            return label in places
    return False


def _first_label(dataset: Any, count: int, used: Iterable[int]) -> int:
    """The first label that is 0, or past `count` classes: it shows where the labels start."""
    labels = chain(used, _all_labels(dataset))
    return next((label for label in labels if _is_number(label) and not 0 < label < count), 0)


def _all_labels(dataset: Any) -> Iterator[Any]:
    return (_label_at(dataset, position) for position in range(len(dataset)))


def _label_at(dataset: Any, position: int) -> Any:
    item = Item(dataset, position)
    row = item.row()
    is_row = isinstance(row, tuple | list | Mapping)  # a StackDataset's column has bare labels
    return label_of(row, item) if is_row else plain_label(row)
