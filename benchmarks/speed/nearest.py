"""`nearest` as rows of a race, at the shapes of the methods that use it."""

import importlib.util
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

import toan_kernels as tk
from benchmarks.speed.baselines import best_nearest, libraries, plain
from benchmarks.speed.baselines.variant import Variant
from benchmarks.speed.judge import Judge, output_error
from benchmarks.speed.memory import MIB
from benchmarks.speed.search import Ladder, choices, product_forms
from benchmarks.speed.timing import Run, Setup
from benchmarks.speed.work import Stage, Work

TILE_SIDES = (128, 256, 512, 1024, 2304, 4608, 12288)  # roughly; a tile's side divides the whole


class Shape(NamedTuple):
    name: str
    queries: int
    positions: int  # of a query
    channels: int
    ways: int
    shots: int
    keys: int  # of a shot
    k: int
    euclidean: bool = False


SHAPES = (
    Shape("DN4 1-shot", 75, 441, 64, ways=5, shots=1, keys=441, k=3),
    Shape("DN4 5-shot", 75, 441, 64, ways=5, shots=5, keys=441, k=3),
    Shape("token votes", 8, 256, 96, ways=81, shots=3, keys=256, k=1),
    Shape("memory bank", 1, 1024, 384, ways=1, shots=1, keys=50_000, k=1, euclidean=True),
)


def _tile_sides(allowed: list[int]) -> list[int]:
    """For each of TILE_SIDES, the largest allowed side that is no larger."""
    fitting = ([side for side in allowed if side <= most] for most in TILE_SIDES)
    return sorted({max(sides) for sides in fitting if sides})


def search_stages(setup: Setup, rows: int, ways: int, class_size: int, k: int) -> list[Stage]:
    """The eager choices of `best_nearest.searcher`."""
    row_sides = _tile_sides(best_nearest.divisors(rows))
    parts = [size for size in best_nearest.divisors(class_size) if size >= k]
    key_sides = _tile_sides(parts + [class_size * count for count in best_nearest.divisors(ways)])
    if setup.cuda:  # a GPU needs large tiles to stay busy
        tile = dict(rows=None, keys=None)
    else:
        tile = dict(
            rows=max(side for side in row_sides if side <= 512),
            keys=max(side for side in key_sides if side <= 2304),
        )
    selections, products = choices("select", "blocks", "topk"), product_forms(setup)
    if setup.cuda:
        selections.append(dict(select="rounds", product="aligned"))
        products += choices("product", "aligned")
        if setup.dtype != torch.float32:
            products += choices("product", best_nearest.WIDE)
    return [
        [tile],
        selections,
        products,
        Ladder("rows", row_sides),
        Ladder("keys", key_sides),
    ]


COMPILED_SELECTIONS = [dict(select=form, compiled=True) for form in ("tournament", "blocks")]


@dataclass(frozen=True)
class Nearest(Work):
    """A run returns values and indices, and then any gradients."""

    shape: Shape
    backward: bool = False

    def __str__(self) -> str:
        passes = "forward and backward" if self.backward else "forward"
        return f"nearest, {self.shape.name}, {passes}"

    def sizes(self, setup: Setup) -> Shape:
        shape = self.shape
        if not setup.tiny:
            return shape
        ways, shots = min(shape.ways, 3), min(shape.shots, 2)
        return shape._replace(queries=2, positions=9, channels=16, ways=ways, shots=shots, keys=21)

    def inputs(self, setup: Setup) -> tuple[Tensor, Tensor, Tensor]:
        """Unit vectors, query [P, n, d] and key [C, K, m, d], and the values' gradient."""
        s, draw = (
            self.sizes(setup),
            partial(torch.randn, generator=torch.Generator().manual_seed(0)),
        )
        shapes = (s.queries, s.positions, s.channels), (s.ways, s.shots, s.keys, s.channels)
        query, key = (
            F.normalize(draw(shape), dim=-1).to(setup.device, setup.dtype) for shape in shapes
        )
        gradient = draw(s.queries, s.ways, s.positions, s.k).to(setup.device)
        return query.requires_grad_(self.backward), key.requires_grad_(self.backward), gradient

    def run(self, setup: Setup, search: Callable[[Tensor, Tensor], Sequence[Tensor]]) -> Run:
        query, key, gradient = self.inputs(setup)

        def run() -> list[Tensor]:
            values, indices = search(query, key)
            if not self.backward:
                return [values, indices]
            return [values.detach(), indices, *torch.autograd.grad(values, (query, key), gradient)]

        return run

    def fused(self, setup: Setup) -> Run:
        metric = "euclidean" if self.shape.euclidean else "dot"
        options = dict(k=self.shape.k, metric=metric, layout="tokens", backend=setup.backend)
        return self.run(setup, partial(tk.nearest, **options))

    def plain(self, setup: Setup) -> Run:
        shape = self.shape
        return self.run(setup, partial(plain.nearest, k=shape.k, euclidean=shape.euclidean))

    def best(self, setup: Setup, variant: Variant) -> Run:
        s = self.sizes(setup)
        return self.run(setup, best_nearest.nearest(variant, s.shots * s.keys, s.k, s.euclidean))

    def stages(self, setup: Setup) -> list[Stage]:
        s = self.sizes(setup)
        stages = search_stages(setup, s.queries * s.positions, s.ways, s.shots * s.keys, s.k)
        if not self.backward:
            return [*stages, COMPILED_SELECTIONS]
        gradients = choices("gradient", "bags", "scatter")
        # Once more at the end: only the scatter gains from the compiler.
        return [*stages, gradients, COMPILED_SELECTIONS, gradients]

    def compiled(self, variant: Variant) -> list[Variant]:
        gradient = "scatter" if self.backward else None
        return [replace(variant, **form, gradient=gradient) for form in COMPILED_SELECTIONS]

    def judge(self, setup: Setup) -> Judge:
        return NeighbourJudge(setup, self)

    def libraries(self, setup: Setup, judge: Judge) -> dict[str, Run]:
        if self.backward or setup.cuda or setup.dtype != torch.float32:
            return {}
        shape, (query, key, _) = self.shape, self.inputs(setup)
        runs: dict[str, Run] = {}
        key = key.flatten(1, 2)
        if importlib.util.find_spec("faiss"):
            runs["faiss"] = partial(libraries.faiss, query, key, shape.k, shape.euclidean)
            judge.check("faiss", runs["faiss"]())
        if importlib.util.find_spec("maxsim_cpu") and shape.k == 1 and not shape.euclidean:
            runs["maxsim-cpu"] = lambda: [libraries.maxsim(query, key)]
            error = output_error(runs["maxsim-cpu"]()[0], judge.truth[0].sum((2, 3)))
            judge.require("maxsim-cpu", "output", error)
        return runs

    def describe(self, setup: Setup) -> dict[str, Any]:
        s, (query, key, gradient) = self.sizes(setup), self.inputs(setup)
        returned = gradient.numel() * (torch.float32.itemsize + torch.int64.itemsize)
        if self.backward:
            returned += query.nbytes + key.nbytes
        flops = 2 * query.numel() * s.ways * s.shots * s.keys
        return {"flops": flops, "returned_mib": returned / MIB}


class NeighbourJudge(Judge):
    """Of two keys that tie within rounding, either is right. So indices are judged by the scores
    of the keys that they name, and gradients against those of these scores."""

    def __init__(self, setup: Setup, work: Nearest) -> None:
        self.work, self.exact = work, replace(setup, dtype=torch.float32)
        super().__init__(setup, work.plain)
        if self.half:  # a choice may be off by as much as the scores that it was made by
            self.slack["choice of keys"] = self.slack["output"]

    def errors(self, results: Sequence[Tensor]) -> dict[str, float]:
        values, indices, *gradients = results
        named = partial(plain.scores_at, indices=indices, euclidean=self.work.shape.euclidean)
        scores, _, *wanted = self.work.run(self.exact, lambda *x: (named(*x), indices))()
        found = self.compare([values, *gradients], [self.truth[0], *wanted])
        return found | {"choice of keys": output_error(scores, self.truth[0])}


NEAREST = [Nearest(shape, backward) for backward in (False, True) for shape in SHAPES]
