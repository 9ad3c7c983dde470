"""Which classes are for training, validation and testing: by name, from files, or by seed."""

import csv
import difflib
import hashlib
import os
import re
import unicodedata
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import combinations
from pathlib import Path

from toan.data.catalog import Catalog
from toan.errors import InputError

PARTS = ("train", "val", "test")
WAYS = 5  # the default split leaves room for the papers' 5-way episodes wherever it can

# Class numbers of the list that DN4 (Li et al., CVPR 2019) published; the rest are for training.
# fmt: off
DN4_VAL = {16, 21, 23, 32, 34, 37, 60, 75, 89, 93, 100, 111, 119, 124, 128, 131, 148, 167, 170, 184}
DN4_TEST = {
    12, 13, 15, 25, 26, 36, 41, 46, 48, 49, 50, 51, 57, 58, 65, 69, 72, 82, 84, 87, 92, 95, 96, 98,
    101, 104, 116, 118, 121, 122, 132, 139, 141, 142, 143, 150, 155, 157, 168, 169, 172, 173, 175,
    176, 182, 185, 188, 190, 191, 197,
}
# fmt: on
CUB_NUMBERS = range(1, 201)
CUB_RULES: dict[str, Callable[[int], str]] = {
    "cub_dn4": lambda n: "val" if n in DN4_VAL else "test" if n in DN4_TEST else "train",
    "cub_closerlook": lambda n: ("train", "val", "train", "test")[(n - 1) % 4],
    "cub_frn": lambda n: ("train", "val", "train", "test")[n % 4],
}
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
SPLITS = (*CUB_RULES, *PAPER_COUNTS)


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


def resolve_split(catalog: Catalog, split: str | os.PathLike[str] | None, seed: int) -> Split:
    """`split` is one of SPLITS, a folder of split files, or None to split by `seed`."""
    if split is None:
        return _by_seed(catalog, _default_counts(catalog), seed, "default")
    split = os.fspath(split)
    if split in CUB_RULES:
        return _by_cub_number(catalog, split)
    if split in PAPER_COUNTS:
        return _by_seed(catalog, PAPER_COUNTS[split], seed, split)
    folder = Path(split).expanduser()
    if not folder.is_dir():
        raise InputError(
            f"split {split!r} is neither a folder with train.txt, val.txt and test.txt "
            f"nor one of {', '.join(SPLITS)}"
        )
    return _from_files(catalog, folder)


def name_some(names: Sequence[str]) -> str:
    """Quote the first few names, for an error message."""
    more = f" and {len(names) - 5} more" if len(names) > 5 else ""
    return ", ".join(map(repr, names[:5])) + more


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
    source = f"{name} ({train}/{val}/{test} classes, drawn with seed {seed})"
    return Split(order[test + val :], order[test : test + val], order[:test], source)


def _by_cub_number(catalog: Catalog, name: str) -> Split:
    by_number: dict[int, str] = {}
    for label in catalog.classes:
        number = int(label[:3]) if re.match(r"[0-9]{3}\.", label) else 0
        if number not in CUB_NUMBERS or number in by_number:
            raise InputError(
                f"split {name} needs CUB's class names, one for each number as in "
                f"'001.Black_footed_Albatross', but {catalog.root} has {label!r}"
            )
        by_number[number] = label
    parts = []
    for part in PARTS:
        numbers = [n for n in CUB_NUMBERS if CUB_RULES[name](n) == part]
        missing = [f"{n:03}" for n in numbers if n not in by_number]
        # A whole part may be absent, as in a copy of the test classes alone.
        if 0 < len(missing) < len(numbers):
            raise InputError(
                f"{catalog.root} lacks the {part} classes {name_some(missing)} of split {name}"
            )
        parts.append(tuple(by_number[n] for n in numbers if n in by_number))
    train, val, test = parts
    return Split(train, val, test, name)


def _from_files(catalog: Catalog, folder: Path) -> Split:
    train, val, test = parts = [_read_part(catalog, folder, part) for part in PARTS]
    for (first, one), (second, other) in combinations(zip(PARTS, parts, strict=True), 2):
        if both := sorted(set(one) & set(other)):
            raise InputError(
                f"{folder} lists {name_some(both)} for both {first} and {second}; "
                "a class belongs to one part"
            )
    return Split(train, val, test, f"the files in {folder}")


def _read_part(catalog: Catalog, folder: Path, part: str) -> tuple[str, ...]:
    files = [file for file in (folder / f"{part}.txt", folder / f"{part}.csv") if file.is_file()]
    if not files and part == "val":
        return ()
    if len(files) != 1:
        has = f"both {part}.txt and" if files else f"neither {part}.txt nor"
        raise InputError(f"the split folder {folder} has {has} {part}.csv; it needs one of them")
    file = files[0]
    try:
        lines = file.read_text(encoding="utf-8-sig").split("\n")
        labels = _csv_labels(file, lines) if file.suffix == ".csv" else lines
    except UnicodeDecodeError as error:
        raise InputError(f"cannot read {file}: save it as UTF-8") from error
    except (OSError, csv.Error) as error:
        raise InputError(f"cannot read {file}: {error}") from error
    classes = _match(catalog, file, [label for label in labels if label.strip()])
    if not classes and part != "val":
        raise InputError(f"{file} lists no classes")
    if repeated := [name for name, count in Counter(classes).items() if count > 1]:
        raise InputError(f"{file} lists {name_some(repeated)} more than once")
    return classes


def _csv_labels(file: Path, lines: list[str]) -> list[str]:
    """Return the distinct labels of DN4's `filename,label` format, which has a row an image."""
    # Spreadsheets save with semicolons where the decimal mark is a comma.
    delimiter = max(",;\t", key=next((line for line in lines if line.strip()), "").count)
    reader = csv.reader(lines, delimiter=delimiter, skipinitialspace=True)
    rows = [(reader.line_num, row) for row in reader if "".join(row).strip()]
    if not rows:
        return []
    header = [cell.strip().lower() for cell in rows[0][1]]
    if "label" not in header:
        raise InputError(
            f"{file} starts with {','.join(rows[0][1])!r}; expected the header 'filename,label'"
        )
    column = header.index("label")
    for line, row in rows[1:]:
        if len(row) <= column or not row[column].strip():
            raise InputError(f"{file}, line {line}, has no label; expected 'filename,label'")
    return list(dict.fromkeys(_key(row[column]) for _, row in rows[1:]))


def _match(catalog: Catalog, file: Path, labels: list[str]) -> tuple[str, ...]:
    known = {**catalog.ids, **{_key(name): name for name in catalog.classes}}
    if unknown := [label.strip() for label in labels if _key(label) not in known]:
        close = difflib.get_close_matches(unknown[0], catalog.classes, n=1)
        hint = f"; is the first one {close[0]!r}?" if close else ""
        raise InputError(
            f"{file} lists classes that {catalog.root} does not have: {name_some(unknown)}{hint}"
        )
    return tuple(label if label in catalog.files else known[_key(label)] for label in labels)


def _key(label: str) -> str:
    """A class name as it is typed: macOS stores accents decomposed, and shells add a slash."""
    return unicodedata.normalize("NFC", label).strip().rstrip("/")
