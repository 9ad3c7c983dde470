"""Copies of an image count once. Otherwise a query could be its own support."""

import hashlib
import os
import warnings
from collections import defaultdict
from collections.abc import Callable, Hashable, Sequence
from contextlib import suppress
from pathlib import Path

from toan.data.catalog import Catalog
from toan.data.entries import Entry, Item, LabelledImage, Photo
from toan.data.names import canonical
from toan.data.wrappers import file_of
from toan.errors import InputError

TAIL_BYTES = 256  # of a file. They tell most photos of equal size apart, without reading more
NAMED = 3  # copies in a warning


def distinct(
    labels: Sequence[Hashable],
    digests: Sequence[Hashable],
    names: Sequence[object],
    root: Path | None = None,
) -> list[int]:
    """The positions of the images to use, in order. A warning names the others, relative to `root`.

    Images with equal digests are copies. The first stands for all of them, unless their labels
    differ: then nothing says which label is right, and none is used.
    """
    groups = group_copies(digests)
    kept = first_of_each(labels, groups)
    _report(labels, groups, names, root, emptied=set(labels) - {labels[i] for i in kept})
    return kept


def group_copies(digests: Sequence[Hashable]) -> list[list[int]]:
    """The positions of each digest, in order of first appearance."""
    groups = defaultdict(list)
    for position, digest in enumerate(digests):
        groups[digest].append(position)
    return list(groups.values())


def first_of_each(labels: Sequence[Hashable], groups: Sequence[Sequence[int]]) -> list[int]:
    """The first position of each group of copies that has one label."""
    return [group[0] for group in groups if len({labels[i] for i in group}) == 1]


def _report(
    labels: Sequence[Hashable],
    groups: Sequence[Sequence[int]],
    names: Sequence[object],
    root: Path | None,
    emptied: set[Hashable],
) -> None:
    """Name the copies. `emptied` holds the classes that have no image left, which is an error."""

    def name(position: int) -> str:
        return str(names[position]).removeprefix(f"{root}{os.sep}" if root else "")

    repeats, conflicts = [], []
    for first, *copies in groups:
        other = next((i for i in copies if labels[i] != labels[first]), None)
        if other is None:
            repeats += [f"{name(i)} is {name(first)}" for i in copies]
            continue
        conflict = f"{name(first)} ({labels[first]!r}) is {name(other)} ({labels[other]!r})"
        for position in (first, *copies):
            if labels[position] in emptied:
                raise InputError(
                    f"every image of {labels[position]!r} also has another label: {conflict}. "
                    "Remove the copies, or join the classes"
                )
        conflicts.append(conflict)
    if repeats:
        warnings.warn(f"copies of an image count once: {_some(repeats)}", stacklevel=3)
    if conflicts:
        warnings.warn(
            f"an image with two labels is left out of both classes: {_some(conflicts)}",
            stacklevel=3,
        )


def _some(lines: Sequence[str]) -> str:
    more = f"; and {len(lines) - NAMED:,} more" if len(lines) > NAMED else ""
    return "; ".join(lines[:NAMED]) + more


def without_stored_copies(catalog: Catalog, classes: Sequence[str]) -> list[LabelledImage]:
    """The images of `classes`, less the copies that show without decoding.

    The catalog's other classes are searched too, so that no test image is one that was trained on.
    """
    images = [LabelledImage(entry, name) for name in classes for entry in catalog.files[name]]
    count, chosen = len(images), set(map(canonical, classes))
    for name in catalog.classes:
        if name not in chosen:
            images += [LabelledImage(entry, name) for entry in catalog.files[name]]
    entries, labels = [image.image for image in images], [image.label for image in images]

    groups = [group for group in group_copies(_stored_digests(entries, count)) if group[0] < count]
    kept = first_of_each(labels, groups)
    emptied: set[Hashable] = set(labels[:count]) - {labels[i] for i in kept}
    _report(labels, groups, entries, catalog.root, emptied)
    return [images[i] for i in kept]


def _stored_digests(entries: Sequence[Entry], count: int) -> list[Hashable]:
    """Values that only copies share. Only copies of the first `count` entries are looked for."""
    digests: list[Hashable] = list(range(len(entries)))  # each is unique until shown otherwise
    paths = {}
    for position, entry in enumerate(entries):
        if isinstance(entry, Photo):
            paths[position] = entry.path
        elif isinstance(entry, Item):
            digests[position] = entry.content or position
            # Two ImageFolders may show one file through different transforms.
            if file := file_of(entry.dataset, entry.position):
                paths[position] = file

    # Each test costs more than the one before, and sees only the files that are still alike.
    alike = [list(paths)]
    tests: tuple[Callable[[Path], Hashable], ...] = (os.path.getsize, _tail, _file_digest)
    for test in tests:
        divided = defaultdict(list)
        for number, group in enumerate(alike):
            for position in group:
                with suppress(OSError):  # reading it names the file, if its class is used
                    divided[number, test(paths[position])].append(position)
        alike = [group for group in divided.values() if len(group) > 1 and group[0] < count]
    for group in alike:
        for position in group:
            digests[position] = digests[group[0]]
    return digests


def _tail(path: Path) -> bytes:
    with open(path, "rb", buffering=0) as file:
        file.seek(max(os.fstat(file.fileno()).st_size - TAIL_BYTES, 0))
        return file.read(TAIL_BYTES)


def _file_digest(path: Path) -> bytes:
    return hashlib.sha256(path.read_bytes()).digest()
