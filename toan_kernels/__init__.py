"""Fused TOMM and GPBP ops for PyTorch: Triton on GPUs, C++ SIMD on CPUs.

The names in `__all__` are the public interface; the submodules are not.
"""

from toan_kernels.functional import gpbp, tomm, tomm_gpbp
from toan_kernels.modules import GPBP, TOMM

__all__ = ["GPBP", "TOMM", "gpbp", "tomm", "tomm_gpbp"]
