"""The C++ back end. These modules lay tensors out for the kernels of csrc/kernels.h."""

import torch

from toan_kernels.backends import Kernel
from toan_kernels.cpu import (
    conv_block,
    gpbp,
    layout,
    moments,
    tomm,
    tomm_distance,
    tomm_gpbp,
    winograd,
)
from toan_kernels.cpu.runtime import fma_peak, instruction_sets

__all__ = ["OPS", "fma_peak", "instruction_sets", "layout", "why_not"]

OPS = {
    "tomm": Kernel(tomm.forward, tomm.backward),
    "tomm_distance": Kernel(tomm_distance.forward, tomm_distance.backward),
    "gpbp": Kernel(gpbp.forward, gpbp.backward, slower=gpbp.slower),
    "tomm_gpbp": Kernel(tomm_gpbp.forward, slower=gpbp.slower),
    "conv": Kernel(winograd.forward, winograd.backward, slower=lambda x: winograd.slower(x.maps)),
    "conv_activate": Kernel(winograd.forward, slower=lambda x: winograd.slower(x.maps)),
    "stem": Kernel(conv_block.stem, conv_block.stem_backward),
    "stem_moments": Kernel(conv_block.stem_moments),
    "activate": Kernel(conv_block.activate),
    "normalise": Kernel(conv_block.normalise, conv_block.normalise_backward),
    "moments": Kernel(moments.moments),
    "moments_gradient": Kernel(moments.moments_gradient),
}


def why_not(device: torch.device, dtype: torch.dtype) -> str | None:
    return None if device.type == "cpu" else f"the inputs are on {device}, not on the CPU"
