"""Where a race runs, and how its contenders are timed."""

import os
import statistics
import time
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from toan.runtime import graphs
from toan_kernels.backends.select import choose

# One call of a contender: its output, and then any gradients.
Run = Callable[[], Sequence[Tensor]]

CLOSE = 1.1  # a contender this near to the fastest may yet be the faster one
SLOW_SECONDS = 0.5
MAX_ROUNDS = 100


@dataclass(frozen=True)
class Setup:
    """A model's weights are float32, and another `dtype` is that of autocast."""

    device: str = "cpu"
    dtype: torch.dtype = torch.float32
    backend: str = "auto"
    tiny: bool = False  # sizes that show only that everything runs and agrees
    exhaustive: bool = False  # every combination of variants, and torch.compile on every row
    compile: bool = True
    quick: bool = False  # times alone, with no memory or profile and no extra rounds

    @classmethod
    def best_device(cls, **options: Any) -> "Setup":
        if not torch.cuda.is_available():
            return cls(**options)
        dtype = torch.bfloat16 if cls("cuda").native_bfloat16 else torch.float32
        return cls(**dict(device="cuda", dtype=dtype) | options)

    @property
    def cuda(self) -> bool:
        return self.device.startswith("cuda")

    @property
    def native_bfloat16(self) -> bool:
        """Whether the device has products in that type: to beat an emulation proves nothing."""
        if self.cuda:
            return torch.cuda.is_bf16_supported(including_emulation=False)
        has = torch.cpu.get_capabilities()
        return any(has.get(name) for name in ("avx512_bf16", "amx_bf16", "bf16"))

    @property
    def kernels(self) -> str:
        """The back end whose kernels `backend` may run."""
        return choose(self.backend, torch.device(self.device), self.dtype)

    def autocast(self) -> torch.autocast:
        # The cache of cast weights would outlive a graph's capture.
        mixed = self.dtype != torch.float32
        return torch.autocast(
            "cuda" if self.cuda else "cpu", self.dtype, mixed, cache_enabled=False
        )


@dataclass(frozen=True)
class Effort:
    """A race goes on until it has had this many rounds, and each contender these seconds."""

    rounds: int = 5
    seconds: float = 0.5
    rounds_if_beaten: int = 1  # for a baseline that is slow, and well behind another


def use_huge_pages() -> None:
    """Our kernels ask for huge pages. PyTorch does only when told to, and without them the page
    faults of its large tensors take half of its time. It reads this at its first allocation."""
    os.environ.setdefault("THP_MEM_ALLOC_ENABLE", "1")


def type_name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


def wait_for(setup: Setup) -> None:
    if setup.cuda:
        torch.cuda.synchronize()


def seconds(setup: Setup, run: Callable[[], object]) -> float:
    """The time of one call. A GPU's calls are queued several deep, to hide the wait at the end."""
    calls = 5 if setup.cuda else 1
    wait_for(setup)
    start = time.perf_counter()
    for _ in range(calls):
        run()
    wait_for(setup)
    return (time.perf_counter() - start) / calls


def graphed(setup: Setup, run: Run) -> Run:
    """On a GPU, `run` as a CUDA graph."""
    if not setup.cuda:
        return run
    results: list[Tensor] = []

    def step() -> None:
        results[:] = run()

    with torch.backends.cudnn.flags(enabled=True, benchmark=True):
        replay = graphs.capture(step, torch.device(setup.device), warmup=3)

    # The graph reads tensors that only `step` holds, so the default argument keeps `step` alive.
    def replayed(step: Callable[[], None] = step) -> list[Tensor]:
        replay()
        return results

    return replayed


def interleave(
    setup: Setup, runs: dict[str, Run], effort: Effort, baselines: Collection[str] = ()
) -> dict[str, list[float]]:
    """Seconds of each call. The runs take turns, and only `baselines` may leave early."""
    samples: dict[str, list[float]] = {name: [] for name in runs}
    racing = dict(runs)
    for rounds in range(1, (1 if setup.tiny else MAX_ROUNDS) + 1):
        for name, run in racing.items():
            samples[name].append(float(f"{seconds(setup, run):.4g}"))
        spent = statistics.mean(sum(samples[name]) for name in racing)
        if rounds >= effort.rounds and spent > effort.seconds:
            break
        if baselines and rounds >= effort.rounds_if_beaten:
            medians = {name: statistics.median(samples[name]) for name in baselines}
            # A single call can be far off, so in the first rounds the margin is wider.
            margin = 1.5 if rounds < 3 else CLOSE
            limit = max(SLOW_SECONDS, margin * min(medians.values()))
            racing = {n: run for n, run in racing.items() if medians.get(n, 0) <= limit}
    return samples
