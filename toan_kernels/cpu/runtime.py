"""Calling the extension: instruction sets, threads and buffers."""

import os
import time
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

import toan_kernels.cpu._native as native

LANES = 16  # the widest vector; the kernels see channel counts padded to a multiple of it
BLOCK = 64  # channels of Z, or of a conv's input, that the kernels hold at a time

_KERNELS = native.instruction_sets()


def instruction_sets() -> list[str]:
    """Those that this CPU runs, best first."""
    return list(_KERNELS)


def instruction_set() -> str:
    """The one in use: the best, unless the environment variable TOAN_CPU_ISA names another."""
    name = os.environ.get("TOAN_CPU_ISA") or instruction_sets()[0]
    if name not in _KERNELS:
        raise RuntimeError(f"TOAN_CPU_ISA is {name!r}, but this CPU runs {instruction_sets()}")
    return name


def _arrays(args: tuple[Any, ...]) -> list[Any]:
    return [arg.detach().numpy() if isinstance(arg, Tensor) else arg for arg in args]


def struct(name: str, *fields: Any) -> Any:
    return getattr(native, name)(*_arrays(fields))


def run(kernel: str, *args: Any) -> Any:
    return getattr(_KERNELS[instruction_set()], kernel)(*_arrays(args), torch.get_num_threads())


def parts(tasks: int) -> int:
    """How many partial sums a gradient shared by these tasks needs: one for each thread."""
    return min(tasks, torch.get_num_threads())


def empty(*shape: int) -> Tensor:
    out = torch.empty(shape, dtype=torch.float32, device="cpu")
    native.prefer_huge_pages(out.numpy())
    return out


def zeros(*shape: int) -> Tensor:
    return empty(*shape).zero_()


def round_up(count: int, multiple: int = LANES) -> int:
    return -(-count // multiple) * multiple


def padded(tensor: Tensor) -> Tensor:
    """The tensor in float32, contiguous, with zeros up to a whole vector of channels."""
    missing = -tensor.shape[-1] % LANES
    return (F.pad(tensor, (0, missing)) if missing else tensor).float().contiguous()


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
        start = time.perf_counter()
        return run("multiply_adds", 10_000_000) / (time.perf_counter() - start) / 1e9

    return max(measure() for _ in range(10))
