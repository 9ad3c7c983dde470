"""Looking into a run of our ops: which back end each takes, and where the time goes."""

import statistics
import time
from collections import defaultdict
from collections.abc import Callable
from contextlib import ExitStack
from functools import partial
from typing import Any
from unittest.mock import patch

from torch import Tensor

from benchmarks.speed.timing import Run, Setup, seconds
from toan_kernels.backends.plan import Plan
from toan_kernels.inputs import OPS, Attention, Bilinear, Stem
from toan_kernels.ops.common.eager import Planned

REST = "PyTorch's own ops, and Python"
ROUNDS = 5


def back_ends(setup: Setup, run: Run) -> dict[str, str]:
    """The back end of each op that `run` calls. An op that ran on the torch back end even once is
    listed with that."""
    took: dict[str, str] = {}
    run_plan = Planned._run

    def spy(planned: Planned[Any], plan: Plan[Any], x: Any) -> Any:
        if took.get(OPS[type(x)]) != "torch":
            took[OPS[type(x)]] = plan.backend
        return run_plan(planned, plan, x)

    with patch.object(Planned, "_run", spy):
        run()
    return took


def _time_kernels(run: Run, report: Callable[[str, Plan[Any], Any, float], object]) -> None:
    """Reports the name, plan, inputs and seconds of each pass of a CPU plan that `run` makes, and
    of each step of a model's planned inference."""
    from toan_kernels.backends.cpu.encoder import Encoder  # they may not be built
    from toan_kernels.backends.cpu.layout import CpuPlan
    from toan_kernels.backends.cpu.tail import Tail

    running = []

    def timed(method: Callable[..., Any], suffix: str) -> Callable[..., Any]:
        def call(plan: Plan[Any], x: Any, *rest: Any) -> Any:
            running.append(time.perf_counter())
            results = method(plan, x, *rest)
            spent = time.perf_counter() - running.pop()
            if not running:  # or else this plan is part of another
                report(OPS[type(x)] + suffix, plan, x, spent)
            return results

        return call

    def timed_step(method: Callable[..., Any], name: str) -> Callable[..., Any]:
        def call(step: Any, weights: Any, *inputs: Tensor) -> Any:
            start = time.perf_counter()
            results = method(step, weights, *inputs)
            report(name, step, inputs, time.perf_counter() - start)
            return results

        return call

    with ExitStack() as patches:
        for step, name in ((Encoder, "encoder"), (Tail, "tail")):
            patches.enter_context(patch.object(step, "__call__", timed_step(step.__call__, name)))
        for kind in CpuPlan.__subclasses__():
            patches.enter_context(patch.object(kind, "forward", timed(kind.forward, "")))
            patches.enter_context(patch.object(kind, "backward", timed(kind.backward, "_backward")))
        run()


def winograd_products(inputs: int, maps: int, height: int, width: int) -> int:
    """Products for one pair of channels in the cpu back end's conv with outputs of this size."""
    from toan_kernels.backends.cpu.winograd import (  # they may not be built
        tile_products,
        winograd_tile,
    )

    return maps * tile_products(winograd_tile(inputs, maps, height, width), height, width)


def _attention(x: Attention) -> int:
    """One of attention's products. The model's keys and values are equally wide."""
    return x.query.numel() * x.key.shape[1:3].numel()


def _conv(maps: int, size: Any, weight: Tensor, padding: int) -> int:
    height, width = (side + 2 * padding - 2 for side in size)
    return weight.shape[:2].numel() * winograd_products(weight.shape[1], maps, height, width)


def _relation(x: Bilinear, ways: int, projections: int, convs: int) -> int:
    total = projections * x.features.shape[:-1].numel() * (ways + 1) * x.u.numel()
    if x.conv_weight is not None:
        pairs = x.features.shape[:2].numel() * ways
        total += convs * _conv(pairs, x.features.shape[2:4], x.conv_weight, x.padding)
    return total


def _stem(x: Stem) -> int:
    count, height, width, _ = x.images.shape
    return count * (height - 2) * (width - 2) * x.weight.numel()


def _encoder(step: Any, images: int) -> int:
    (first, *others), sides = step.blocks, [shape[0] for shape in step.shapes]
    total = images * (2 * sides[0]) ** 2 * first.layer.weight.numel()
    for block, side in zip(others, sides, strict=False):
        total += _conv(images, (side, side), block.layer.weight, block.padding)
    return total


def multiply_adds(kernel: str, plan: Any, x: Any) -> int:
    """In the matrix products of a kernel with inputs x. 0 for one that memory traffic bounds."""
    op, backward = kernel.removesuffix("_backward"), kernel.endswith("_backward")
    match op:
        case "tomm" if backward:  # the logits again unless they were kept, dP, dQ, dK and dV
            return (4 if plan.keep else 5) * _attention(x)
        case "tomm":
            return 2 * _attention(x)
        case "tomm_distance":
            return (5 if backward else 2) * _attention(x.attention)
        case "gpbp" if backward:
            return _relation(x.bilinear, x.prototypes.shape[2], projections=3, convs=2)
        case "gpbp":
            return _relation(x.bilinear, x.prototypes.shape[2], projections=1, convs=1)
        case "tomm_gpbp":
            relation = _relation(x.bilinear, x.attention.ways, projections=1, convs=1)
            return 2 * _attention(x.attention) + relation
        case "conv":
            products = _conv(len(x.maps), x.maps.shape[1:3], x.weight, x.padding)
            return 2 * products if backward else products
        case "stem":
            return 2 * _stem(x) if backward else _stem(x)
        case "encoder":
            return _encoder(plan, sum(map(len, x)))
        case "tail":
            (maps,), (padding, _, _) = x, plan.options
            pairs, weight = maps.shape[:2].numel(), plan.jobs[0].layer.weight
            return _conv(pairs, maps.shape[2:4], weight, padding)
        case _:
            return 0


def profile(setup: Setup, run: Run) -> dict[str, dict[str, float]]:
    """Each CPU kernel's median seconds in a call of `run`, and its FLOP; slowest first."""
    times: dict[str, list[float]] = defaultdict(lambda: [0.0] * ROUNDS)
    flops: dict[str, float] = defaultdict(float)

    def report(turn: int, name: str, plan: Plan[Any], x: Any, spent: float) -> None:
        times[name][turn] += spent
        times[REST][turn] -= spent
        flops[name] += 2 * multiply_adds(name, plan, x) / ROUNDS

    for turn in range(ROUNDS):
        whole = seconds(setup, partial(_time_kernels, run, partial(report, turn)))
        times[REST][turn] += whole
    medians = sorted(((statistics.median(t), name) for name, t in times.items()), reverse=True)
    return {name: {"seconds": spent, "flops": flops[name]} for spent, name in medians}
