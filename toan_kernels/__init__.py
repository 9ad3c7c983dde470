"""Fused TOMM, GPBP and nearest-neighbour ops for PyTorch: Triton on GPUs, C++ SIMD on CPUs.

The names in `__all__` are the public interface. `toan` also builds on those of `nn` and `backends`.
"""

from toan_kernels.nn import GPBP, TOMM
from toan_kernels.ops import flops  # noqa: F401 (it registers the ops with the FLOP counter)
from toan_kernels.ops.gpbp import gpbp
from toan_kernels.ops.nearest import Nearest, nearest
from toan_kernels.ops.tomm import tomm
from toan_kernels.ops.tomm_distance import tomm_distance
from toan_kernels.ops.tomm_gpbp import tomm_gpbp

__all__ = ["GPBP", "TOMM", "Nearest", "gpbp", "nearest", "tomm", "tomm_distance", "tomm_gpbp"]
