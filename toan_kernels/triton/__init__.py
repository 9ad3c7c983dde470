"""The Triton back end. Its five functions are those of `toan_kernels.backends.Kernels`."""

from .gpbp_bwd import gpbp_backward
from .gpbp_fwd import gpbp_forward
from .tomm_bwd import tomm_backward
from .tomm_fwd import tomm_forward
from .tomm_gpbp_fwd import tomm_gpbp_forward

__all__ = ["gpbp_backward", "gpbp_forward", "tomm_backward", "tomm_forward", "tomm_gpbp_forward"]
