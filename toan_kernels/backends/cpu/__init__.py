"""The C++ back end. These modules lay tensors out for the kernels of csrc/cpu/kernels.h."""

from typing import Any

import torch

from toan_kernels import inputs
from toan_kernels.backends.cpu import (
    conv_block,
    gpbp,
    moments,
    nearest,
    tomm,
    tomm_distance,
    tomm_gpbp,
    winograd,
)
from toan_kernels.backends.cpu.runtime import fma_peak, instruction_set, instruction_sets
from toan_kernels.backends.plan import Plan

__all__ = ["fma_peak", "instruction_set", "instruction_sets", "plan", "torch_is_faster", "why_not"]


def why_not(device: torch.device, dtype: torch.dtype) -> str | None:
    return None if device.type == "cpu" else f"the inputs are on {device}, not on the CPU"


def plan(x: Any, differentiated: bool) -> Plan[Any] | None:
    """None if there is no kernel for this record."""
    match x:
        case inputs.Attention():
            return tomm.TommPlan(x, differentiated)
        case inputs.Distance():
            return tomm_distance.DistancePlan(x, differentiated)
        case inputs.Search():
            return nearest.NearestPlan(x, differentiated)
        case inputs.Relation():
            return gpbp.GpbpPlan(x, differentiated)
        case inputs.AlignedRelation() if not differentiated:
            return tomm_gpbp.OnePassPlan(x, differentiated)
        case inputs.Conv() if not differentiated or (x.slope == 1 and not x.pool):
            return winograd.ConvPlan(x, differentiated)
        case inputs.Stem():
            return conv_block.StemPlan(x, differentiated)
        case inputs.Activation() if not differentiated:
            return conv_block.ActivatePlan(x, differentiated)
        case inputs.Normalisation():
            return conv_block.NormalisePlan(x, differentiated)
        case inputs.Images() if not differentiated:
            return conv_block.StemMomentsPlan(x, differentiated)
        case inputs.Rows() if not differentiated:
            return moments.MomentsPlan(x, differentiated)
        case inputs.MomentsGradient() if not differentiated:
            return moments.MomentsGradientPlan(x, differentiated)
    return None


def torch_is_faster(x: Any) -> bool:
    """Whether `auto` should give this record to the `torch` back end."""
    if isinstance(x, inputs.Relation | inputs.AlignedRelation):
        return gpbp.torch_is_faster(x.bilinear)
    return isinstance(x, inputs.Conv) and winograd.torch_is_faster(x.maps)
