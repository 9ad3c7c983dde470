"""A table's measured cells as one small JSON file, which several processes may fill at once."""

import json
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

from toan import runs
from toan.errors import InputError
from toan.files import locked

SETTING_TYPES = {
    "dataset": str,
    "data": str,
    "split": str,
    "recipe": str,
    "episodes": int | None,
    "pretrain": int | None,
    "train_shots": int | None,
    "queries": list,
    "test_episodes": int,
    "statistics": str,
    "cropped": bool,
}
CELL_TYPES = {"accuracy": int | float, "ci95": int | float, "parameters": int}


@dataclass
class Results:
    table: str
    setting: dict[str, Any]
    # By the row's name and then its column, such as "1-shot".
    rows: dict[str, dict[str, dict[str, Any]]] = field(default_factory=dict)

    def cell(self, row: str, shots: int) -> dict[str, Any] | None:
        return self.rows.get(row, {}).get(f"{shots}-shot")

    def add(self, row: str, shots: int, cell: dict[str, Any]) -> None:
        self.rows.setdefault(row, {})[f"{shots}-shot"] = cell

    def reload(self, path: Path) -> None:
        """Take a file's cells in place of these. It must be of the same experiment."""
        if not path.exists():
            self.rows = {}
            return
        stored = read_results(path, self.table)
        for key, value in self.setting.items():
            if stored.setting.get(key) != value:
                raise InputError(
                    f"{path} holds results with {key} {stored.setting.get(key)}, and this command "
                    f"has {value}; give another --results"
                )
        self.rows = stored.rows

    def add_to_file(self, path: Path, row: str, shots: int, cell: dict[str, Any]) -> None:
        """Write one cell, and leave the others as the file has them now."""
        path.parent.mkdir(parents=True, exist_ok=True)
        with locked(path):
            self.reload(path)
            self.add(row, shots, cell)
            # Sorted, so that the file doesn't depend on which process ended first.
            self.rows = {name: dict(sorted(self.rows[name].items())) for name in sorted(self.rows)}
            runs.write_json(path, asdict(self))


def read_results(path: Path, table: str) -> Results:
    if not path.is_file():
        raise InputError(f"there is no file of results {path}")
    try:
        results = Results(**json.loads(path.read_bytes()))
        _check_types(results.setting, SETTING_TYPES)
        for cells in results.rows.values():
            for cell in cells.values():
                _check_types(cell, CELL_TYPES)
    except (ValueError, TypeError, AttributeError) as error:
        raise InputError(f"{path} is not a file of results, or is damaged: {error}") from None
    if results.table != table:
        raise InputError(f"{path} holds table {results.table}, not {table}")
    return results


def _check_types(values: dict[str, Any], types: dict[str, Any]) -> None:
    for key, kind in types.items():
        if key not in values or not isinstance(values[key], kind):
            raise ValueError(f"{key} is missing or of the wrong type")
