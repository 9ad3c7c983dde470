"""What a back end provides, and which one a device and a type get.

`reference` and `torch` are plain PyTorch: a function for each op, which autograd differentiates.
`cpu` and `triton` are *fast*: packages with `why_not(device, dtype)`, and with the functions
`OP_forward` and `OP_backward` for each op that they have kernels for. Those only compute: they get
a checked record of `inputs.py`, whose tensors are contiguous and not empty, and return new
contiguous tensors. An op that a fast back end lacks runs on `torch`.
"""

import functools
import importlib
import warnings
from typing import Any, Literal, get_args

import torch

from toan_kernels.private import constant, transformed

__all__ = ["BACKENDS", "Backend", "choose", "why_not"]

Backend = Literal["auto", "triton", "cpu", "torch", "reference"]
BACKENDS: tuple[str, ...] = get_args(Backend)
PLAIN = ("torch", "reference")
FAST = {"cuda": "triton", "cpu": "cpu"}  # what `auto` tries on each type of device
FAST_DTYPES = (torch.float32, torch.float16, torch.bfloat16)


@functools.cache
def package(name: str) -> Any:
    """The subpackage of that name, imported on first use."""
    return importlib.import_module(f"toan_kernels.backends.{name}")


@functools.cache
def _why_not_importable(name: str) -> str | None:
    try:
        package(name)
    except ImportError as error:
        missing = "the C++ extension is not built" if name == "cpu" else "Triton is not installed"
        return f"{missing} ({error})"
    return None


def why_not(name: str, device: torch.device, dtype: torch.dtype) -> str | None:
    """Why a back end can't run on such tensors, or None if it can."""
    if name == "auto" or name in PLAIN:
        return None
    if dtype not in FAST_DTYPES:
        return f"it computes in float32, float16 or bfloat16, and the inputs are {dtype}"
    if transformed():  # PyTorch would give a custom op's tangent as zero
        return "it has no forward-mode derivatives and no torch.func transforms"
    return _why_not_importable(name) or package(name).why_not(device, dtype)


@functools.cache
def warn_once(message: str) -> None:
    warnings.warn(message, RuntimeWarning, stacklevel=2)


@constant
def choose(backend: str, device: torch.device, dtype: torch.dtype) -> str:
    """A named back end or an error. For "auto", the fast one if it can run, though an op may still
    find `torch` faster."""
    if backend not in BACKENDS:
        raise ValueError(f"backend must be one of {BACKENDS}, got {backend!r}")
    if backend != "auto":
        if reason := why_not(backend, device, dtype):
            raise RuntimeError(f"the {backend} back end can't run: {reason}")
        return backend
    fast = FAST.get(device.type)
    if fast is None or dtype not in FAST_DTYPES or transformed():
        return "torch"
    if reason := why_not(fast, device, dtype):
        warn_once(f"toan_kernels is using its torch back end, not {fast}: {reason}")
        return "torch"
    return fast


@constant
def has_kernel(name: str, op: str) -> bool:
    return name not in PLAIN and hasattr(package(name), f"{op}_forward")
