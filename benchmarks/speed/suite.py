"""Runs the races and keeps their results. It needs no pytest:

suite = Suite(Setup.best_device())
for work in works(suite.setup):
    suite.race(work)
print(tables.markdown(suite.results))
"""

import importlib.metadata
import json
import math
import os
import platform
import statistics
import time
from collections.abc import Collection
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch

from benchmarks.speed import memory, watch
from benchmarks.speed.baselines.variant import TORCH_BACKEND, Variant
from benchmarks.speed.episodes import MIXED_STEP, PROFILED, SCALING, WHOLE_MODEL
from benchmarks.speed.judge import OUTPUT_TOLERANCE, output_error
from benchmarks.speed.ops import OPS
from benchmarks.speed.paper import TABLES, took_turns
from benchmarks.speed.race import Result, race
from benchmarks.speed.rows import BITOMM, is_weighed, works
from benchmarks.speed.timing import Effort, Run, Setup, graphed, interleave, type_name
from benchmarks.speed.work import Work
from toan.files import replacing

__all__ = ["Suite", "merged", "save", "works"]

Row = dict[str, Any]

SHORT_EFFORT = Effort(rounds=3)
HEADLINE_EFFORT = Effort(rounds=7, seconds=3.0, rounds_if_beaten=3)
TABLE_EFFORT = Effort(rounds=9)
PARTS = ("races", "in_turn", "scaling", "drop_in")
OPTIONS = ("tiny", "exhaustive", "compile", "quick")
BEST_FLOAT32 = "best in float32"


def machine(setup: Setup) -> Row:
    facts: Row = {
        "date": time.strftime("%Y-%m-%d"),
        "dtype": type_name(setup.dtype),
        "backend": setup.backend,
        "threads": torch.get_num_threads(),
        "cpu": torch.cpu.get_capabilities()["cpu_name"],
        "huge_pages": os.environ.get("THP_MEM_ALLOC_ENABLE") == "1",
        "system": f"{platform.system()} {platform.machine()}",
        "python": platform.python_version(),
        "torch": str(torch.__version__),
    }
    if setup.kernels == "cpu":
        from toan_kernels.backends import cpu  # it may not be built

        facts["instruction_set"] = cpu.instruction_set()
    if setup.kernels == "triton":
        facts["triton"] = importlib.metadata.version("triton")
    if setup.cuda:
        facts["gpu"] = torch.cuda.get_device_name(setup.device)
        facts |= {"cuda": torch.version.cuda, "cudnn": torch.backends.cudnn.version()}
    return facts


def save(path: Path, data: Row) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    with replacing(path) as file:
        file.write(json.dumps(data, indent=1, ensure_ascii=False).encode() + b"\n")


def _require_same(part: str, earlier: Row, later: Row) -> None:
    for key, now in later[part].items():
        if key != "date" and (then := earlier[part].get(key)) != now:
            raise ValueError(
                f"the earlier results were made with {key} {then}, and these with {now}"
            )


def merged(results: list[Row]) -> Row:
    """Several runs on one machine as one. Of a row that more than one has, the last is kept."""
    first, last = results[0], results[-1]
    for each in results:
        _require_same("machine", first, each)
        if each["options"]["tiny"] != first["options"]["tiny"]:
            raise ValueError("a rehearsal at tiny sizes can't be merged with real results")
    joined: Row = {part: {} for part in PARTS}
    for each in results:
        _forget_turns(joined, each["races"])
        for part in PARTS:
            joined[part] |= each.get(part, {})
    return last | joined


def _forget_turns(results: Row, raced_again: Collection[str]) -> None:
    """A table's times in turn hold only for the races that they followed."""
    tables = results["in_turn"].items()
    results["in_turn"] = {title: rows for title, rows in tables if not rows.keys() & raced_again}


class Suite:
    """`results` is plain JSON data. With `record`, that file is rewritten after every row."""

    def __init__(self, setup: Setup, record: Path | None = None) -> None:
        self.setup, self.record = setup, record
        self.results: dict[str, Any] = {
            "machine": machine(setup),
            "options": {name: getattr(setup, name) for name in OPTIONS},
            **{part: {} for part in PARTS},
        }

    def resume(self) -> None:
        """Start from the rows that `record` holds."""
        if not (self.record and self.record.is_file()):
            raise ValueError("--resume needs --record with a file that an earlier run wrote")
        earlier = json.loads(self.record.read_bytes())
        for part in ("machine", "options"):
            _require_same(part, earlier, self.results)
        self.results |= earlier

    def save(self) -> None:
        if self.record:
            save(self.record, self.results)

    def setup_for(self, work: Work) -> Setup:
        return replace(self.setup, dtype=work.dtype or self.setup.dtype)

    def race(self, work: Work, variants: list[Variant] | None = None) -> Row:
        """Race one row. With `variants`, best PyTorch is sought among them alone."""
        start, setup = time.perf_counter(), self.setup_for(work)
        effort = Effort()
        if variants is not None and not setup.cuda:
            effort = SHORT_EFFORT
        elif work in WHOLE_MODEL and not setup.quick:
            effort = HEADLINE_EFFORT
        result = race(
            setup,
            work,
            effort,
            variants=variants,
            with_sdpa=work in OPS and work.op == "tomm",
            beside=self._best_float32(work) if work == MIXED_STEP else None,
        )
        row = _row(result) | work.describe(setup)
        row |= {"searched": variants is None, "may_compile": setup.compile}
        if setup.kernels == "cpu" and work in [*PROFILED, *BITOMM] and not setup.quick:
            row["kernels"] = watch.profile(setup, work.fused(setup))
        if setup.kernels == "cpu" and (work in OPS or "kernels" in row):
            from toan_kernels.backends import cpu

            row["peak_gflops"] = cpu.fma_peak()  # beside each row, since speed drifts
        if is_weighed(work) and not setup.quick and memory.can_measure(setup):
            row |= _memory(setup, work, result)
        row["wall_seconds"] = round(time.perf_counter() - start, 1)
        self.results["races"][str(work)] = row
        _forget_turns(self.results, [str(work)])
        self.save()
        return row

    def take_turns(self, title: str) -> dict[str, Run]:
        """Time the fused models of a table's raced rows in turn, and return what was timed.

        Their own races lie minutes apart, over which a machine's speed drifts by more than
        neighbouring rows differ.
        """
        raced = [row.work for row in TABLES[title] if str(row.work) in self.results["races"]]
        if len(raced) < 2 or took_turns(title, self.results):
            return {}
        runs = {str(work): graphed(self.setup, work.fused(self.setup)) for work in raced}
        for run in runs.values():
            run()
        self.results["in_turn"][title] = interleave(self.setup, runs, TABLE_EFFORT)
        self.save()
        return runs

    def compile_ahead(self, work: Work, variants: list[Variant]) -> None:
        """Fill torch.compile's cache on disk for a later race. Nothing is timed, so many processes
        may do this at once."""
        setup = self.setup_for(work)
        for variant in variants:
            if variant.compiles:
                work.baseline(setup, variant)()

    def _best_float32(self, work: Work) -> dict[str, Run]:
        """The winner of the same work in float32, if that has raced, to be timed beside this."""
        work = replace(work, dtype=None)
        row = self.results["races"].get(str(work))
        if row is None or row["variant"] == "plain":
            return {}
        run = work.baseline(self.setup, Variant.parse(row["variant"]))
        run()
        return {BEST_FLOAT32: run}

    def scaling(self) -> Row:
        """The fused model at ten times the queries, and at ten times the classes."""
        setup = self.setup
        runs = {str(work): graphed(setup, work.fused(setup)) for work in SCALING}
        logits = {name: run()[0] for name, run in runs.items()}
        base = logits[str(SCALING[0])]
        # Each larger episode starts with the smallest, which its own race holds to plain PyTorch.
        for name, larger in logits.items():
            error = output_error(larger[: base.shape[0], : base.shape[1]], base)
            tolerance = max(OUTPUT_TOLERANCE, 32 * torch.finfo(setup.dtype).eps)
            assert error <= tolerance, f"{name}: the shared logits differ by {error:.2e}"

        samples, rows = interleave(setup, runs, Effort(rounds=3)), {}
        for work in SCALING:
            name = str(work)
            row = rows[name] = {
                "pairs": logits[name].numel(),
                "fused": statistics.median(samples[name]),
                "samples": samples[name],
                "io_mib": sum(x.nbytes for x in (*work.inputs(setup), logits[name])) / memory.MIB,
            }
            if memory.can_measure(setup):
                row["memory_mib"] = memory.measure(setup, work, ["fused"])["fused"]
        self.results["scaling"] = rows
        self.save()
        return rows

    def drop_in(self, title: str, before: Run, after: Run) -> Row:
        """An example of docs/drop-in.md against the code that it replaces."""
        error = output_error(after(), before())
        assert error <= OUTPUT_TOLERANCE, f"{title}: before and after differ by {error:.2e}"
        samples = interleave(self.setup, dict(before=before, after=after), Effort(seconds=1.0))
        row = {name: statistics.median(times) for name, times in samples.items()}
        self.results["drop_in"][title] = row | {"samples": samples}
        self.save()
        return row


def _row(result: Result) -> Row:
    variant, medians = str(result.variant or "plain"), result.medians
    eager = {"eager_variant": str(result.eager_variant)} if result.eager_variant else {}
    return {
        "plain": medians["plain"],
        "best": medians[variant],
        "fused": medians["fused"],
        "variant": variant,
        **eager,
        "at_edge": bool(result.variant and result.variant.at_edge),
        "sdpa": medians[str(result.sdpa)] if result.sdpa else None,
        "ran_on": result.ran_on,
        "libraries": {name: medians[name] for name in result.libraries},
        "samples": result.samples,
        # None: it can't run here.
        "trials": {str(r): round(t, 6) if t < math.inf else None for r, t in result.trials.items()},
    }


def _memory(setup: Setup, work: Work, result: Result) -> Row:
    ranked = [variant for variant, time in result.trials.items() if time < math.inf]
    best = result.variant or "plain"
    peaks = memory.measure(setup, work, ["fused", TORCH_BACKEND, *work.lean(ranked), best, "plain"])
    leanest = min(peaks.keys() - {"fused"}, key=peaks.__getitem__)
    names = {"fused": "fused", "plain": "plain", "best": str(best), "leanest": leanest}
    return {"memory_mib": {who: peaks[name] for who, name in names.items()}, "memory_trials": peaks}
