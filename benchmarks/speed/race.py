"""A race: find the best PyTorch, check every result, and time the contenders in turn."""

import math
import statistics
from dataclasses import dataclass

from benchmarks.speed import watch
from benchmarks.speed.baselines.variant import TORCH_BACKEND, Variant
from benchmarks.speed.cells import BEST_EAGER, FUSED_EAGER
from benchmarks.speed.search import Search
from benchmarks.speed.timing import CLOSE, SLOW_SECONDS, Effort, Run, Setup, graphed, interleave
from benchmarks.speed.work import Work

FAR_BEHIND = 2  # times the best PyTorch's time


@dataclass
class Result:
    medians: dict[str, float]  # seconds, of "plain", "fused" and whatever else raced
    samples: dict[str, list[float]]
    trials: dict[Variant, float]  # the search's times, fastest first
    variant: Variant | None  # the winner among the baselines. None: nothing beat plain PyTorch
    eager_variant: Variant | None  # on a GPU, the fastest without a graph
    sdpa: Variant | None  # the fastest with scaled_dot_product_attention, if asked for
    ran_on: dict[str, str]  # the back end that each of our ops took
    libraries: list[str]  # the other libraries that raced


def race(
    setup: Setup,
    work: Work,
    effort: Effort,
    *,
    variants: list[Variant] | None = None,
    with_sdpa: bool = False,
    beside: dict[str, Run] | None = None,
) -> Result:
    """Race plain PyTorch, the search's finalists and our ops. The runs `beside` take turns too.

    `variants` are tried in place of the search, unless none of them can run here. The torch back
    end is tried in any case. On a GPU, best and fused race both as graphs and as eager calls.
    """
    judge = work.judge(setup)
    fused_call = work.fused(setup)
    fused = graphed(setup, fused_call)
    judge.check(f'backend="{setup.backend}"', fused())
    ran_on = watch.back_ends(setup, work.fused(setup))
    libraries = work.libraries(setup, judge)
    search = Search(setup, work, judge)
    for variant in variants or []:
        if search.allows(variant):
            search.attempt(variant)
    if variants is None or set(search.times.values()) == {math.inf}:
        search = Search(setup, work, judge)
        search.explore()
    if search.allows(TORCH_BACKEND):
        search.attempt(TORCH_BACKEND)

    trials, fastest = search.times, min(search.times.values())
    if fastest == math.inf:
        raise RuntimeError(f"no variant of {work} can run here; the warnings say why")
    finalists = [variant for variant in list(trials)[:2] if trials[variant] <= CLOSE * fastest]
    sdpa = next((v for v in search.fastest_sdpa if with_sdpa and v in search.runs), None)
    if sdpa:
        finalists.append(sdpa)
    baselines = {str(variant): search.runs[variant] for variant in finalists}
    # Where plain PyTorch is slow and far behind, the call that gave the judge its results is its
    # only one: repeating it would take most of the benchmark's time.
    samples = {"plain": [round(judge.plain_seconds, 3)]}
    if setup.cuda or judge.plain_seconds < max(2 * SLOW_SECONDS, FAR_BEHIND * fastest):
        baselines["plain"] = work.plain(setup)
    runs = {**baselines, "fused": fused, **libraries, **(beside or {})}
    eager_variant = None
    if eager := search.fastest_eager:
        judge.check(FUSED_EAGER, fused_call())
        runs |= {BEST_EAGER: eager.run, FUSED_EAGER: fused_call}
        eager_variant = eager.variant
    del judge, search

    samples |= interleave(setup, runs, effort, baselines)
    medians = {name: statistics.median(times) for name, times in samples.items()}
    winner = min(baselines, key=medians.__getitem__)
    variant = next((variant for variant in finalists if str(variant) == winner), None)
    return Result(medians, samples, trials, variant, eager_variant, sdpa, ran_on, list(libraries))
