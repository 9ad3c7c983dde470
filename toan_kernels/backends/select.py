"""Which back end runs a call. `choose_plan` decides, and nothing else does.

`reference` and `torch` are plain PyTorch, and run anywhere. `cpu` and `triton` are *fast*: they
have kernels, and are imported on first use, since the extension or Triton may be missing.
"""

import functools
import warnings
from typing import Any, Literal, get_args

import torch

import toan_kernels.backends.torch as torch_backend
from toan_kernels.backends import reference
from toan_kernels.backends.formula import Formula
from toan_kernels.backends.plan import Plan
from toan_kernels.inputs import first_tensor
from toan_kernels.private import constant, transformed

Backend = Literal["auto", "triton", "cpu", "torch", "reference"]
BACKENDS: tuple[str, ...] = get_args(Backend)
PLAIN = ("torch", "reference")
FAST = {"cuda": "triton", "cpu": "cpu"}  # what `auto` tries on each type of device
FAST_DTYPES = (torch.float32, torch.float16, torch.bfloat16)


def choose_plan(x: Any, backend: str, differentiated: bool) -> Plan[Any]:
    """The plan for a record of `inputs.py`, where the caller asked for `backend`.

    An op for which a fast back end has no kernel runs on `torch`.
    """
    like = first_tensor(x)
    name = choose(backend, like.device, like.dtype)
    # An empty batch has nothing to compute: the reference gives its shape and zero gradients.
    if name == "reference" or like.numel() == 0:
        return Formula("reference", reference.FORMULAS[type(x)])

    plan: Plan[Any] | None = None
    undecided = False
    if name == "cpu":
        from toan_kernels.backends import cpu

        if backend == "cpu" or not cpu.torch_is_faster(x):
            plan = cpu.plan(x, differentiated)
    elif name == "triton":
        from toan_kernels.backends import first_use, triton

        plan = triton.plan(x, differentiated)
        if plan is not None and backend == "auto":
            winner = first_use.winner(x, differentiated)
            plan, undecided = plan if winner == "triton" else None, winner is None
    plan = plan or torch_backend.plan(x, differentiated)
    plan.provisional = undecided
    return plan


@constant
def choose(backend: str, device: torch.device, dtype: torch.dtype) -> str:
    """A named back end or an error. For "auto", the fast one if it can run, though `choose_plan`
    may still find `torch` better for a call."""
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
        _warn_once(f"toan_kernels is using its torch back end, not {fast}: {reason}")
        return "torch"
    return fast


def why_not(name: str, device: torch.device, dtype: torch.dtype) -> str | None:
    """Why a back end can't run on such tensors, or None if it can."""
    if name == "auto" or name in PLAIN:
        return None
    if dtype not in FAST_DTYPES:
        return f"it computes in float32, float16 or bfloat16, and the inputs are {dtype}"
    if transformed():  # PyTorch would give a custom op's tangent as zero
        return "it has no forward-mode derivatives and no torch.func transforms"
    return _why_not_on(name, device, dtype)


@functools.cache
def _why_not_on(name: str, device: torch.device, dtype: torch.dtype) -> str | None:
    try:
        if name == "cpu":
            from toan_kernels.backends.cpu import why_not
        else:
            from toan_kernels.backends.triton import why_not
    except ImportError as error:
        missing = "the C++ extension is not built" if name == "cpu" else "Triton is not installed"
        return f"{missing} ({error})"
    return why_not(device, dtype)


@functools.cache
def _warn_once(message: str) -> None:
    warnings.warn(message, RuntimeWarning, stacklevel=2)
