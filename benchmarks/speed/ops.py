"""The ops as rows of a race: 5-way episodes, from maps in the layout that their backbone gives."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.utils.checkpoint import checkpoint

import toan_kernels as tk
from benchmarks.speed.baselines import best_ops, plain
from benchmarks.speed.baselines.variant import Variant, bind, in_chunks, maybe_compiled
from benchmarks.speed.memory import lean_variants
from benchmarks.speed.search import (
    COMPILED,
    DENSE,
    SDPA_BACKENDS,
    Ladder,
    choices,
    chunks_of,
    sdpa_forms,
)
from benchmarks.speed.timing import Run, Setup, type_name
from benchmarks.speed.watch import winograd_products
from benchmarks.speed.work import Stage, Work

GROUPS = 4
ATTENTION_OPS = ("tomm", "tomm_distance")
SMALL_MAP = 64  # positions, up to which all of an episode's logits fit in cache


class Shape(NamedTuple):
    side: int
    channels: int
    shots: int
    queries: int
    tokens: bool = False  # channels innermost, as a ViT gives them, and not NCHW

    @property
    def map(self) -> str:
        return f"{self.side}×{self.side}×{self.channels}"


PAPER = Shape(19, 64, shots=1, queries=75)
# TOAN's ConvNet; ConvNet-4 and ResNet-12 at 84 pixels; ResNet-18 and ViT-S/14 at 224.
SWEEP = (
    PAPER,
    Shape(5, 64, shots=1, queries=75),
    Shape(5, 640, shots=1, queries=75),
    Shape(7, 512, shots=5, queries=50),
    Shape(16, 384, shots=5, queries=10, tokens=True),  # each query is 2.5 GFLOP
)


@dataclass(frozen=True)
class Op(Work):
    op: str
    shape: Shape = PAPER
    conv: bool = False
    backward: bool = False
    dtype: torch.dtype | None = None

    def __str__(self) -> str:
        words = [f"{self.op} + conv" if self.conv else self.op]
        if self.shape.map != PAPER.map:
            words.append(self.shape.map)
        if self.op != "gpbp":
            words.append(f"{self.shape.shots}-shot")
        if self.dtype:
            words.append(type_name(self.dtype))
        words.append("forward and backward" if self.backward else "forward")
        return ", ".join(words)

    def _sizes(self, setup: Setup) -> tuple[int, int, int, int, int]:
        """Queries, ways, channels, the maps' side, and M."""
        if setup.tiny:
            return 2, 2, 16, 5, 32
        return self.shape.queries, 5, self.shape.channels, self.shape.side, 1024

    def _inputs(self, setup: Setup) -> tuple[dict[str, Tensor], dict[str, Tensor]]:
        """Maps and weights, by the names of the op's arguments."""
        queries, ways, c, side, m = self._sizes(setup)
        query, support = (queries, c, side, side), (ways, self.shape.shots, c, side, side)
        attention = dict(query=query, key=support, value=support)
        maps = {
            "tomm": attention,
            "tomm_distance": attention | dict(target=query),
            "gpbp": dict(prototypes=(queries, ways, c, side, side), query=query),
            "tomm_gpbp": attention | dict(query_features=query),
        }[self.op]
        weights: dict[str, tuple[int, ...]] = {}
        if self.op not in ATTENTION_OPS:
            weights |= dict(
                u=(m, c // GROUPS, 1, 1), v=(m, c // GROUPS, 1, 1), u_bias=(m,), v_bias=(m,)
            )
        if self.conv:
            weights |= dict(conv_weight=(c, m, 3, 3), conv_bias=(c,))
        generator = torch.Generator().manual_seed(0)

        def draw(shape: tuple[int, ...], fan_in: int = 1) -> Tensor:
            x = torch.randn(shape, generator=generator) / fan_in**0.5
            if self.shape.tokens:
                x = x.movedim(-3, -1).contiguous().movedim(-1, -3)
            return x.to(setup.device, setup.dtype).requires_grad_(self.backward)

        return (
            {name: draw(shape) for name, shape in maps.items()},
            {name: draw(shape, math.prod(shape[1:])) for name, shape in weights.items()},
        )

    def _run(self, forward: Callable[[], Tensor], *inputs: dict[str, Tensor]) -> Run:
        leaves = [leaf for group in inputs for leaf in group.values()]
        gradient = None

        def run() -> list[Tensor]:
            nonlocal gradient
            with torch.set_grad_enabled(self.backward):
                out = forward()
            if not self.backward:
                return [out]
            if gradient is None:  # each contender gets it in the layout of its own output
                generator = torch.Generator().manual_seed(1)
                first = torch.randn(len(out), 1, *out.shape[2:], generator=generator).to(out.device)
                gradient = torch.empty_like(out).copy_(first)
                gradient[:, ::2] *= -0.5
            return [out.detach(), *torch.autograd.grad(out, leaves, gradient)]

        return run

    def fused(self, setup: Setup) -> Run:
        maps, weights = self._inputs(setup)
        op = getattr(tk, self.op)
        return self._run(lambda: op(**maps, **weights, backend=setup.backend), maps, weights)

    def plain(self, setup: Setup) -> Run:
        maps, weights = self._inputs(setup)
        return self._run(lambda: getattr(plain, self.op)(**maps, **weights), maps, weights)

    def best(self, setup: Setup, variant: Variant) -> Run:
        maps, weights = self._inputs(setup)
        prepare = partial(best_ops.prepare, variant, self._sizes(setup)[2], weights)
        shared = [name for name in maps if name in ("key", "value")]

        def attend(key: Tensor, value: Tensor, query: Tensor, *rest: Tensor, **w: Tensor) -> Tensor:
            if self.op == "tomm_distance":
                return best_ops.tomm_distance(variant, query, key, value, *rest)
            prototypes = best_ops.tomm(variant, query, key, value)
            return best_ops.gpbp(prototypes, *rest, **w) if rest else prototypes

        op = best_ops.gpbp if self.op == "gpbp" else attend
        if self.backward:
            op = maybe_compiled(op, variant.compiled)
            op = partial(checkpoint, op, use_reentrant=False) if variant.remake else op
        else:
            op = bind(op, prepare(), variant.compiled)

        def forward() -> Tensor:
            last = {name: x.movedim(-3, -1).contiguous() for name, x in maps.items()}
            chunk = partial(op, *map(last.pop, shared), **(prepare() if self.backward else {}))
            out = in_chunks(chunk, variant.chunk, *last.values())
            return out if self.op == "tomm_distance" else out.movedim(-1, -3)

        return self._run(forward, maps, weights)

    def stages(self, setup: Setup) -> list[Stage]:
        sdpa, ladder = sdpa_forms(self.shape.shots), Ladder("chunk", chunks_of(self.shape.queries))
        small = self.shape.side**2 <= SMALL_MAP
        products = ["gemm", "gram"] if self.op == "tomm_distance" and small else ["gemm"]
        if self.op in ATTENTION_OPS and setup.cuda:
            products += ["gemm-aligned"] if self.shape.side**2 % 8 else []
            return [sdpa, SDPA_BACKENDS, choices("attention", *products), COMPILED]
        if self.op in ATTENTION_OPS:
            forms = [form | dict(chunk=n) for form in sdpa for n in (None, 5)]
            for n in (None, 5) if small else (1,):
                forms += [dict(attention=form, chunk=n) for form in (*products, "convs")]
            return [forms, ladder, COMPILED]
        if setup.cuda:
            attention = [sdpa, SDPA_BACKENDS] if self.op == "tomm_gpbp" else []
            return [*attention, DENSE, COMPILED]
        # Without the conv, chunks have to be joined into a copy of Z.
        stages = [choices("chunk", 1, 5, None) if self.conv else choices("chunk", None, 1, 5)]
        if self.op == "tomm_gpbp":
            stages.append(choices("attention", "sdpa-rows", "convs"))
        if setup.exhaustive:
            stages.append(DENSE)
        return [*stages, ladder, COMPILED]

    def lean(self, ranked: list[Variant]) -> list[Variant]:
        return lean_variants(ranked, backward=True)

    def describe(self, setup: Setup) -> dict[str, Any]:
        facts: dict[str, Any] = {"flops": self.flops(setup)}
        if self.op in ATTENTION_OPS and self.shape in SWEEP:
            shape, dtype = f"{self.shape.map}, {self.shape.shots}", type_name(setup.dtype)
            facts["cell"] = dict(op=self.op, shape=shape, dtype=dtype, backward=self.backward)
        return facts

    def flops(self, setup: Setup) -> int:
        """Twice the multiply-adds in the op's matrix products, with Winograd's for the CPU's conv.

        The logits and projections that a backward pass makes again count, as in flash attention.
        """
        queries, ways, c, side, m = self._sizes(setup)
        pairs, positions = queries * ways, side * side
        total = 0
        if self.op != "gpbp":
            # Forward: QK and PV. Backward: QK again, dP, dQ, dK and dV.
            total += pairs * self.shape.shots * positions**2 * c * (7 if self.backward else 2)
        if self.op not in ATTENTION_OPS:
            # Backward: the projection again, and the gradients of its input and its weight.
            total += (pairs + queries) * positions * m * c // GROUPS * (4 if self.backward else 1)
        if self.conv:
            if setup.kernels == "cpu":
                products = winograd_products(m, pairs, side - 2, side - 2)
            else:
                products = pairs * (side - 2) ** 2 * 9
            total += products * m * c * (3 if self.backward else 1)
        return 2 * total


# tomm_gpbp with the conv is all but the encoder of a model, and races among the whole episodes.
# With gradients it is tomm and then gpbp.
OPS = [
    *(Op(op, backward=backward) for op in ATTENTION_OPS for backward in (False, True)),
    Op("tomm", PAPER._replace(shots=5, queries=50)),
    *(Op("gpbp", conv=conv, backward=back) for conv in (False, True) for back in (False, True)),
    Op("tomm_gpbp"),
]


def sweep(setup: Setup) -> list[Op]:
    """The cells of the sweep. Those that are also in OPS are equal to them, and race once."""
    dtypes = [torch.float32, torch.bfloat16] if setup.native_bfloat16 else [torch.float32]
    return [
        Op(op, shape, backward=backward, dtype=None if dtype == setup.dtype else dtype)
        for op in ATTENTION_OPS
        for shape in SWEEP
        for dtype in dtypes
        for backward in (False, True)
    ]
