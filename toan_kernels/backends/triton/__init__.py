"""The Triton back end, for NVIDIA GPUs."""

import functools

import torch
import triton

from .conv import conv_forward
from .fold import fold_forward
from .gpbp_bwd import gpbp_backward
from .gpbp_fwd import gpbp_forward
from .moments import moments_backward, moments_forward
from .nearest_bwd import nearest_backward
from .nearest_fwd import nearest_forward
from .normalise import activate_forward, normalise_backward, normalise_forward
from .stem import stem_backward, stem_forward, stem_moments_forward
from .tomm_bwd import tomm_backward
from .tomm_distance_bwd import tomm_distance_backward
from .tomm_distance_fwd import tomm_distance_forward
from .tomm_fwd import tomm_forward
from .tomm_gpbp_fwd import tomm_gpbp_forward

__all__ = [
    "activate_forward",
    "conv_forward",
    "fold_forward",
    "gpbp_backward",
    "gpbp_forward",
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
    "why_not",
]


@functools.cache
def _why_not_gpu(device: torch.device) -> str | None:
    if torch.version.hip:
        return "its kernels are written for NVIDIA GPUs, and this is an AMD one"
    if torch.cuda.get_device_capability(device) < (8, 0):
        return "it needs a GPU of compute capability 8.0 (Ampere) or newer"
    try:
        triton.runtime.driver.active  # noqa: B018 (the first look builds a C module)
    except Exception as error:  # a failed build, a missing program, or an assertion about libcuda
        needs = "a C compiler, Python's headers and libcuda.so"
        return f"Triton can't build its launcher, which needs {needs} ({error})"
    return None


def why_not(device: torch.device, dtype: torch.dtype) -> str | None:
    if device.type == "cuda":
        return _why_not_gpu(device)
    if device.type != "cpu" or not triton.knobs.runtime.interpret:
        return f"the inputs are on {device}, and it needs a CUDA device (or TRITON_INTERPRET=1)"
    if dtype == torch.bfloat16:
        return "Triton's interpreter computes bfloat16 wrongly"
    return None
