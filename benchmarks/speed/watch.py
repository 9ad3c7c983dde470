"""Looking into a run of our ops: which back end each takes, and where the time goes."""

import statistics
import time
from collections import defaultdict
from collections.abc import Callable
from functools import partial
from typing import Any
from unittest.mock import patch

from torch import Tensor

from benchmarks.speed.timing import Run, Setup, seconds
from toan_kernels.backends.select import PLAIN, has_kernel, package
from toan_kernels.inputs import Attention, Bilinear, Conv
from toan_kernels.ops.common import choice

REST = "PyTorch's own ops, and Python"
ROUNDS = 5


def back_ends(setup: Setup, run: Run) -> dict[str, str]:
    """The back end of each op that `run` calls, but for those that have no kernel on its device.
    An op that ran on the torch back end even once is listed with that."""
    took: dict[str, str] = {}
    backend_for, kernels = choice.backend_for, setup.kernels

    def spy(op: str, *arguments: Any) -> str:
        name = backend_for(op, *arguments)
        if (kernels in PLAIN or has_kernel(kernels, op)) and took.get(op) != "torch":
            took[op] = name
        return name

    with patch.object(choice, "backend_for", spy):
        run()
    return took


def _time_kernels(run: Run, report: Callable[[str, Any, float], object]) -> None:
    """Reports the name, inputs and seconds of each CPU kernel that `run` calls."""

    def timed(name: str, kernel: Callable[..., Any]) -> Callable[..., Any]:
        def call(x: Any, *rest: Any) -> Any:
            start = time.perf_counter()
            results = kernel(x, *rest)
            report(name.removesuffix("_forward"), x, time.perf_counter() - start)
            return results

        return call

    cpu = package("cpu")
    names = [name for name in cpu.__all__ if name.endswith(("_forward", "_backward"))]
    with patch.multiple(cpu, **{name: timed(name, getattr(cpu, name)) for name in names}):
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


def _stem(x: Conv) -> int:
    count, height, width, _ = x.maps.shape
    return count * (height - 2) * (width - 2) * x.weight.numel()


def multiply_adds(kernel: str, x: Any) -> int:
    """In the matrix products of a kernel with inputs x. 0 for one that memory traffic bounds."""
    op, backward = kernel.removesuffix("_backward"), kernel.endswith("_backward")
    match op:
        case "tomm" if backward:  # the logits again unless they were kept, dP, dQ, dK and dV
            return (4 if x.keep else 5) * _attention(x)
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
        case _:
            return 0


def profile(setup: Setup, run: Run) -> dict[str, dict[str, float]]:
    """Each CPU kernel's median seconds in a call of `run`, and its FLOP; slowest first."""
    times: dict[str, list[float]] = defaultdict(lambda: [0.0] * ROUNDS)
    flops: dict[str, float] = defaultdict(float)

    def report(turn: int, name: str, x: Any, spent: float) -> None:
        times[name][turn] += spent
        times[REST][turn] -= spent
        flops[name] += 2 * multiply_adds(name, x) / ROUNDS

    for turn in range(ROUNDS):
        whole = seconds(setup, partial(_time_kernels, run, partial(report, turn)))
        times[REST][turn] += whole
    medians = sorted(((statistics.median(t), name) for name, t in times.items()), reverse=True)
    return {name: {"seconds": spent, "flops": flops[name]} for spent, name in medians}
