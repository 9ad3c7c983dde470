"""A conv block's 3×3 conv. It is cuDNN's; its bias waits for the pass that activates and pools."""

import torch
import torch.nn.functional as F
from torch import Tensor

from toan_kernels.inputs import Activation, Conv, full_precision

from .normalise import Affine, activate_after


def _weight(x: Conv) -> Tensor:
    return x.weight.to(x.maps.dtype, memory_format=torch.channels_last)


def conv_forward(x: Conv) -> Tensor:
    with full_precision(x.maps):
        maps = F.conv2d(x.maps.movedim(-1, 1), _weight(x), padding=x.padding)
    rest = Activation(maps.movedim(1, -1).contiguous(), x.slope, x.pool)
    return activate_after(Affine(x.bias), rest)


def conv_backward(x: Conv, grad: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """The gradients of maps, weight and bias, for a conv with no activation or pool."""
    ones, padding = [1, 1], [x.padding, x.padding]
    dmaps, dweight, _ = torch.ops.aten.convolution_backward(
        grad.movedim(-1, 1), x.maps.movedim(-1, 1), _weight(x), None,
        stride=ones, padding=padding, dilation=ones, transposed=False, output_padding=[0, 0],
        groups=1, output_mask=[True, True, False],
    )  # fmt: skip
    dbias = grad.sum((0, 1, 2), dtype=torch.float32)
    return dmaps.movedim(1, -1).contiguous(), torch.empty_like(x.weight).copy_(dweight), dbias
