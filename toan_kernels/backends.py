"""Which back end runs a call, and what a fast back end has to provide."""

import functools
import importlib
import warnings
from typing import Literal, Protocol, cast, get_args

import torch
from torch import Tensor
from torch.autograd import forward_ad

Backend = Literal["auto", "triton", "cpu", "reference"]

FAST_DTYPES = (torch.float32, torch.float16, torch.bfloat16)


class Kernels(Protocol):
    """The functions of a fast back end. They only compute: `functional` has checked everything.

    Tensors are contiguous with channels last, non-empty, and of one device and type, but biases
    and `stats` are float32 and `offsets` is int32. B is the leading axes flattened, and n = h′w′.
    The S supports are sorted by class, and class t owns offsets[t] to offsets[t + 1]. Unchecked
    labels can leave a class empty or a support without a class; neither may index out of bounds.
    """

    def tomm_forward(
        self, query: Tensor, key: Tensor, value: Tensor, offsets: Tensor, joint: bool, scale: float
    ) -> tuple[Tensor, Tensor]:
        """[B, P, h, w, d], [B, S, n, d], [B, S, n, c] → [B, P, C, h, w, c] and softmax
        statistics [B, S, 2, P·h·w], which only this back end's `tomm_backward` reads."""

    def tomm_backward(
        self,
        grad: Tensor,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        offsets: Tensor,
        out: Tensor,
        stats: Tensor,
        joint: bool,
        scale: float,
    ) -> tuple[Tensor, Tensor, Tensor]:
        """The gradients of query, key and value."""

    def gpbp_forward(
        self,
        prototypes: Tensor,
        query: Tensor,
        u: Tensor,
        v: Tensor,
        u_bias: Tensor,
        v_bias: Tensor,
        conv_weight: Tensor | None,
        conv_bias: Tensor | None,
        padding: int,
    ) -> Tensor:
        """[B, P, C, h, w, c], [B, P, h, w, c] → Z [B, P, C, h, w, M], or its conv."""

    def gpbp_backward(
        self,
        grad: Tensor,
        prototypes: Tensor,
        query: Tensor,
        u: Tensor,
        v: Tensor,
        u_bias: Tensor,
        v_bias: Tensor,
        conv_weight: Tensor | None,
        padding: int,
    ) -> list[Tensor]:
        """The gradients of prototypes, query, u, v, u_bias, v_bias and, if given, conv_weight."""

    def tomm_gpbp_forward(
        self,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        offsets: Tensor,
        query_features: Tensor,
        u: Tensor,
        v: Tensor,
        u_bias: Tensor,
        v_bias: Tensor,
        conv_weight: Tensor | None,
        conv_bias: Tensor | None,
        joint: bool,
        scale: float,
        padding: int,
    ) -> Tensor:
        """`gpbp_forward` of `tomm_forward`, without writing the prototypes."""


def kernels(name: str) -> Kernels:
    """The fast back end of that name, imported on first use."""
    return cast(Kernels, importlib.import_module(f"toan_kernels.{name}"))


@functools.cache
def _why_not_importable(name: str) -> str | None:
    try:
        kernels(name)
    except ImportError as error:
        missing = "the C++ extension is not built" if name == "cpu" else "Triton is not installed"
        return f"{missing} ({error})"
    return None


def why_not(name: str, device: torch.device, dtype: torch.dtype) -> str | None:
    """Why a fast back end can't run on such tensors, or None if it can."""
    if dtype not in FAST_DTYPES:
        return f"it computes in float32, float16 or bfloat16, and the inputs are {dtype}"
    if forward_ad._current_level >= 0:  # PyTorch would give a custom op's tangent as zero
        return "it has no forward-mode derivatives"
    if reason := _why_not_importable(name):
        return reason
    if name == "cpu":
        return None if device.type == "cpu" else f"the inputs are on {device}, not on the CPU"
    if device.type == "cuda":
        old = torch.cuda.get_device_capability(device) < (8, 0)
        return "it needs a GPU of compute capability 8.0 (Ampere) or newer" if old else None
    if device.type != "cpu" or not importlib.import_module("triton").knobs.runtime.interpret:
        return f"the inputs are on {device}, and it needs a CUDA device (or TRITON_INTERPRET=1)"
    if dtype == torch.bfloat16:
        return "Triton's interpreter computes bfloat16 wrongly"
    return None


@functools.cache
def _warn_once(message: str) -> None:
    warnings.warn(message, RuntimeWarning, stacklevel=2)


def choose(backend: str, device: torch.device, dtype: torch.dtype) -> str:
    """The back end that runs: a named one or an error, or the fastest that can for "auto"."""
    if backend not in get_args(Backend):
        raise ValueError(f"backend must be one of {get_args(Backend)}, got {backend!r}")
    if backend == "reference":
        return backend
    if backend != "auto":
        if reason := why_not(backend, device, dtype):
            raise RuntimeError(f"the {backend} back end can't run: {reason}")
        return backend
    fast = {"cuda": "triton", "cpu": "cpu"}.get(device.type)
    if fast is None or dtype not in FAST_DTYPES:
        return "reference"
    if reason := why_not(fast, device, dtype):
        _warn_once(f"toan_kernels is using its slow reference back end, not {fast}: {reason}")
        return "reference"
    return fast


# What `torch.compiler.assume_constant_result` sets. Calling that would import the compiler, and
# Triton with it, which takes seconds.
choose._dynamo_marked_constant = True  # type: ignore[attr-defined]
