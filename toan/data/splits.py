"""Which classes are for training, validation and testing: by name, from files, or by seed."""

import difflib
import hashlib
import os
from collections import Counter
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from itertools import combinations
from pathlib import Path
from typing import Any

from toan.data.catalog import Catalog
from toan.data.folders import list_classes
from toan.data.listings import PARTS, find_listing, read_listing
from toan.data.names import canonical, name_some
from toan.data.published import PUBLISHED, published_parts
from toan.errors import InputError
from toan.files import user_path

WAYS = 5  # the default split leaves room for the papers' 5-way episodes wherever it can
SPLIT_SEED = 0  # apart from training's seed, so that a sweep over seeds tests on the same classes
DRAWN = "drawn with seed"
FILES_IN = "the files in "

# TOAN and PABN publish how many classes each part has, but not which.
PAPER_COUNTS = {
    "cub_toan": (120, 30, 50),
    "dogs_toan": (70, 20, 30),
    "cars_toan": (130, 17, 49),
    "nabirds_toan": (350, 66, 139),
    "cub_pabn": (150, 0, 50),
    "dogs_pabn": (90, 0, 30),
    "cars_pabn": (147, 0, 49),
    "nabirds_pabn": (416, 0, 139),
}
SPLITS = (*PUBLISHED, *PAPER_COUNTS)


@dataclass(frozen=True)
class Split:
    """Disjoint, sorted class names. `Split(**json)` undoes `dataclasses.asdict`."""

    train: tuple[str, ...]
    val: tuple[str, ...]
    test: tuple[str, ...]
    source: str

    def __post_init__(self) -> None:
        for part in PARTS:
            object.__setattr__(self, part, tuple(sorted(getattr(self, part))))

    @property
    def drawn(self) -> bool:
        """Whether a seed chose the classes."""
        return f" classes, {DRAWN} " in self.source

    @property
    def folder(self) -> str | None:
        """The folder of split files that the split was read from, if any."""
        return self.source.removeprefix(FILES_IN) if self.source.startswith(FILES_IN) else None


SplitChoice = str | os.PathLike[str] | Split | Mapping[str, Iterable[Any]] | None


def resolve_split(catalog: Catalog, split: SplitChoice, seed: int = SPLIT_SEED) -> Split:
    """`split` is one of SPLITS, a folder of split files, or the classes of each part.

    None stands for the split that came with the data, or else for one drawn by `seed`.
    """
    split = catalog.own_split if split is None else split
    if split is None:
        return _by_seed(catalog, _default_counts(catalog), seed, "default")
    if isinstance(split, Split):
        return _from_lists(catalog, {part: getattr(split, part) for part in PARTS}, split.source)
    if isinstance(split, Mapping):
        return _from_lists(catalog, split, "the given lists")
    if not isinstance(split, str | os.PathLike):
        raise InputError(
            "split must be a name, a folder or {'train': classes, 'val': classes, 'test': classes}"
            f", got {type(split).__name__}"
        )
    split = os.fspath(split)
    if split in PUBLISHED:
        train, val, test = published_parts(catalog, split)
        return Split(train, val, test, split)
    if split in PAPER_COUNTS:
        return _by_seed(catalog, PAPER_COUNTS[split], seed, split)
    folder = user_path(split)
    if not os.path.isdir(folder):
        raise InputError(
            f"split {split!r} is neither a folder with train.txt, val.txt and test.txt "
            f"nor one of {', '.join(SPLITS)}"
        )
    parts = [_read_part(catalog, folder, part) for part in PARTS]
    return _disjoint(parts, f"{FILES_IN}{folder}", str(folder))


def _default_counts(catalog: Catalog) -> tuple[int, int, int]:
    """TOAN's shares on CUB (60, 15 and 25%); a small set gives up validation first."""
    total = len(catalog.classes)
    if total < 4:
        raise InputError(
            f"{catalog.root} has only the classes {name_some(catalog.classes)}; training and "
            f"testing on different classes takes at least 4, and {2 * WAYS} for {WAYS} ways"
        )
    test = min(max(total // 4, WAYS), total // 2)
    val = max(total * 15 // 100, WAYS) if total >= 3 * WAYS else 0
    return total - val - test, val, test


def _by_seed(catalog: Catalog, counts: tuple[int, int, int], seed: int, name: str) -> Split:
    if sum(counts) != len(catalog.classes):
        raise InputError(
            f"split {name} is for {sum(counts)} classes, "
            f"but {catalog.root} has {len(catalog.classes)}"
        )

    # A digest, unlike a library's shuffle, gives the same order in every version.
    def rank(label: str) -> bytes:
        return hashlib.sha256(f"{seed}:{_key(label)}".encode(errors="replace")).digest()

    order = tuple(sorted(catalog.classes, key=rank))
    train, val, test = counts
    source = f"{name} ({train}/{val}/{test} classes, {DRAWN} {seed})"
    return Split(order[test + val :], order[test : test + val], order[:test], source)


def _from_lists(catalog: Catalog, lists: Mapping[str, Iterable[Any]], source: str) -> Split:
    if unknown := [str(key) for key in lists if key not in PARTS]:
        raise InputError(f"split has the parts {name_some(unknown)}; expected {', '.join(PARTS)}")
    parts = []
    for part in PARTS:
        labels: Any = lists.get(part, ())
        if isinstance(labels, str) or not isinstance(labels, Iterable):
            raise InputError(f"split[{part!r}] must be a list of classes, got {labels!r}")
        names = [str(label.tolist() if hasattr(label, "tolist") else label) for label in labels]
        parts.append(_match(catalog, f"split[{part!r}]", names))
    return _disjoint(parts, source, "the split")


def _disjoint(parts: list[tuple[str, ...]], source: str, where: str) -> Split:
    for (first, one), (second, other) in combinations(zip(PARTS, parts, strict=True), 2):
        if both := sorted(set(one) & set(other)):
            raise InputError(
                f"{where} lists {name_some(both)} for both {first} and {second}; "
                "a class belongs to one part"
            )
    train, val, test = parts
    return Split(train, val, test, source)


def _read_part(catalog: Catalog, folder: Path, part: str) -> tuple[str, ...]:
    file = find_listing(folder, part)
    if file is None and part == "val":
        return ()
    if file is None:
        raise InputError(
            f"the split folder {folder} has neither {part}.txt nor {part}.csv nor {part}.json"
        )
    labels = list(list_classes(file)) if file.is_dir() else [r.label for r in read_listing(file)]
    if file.suffix.lower() != ".txt":  # the other forms repeat a class for each of its images
        labels = list(dict.fromkeys(map(canonical, labels)))
    if not labels and part != "val":
        raise InputError(f"{file} lists no classes")
    return _match(catalog, str(file), labels)


def _match(catalog: Catalog, where: str, labels: list[str]) -> tuple[str, ...]:
    """The class that each label stands for: by name, or else by number, with any leading zeros."""
    names = {**catalog.ids, **{_key(name): name for name in catalog.classes}}
    # A number stands for a class only if no other class has it, as "7" and "007" both would.
    numbers = [(key.lstrip("0"), name) for key, name in names.items() if key.isdecimal()]
    claims = Counter(number for number, _ in set(numbers))
    by_number = {number: name for number, name in numbers if claims[number] == 1}

    def find(label: str) -> str | None:
        if label in catalog.files:
            return canonical(label)
        return names.get(_key(label)) or by_number.get(_key(label).lstrip("0"))

    if unknown := [label.strip() for label in labels if find(label) is None]:
        close = difflib.get_close_matches(unknown[0], catalog.classes, n=1)
        hint = f"; is the first one {close[0]!r}?" if close else ""
        raise InputError(
            f"{where} lists classes that {catalog.root} does not have: {name_some(unknown)}{hint}"
        )
    classes = tuple(str(find(label)) for label in labels)
    if repeated := [name for name, count in Counter(classes).items() if count > 1]:
        raise InputError(f"{where} lists {name_some(repeated)} more than once")
    return classes


def _key(label: str) -> str:
    """A class name as it is typed: shells add a slash."""
    return canonical(label).rstrip("/")
