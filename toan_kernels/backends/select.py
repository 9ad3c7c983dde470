"""Which back end runs a call. `choose_plan` decides, and nothing else does.

`reference` and `torch` are plain PyTorch, and run anywhere. `cpu` and `triton` are *fast*: they
have kernels, and are imported on first use, since the extension or Triton may be missing. `cuda`
is `triton` with a CUDA kernel for two of the ops.
"""

import functools
import warnings
from collections.abc import Callable
from typing import Any, Literal, get_args

import torch

import toan_kernels.backends.torch as torch_backend
from toan_kernels.backends import reference
from toan_kernels.backends.formula import Formula
from toan_kernels.backends.plan import Plan
from toan_kernels.inputs import first_tensor
from toan_kernels.private import constant, transformed

Backend = Literal["auto", "cuda", "triton", "cpu", "torch", "reference"]
BACKENDS: tuple[str, ...] = get_args(Backend)
PLAIN = ("torch", "reference")
FAST = {"cuda": "triton", "cpu": "cpu"}  # what `auto` tries on each type of device
FAST_DTYPES = (torch.float32, torch.float16, torch.bfloat16)
MISSING = {
    "cpu": "the C++ extension is not built",
    "triton": "Triton is not installed",
    "cuda": "Triton or cuda-bindings is not installed",
}


def choose_plan(x: Any, backend: str, differentiated: bool) -> Plan[Any]:
    """The plan for a record of `inputs.py`, where the caller asked for `backend`.

    An op for which `cuda` has no kernel runs on `triton`, and one for which a fast back end has
    none on `torch`.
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
        if backend == "auto":
            backend, undecided = _checked_backend(x, differentiated)
        if backend == "cuda":
            from toan_kernels.backends import cuda

            plan = cuda.plan(x, differentiated)
        if plan is None and backend != "torch":
            from toan_kernels.backends import triton

            plan = triton.plan(x, differentiated)
    plan = plan or torch_backend.plan(x, differentiated)
    plan.provisional = undecided
    return plan


def _checked_backend(x: Any, differentiated: bool) -> tuple[str, bool]:
    """What "auto" means on a GPU, and whether that may change: a capture postpones the checks."""
    from toan_kernels.backends import first_use, triton

    like = first_tensor(x)
    forward: str | None = "triton"
    if why_not("cuda", like.device, like.dtype) is None:
        from toan_kernels.backends import cuda

        if cuda.covers(x, differentiated):
            forward = first_use.cuda_or_triton(x)
    if forward == "cuda" and not differentiated:
        return "cuda", False
    if triton.plan(x, differentiated) is None:
        return "torch", False
    winner = first_use.winner(x, differentiated)
    if winner == "triton" and forward == "cuda":  # its backward pass is Triton's
        return "cuda", False
    return winner or "torch", None in (winner, forward)


@constant
def choose(backend: str, device: torch.device, dtype: torch.dtype) -> str:
    """A named back end or an error. For "auto", the fast one if it can run, though `choose_plan`
    may still find `torch` better for a call. For "cuda" it is "triton", which runs most ops."""
    if backend not in BACKENDS:
        raise ValueError(f"backend must be one of {BACKENDS}, got {backend!r}")
    if backend != "auto":
        if reason := why_not(backend, device, dtype):
            raise RuntimeError(f"the {backend} back end can't run: {reason}")
        return "triton" if backend == "cuda" else backend
    fast = FAST.get(device.type)
    if fast is None or dtype not in FAST_DTYPES or transformed():
        return "torch"
    if reason := why_not(fast, device, dtype):
        _warn_once(f"toan_kernels is using its torch back end, not {fast}: {reason}")
        return "torch"
    return fast


@constant
def has_cuda_kernel(
    backend: str,
    device: torch.device,
    dtype: torch.dtype,
    *,
    side: int,
    channels: int,
    key_channels: int,
    groups: int,
    bilinear_dim: int,
    outputs: int,
    padding: int,
) -> bool:
    """Whether a `tomm_gpbp` of these sizes would go to the CUDA kernel, for a caller that prepares
    its inputs accordingly. Its check at first use may still fail."""
    if backend not in ("auto", "cuda") or why_not("cuda", device, dtype):
        return False
    from toan_kernels.backends.cuda import limits

    sizes = side, side, channels, groups, bilinear_dim, outputs, padding
    keys_fit = key_channels == channels or not limits.attends(dtype)
    return keys_fit and limits.broken_by_sizes(dtype, *sizes) is None


def why_not(name: str, device: torch.device, dtype: torch.dtype) -> str | None:
    """Why a back end can't run on such tensors, or None if it can."""
    if name == "auto" or name in PLAIN:
        return None
    if dtype not in FAST_DTYPES:
        return f"it computes in float32, float16 or bfloat16, and the inputs are {dtype}"
    if transformed():  # PyTorch would give a custom op's tangent as zero
        return "it has no forward-mode derivatives and no torch.func transforms"
    return _why_not_of(name)(device, dtype)


@functools.cache
def _why_not_of(name: str) -> Callable[[torch.device, torch.dtype], str | None]:
    """A fast back end's own `why_not`. An import that fails is not tried again."""
    try:
        if name == "cpu":
            from toan_kernels.backends.cpu import why_not
        elif name == "cuda":
            from toan_kernels.backends.cuda import why_not
        else:
            from toan_kernels.backends.triton import why_not
    except ImportError as error:
        reason = f"{MISSING[name]} ({error})"
        return lambda device, dtype: reason
    return why_not


@functools.cache
def _warn_once(message: str) -> None:
    warnings.warn(message, RuntimeWarning, stacklevel=2)
