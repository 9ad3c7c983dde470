"""FRN (Wertheimer et al., CVPR 2021): the error of a ridge regression of a query on a class."""

from typing import Any

import torch
from torch import Tensor, nn

from toan.models.align import class_means
from toan.models.base import FewShotModel
from toan.models.encoders import EncoderSource
from toan.models.layout import autocorrelation, descriptors
from toan_kernels.nn import at_least_float32

NARROW = 64  # wider maps are divided by √c, which steadies training
SMALLEST_RIDGE = 1e-6
NEWTON_STEPS = 30  # enough for any matrix that float32 can invert


class FRN(FewShotModel):
    builtin_name = "frn"
    capturable = False  # some of CUDA's solvers wait for the host

    def __init__(self, encoder: EncoderSource = "conv4", **encoder_options: Any) -> None:
        super().__init__(encoder, **encoder_options)
        self.alpha = nn.Parameter(torch.zeros(1))
        self.beta = nn.Parameter(torch.zeros(1))
        self.gamma = nn.Parameter(torch.ones(1))

    def logits(self, support: Tensor, labels: Tensor | None, query: Tensor, ways: int) -> Tensor:
        """A class's n positions S rebuild Q as ρQ(S'S + λI)⁻¹S'S, for λ = e^α n/c and ρ = e^β."""
        channels = query.shape[-3]
        shrink = 1 if channels <= NARROW else 1 / channels
        # Both S'S and λ divided by n, so that classes of any size make one batch.
        moments = shrink * class_means(autocorrelation(support), labels, ways)  # [C, c, c]
        with torch.autocast(query.device.type, enabled=False):
            eye = torch.eye(channels, dtype=moments.dtype, device=moments.device)
            ridge = self.alpha.exp() / channels + SMALLEST_RIDGE
            # (M + λI)⁻¹M, in a form that never multiplies the inverse's rounding by M.
            hat = eye - ridge * _invert(moments + ridge * eye)
            to_error = self.beta.exp() * hat - eye
            errors = at_least_float32(descriptors(query)) @ to_error.transpose(0, 1).flatten(1)
            distances = errors.unflatten(-1, (ways, channels)).square().sum(-1).mean(1)
        return -self.gamma * shrink * distances


def _invert(a: Tensor) -> Tensor:
    """For positive definite matrices. ONNX has no inverse, so there it is Newton's iteration."""
    if not torch.onnx.is_in_onnx_export():
        return torch.linalg.inv_ex(a).inverse
    eye = torch.eye(a.shape[-1], dtype=a.dtype, device=a.device)
    inverse = eye / (a * eye).sum((-2, -1), keepdim=True)
    for _ in range(NEWTON_STEPS):
        inverse = 2 * inverse - inverse @ a @ inverse
    return inverse
