"""The generated parts of docs/performance.md: fewer columns than the terminal's tables have.

Each part stands between two comments, such as `<!-- results -->` and `<!-- end -->`.
"""

import math
import re
import statistics
from collections import defaultdict
from collections.abc import Iterator

from benchmarks.speed import tables
from benchmarks.speed.cells import AT_EDGE, Data, lead, number, ratio, table, versus
from benchmarks.speed.episodes import MIXED_STEP, WHOLE_MODEL
from benchmarks.speed.nearest import NEAREST
from benchmarks.speed.ops import ATTENTION_OPS, OPS
from benchmarks.speed.paper import TABLES, published_table
from benchmarks.speed.rows import BITOMM
from benchmarks.speed.suite import BEST_FLOAT32
from benchmarks.speed.tables import races_of

MODELS = [*WHOLE_MODEL, MIXED_STEP, *BITOMM]
USUAL_EPISODE = ", 5-way 1-shot, 75 queries"


def _row(name: str, race: Data) -> dict[str, str]:
    cells = tables.time_cells(race)
    del cells["vs plain"]
    name = name.replace("forward and backward", "with backward").removesuffix(", forward")
    return {"Work": name} | cells


def _models(results: Data) -> Iterator[str]:
    races, rows = races_of(MODELS, results), []
    for name, race in races.items():
        rows.append(_row(name.replace(USUAL_EPISODE, ""), race))
        if peaks := race.get("memory_mib"):
            rows[-1]["MiB"] = "; ".join(number(peaks[who]) for who in ("best", "leanest", "fused"))
    if rows:
        yield "### The whole model"
        yield (
            "Episodes are 5-way 1-shot with 75 queries by default. MiB is the peak that one adds: "
            "in the fastest baseline, the leanest, and ours."
        )
        yield table(rows)
    if BEST_FLOAT32 in (mixed := races.get(str(MIXED_STEP), {})).get("samples", ()):
        yield f"The bfloat16 step against best PyTorch in float32: {versus(mixed, BEST_FLOAT32)}."


def _ops(results: Data) -> Iterator[str]:
    races = races_of(OPS, results)
    peak = max((race.get("peak_gflops", 0) for race in races.values()), default=0)
    rows = [
        _row(name, race)
        | ({"Of peak": f"{race['flops'] / race['fused'] / 1e9 / peak:.0%}"} if peak else {})
        for name, race in races.items()
    ]
    if rows:
        yield "### The ops"
        measured = f" The FMA peak is {peak:.0f} GFLOP/s." if peak else ""
        yield f"64×19×19 maps and M = 1024; 75 queries, or 50 at 5 shots.{measured}"
        yield table(rows)


def _nearest(results: Data) -> Iterator[str]:
    races = races_of(NEAREST, results)
    if races:
        yield "### `nearest`"
        yield table([_row(name.removeprefix("nearest, "), race) for name, race in races.items()])
    if weighed := [race for race in races.values() if "memory_mib" in race]:
        ours, leanest = (
            [race["memory_mib"][who] - race["returned_mib"] for race in weighed]
            for who in ("fused", "leanest")
        )
        yield (
            f"Beyond what it returns, a call adds at most {math.ceil(max(ours))} MiB, and the "
            f"leanest baseline {min(leanest):.0f} to {max(leanest):.0f}."
        )


def _sweep(results: Data) -> Iterator[str]:
    cells: dict[str, dict[str, list[str]]] = defaultdict(lambda: defaultdict(list))
    summaries, ops = [], []
    for op in ATTENTION_OPS:
        if races := tables.sweep_races(op, results):
            ops.append(f"`{op}`")
            mean = statistics.geometric_mean(map(lead, races))
            summary = f"- `{op}`: a geometric mean of **{mean:.2f}×**."
            if shares := tables.sweep_memory(races):
                summary += f" With backward it takes {shares[0]} of the fastest baselines' memory,"
                summary += f" and {shares[1]} of the leanest's."
            summaries.append(summary)
        for race in races:
            text = f"{lead(race):.2f}×{AT_EDGE if race['at_edge'] else ''}"
            cells[race["cell"]["shape"]][tables.cell_label(race["cell"])].append(text)
    if ops:
        yield "### The sweep"
        yield f"Our speed over best PyTorch's in the same type, for {' and for '.join(ops)}."
        yield table(
            [
                {"Map, shots": shape} | {label: "; ".join(texts) for label, texts in row.items()}
                for shape, row in cells.items()
            ]
        )
        yield "\n".join(summaries)


def _drop_in(results: Data) -> Iterator[str]:
    rows = [
        {"Example": title, "Speed-up": ratio(row["samples"]["before"], row["samples"]["after"])}
        for title, row in results["drop_in"].items()
    ]
    if rows:
        yield "### The drop-in examples"
        yield "Forward only and in float32, against the code that each replaces."
        yield table(rows)


def results_part(results: Data) -> str:
    """A full run, less the paper's tables."""
    parts = _models, _ops, _nearest, _sweep, tables.losses, _drop_in
    return "\n\n".join([*tables.preamble(results), *(b for part in parts for b in part(results))])


def paper_part(results: Data) -> str:
    """Table IX, and Table X if it raced."""
    names = {str(row.work) for rows in TABLES.values() for row in rows}
    results = results | {"races": {n: race for n, race in results["races"].items() if n in names}}
    blocks = [block for title in TABLES for block in published_table(title, results)]
    return "\n\n".join([*tables.preamble(results), *blocks])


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
