"""Split files, in the forms that few-shot repositories publish them."""

import csv
import io
import json
import os
from pathlib import Path, PureWindowsPath
from typing import NamedTuple

from toan.data.folders import visible
from toan.data.formats import SUFFIXES
from toan.errors import InputError

PARTS = ("train", "val", "test")
PART_NAMES = {
    "train": ("train", "base"),
    "val": ("val", "valid", "validation"),
    "test": ("test", "novel"),
}
LABEL_COLUMNS = ("label", "class_name")  # miniImageNet's and DN4's, then easyfsl's
IMAGE_COLUMNS = ("filename", "image_name")


class Row(NamedTuple):
    label: str
    image: str = ""  # a file name, where a CSV file gives one


def find_listing(folder: Path, part: str) -> Path | None:
    """The file that lists a part's classes, or else the folder that holds them."""
    present = {e.name.lower(): folder / e.name for e in visible(folder) if os.path.isfile(e)}
    for suffixes in ((".txt", ".csv"), (".json",)):
        for name in PART_NAMES[part]:
            files = [present[name + suffix] for suffix in suffixes if name + suffix in present]
            if len(files) > 1:
                raise InputError(
                    f"the split folder {folder} has both {name}.txt and {name}.csv; "
                    "it needs one of them"
                )
            if files:
                return files[0]
    return part_folder(folder, part)


def part_folder(root: Path, part: str) -> Path | None:
    """A part's folder of class folders. A folder `train` that holds images is a class instead."""
    for folder in (root / entry.name for entry in visible(root)):
        if folder.name.lower() in PART_NAMES[part] and os.path.isdir(folder):
            entries = visible(folder)
            loose = any(Path(e.name).suffix.lower() in SUFFIXES for e in entries)
            if any(map(os.path.isdir, entries)) and not loose:
                return folder
    return None


def read_listing(file: Path) -> list[Row]:
    """A row for each line of a text file, and for each image or class of the other forms."""
    try:
        text = file.read_text(encoding="utf-8-sig")
        if file.suffix.lower() == ".json":
            return _json_rows(file, text)
        if file.suffix.lower() == ".csv":
            return _csv_rows(file, text)
        return [Row(line) for line in text.split("\n") if line.strip()]
    except UnicodeDecodeError as error:
        raise InputError(f"cannot read {file}: save it as UTF-8") from error
    except (OSError, csv.Error, json.JSONDecodeError) as error:
        raise InputError(f"cannot read {file}: {error}") from error


def _csv_rows(file: Path, text: str) -> list[Row]:
    # Spreadsheets save with semicolons where the decimal mark is a comma.
    first_line = text.lstrip().partition("\n")[0]
    delimiter = max(",;\t", key=first_line.count)
    reader = csv.reader(io.StringIO(text), delimiter=delimiter, skipinitialspace=True)
    table = [(reader.line_num, row) for row in reader if "".join(row).strip()]
    if not table:
        return []
    header = [cell.strip().lower() for cell in table[0][1]]
    label = next((name for name in LABEL_COLUMNS if name in header), "")
    image = next((name for name in IMAGE_COLUMNS if name in header), "")
    if not label:
        raise InputError(
            f"{file} starts with {','.join(table[0][1])!r}; expected the header 'filename,label' "
            "or 'class_name,image_name'"
        )
    rows, label_column = [], header.index(label)
    # A spreadsheet pads the header to the widest row, so only the named columns count.
    width = max(column for column, name in enumerate(header, start=1) if name)
    shortest = min((len(row) for _, row in table[1:]), default=0)
    for line, row in table[1:]:
        # Where columns follow the label, a part of it may push a blank one past the end.
        is_pushed = label_column < width - 1 and len(row) > max(len(header), shortest)
        if is_pushed or "".join(row[width:]).strip():
            raise InputError(
                f"{file}, line {line}, has more cells than the header has names: "
                f"{delimiter.join(row)!r}. Put double quotes around a name that holds "
                f"{delimiter!r}, or give every column a name"
            )
        cells = {name: cell.strip() for name, cell in zip(header, row, strict=False) if name}
        if not cells.get(label):
            raise InputError(f"{file}, line {line}, has no {label}")
        if "\n" in cells[label]:
            raise InputError(f"{file} has a {label} that runs on to line {line}; close its quote")
        rows.append(Row(cells[label], cells.get(image, "")))
    return rows


def _json_rows(file: Path, text: str) -> list[Row]:
    """Classes are told by their folders' names, as the paths are often another machine's."""
    content = json.loads(text)
    for key, label in (
        ("class_roots", lambda path: PureWindowsPath(path).name),  # easyfsl
        ("class_names", str),
        ("image_names", lambda path: PureWindowsPath(path).parent.name),  # CloserLook
    ):
        values = content.get(key) if isinstance(content, dict) else None
        if isinstance(values, list) and all(isinstance(value, str) for value in values):
            return [Row(label(value)) for value in values]
    raise InputError(
        f"{file} has no list of strings called class_roots or class_names (easyfsl), "
        "or image_names (CloserLook)"
    )
