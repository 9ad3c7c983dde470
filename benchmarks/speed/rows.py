"""Every row that can be raced, in groups, and which of them the short run takes."""

import torch

from benchmarks.speed.episodes import FLOAT32_INFERENCE, MIXED_STEP, WHOLE_MODEL, Inference
from benchmarks.speed.nearest import NEAREST, Nearest
from benchmarks.speed.ops import OPS, Op, sweep
from benchmarks.speed.pairs import PairsStep
from benchmarks.speed.paper import TABLE_IX, TABLE_X
from benchmarks.speed.timing import Setup
from benchmarks.speed.work import Work

BITOMM: list[Work] = [Inference("bitomm"), PairsStep()]

SHORT_BEYOND_TABLE_IX: list[Work] = [
    Inference("bitomm"),
    Op("tomm"),
    Op("tomm", backward=True),
    Op("tomm_distance"),
    Op("gpbp", conv=True),
    *(work for work in NEAREST if not work.backward and work.shape.name != "DN4 5-shot"),
]


def groups(setup: Setup) -> dict[str, list[Work]]:
    """In the order of a full run. A row may be in several."""
    models: list[Work] = [*WHOLE_MODEL]
    if setup.native_bfloat16 and setup.dtype == torch.float32:
        models.append(MIXED_STEP)
    table_ix: list[Work] = [row.work for row in TABLE_IX]
    if setup.cuda and setup.dtype != torch.float32:
        table_ix.append(FLOAT32_INFERENCE)
    return {
        "table-ix": table_ix,
        "short": [*table_ix, *SHORT_BEYOND_TABLE_IX],
        "bitomm": BITOMM,
        "nearest": [*NEAREST],
        "model": models,
        "table-x": [row.work for row in TABLE_X],
        "ops": [*OPS],
        "sweep": [*sweep(setup)],
    }


def works(setup: Setup) -> list[Work]:
    """Every row once, Table IX first."""
    return list(dict.fromkeys(work for group in groups(setup).values() for work in group))


def select(setup: Setup, wanted: list[str]) -> list[Work]:
    """Each of `wanted` is a group, a row's name, or else a part of the names of some rows."""
    named, chosen = groups(setup), []
    named |= {str(work): [work] for work in works(setup)}
    for words in wanted:
        found = named.get(words) or [work for work in works(setup) if words in str(work)]
        if not found:
            raise ValueError(f"no group or row matches {words!r}; the command `list` shows them")
        chosen += found
    return list(dict.fromkeys(chosen))


def is_weighed(work: Work) -> bool:
    """Whether a full run also measures the row's memory."""
    if isinstance(work, Op):
        return work.op in ("tomm", "tomm_distance") and work.backward
    return isinstance(work, Nearest) or work in WHOLE_MODEL or work in BITOMM
