"""The `cuda` back end: one kernel for Hopper GPUs, in csrc/cuda, which NVRTC compiles on first use.

It has `tomm_gpbp` and the forward pass of `gpbp`, within `limits.py`. Triton runs all the rest.
"""

from typing import Any

import torch

import toan_kernels.backends.triton as triton_backend
from toan_kernels.backends.plan import Plan
from toan_kernels.inputs import OPS, AlignedRelation, Relation

from . import compiler
from .limits import broken_limit
from .plans import GpbpPlan, OnePassPlan

__all__ = ["covers", "plan", "why_not"]


def _has_kernel(x: Any, differentiated: bool) -> bool:
    return isinstance(x, Relation) or (isinstance(x, AlignedRelation) and not differentiated)


def covers(x: Any, differentiated: bool) -> bool:
    return _has_kernel(x, differentiated) and broken_limit(x) is None


def plan(x: Any, differentiated: bool) -> Plan[Any] | None:
    """None if there is no kernel for this op. It compiles the kernel, or reads it from the disk."""
    if not _has_kernel(x, differentiated):
        return None
    if limit := broken_limit(x):
        raise ValueError(f"the cuda back end can't run this call of {OPS[type(x)]}: {limit}")
    return GpbpPlan(x, differentiated) if isinstance(x, Relation) else OnePassPlan(x, False)


def why_not(device: torch.device, dtype: torch.dtype) -> str | None:
    if reason := _why_not_gpu(device) or triton_backend.why_not(device, dtype):
        return reason
    try:
        compiler.nvrtc_version()
    except RuntimeError as error:
        return f"NVRTC is not installed ({error})"
    return None


def _why_not_gpu(device: torch.device) -> str | None:
    if device.type != "cuda":
        return f"the inputs are on {device}, and it needs a CUDA device"
    if torch.version.hip or torch.cuda.get_device_capability(device) != (9, 0):
        name = torch.cuda.get_device_name(device)
        return f"it needs a Hopper GPU (compute capability 9.0, as an H100's), and this is {name}"
    return None
