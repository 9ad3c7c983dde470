"""Searches for faster configurations on this GPU: `python -m toan_kernels tune`.

Each round tries the neighbours of every entry of the table. Other processes compile them side by
side; this one then checks and times them, with the GPU to itself.
"""

import functools
import math
import multiprocessing
from collections.abc import Iterable, Iterator
from concurrent.futures import ProcessPoolExecutor
from contextlib import contextmanager
from dataclasses import replace
from typing import Any, NamedTuple

import torch
from torch import Tensor
from triton.compiler.errors import CompilationError
from triton.runtime.errors import OutOfResources

from . import launch
from .samples import counts_of, on_triton, output_gradient, relative_error, sample
from .tables import Config, Table, kernel_of
from .timing import device_seconds
from .workloads import DTYPES, KERNELS, SIZES, inputs

GAIN = 0.97  # a neighbour must take less than this share of the time, or it may be noise
AGREEMENT = {"half": 2e-2, "float32": 1e-4}  # with the table's own results
FLOAT32_PRODUCTS = ("ieee", "tf32x3", "bf16x6")  # those that meet float32's error bounds
LIMITS = {"rows": (16, 128), "width": (16, 256), "keys": (16, 128), "relations": (16, 256)}


class Run(NamedTuple):
    """An op at one of SIZES, under a whole table of one precision."""

    device: torch.device
    precision: str
    configs: dict[str, Config]
    op: str
    sizes: str
    backward: bool


def sizes_for(entry: str) -> tuple[str, ...]:
    """Where an entry is timed."""
    if entry.startswith("tomm") and entry.endswith("_wide"):  # more channels go to the next two
        return ("full",)
    if entry.endswith("_wide") or entry in ("tomm_weights", "tomm_dlogits"):
        return ("384",)
    if entry.endswith("_narrow"):
        return ("narrow",)
    if entry.startswith("gpbp_bwd"):  # the paper's sizes have kernels of their own
        return ("padded", "narrow")
    return ("paper", "narrow") if "gpbp" in entry else ("paper", "5-shot")


def neighbours(entry: str, config: Config, precision: str) -> list[Config]:
    # A plain entry's width also decides which maps count as wide, so it stays.
    sides = [side for side in LIMITS if side != "width" or sizes_for(entry)[-1] == "384"]
    found = []
    for side in sides:
        for factor in (0.5, 2):
            size: Any = int(getattr(config, side) * factor)
            if LIMITS[side][0] <= size <= LIMITS[side][1]:
                resized = replace(config, **{side: size})
                found += [resized, resized.with_warps(int(config.warps * factor))]
    found += [config.with_warps(config.warps // 2), config.with_warps(config.warps * 2)]
    found += [replace(config, stages=config.stages + step) for step in (-1, 1)]
    if KERNELS[kernel_of(entry)].shares_rows:
        found += [replace(config, per_sm=config.per_sm + step) for step in (-1, 1)]
    if config.registers:  # a cap fits only the tiles that it was chosen for
        found = [replace(other, registers=0) for other in (config, *found)]
    if precision == "float32" and not entry.startswith("tomm"):
        found += [replace(config, products=products) for products in FLOAT32_PRODUCTS]
    possible = [c for c in found if c.warps in (4, 8) and 1 <= c.stages <= 4 and c.per_sm >= 1]
    return [c for c in dict.fromkeys(possible) if c != config]


def runs_of(
    device: torch.device, table: Table, precision: str, entry: str, config: Config
) -> list[Run]:
    kernel = KERNELS[kernel_of(entry)]
    configs = table[precision] | {entry: config}
    return [
        Run(device, precision, configs, kernel.op, s, kernel.backward) for s in sizes_for(entry)
    ]


@contextmanager
def in_force(run: Run) -> Iterator[None]:
    with launch.float32_as("ieee", "ieee"), launch.using(run.configs):
        yield


@functools.lru_cache(maxsize=4)
def sampled(device: torch.device, precision: str, op: str, sizes: str) -> Any:
    shapes = inputs(op, SIZES[sizes], DTYPES[precision])
    return sample(op, shapes, counts_of(shapes), device)


def arguments(run: Run) -> tuple[Any, Tensor | None]:
    x = sampled(run.device, run.precision, run.op, run.sizes)
    grad = output_gradient(on_triton(x, None)["result"]) if run.backward else None
    return x, grad


def fits(run: Run) -> bool:
    """Running it leaves its kernels in Triton's cache, where the timing process finds them."""
    try:
        with in_force(run):
            on_triton(*arguments(run))
    except OutOfResources:
        return False
    except (CompilationError, RuntimeError) as error:  # the second is a pass of the compiler
        print(f"  left out, as {run.op} at {run.sizes} raised {error!r:.200}", flush=True)
        return False
    return True


def seconds(run: Run, baseline: Run) -> float:
    """Infinite if its results aren't the baseline's."""
    with in_force(baseline):
        given = arguments(baseline)
        expected = on_triton(*given)
    with in_force(run):
        got = on_triton(*given)
        if not all(
            relative_error(got[n], t) <= AGREEMENT[run.precision] for n, t in expected.items()
        ):
            print(f"  wrong results, so left out: {run.op} at {run.sizes}", flush=True)
            return math.inf
        return min(device_seconds(lambda: on_triton(*given), run.device) for _ in range(2))


def tune(
    device: torch.device,
    table: Table,
    entries: Iterable[tuple[str, str]],
    rounds: int,
    workers: int,
) -> Iterator[Table]:
    """The table after each round. `entries` are (precision, name); one with no gain is done."""
    table = {precision: dict(configs) for precision, configs in table.items()}
    open_entries = list(entries)
    with ProcessPoolExecutor(workers, multiprocessing.get_context("spawn")) as pool:

        def fitting(precision: str, entry: str, configs: list[Config]) -> list[Any]:
            runs = [runs_of(device, table, precision, entry, config) for config in configs]
            return [[pool.submit(fits, run) for run in each] for each in runs]

        for _ in range(rounds):
            for precision, entry in open_entries:  # first, as every neighbour's op needs them too
                fitting(precision, entry, [table[precision][entry]])
            tried = {(p, e): neighbours(e, table[p][e], p) for p, e in open_entries}
            compiling = {place: fitting(*place, configs) for place, configs in tried.items()}
            for place, futures in compiling.items():
                pairs = zip(tried[place], futures, strict=True)
                tried[place] = [c for c, each in pairs if all([f.result() for f in each])]

            winners = {place: _fastest(device, table, *place, tried[place]) for place in tried}
            # Loads run furthest ahead, in the most shared memory, in the widest maps of one tile.
            roomy = {}
            for (precision, entry), config in winners.items():
                if config != table[precision][entry]:
                    run = runs_of(device, table, precision, entry, config)[0]
                    widest = "wide" if run.sizes == "384" else "full"
                    roomy[precision, entry] = pool.submit(fits, run._replace(sizes=widest))
            open_entries = [place for place, future in roomy.items() if future.result()]
            for precision, entry in open_entries:
                table[precision][entry] = winners[precision, entry]
            yield table


def _fastest(
    device: torch.device, table: Table, precision: str, entry: str, others: list[Config]
) -> Config:
    present = table[precision][entry]
    baselines = runs_of(device, table, precision, entry, present)
    times = {}
    for config in [present, *others]:
        runs = runs_of(device, table, precision, entry, config)
        times[config] = [seconds(*pair) for pair in zip(runs, baselines, strict=True)]
    best = min(times, key=lambda config: math.prod(times[config]))
    if math.prod(times[best]) > GAIN ** len(baselines) * math.prod(times[present]):
        best = present
    before, after = (", ".join(f"{1e6 * t:,.0f}" for t in times[c]) for c in (present, best))
    print(f"{precision} {entry}: {before} µs" + ("" if best == present else f" → {after} µs"))
    return best
