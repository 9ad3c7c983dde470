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
from toan_kernels.backends import PLAIN, Kernel, has_kernel, package
from toan_kernels.inputs import Attention, Bilinear, Conv
from toan_kernels.ops.op import Op

REST = "PyTorch's own ops, and Python"
ROUNDS = 5


def _watch(backend: str, run: Run, report: Callable[[str, Any, float], object]) -> None:
    """Reports the name, inputs and seconds of each kernel that `run` calls."""

    def watched(name: str, function: Any) -> Any:
        def call(x: Any, *rest: Any) -> Any:
            start = time.perf_counter()
            results = function(x, *rest)
            report(name, x, time.perf_counter() - start)
            return results

        return function and call

    ops: dict[str, Kernel] = {} if backend in PLAIN else package(backend).OPS
    spies = {
        name: kernel._replace(
            forward=watched(name, kernel.forward),
            backward=watched(f"{name}_backward", kernel.backward),
        )
        for name, kernel in ops.items()
    }
    with patch.dict(ops, spies):
        run()


def back_ends(setup: Setup, run: Run) -> dict[str, str]:
    """The back end of each op that `run` calls, but for those that have no kernel on its device.

    The same work must have run before: on a GPU, an op's first call tries the kernels whether or
    not it keeps them.
    """
    took: dict[str, str] = {}
    call, kernels = Op.__call__, setup.kernels

    def asked(op: Op, *arguments: Any) -> Any:
        if kernels in PLAIN or has_kernel(kernels, op.name):
            took.setdefault(op.name, "torch")
        return call(op, *arguments)

    with patch.object(Op, "__call__", asked):
        _watch(kernels, run, lambda name, *_: took.update({name: kernels}))
    return {name: backend for name, backend in took.items() if not name.endswith("_backward")}


def winograd_products(inputs: int, maps: int, height: int, width: int) -> int:
    """Products for one pair of channels in the cpu back end's conv with outputs of this size."""
    from toan_kernels.cpu.winograd import tile_products, winograd_tile  # they may not be built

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
        case "tomm":
            return (5 - x.keep if backward else 2) * _attention(x)
        case "gpbp":
            return _relation(x.bilinear, x.prototypes.shape[2], *((3, 2) if backward else (1, 1)))
        case "tomm_gpbp":
            return 2 * _attention(x.attention) + _relation(x.bilinear, x.attention.ways, 1, 1)
        case "conv" | "conv_activate":
            return (1 + backward) * _conv(len(x.maps), x.maps.shape[1:3], x.weight, x.padding)
        case "stem":
            return (1 + backward) * _stem(x)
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
        whole = seconds(setup, partial(_watch, "cpu", run, partial(report, turn)))
        times[REST][turn] += whole
    medians = sorted(((statistics.median(t), name) for name, t in times.items()), reverse=True)
    return {name: {"seconds": spent, "flops": flops[name]} for spent, name in medians}
