"""The scores of a tile of `nearest`, at full precision whatever PyTorch's switches allow.

Each function takes vectors [B, I, d] and [B, J, d], of which either may be the keys, and gives
[B, I, J] in float32 or wider. No switch is ever changed, because other threads would see that.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from toan_kernels.inputs import at_least_float32

Scores = Callable[[Tensor, Tensor], Tensor]


def dot_products(like: Tensor) -> Scores:
    """The fastest function that is exact for such inputs under today's switches."""
    if multiplies_into_float32(like):
        return lambda a, b: torch.bmm(a, b.mT, out_dtype=torch.float32)
    if like.dtype != torch.float64 and _rounds_float32_factors(like):
        return lambda a, b: (a.double() @ b.double().mT).float()
    return lambda a, b: at_least_float32(a) @ at_least_float32(b).mT


def multiplies_into_float32(like: Tensor) -> bool:
    """Whether `mm` and `bmm` take `out_dtype=torch.float32` for such a tensor of a half type."""
    if not like.is_cuda or torch.version.hip or like.dtype.itemsize != 2:
        return False
    if like.dtype == torch.bfloat16:
        return torch.cuda.get_device_capability(like.device) >= (8, 0)
    return not torch.backends.cuda.matmul.allow_fp16_accumulation


def _rounds_float32_factors(like: Tensor) -> bool:
    """Whether a product on this device may take TF32, or on a CPU also bfloat16."""
    backends: Any = torch.backends
    switches = backends.cuda.matmul if like.is_cuda else backends.mkldnn.matmul
    return (like.is_cuda or like.is_cpu) and switches.fp32_precision in ("tf32", "bf16")


def distances_by_product(a: Tensor, b: Tensor) -> Tensor:
    """2 a·b − |a|² − |b|², in float64. Its terms cancel: `noise` bounds the error.

    A vector that isn't finite stays out of the product, so its scores are −inf, or NaN if it is.
    """
    dtype, a, b = torch.promote_types(a.dtype, torch.float32), a.double(), b.double()
    of_a, of_b = (torch.linalg.vecdot(x, x)[:, :, None] for x in (a, b))
    a, b = a.where(of_a.isfinite(), 0), b.where(of_b.isfinite(), 0)
    return _present(torch.baddbmm(of_b.mT, a, b.mT, beta=-1, alpha=2).sub_(of_a).to(dtype))


def noise(query_squares: Tensor, scores: Tensor, channels: int) -> Tensor:
    """The most that `distances_by_product` is off, for a key with about this score.

    That is a share of |q|² + |k|², and |k|² is at most 2 |q|² + 2 |q − k|².
    """
    return (channels + 4) * 2.0**-52 * (3 * query_squares - 2 * scores)


def distances_by_differences(a: Tensor, b: Tensor) -> Tensor:
    """Many times slower than by a product, but nothing cancels."""
    a, b = at_least_float32(a), at_least_float32(b)
    return _present(torch.cdist(a, b, compute_mode="donot_use_mm_for_euclid_dist").square_().neg_())


def _present(scores: Tensor) -> Tensor:
    """A key that is infinitely far away still ranks above one that is masked."""
    return scores.clamp_min_(torch.finfo(scores.dtype).min)
