"""The accuracy tables of the two papers. Figures are kept as printed, in tables.json."""

import json
import warnings
from dataclasses import dataclass
from importlib import resources
from typing import Any

from toan.data import Catalog
from toan.data.published import PUBLISHED, published_parts
from toan.errors import InputError

SHOTS = (1, 5)
CLASS_COUNTS = {"cub": 200, "dogs": 120, "cars": 196, "nabirds": 555, "miniimagenet": 100}


@dataclass(frozen=True)
class Row:
    name: str
    # "name" and the options that differ from the defaults, so that equal models are equal here.
    model: dict[str, Any]
    published: dict[str, list[str]]  # by data set, for each of SHOTS
    parameters: int | None = None  # as published


@dataclass(frozen=True)
class Table:
    paper: str
    title: str
    ways: int
    queries: list[int]  # for each of SHOTS
    notes: list[str]
    rows: list[Row]

    def default_split(self, dataset: str, catalog: Catalog) -> str | None:
        if dataset not in CLASS_COUNTS.keys() - {"miniimagenet"}:
            return None
        # TOAN says that it follows DN4, whose lists are the only ones that are published.
        if self.paper == "toan" and (listed := f"{dataset}_dn4") in PUBLISHED:
            try:
                published_parts(catalog, listed)
            except InputError as error:
                warnings.warn(f"the split is drawn instead, because {error}", stacklevel=2)
            else:
                return listed
        return f"{dataset}_{self.paper}"


def read_tables() -> dict[str, Table]:
    tables = json.loads(resources.files(__package__).joinpath("tables.json").read_bytes())
    return {
        name: Table(**table | {"rows": [Row(**row) for row in table["rows"]]})
        for name, table in tables.items()
    }
