"""Results as Markdown."""

import statistics
from collections import defaultdict
from collections.abc import Iterator
from typing import Any

from benchmarks.speed.cells import (
    AT_EDGE,
    ON_TORCH,
    Data,
    eager_race,
    lead,
    number,
    ratio,
    share,
    table,
    versus,
    versus_best,
)
from benchmarks.speed.episodes import FLOAT32_INFERENCE, MIXED_STEP, PROFILED, WHOLE_MODEL
from benchmarks.speed.nearest import NEAREST
from benchmarks.speed.ops import ATTENTION_OPS, OPS
from benchmarks.speed.paper import FLOAT32_NAME, TABLES, orders_in_words, published_table
from benchmarks.speed.rows import BITOMM
from benchmarks.speed.suite import BEST_FLOAT32
from benchmarks.speed.work import Work

MEMORY = {"plain": "Plain", "best": "Fastest", "leanest": "Leanest", "fused": "Fused"}


def time_cells(race: Data) -> dict[str, str]:
    cells = {
        **{f"{who.title()}, ms": number(1e3 * race[who]) for who in ("plain", "best", "fused")},
        "vs plain": versus(race, "plain"),
        "vs best": versus_best(race),
    }
    if eager := eager_race(race):
        cells |= {"Best, eager, ms": number(1e3 * eager.best)}
        cells |= {"Fused, eager, ms": number(1e3 * eager.fused), "vs best, eager": eager.versus}
    return cells


def _memory(peaks: Data) -> dict[str, str]:
    """Best PyTorch is the fastest baseline, and another may be the leanest."""
    known = {who: title for who, title in MEMORY.items() if who in peaks}
    return {f"{title}, MiB": number(peaks[who]) for who, title in known.items()} | {
        f"Of {title.lower()}": share(peaks["fused"], peaks[who])
        for who, title in known.items()
        if who in ("best", "leanest")
    }


def races_of(works: list[Any], results: Data) -> dict[str, Data]:
    return {str(w): results["races"][str(w)] for w in works if str(w) in results["races"]}


def line(work: Work, race: Data) -> str:
    """One race in a line of text."""
    titles = {
        row.work: f"{title.partition(':')[0]}, {row.name}"
        for title, rows in TABLES.items()
        for row in rows
    } | {FLOAT32_INFERENCE: f"Table IX, {FLOAT32_NAME}"}
    times = ", ".join(f"{who} {number(1e3 * race[who]):>5}" for who in ("fused", "best", "plain"))
    text = f"{titles.get(work, str(work)):<44} {times} ms: {versus_best(race)}"
    if eager := eager_race(race):
        times = f"fused {number(1e3 * eager.fused):>5}, best {number(1e3 * eager.best):>5}"
        text += f"\n{'  as eager calls':<44} {times} ms: {eager.versus}"
    return text


def device_name(machine: Data) -> str:
    if "gpu" in machine:
        return machine["gpu"]
    kernels = "Triton interpreter" if "triton" in machine else "no kernels"
    threads = "1 thread" if machine["threads"] == 1 else f"{machine['threads']} threads"
    return f"{machine['cpu']} ({machine.get('instruction_set', kernels)}), {threads}"


def hardware(results: Data) -> str:
    m = results["machine"]
    device = device_name(m)
    if "gpu" in m:
        triton = f", Triton {m['triton']}" if "triton" in m else ""
        device += f" (CUDA {m['cuda']}{triton})"
    elif m["huge_pages"]:
        device += ", huge pages on in PyTorch"
    software = f'`backend="{m["backend"]}"`, PyTorch {m["torch"]}'
    return f"{device}, {m['dtype']} unless a row says otherwise, {software}, {m['date']}."


def _caveats(results: Data) -> Iterator[str]:
    races = results["races"]

    def which(names: list[str]) -> str:
        return "every row" if len(names) == len(races) else f"{len(names)} of {len(races)} rows"

    if "gpu" in results["machine"]:
        yield "Best and fused are replayed as CUDA graphs, except where a figure says eager."
    if results["options"]["tiny"]:
        yield "**A rehearsal at tiny sizes. These figures mean nothing.**"
    if eager := [name for name, race in races.items() if not race["may_compile"]]:
        yield (
            f"**torch.compile was left out of {which(eager)}, so best PyTorch may be slower there "
            "than it can be.**"
        )
    if narrow := [name for name, race in races.items() if not race["searched"]]:
        yield f"In {which(narrow)}, best PyTorch was sought among an earlier search's winners."


def _whole_model(results: Data) -> Iterator[str]:
    races = races_of([*WHOLE_MODEL, MIXED_STEP, *BITOMM], results)
    if races:
        yield "### The whole model"
        yield table(
            [
                {"Work": n, **time_cells(r), "Best PyTorch was": r["variant"]}
                for n, r in races.items()
            ]
        )
    mixed = races.get(str(MIXED_STEP))
    if mixed and BEST_FLOAT32 in mixed["samples"]:
        yield f"The bfloat16 step against best PyTorch in float32: {versus(mixed, BEST_FLOAT32)}."
    if rows := [
        {"Work": n, **_memory(r["memory_mib"])} for n, r in races.items() if "memory_mib" in r
    ]:
        yield "The peak memory that an episode adds:"
        yield table(rows)


def cell_label(cell: Data) -> str:
    return f"{cell['dtype']}, {'with backward' if cell['backward'] else 'forward'}"


def _summary(races: list[Data]) -> str:
    ratios = [lead(race) for race in races]
    mean = statistics.geometric_mean(ratios)
    worst = races[ratios.index(min(ratios))]["cell"]
    return (
        f"Over {len(races)} cells the geometric mean is **{mean:.2f}×**, "
        f"and the worst is **{min(ratios):.2f}×** ({worst['shape']}-shot, {cell_label(worst)})."
    )


def sweep_races(op: str, results: Data) -> list[Data]:
    return [race for race in results["races"].values() if race.get("cell", {}).get("op") == op]


def sweep_memory(races: list[Data]) -> tuple[str, str] | None:
    """Our summed peaks as a share of the fastest baselines' and of the leanest's, if measured."""
    peaks = [race["memory_mib"] for race in races if "memory_mib" in race]
    if not peaks:
        return None
    ours, fastest, leanest = (sum(p[who] for p in peaks) for who in ("fused", "best", "leanest"))
    return share(ours, fastest), share(ours, leanest)


def _sweep(results: Data) -> Iterator[str]:
    among_ops = races_of(OPS, results).values()
    for op in ATTENTION_OPS:
        races = sweep_races(op, results)
        rows: dict[str, dict[str, str]] = defaultdict(dict)
        weighed = []
        for race in races:
            cell = race["cell"]
            text = f"{versus_best(race)}, {number(1e3 * race['fused'])} ms"
            if eager := eager_race(race):
                text += f"; eager {eager.lead:.2f}×, {number(1e3 * eager.fused)} ms"
            rows[cell["shape"]][cell_label(cell)] = text
            if peaks := race.get("memory_mib"):
                weighed.append(
                    {"Map, shots": cell["shape"], "Type": cell["dtype"], **_memory(peaks)}
                )
        if any(race not in among_ops for race in races):
            yield f"### The sweep: `{op}`"
            yield f"Our speed over best PyTorch's in the same type, and our time. {_summary(races)}"
            yield table([{"Map, shots": shape, **row} for shape, row in rows.items()])
        if shares := sweep_memory(races):
            fastest, leanest = shares
            yield (
                f"The peak memory that `{op}` adds with backward, all gradients included. Summed, "
                f"it is **{fastest}** of the fastest baselines' and **{leanest}** of the leanest's."
            )
            yield table(weighed)


def _ops(results: Data) -> Iterator[str]:
    races = races_of(OPS, results)
    peak = max((race.get("peak_gflops", 0) for race in races.values()), default=0)
    rows = []
    for name, race in races.items():
        rate = race["flops"] / race["fused"] / 1e9
        row = {"Op": name, **time_cells(race)}
        row["vs best SDPA"] = f"{race['sdpa'] / race['fused']:.1f}×" if race["sdpa"] else ""
        row |= {"GFLOP/s": number(rate)} | ({"Of peak": f"{rate / peak:.0%}"} if peak else {})
        rows.append(row | {"Best PyTorch was": race["variant"]})
    if rows:
        yield "### The ops"
        measured = f" The measured FMA peak is {peak:.0f} GFLOP/s." if peak else ""
        yield f"64×19×19 maps and M = 1024; 75 queries, or 50 at 5 shots.{measured}"
        yield table(rows)


def _beyond_returned(race: Data) -> dict[str, str]:
    returned = race["returned_mib"]
    return {"Returned, MiB": number(returned)} | {
        f"{title}, MiB": f"{max(0, race['memory_mib'][who] - returned):,.0f}"
        for who, title in MEMORY.items()
    }


def _nearest(results: Data) -> Iterator[str]:
    races = {n.removeprefix("nearest, "): r for n, r in races_of(NEAREST, results).items()}
    if not races:
        return
    leads = [lead(race) for race in races.values()]
    yield "### `nearest`"
    yield (
        f"Over {len(races)} rows the geometric mean against best PyTorch is "
        f"**{statistics.geometric_mean(leads):.2f}×**, and the worst is **{min(leads):.2f}×**."
    )
    yield table(
        [
            {"Work": name, **time_cells(race)}
            | {f"{library}, ms": number(1e3 * time) for library, time in race["libraries"].items()}
            | {"Best PyTorch was": race["variant"]}
            for name, race in races.items()
        ]
    )
    weighed = {name: race for name, race in races.items() if "memory_mib" in race}
    if weighed:
        yield "The peak memory that a call adds beyond what it returns, which includes gradients:"
        yield table([{"Work": name, **_beyond_returned(race)} for name, race in weighed.items()])


def _kernels(results: Data) -> Iterator[str]:
    for name, race in races_of([*PROFILED, *BITOMM], results).items():
        ops, rows = race.get("kernels", {}), []
        total = sum(op["seconds"] for op in ops.values())
        for label, op in ops.items():
            rate = op["flops"] / op["seconds"] / 1e9
            row = {"Op": label, "ms": number(1e3 * op["seconds"])}
            row["Of the time"] = f"{op['seconds'] / total:.0%}"
            if rate:
                row |= {"GFLOP/s": number(rate), "Of peak": f"{rate / race['peak_gflops']:.0%}"}
            rows.append(row)
        if rows:
            yield f"### Kernels: {name}"
            yield f"The FMA peak, measured beside them, is {race['peak_gflops']:.0f} GFLOP/s."
            yield table(rows)


def _scaling(results: Data) -> Iterator[str]:
    columns = {
        "pairs": ("Pairs", 1),
        "fused": ("Fused, ms", 1e3),
        "memory_mib": ("Added memory, MiB", 1),
        "io_mib": ("Inputs and outputs, MiB", 1),
    }
    if results["scaling"]:
        base = next(iter(results["scaling"].values()))
        yield "### Scaling"
        yield table(
            [
                {"Work": name}
                | {
                    title: f"{number(unit * row[key])} ({share(row[key], base[key])}×)"
                    for key, (title, unit) in columns.items()
                    if key in row
                }
                for name, row in results["scaling"].items()
            ]
        )


def _drop_in(results: Data) -> Iterator[str]:
    rows = [
        {"Example": title}
        | {f"`{who}`, ms": number(1e3 * row[who]) for who in ("before", "after")}
        | {"Speed-up": ratio(row["samples"]["before"], row["samples"]["after"])}
        for title, row in results["drop_in"].items()
    ]
    if rows:
        yield "### The drop-in examples"
        yield "Forward only and in float32, against the code that each replaces."
        yield table(rows)


def losses(results: Data) -> Iterator[str]:
    races = results["races"]
    lost = [f"- {name}: {versus_best(r)}" for name, r in races.items() if lead(r) < 1]
    eagerly = {name: eager_race(race) for name, race in races.items()}
    lost += [f"- {name}, eager: {e.versus}" for name, e in eagerly.items() if e and e.lead < 1]
    if races:
        yield "### Where best PyTorch is faster"
        yield "\n".join(lost) or "In none of these rows."


def _marks(results: Data) -> Iterator[str]:
    races = results["races"].values()
    if any(race["at_edge"] for race in races):
        yield f"{AT_EDGE} Best PyTorch won at the edge of its search, with chunks of one."
    on_torch = {op for race in races for op, ran in race["ran_on"].items() if ran == "torch"}
    if on_torch:
        ops = ", ".join(f"`{op}`" for op in sorted(on_torch))
        yield f"{ON_TORCH} An op of this row ran on the `torch` back end ({ops})."


def preamble(results: Data) -> list[str]:
    """The machine, and what a reader must know before any figure."""
    return [hardware(results), *_caveats(results), *_marks(results)]


def markdown(results: Data) -> str:
    """Every table for which `results`, those of a Suite, have a row."""
    blocks = preamble(results)
    for title in TABLES:
        blocks += [*published_table(title, results), *orders_in_words(title, results)]
    blocks += [*_whole_model(results), *_ops(results), *_nearest(results)]
    blocks += [*_sweep(results), *losses(results), *_kernels(results)]
    return "\n\n".join([*blocks, *_scaling(results), *_drop_in(results)])
