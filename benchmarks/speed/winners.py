"""The variants that the wide search found best, for the short run to start from.

winners.json maps each machine that has been recorded to its rows, and a row to its fastest
variants. It holds no times.
"""

import json
from dataclasses import replace
from pathlib import Path

from benchmarks.speed.baselines.best_ops import HAS_ONEDNN
from benchmarks.speed.baselines.variant import TORCH_BACKEND, Variant
from benchmarks.speed.cells import Data
from benchmarks.speed.suite import machine
from benchmarks.speed.timing import Setup
from benchmarks.speed.work import Work

FILE = Path(__file__).resolve().parents[1] / "results" / "winners.json"
WORTH_COMPILING = 1.02  # a smaller gain is within a race's noise, and compiling takes many seconds


def label(facts: Data) -> str:
    if "gpu" in facts:
        return f"GPU {facts['gpu']}"
    return f"CPU {facts['cpu']} ({facts.get('instruction_set')})"


def _ranked(row: Data) -> dict[Variant, float]:
    """A row's variants, fastest first, but for the torch back end, which always races."""
    times = {Variant.parse(name): time for name, time in row["trials"].items() if time}
    times.pop(TORCH_BACKEND, None)
    if row["variant"] in row["trials"] and (winner := Variant.parse(row["variant"])) in times:
        times[winner] = min(times.values())  # the race measured it better than the search did
        times = {winner: times[winner]} | times
    return times


def finalists(row: Data) -> list[Variant]:
    """The fastest variant of a raced row, and the fastest other that needs no compiler."""
    times = _ranked(row)
    eager = [variant for variant in times if not variant.compiles][:2]
    first = next(iter(times), None)
    if first is None or not first.compiles:
        return eager
    if eager and times[eager[0]] < WORTH_COMPILING * times[first]:
        return eager
    return [first, *eager[:1]]


def with_compiled(work: Work, row: Data) -> list[Variant]:
    """A raced row's finalists, and what torch.compile may make of the fastest."""
    variants = finalists(row)
    return [*variants, *(work.compiled(variants[0]) if variants else [])]


def recorded(setup: Setup, work: Work) -> list[Variant] | None:
    """The finalists on a machine of this name, or else the winner on each recorded CPU or GPU.
    None, for the search, if none of them has raced the row."""
    if setup.tiny:  # the recorded tiles don't fit
        return None
    machines, name = json.loads(FILE.read_bytes()), label(machine(setup))
    kind = "GPU" if setup.cuda else "CPU"
    own = machines.get(name, {}).get(str(work))
    others = [rows.get(str(work)) for other, rows in machines.items() if other.startswith(kind)]
    names = own or [variants[0] for variants in others if variants]
    variants = [Variant.parse(text) for text in dict.fromkeys(names)]
    if not own:  # which of these two is faster differs from one CPU to the next
        variants += [replace(v, product="gemm") for v in variants if v.product == "conv"]
    if not setup.compile:
        variants = [variant for variant in variants if not variant.compiles]
    return [variant for variant in variants if variant.product != "conv" or HAS_ONEDNN] or None


def remember(results: Data) -> Data:
    """The file's contents, updated with the rows of `results` that had the wide search."""
    machines = json.loads(FILE.read_bytes())
    rows = machines.setdefault(label(results["machine"]), {})
    for name, row in results["races"].items():
        if row["searched"] and row["may_compile"]:
            rows[name] = [str(variant) for variant in finalists(row)]
    return machines
