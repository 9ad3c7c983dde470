"""The peak memory that one call adds."""

import ctypes
import gc
import multiprocessing
import platform
import re
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from dataclasses import replace
from pathlib import Path

import torch

from benchmarks.speed.baselines.variant import TORCH_BACKEND, Variant
from benchmarks.speed.timing import Run, Setup
from benchmarks.speed.work import Work

MIB = 2**20


def can_measure(setup: Setup) -> bool:
    return setup.cuda or platform.libc_ver()[0] == "glibc"


def _peak_resident_bytes() -> int:
    (kib,) = re.findall(r"VmHWM:\s+(\d+) kB", Path("/proc/self/status").read_text())
    return int(kib) * 1024


def added_peak(run: Callable[[], object], cuda: bool = False) -> float:
    """MiB that `run` adds at its peak: resident memory, or what PyTorch allocates on a GPU."""
    gc.collect()
    if cuda:
        torch.cuda.reset_peak_memory_stats()
    else:
        ctypes.CDLL(None).malloc_trim(0)  # or memory freed earlier would be reused unseen
        Path("/proc/self/clear_refs").write_text("5")  # resets the peak
    peak = torch.cuda.max_memory_allocated if cuda else _peak_resident_bytes
    before = peak()
    run()
    return (peak() - before) / MIB


def lean_variants(ranked: list[Variant], backward: bool) -> list[Variant]:
    """The fastest eager variant, and the fastest with SDPA, changed to trade time for memory: one
    query and one image at a time, and with `backward`, each chunk made again in that pass."""
    eager = [variant for variant in ranked if variant != TORCH_BACKEND and not variant.compiled]
    with_sdpa = [variant for variant in eager if variant.uses_sdpa]
    changes = dict(chunk=1, align_first=False, remake=backward, encoder_compiled=False)
    return [
        replace(variant, **changes, encoder_chunk=1 if variant.encoder_chunk else None)
        for variant in eager[:1] + with_sdpa[:1]
    ]


def _build(setup: Setup, work: Work, how: str | Variant) -> Run:
    return work.baseline(setup, how) if isinstance(how, Variant) else getattr(work, how)(setup)


def _measure(
    setup: Setup, work: Work, contenders: list[str | Variant], threads: int
) -> dict[str, float]:
    torch.set_num_threads(threads)
    peaks = {}
    for how in dict.fromkeys(contenders):
        run = _build(setup, work, how)
        # Code that loads on first use doesn't count, nor does the compiler. Scratch memory does.
        if (isinstance(how, Variant) and how.compiles) or setup.cuda:
            run()
        else:
            _build(replace(setup, tiny=True, compile=False), work, how)()
        peaks[str(how)] = added_peak(run, setup.cuda)
    return peaks


def measure(setup: Setup, work: Work, contenders: list[str | Variant]) -> dict[str, float]:
    """MiB for each contender, which is "fused", "plain" or a variant."""
    if setup.cuda:  # PyTorch counts its own allocations there, so no fresh process is needed
        return _measure(setup, work, contenders, torch.get_num_threads())
    context = multiprocessing.get_context("forkserver")  # which imports PyTorch only once
    context.set_forkserver_preload(["benchmarks.speed.suite", "torch._inductor.compile_fx"])
    with ProcessPoolExecutor(1, context) as process:
        return process.submit(_measure, setup, work, contenders, torch.get_num_threads()).result()
