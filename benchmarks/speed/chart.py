"""Table IX as a bar chart: a picture, and the same in text for a terminal."""

from pathlib import Path
from typing import NamedTuple

from matplotlib.figure import Figure

from benchmarks.speed.cells import Data, lead, number
from benchmarks.speed.paper import TITLE_IX, comparable_races
from benchmarks.speed.tables import device_name

TITLE = "Table IX: milliseconds a query, 5-way 1-shot"
TEXT_WIDTH = 40  # characters in the longest bar
FUSED_COLOUR, BEST_COLOUR = "#1f6fb4", "#b4b9c0"


class Bar(NamedTuple):
    name: str
    best: float  # milliseconds a query
    fused: float
    speed_ups: str


def bars(results: Data) -> list[Bar]:
    """Plain PyTorch gets no bar: on its scale the other two couldn't be told apart."""
    found = []
    for name, race in comparable_races(TITLE_IX, results).items():
        best, fused = (1e3 * race[who] / race["queries"] for who in ("best", "fused"))
        speed_ups = f"{lead(race):.1f}× best, {lead(race, 'plain'):.0f}× plain"
        found.append(Bar(name, best, fused, speed_ups))
    return found


def text(results: Data) -> str:
    rows = bars(results)
    longest = max(max(bar.best, bar.fused) for bar in rows)

    def drawn(milliseconds: float, mark: str) -> str:
        length = max(1, round(TEXT_WIDTH * milliseconds / longest))
        return f"{mark * length} {number(milliseconds)}"

    lines = ["░ best PyTorch   █ toan"]
    for bar in rows:
        lines.append(f"{bar.name:<12} {drawn(bar.best, '░')}")
        lines.append(f"{'':<12} {drawn(bar.fused, '█')}   {bar.speed_ups}")
    return "\n".join(lines)


def draw(results: Data, path: Path) -> None:
    rows = bars(results)
    if not rows:
        raise ValueError("these results have no row of Table IX")
    figure = Figure(figsize=(8, 1.1 + 0.4 * len(rows)), dpi=150, layout="constrained")
    axes = figure.subplots()
    places = range(len(rows))
    best = axes.barh([y - 0.2 for y in places], [bar.best for bar in rows], 0.38, color=BEST_COLOUR)
    fused = axes.barh(
        [y + 0.2 for y in places], [bar.fused for bar in rows], 0.38, color=FUSED_COLOUR
    )
    axes.bar_label(best, [number(bar.best) for bar in rows], padding=3, size=8, color="#555555")
    labels = [f"{number(bar.fused)}   {bar.speed_ups}" for bar in rows]
    axes.bar_label(fused, labels, padding=3, size=8, color=FUSED_COLOUR)
    axes.set_yticks(places, [bar.name for bar in rows])
    axes.set_ylim(len(rows) - 0.4, -0.6)
    axes.set_xlim(0, max(max(1.08 * bar.best, 1.45 * bar.fused) for bar in rows))
    axes.set_xlabel("Milliseconds a query; shorter is faster")
    axes.spines[["top", "right"]].set_visible(False)
    axes.tick_params(axis="y", length=0)
    axes.legend([best, fused], ["Best PyTorch", "toan"], loc="upper right", frameon=False)
    machine = results["machine"]
    title = f"Table IX, 5-way 1-shot: {device_name(machine)}, {machine['dtype']}"
    axes.set_title(f"A rehearsal. {title}" if results["options"]["tiny"] else title, size=10)
    path.parent.mkdir(parents=True, exist_ok=True)
    figure.savefig(path)
