"""An encoder's first block: an unpadded 3×3 conv of images [N, h, w, 3], LeakyReLU and a pool."""

from collections.abc import Sequence

import torch
from torch import Tensor

from toan_kernels.backends.formula import reference_gradients
from toan_kernels.backends.plan import Gradients
from toan_kernels.inputs import Images, Stem
from toan_kernels.ops.common import eager
from toan_kernels.ops.common.traced import CustomOp


def stem(images: Tensor, weight: Tensor, bias: Tensor, slope: float, backend: str) -> Tensor:
    """For images that need no gradient: the backward kernel gives none for them."""
    return eager.run(STEM, Stem(images, weight, bias, slope), backend)


def stem_moments(images: Tensor, backend: str) -> tuple[Tensor, Tensor]:
    """As `inputs.Images` describes them. They give the conv's batch statistics without the conv."""
    return eager.run(STEM_MOMENTS, Images(images), backend)


class _StemOp(CustomOp[Stem]):
    """The backward op gives the last two gradients only: the weight's and the bias's."""

    def returned(self, gradients: Gradients, grad: Tensor) -> tuple[Tensor, ...]:
        return super().returned(gradients[1:], grad)

    def gradients(self, x: Stem, kept: Sequence[Tensor], grad: Tensor, backend: str) -> Gradients:
        if torch.is_grad_enabled() or x.images.requires_grad:  # as an exported program's may
            return reference_gradients(x, grad)
        return None, *super().gradients(x, kept, grad, backend)


def _fake_stem(x: Stem) -> Tensor:
    count, height, width, _ = x.images.shape
    return x.images.new_empty(count, (height - 2) // 2, (width - 2) // 2, x.weight.shape[0])


def _fake_moments(x: Images) -> tuple[Tensor, Tensor]:
    mean = x.images.new_empty(27, dtype=torch.float64)
    return mean, mean.new_empty(27, 27)


STEM = _StemOp(
    Stem, "Tensor images, Tensor weight, Tensor bias, float slope", _fake_stem, gradients=2
)
STEM_MOMENTS = CustomOp(Images, "Tensor images", _fake_moments, results=2)
