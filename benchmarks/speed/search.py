"""Finding the best PyTorch for a row: one choice at a time, each from the fastest so far."""

import itertools
import math
import time
import warnings
from dataclasses import replace
from typing import Any, NamedTuple

from benchmarks.speed.baselines.best_ops import HAS_ONEDNN
from benchmarks.speed.baselines.variant import Variant
from benchmarks.speed.judge import Judge
from benchmarks.speed.timing import Run, Setup, graphed, seconds
from benchmarks.speed.work import Stage, Work

WARM_SECONDS = 0.5  # an eager call this long needs no warm-up to be ranked
EAGER_TRIALS = 3  # the first also fills the allocator's cache, which a graph doesn't use
CHUNKS = (1, 2, 3, 5, 8, 10, 15, 16, 25, 32, 50, 75)


def choices(name: str, *values: object) -> Stage:
    return [{name: value} for value in values]


COMPILED = choices("compiled", False, True)
DENSE = choices("dense", False, True)
SDPA_BACKENDS = choices("sdpa", None, "FLASH_ATTENTION", "CUDNN_ATTENTION", "EFFICIENT_ATTENTION")


def sdpa_forms(shots: int) -> Stage:
    forms = choices("attention", "sdpa-rows", "sdpa-pairs")
    return forms + choices("attention", "sdpa-shots") if shots > 1 else forms


def product_forms(setup: Setup) -> Stage:
    forms = ["conv", "gemm"] if HAS_ONEDNN and not setup.cuda else ["gemm"]
    return choices("product", *forms)


def chunks_of(count: int) -> list[int]:
    return [size for size in CHUNKS if size < count and count % size == 0]


class Ladder(Stage):
    """Rising sizes for one field, and then None for the whole. The search moves along it until the
    leader has been tried against both of its neighbours. Every step also sets `required`."""

    def __init__(self, field: str, sizes: list[int], **required: Any) -> None:
        self.field, self.sizes = field, [*sizes, None]
        super().__init__({field: size, **required} for size in self.sizes)

    def neighbours(self, variant: Variant) -> list[Variant]:
        at = self.sizes.index(getattr(variant, self.field))
        near = self[max(at - 1, 0) : at] + self[at + 1 : at + 2]
        return [replace(variant, **changes) for changes in near]


def combined(changes: Any) -> dict[str, Any]:
    """Several changes as one. Where two set the same field, the later wins."""
    return {field: value for change in changes for field, value in change.items()}


class Eager(NamedTuple):
    seconds: float
    variant: Variant
    run: Run


class Search:
    """`times` holds the variants that were tried, fastest first; one that can't run has inf."""

    def __init__(self, setup: Setup, work: Work, judge: Judge) -> None:
        self.setup, self.work, self.judge = setup, work, judge
        self.times: dict[Variant, float] = {}
        self.runs: dict[Variant, Run] = {}
        # On a GPU the runs are graphs, and another variant may be the fastest without a graph.
        self.fastest_eager: Eager | None = None

    def explore(self) -> None:
        """Go through the work's stages."""
        stages = self.work.stages(self.setup)
        ladders = [stage for stage in stages if isinstance(stage, Ladder)]
        fixed = [stage for stage in stages if not isinstance(stage, Ladder)]
        eager = [stage[0] for stage in fixed if not stage[0].get("compiled")]
        start = Variant(**combined(eager))
        if self.setup.exhaustive:
            every = [combined(changes) for changes in itertools.product(*fixed)]
            stages = [[{}, *every], *ladders]
        for stage in stages:
            while untried := self._untried(stage, next(iter(self.times), start)):
                for variant in untried:
                    self.attempt(variant)
                if not isinstance(stage, Ladder):
                    break

    @property
    def fastest_sdpa(self) -> list[Variant]:
        return [variant for variant in self.times if variant.uses_sdpa][:1]

    def allows(self, variant: Variant) -> bool:
        return variant not in self.times and (self.setup.compile or not variant.compiles)

    def attempt(self, variant: Variant) -> None:
        try:
            run = self.work.baseline(self.setup, variant)
            self.runs[variant] = graphed(self.setup, run)
            self.times[variant] = self._time(variant)
            if self.setup.cuda:
                self._time_eagerly(variant, run)
        except RuntimeError as error:
            # Not every back end of SDPA takes every GPU, type and shape, nor does all fit in one.
            if not self.setup.cuda:
                raise
            warnings.warn(f"{variant} can't run here: {error}", stacklevel=1)
            self.runs.pop(variant, None)
            self.times[variant] = math.inf
        self.times = dict(sorted(self.times.items(), key=lambda item: item[1]))
        # A run can hold gigabytes, so only those that may still race are kept.
        kept = [*list(self.times)[:2], *self.fastest_sdpa]
        self.runs = {variant: self.runs[variant] for variant in kept if variant in self.runs}

    def _untried(self, stage: Stage, leader: Variant) -> list[Variant]:
        if isinstance(stage, Ladder):
            variants = stage.neighbours(leader)
        else:
            variants = list(dict.fromkeys(replace(leader, **changes) for changes in stage))
        return [variant for variant in variants if self.allows(variant)]

    def _time_eagerly(self, variant: Variant, run: Run) -> None:
        took = min(seconds(self.setup, run) for _ in range(EAGER_TRIALS))
        if self.fastest_eager is None or took < self.fastest_eager.seconds:
            self.fastest_eager = Eager(took, variant, run)

    def _time(self, variant: Variant) -> float:
        setup, run = self.setup, self.runs[variant]
        start = time.perf_counter()
        results = run()
        first = time.perf_counter() - start
        self.judge.check(str(variant), results)
        del results
        hopeless = first > 1.5 * min(self.times.values(), default=math.inf) + 0.05
        if not (variant.compiles or setup.cuda) and (hopeless or first > WARM_SECONDS):
            return first
        times = [seconds(setup, run)]
        while sum(times) < 0.2 and len(times) < (1 if setup.tiny else 10):
            times.append(seconds(setup, run))
        return min(times)
