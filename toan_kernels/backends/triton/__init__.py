"""The Triton back end, for NVIDIA GPUs."""

import functools
from typing import Any

import torch
import triton

from toan_kernels import inputs
from toan_kernels.backends.plan import Plan

from .attention import DistancePlan, TommPlan
from .batch_fold import MOST_WIDTH, BatchFoldPlan, TrackPlan
from .conv import ConvPlan
from .fold import FoldPlan
from .gpbp import GpbpPlan
from .moments import MomentsGradientPlan, MomentsPlan
from .nearest import plan_nearest
from .normalise import ActivatePlan, NormalisePlan
from .stem import StemMomentsPlan, StemPlan
from .tomm_gpbp_fwd import tomm_gpbp_plan

__all__ = ["plan", "why_not"]


def plan(x: Any, differentiated: bool) -> Plan[Any] | None:
    """None if there is no kernel for this record. Nothing is compiled until the plan runs."""
    match x:
        case inputs.Attention():
            return TommPlan(x, differentiated)
        case inputs.Distance():
            return DistancePlan(x, differentiated)
        case inputs.Search():
            return plan_nearest(x, differentiated)
        case inputs.Relation():
            return GpbpPlan(x, differentiated)
        case inputs.AlignedRelation() if not differentiated:
            return tomm_gpbp_plan(x)
        case inputs.Conv() if not differentiated:
            return ConvPlan(x, differentiated)
        case inputs.Stem():
            return StemPlan(x, differentiated)
        case inputs.Activation() if not differentiated:
            return ActivatePlan(x, differentiated)
        case inputs.Normalisation():
            return NormalisePlan(x, differentiated)
        case inputs.Folding() if not differentiated:
            return FoldPlan(x, differentiated)
        case inputs.BatchFolding() if x.weight.shape[1] <= MOST_WIDTH:
            return BatchFoldPlan(x, differentiated)
        case inputs.Tracking():
            return TrackPlan(x, differentiated)
        case inputs.Images() if not differentiated:
            return StemMomentsPlan(x, differentiated)
        case inputs.Rows() if not differentiated:
            return MomentsPlan(x, differentiated)
        case inputs.MomentsGradient() if not differentiated:
            return MomentsGradientPlan(x, differentiated)
    return None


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
