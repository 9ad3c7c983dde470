"""The `torch` back end: the fastest forms that PyTorch has without a custom kernel, on any device.

The conv block's ops and the moments have no better form than the reference's.
"""

from toan_kernels.backends.torch.gpbp import gpbp
from toan_kernels.backends.torch.nearest import nearest_backward, nearest_forward
from toan_kernels.backends.torch.tomm import tomm
from toan_kernels.backends.torch.tomm_distance import tomm_distance
from toan_kernels.backends.torch.tomm_gpbp import tomm_gpbp

__all__ = ["gpbp", "nearest_backward", "nearest_forward", "tomm", "tomm_distance", "tomm_gpbp"]
