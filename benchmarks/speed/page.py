"""The generated parts of docs/performance.md. Each stands between two comments, such as
`<!-- results -->` and `<!-- end -->`."""

import re
import statistics

from benchmarks.speed import tables
from benchmarks.speed.cells import Data, lead, number, table
from benchmarks.speed.episodes import WHOLE_MODEL
from benchmarks.speed.ops import Op

ACROSS_CPUS = [*WHOLE_MODEL, Op("gpbp", conv=True)]


def across_cpus(machines: dict[str, Data]) -> str:
    """A column for each named results file: our speed over best PyTorch's, and our time."""
    rows = []
    for work in ACROSS_CPUS:
        row = {"Work": str(work)}
        for name, results in machines.items():
            if race := results["races"].get(str(work)):
                row[f"`{name}`"] = f"{lead(race):.2f}×, {number(1e3 * race['fused'])} ms"
        rows.append(row)
    return table(rows)


def comparison(short: Data, full: Data) -> str:
    """How much more the short run claims than the wide search does, on the rows that both have."""
    shared = [name for name in short["races"] if name in full["races"]]
    if not shared:
        raise ValueError("the two results files have no row in common")
    rows, excesses = [], {}
    for name in shared:
        quick, wide = short["races"][name], full["races"][name]
        if not wide["searched"]:
            raise ValueError(f"in the second file, {name!r} didn't have the wide search")
        excesses[name] = lead(quick) / lead(wide)
        rows.append(
            {
                "Work": name,
                "Short run": f"{lead(quick):.2f}×",
                "Wide search": f"{lead(wide):.2f}×",
                "Quotient": f"{excesses[name]:.2f}",
                "Same winner": "yes" if quick["variant"] == wide["variant"] else "no",
            }
        )
    summary = (
        f"Over {len(shared)} rows, the short run's lead over best PyTorch is "
        f"{statistics.geometric_mean(excesses.values()):.2f} of that with the wide search "
        f"(geometric mean), and from {min(excesses.values()):.2f} to {max(excesses.values()):.2f} "
        "in single rows."
    )
    return f"{table(rows)}\n\n{summary}"


def filled(page: str, part: str, text: str) -> str:
    pattern = re.compile(f"(<!-- {part} -->\n).*?(<!-- end -->)", re.DOTALL)
    if not pattern.search(page):
        raise ValueError(f"the page has no <!-- {part} --> … <!-- end -->")
    return pattern.sub(lambda match: f"{match[1]}\n{text}\n\n{match[2]}", page)


def refreshed(page: str, results: Data, machines: dict[str, Data], short: Data | None) -> str:
    page = filled(page, "results", tables.markdown(results, brief=True))
    page = filled(page, "across CPUs", across_cpus(machines))
    if short is None:
        return page
    minutes = sum(race["wall_seconds"] for race in short["races"].values()) / 60
    summary = comparison(short, results).rpartition("\n")[2]
    return filled(page, "short run", f"{summary} Its races took {minutes:.1f} minutes.")
