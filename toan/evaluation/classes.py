"""Which classes a model is tested on, and which of them it has seen before."""

import re
import warnings
from collections.abc import Sequence
from typing import NamedTuple

from toan import runs
from toan.data import (
    PARTS,
    Catalog,
    Data,
    Split,
    SplitChoice,
    as_first_named,
    canonical,
    load_images,
    name_some,
    open_dataset,
    resolve_split,
)
from toan.errors import InputError
from toan.evaluation.protocol import PART, SPLIT_SEED

COMPARED_CLASSES = 8  # of a numbered data set, those whose images are compared with the run's


class Tested(NamedTuple):
    catalog: Catalog
    part: str  # one of PARTS, or "all"
    split: str | None  # how the split was made
    classes: tuple[str, ...]
    trained_on: list[str]  # those of `classes` that the model trained on


def choose_classes(
    data: Data,
    origin: runs.Origin | None,
    *,
    split: SplitChoice,
    split_seed: int | None,
    part: str | None,
    crop: bool | None,
) -> Tested:
    """By default, a run's own data is tested on the run's test classes, and any other on all.

    A model of unknown history is tested on the classes that training would have set aside. A
    default never includes a class that the model is known to have trained on.
    """
    listed = split or (runs.recorded_split(origin.config).folder if origin else None)
    catalog = open_dataset(data, bool(crop), listed)
    if origin:
        reader = origin.config["data"]["reader"]
        catalog = as_first_named(catalog, list(_run_classes(origin)), reader)
    own = origin is not None and _is_own(catalog, origin)
    if origin and own and crop is None and origin.config["data"]["cropped"]:
        try:
            catalog = open_dataset(data, True, listed)
        except InputError as error:
            raise InputError(
                f"{origin.run} was trained cropped, so pass --no-crop: {error}"
            ) from None

    split_given = split is not None or split_seed is not None
    by_default = part is None and not split_given
    if by_default and origin and not own:
        _refuse_same_numbers(catalog, origin)
    if part is None:
        part = "test" if own or split_given or origin is None else "all"
    if PART.check("classes", part) == "all":
        if split_given:
            raise InputError("--classes all takes every class, so it doesn't go with --split")
        classes, source = catalog.classes, None
    else:
        parts = _choose_split(catalog, origin, split, split_seed)
        classes, source = _classes_of(catalog, parts, part), parts.source

    trained_on = _check_seen(catalog, classes, part, origin, own, by_default) if origin else []
    return Tested(catalog, part, source, classes, trained_on)


def _is_own(catalog: Catalog, origin: runs.Origin) -> bool:
    """Whether the class names mean here what they meant to the run."""
    if not _run_classes(origin) & set(map(canonical, catalog.classes)):
        return False
    if not _is_numbered(catalog):
        return True
    # Most data sets number their classes from 0, so only the images can tell.
    recorded, size = origin.config["data"], _read_size(origin)
    trained = [name for name in origin.config["split"]["train"] if name in catalog.files]
    if not trained:
        return False
    if "marks" in recorded:
        found = _recognise(catalog, trained[:COMPARED_CLASSES], origin, "train")
        return bool(found) and all(here == there for here, there in found.items())
    fingerprint = recorded.get("fingerprints", {}).get("train")
    return load_images(catalog, trained, size).fingerprint == fingerprint


def _is_numbered(catalog: Catalog) -> bool:
    """Whether the classes are bare numbers, from a Dataset or as folders' names."""
    return all(name.isdigit() for name in catalog.classes)


def _refuse_same_numbers(catalog: Catalog, origin: runs.Origin) -> None:
    if _is_numbered(catalog) and set(catalog.classes) == _run_classes(origin):
        raise InputError(
            f"{catalog.root} has the class numbers of {origin.run}, but not its training images "
            "under them. Pass --classes test if the numbers mean the same classes, or "
            "--classes all if this is another data set"
        )


def _choose_split(
    catalog: Catalog, origin: runs.Origin | None, split: SplitChoice, seed: int | None
) -> Split:
    if seed is not None:
        return resolve_split(catalog, split, SPLIT_SEED.check("split_seed", seed))
    if origin is None:
        return resolve_split(catalog, split)
    if split is None:
        return runs.recorded_split(origin.config)
    # A drawn split must come out as it did in training.
    return resolve_split(catalog, split, origin.config["split"]["seed"])


def _classes_of(catalog: Catalog, split: Split, part: str) -> tuple[str, ...]:
    classes: tuple[str, ...] = getattr(split, part)
    if not classes:
        raise InputError(
            f"the split has no {part} classes in {catalog.root}: {split.source}; "
            "give a --split, or --classes all"
        )
    if missing := [name for name in classes if name not in catalog.files]:
        raise InputError(
            f"{catalog.root} lacks the run's {part} classes {name_some(missing)}; "
            "give a --split, or --classes all"
        )
    return classes


def _check_seen(
    catalog: Catalog,
    classes: Sequence[str],
    part: str,
    origin: runs.Origin,
    own: bool,
    by_default: bool,
) -> list[str]:
    """Those of `classes` that the model trained on. They are tested only on request."""
    names = set(map(canonical, classes))
    trained_on, chosen_on = (names & set(origin.seen[p]) for p in runs.SEEN_PARTS)
    unless = ", unless the numbers meant other classes there" if _is_numbered(catalog) else ""
    if not own:
        if unless:
            if trained_on:
                warnings.warn(
                    f"{catalog.root} doesn't have the training images of {origin.run} under the "
                    "same numbers, so its classes count as new ones",
                    stacklevel=4,
                )
            # A folder 002 may hold what the run knew as 002.Laysan_Albatross.
            trained_on = _same_numbers(classes, origin.seen["train"])
            chosen_on = _same_numbers(classes, origin.seen["val"])
            unless = unless if trained_on or chosen_on else ""
        trained_on |= _namesakes(classes, origin.seen["train"])
        chosen_on |= _namesakes(classes, origin.seen["val"])
        trained_on |= _recognise(catalog, classes, origin, "train").keys()
        chosen_on |= _recognise(catalog, classes, origin, "val").keys()

    if trained_on:
        fault = (
            f"{len(trained_on)} of these {len(classes)} classes are training classes of "
            f"{origin.run} ({name_some(sorted(trained_on))}), so this is not a few-shot "
            f"accuracy{unless}"
        )
        if by_default:
            raise InputError(f"{fault}. Give a --split without them, or --classes {part} to go on")
        warnings.warn(fault, stacklevel=4)
    if chosen_on and part != "val":
        warnings.warn(
            f"the weights of {origin.run} were chosen on {len(chosen_on)} of these classes "
            f"({name_some(sorted(chosen_on))}){unless}",
            stacklevel=4,
        )
    return sorted(trained_on)


def _namesakes(classes: Sequence[str], seen: Sequence[str]) -> set[str]:
    """Copies of a data set spell a class differently: 002.Laysan_Albatross, laysan albatross."""

    def words(name: str) -> str:
        return re.sub(r"[\W_]+", "", re.sub(r"^\d+(\.|$)", "", name.casefold()))

    known = set(map(words, seen)) - {""}
    return {name for name in classes if words(name) in known}


def _same_numbers(classes: Sequence[str], seen: Sequence[str]) -> set[str]:
    """Those of these numbered classes whose number stands before the name of a seen class."""
    numbers = {int(found[1]) for name in seen if (found := re.match(r"(\d+)[\W_]+\w", name))}
    return {name for name in classes if name.isdecimal() and int(name) in numbers}


def _recognise(
    catalog: Catalog, classes: Sequence[str], origin: runs.Origin, part: str
) -> dict[str, str]:
    """Those of `classes` that hold an image of the run's `part`, each with its name in the run."""
    marks = origin.config["data"].get("marks", {}).get(part)
    return load_images(catalog, classes, _read_size(origin)).recognise(marks) if marks else {}


def _run_classes(origin: runs.Origin) -> set[str]:
    return {canonical(name) for part in PARTS for name in origin.config["split"][part]}


def _read_size(origin: runs.Origin) -> int:
    return int(origin.config["training"].get("resize") or origin.config["model"]["image_size"])
