"""Calling the extension: instruction sets, threads and buffers."""

import functools
import os
import time
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

import toan_kernels.backends.cpu._native as native

VECTOR_BYTES = 64  # of the widest vector; the kernels see channels padded to whole vectors
LANES = VECTOR_BYTES // torch.float32.itemsize
BLOCK = 64  # channels of Z, or of a conv's input, that the kernels hold at a time
HUGE_PAGE = 2 << 20
CPU = torch.device("cpu")

_KERNELS = {
    name: {torch.float32: float32, torch.bfloat16: bfloat16}
    for name, (float32, bfloat16) in native.instruction_sets().items()
}


def instruction_sets(dtype: torch.dtype = torch.float32) -> list[str]:
    """The sets that this CPU runs and that multiply in this type, best first."""
    return [name for name, kernels in _KERNELS.items() if kernels.get(dtype)]


@functools.cache
def instruction_set() -> str:
    """The set in use: the best, unless the environment variable TOAN_CPU_ISA names another."""
    name = os.environ.get("TOAN_CPU_ISA") or next(iter(_KERNELS))
    if name.lower() not in _KERNELS:
        raise RuntimeError(f"TOAN_CPU_ISA is {name!r}, but this CPU runs {instruction_sets()}")
    return name.lower()


def kernel_type(tensor: Tensor) -> torch.dtype:
    """The tensor's type if the instruction set in use has kernels for it, and else float32."""
    return tensor.dtype if _KERNELS[instruction_set()].get(tensor.dtype) else torch.float32


def kernels(dtype: torch.dtype = torch.float32) -> dict[str, Callable[..., None]]:
    """By name. Each takes the number of threads last."""
    return _KERNELS[instruction_set()][dtype]


def run(kernel: str, *args: Any, dtype: torch.dtype = torch.float32) -> None:
    """A struct of csrc/cpu/kernels.h is passed as a dict of its fields, or as None if absent."""
    _KERNELS[instruction_set()][dtype][kernel](*args, torch.get_num_threads())


def parts(tasks: int) -> int:
    """How many partial sums a gradient shared by these tasks needs: one for each thread."""
    return min(tasks, torch.get_num_threads())


def empty(*shape: int, dtype: torch.dtype = torch.float32) -> Tensor:
    out = torch.empty(shape, dtype=dtype, device=CPU)
    if out.nbytes >= HUGE_PAGE:
        native.prefer_huge_pages(out.data_ptr(), out.nbytes)
    return out


def zeros(*shape: int, dtype: torch.dtype = torch.float32) -> Tensor:
    return empty(*shape, dtype=dtype).zero_()


def round_up(count: int, multiple: int = LANES) -> int:
    return (count + multiple - 1) // multiple * multiple


def padded_width(channels: int, dtype: torch.dtype) -> int:
    return round_up(channels, VECTOR_BYTES // dtype.itemsize)


def empty_padded(*shape: int, dtype: torch.dtype = torch.float32) -> Tensor:
    return empty(*shape[:-1], padded_width(shape[-1], dtype), dtype=dtype)


def padded(tensor: Tensor, dtype: torch.dtype = torch.float32) -> Tensor:
    """The tensor in this type, contiguous, with zeros up to a whole vector of channels."""
    channels = tensor.shape[-1]
    if missing := padded_width(channels, dtype) - channels:
        tensor = F.pad(tensor, (0, missing))
    return (tensor if tensor.dtype == dtype else tensor.to(dtype)).contiguous()


def padded_per_channel(maps: Tensor, values: Tensor) -> Tensor:
    """One float32 for each channel, with zeros up to the channels of the padded maps."""
    return F.pad(values.float(), (0, maps.shape[-1] - values.shape[-1]))


def trimmed(tensor: Tensor, channels: int, dtype: torch.dtype) -> Tensor:
    """The inverse of `padded`, with the strides of a new tensor, as the ops' fakes promise."""
    if tensor.shape[-1] == channels and tensor.dtype == dtype:
        return tensor
    return tensor[..., :channels].to(dtype, memory_format=torch.contiguous_format, copy=True)


def gradient_of(tensor: Tensor, gradient: Tensor) -> Tensor:
    return trimmed(gradient, tensor.shape[-1], tensor.dtype)


def fma_peak() -> float:
    """The float32 GFLOP/s of nothing but multiply-adds, on PyTorch's threads; the best of ten."""

    def measure() -> float:
        flop, start = empty(), time.perf_counter()
        run("multiply_adds", 10_000_000, flop)
        return flop.item() / (time.perf_counter() - start) / 1e9

    return max(measure() for _ in range(10))
