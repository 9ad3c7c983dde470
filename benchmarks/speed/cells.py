"""The pieces of a Markdown table of results."""

from statistics import geometric_mean, median, quantiles
from typing import Any, NamedTuple

Data = dict[str, Any]

FEW = 3  # fewer rounds than this have no spread to show
ON_TORCH, AT_EDGE = "‡", "†"
BEST_EAGER, FUSED_EAGER = "best, eager", "fused, eager"  # on a GPU, contenders without a graph


def table(rows: list[dict[str, str]]) -> str:
    columns = list(dict.fromkeys(column for row in rows for column in row))
    lines = [columns, ["---"] * len(columns), *([row.get(c, "") for c in columns] for row in rows)]
    return "\n".join(f"| {' | '.join(line)} |" for line in lines)


def number(value: float) -> str:
    return f"{value:,.0f}" if value >= 99.95 else f"{value:#.3g}"


def share(part: float, whole: float) -> str:
    return f"{part / whole:.2f}" if whole else ""


def _by_round(theirs: list[float], ours: list[float]) -> list[float]:
    """Calls in one round meet the same machine, whose speed drifts from round to round. A baseline
    that left early has too few for that, and is compared with our median."""
    if len(theirs) < FEW:
        return [time / median(ours) for time in theirs]
    return [a / b for a, b in zip(theirs, ours, strict=False)]


def lead(race: Data, contender: str | None = None) -> float:
    """Our speed over best PyTorch's, or over another contender's."""
    theirs = race["samples"][contender or race["variant"]]
    return median(_by_round(theirs, race["samples"]["fused"]))


def ratio(theirs: list[float], ours: list[float]) -> str:
    """The median of the rounds' ratios, and their middle half."""
    rounds = _by_round(theirs, ours)
    times = median(rounds)
    if len(rounds) < FEW:
        return f"about {times:.1f}×"
    low, _, high = quantiles(rounds, method="inclusive")
    return f"{times:.2f}× ({low:.2f}–{high:.2f})"


def versus(race: Data, contender: str) -> str:
    return ratio(race["samples"][contender], race["samples"]["fused"])


class EagerRace(NamedTuple):
    best: float  # seconds
    fused: float
    lead: float
    versus: str


def eager_race(race: Data) -> EagerRace | None:
    """The calls without a graph, if a GPU raced them. Plain PyTorch never has one."""
    samples = race["samples"]
    if FUSED_EAGER not in samples:
        return None
    ours, theirs = samples[FUSED_EAGER], min(samples[BEST_EAGER], samples["plain"], key=median)
    return EagerRace(
        median(theirs), median(ours), median(_by_round(theirs, ours)), ratio(theirs, ours)
    )


def level_times(samples: dict[str, list[float]]) -> dict[str, float]:
    """The seconds of runs that took turns. Each call is taken relative to its round, so that a
    change in the machine's speed moves all of them alike."""
    levels = [geometric_mean(calls) for calls in zip(*samples.values(), strict=True)]
    return {
        name: median(levels) * median(_by_round(times, levels)) for name, times in samples.items()
    }


def versus_best(race: Data) -> str:
    marks = AT_EDGE if race["at_edge"] else ""
    if "torch" in race["ran_on"].values():
        marks += ON_TORCH
    return f"{versus(race, race['variant'])} {marks}".strip()
