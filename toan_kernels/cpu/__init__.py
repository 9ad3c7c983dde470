"""The C++ back end. These modules lay tensors out for the kernels of csrc/kernels.h."""

from toan_kernels.cpu.attention import tomm_backward, tomm_forward
from toan_kernels.cpu.relation import gpbp_backward, gpbp_forward, tomm_gpbp_forward
from toan_kernels.cpu.runtime import fma_peak, instruction_sets

__all__ = [
    "fma_peak",
    "gpbp_backward",
    "gpbp_forward",
    "instruction_sets",
    "tomm_backward",
    "tomm_forward",
    "tomm_gpbp_forward",
]
