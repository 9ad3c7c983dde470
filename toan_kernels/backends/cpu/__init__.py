"""The C++ back end. These modules lay tensors out for the kernels of csrc/cpu/kernels.h."""

from typing import Any

import torch

from toan_kernels.backends.cpu import gpbp, layout, winograd
from toan_kernels.backends.cpu.conv_block import (
    activate_forward,
    normalise_backward,
    normalise_forward,
    stem_backward,
    stem_forward,
    stem_moments_forward,
)
from toan_kernels.backends.cpu.gpbp import gpbp_backward, gpbp_forward
from toan_kernels.backends.cpu.moments import moments_backward, moments_forward
from toan_kernels.backends.cpu.nearest import nearest_backward, nearest_forward
from toan_kernels.backends.cpu.runtime import fma_peak, instruction_sets
from toan_kernels.backends.cpu.tomm import tomm_backward, tomm_forward
from toan_kernels.backends.cpu.tomm_distance import (
    tomm_distance_backward,
    tomm_distance_forward,
)
from toan_kernels.backends.cpu.tomm_gpbp import tomm_gpbp_forward
from toan_kernels.backends.cpu.winograd import conv_backward, conv_forward

__all__ = [
    "activate_forward",
    "conv_backward",
    "conv_forward",
    "fma_peak",
    "gpbp_backward",
    "gpbp_forward",
    "instruction_sets",
    "layout",
    "moments_backward",
    "moments_forward",
    "nearest_backward",
    "nearest_forward",
    "normalise_backward",
    "normalise_forward",
    "stem_backward",
    "stem_forward",
    "stem_moments_forward",
    "tomm_backward",
    "tomm_distance_backward",
    "tomm_distance_forward",
    "tomm_forward",
    "tomm_gpbp_forward",
    "torch_is_faster",
    "why_not",
]


def why_not(device: torch.device, dtype: torch.dtype) -> str | None:
    return None if device.type == "cpu" else f"the inputs are on {device}, not on the CPU"


def torch_is_faster(op: str, x: Any, differentiated: bool) -> bool:
    """Whether `auto` should give these inputs of an op to the `torch` back end."""
    if op in ("gpbp", "tomm_gpbp"):
        return gpbp.torch_is_faster(x.bilinear)
    if op == "conv":
        return winograd.torch_is_faster(x.maps)
    return False
