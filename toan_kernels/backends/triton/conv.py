"""A conv block for inference. The conv is cuDNN's, and one pass then adds, pools and activates."""

import torch
import torch.nn.functional as F
from torch import Tensor

from toan_kernels.inputs import Activation, Conv, full_precision

from .normalise import Affine, activate_after


def conv_forward(x: Conv) -> Tensor:
    weight = x.weight.to(x.maps.dtype, memory_format=torch.channels_last)
    with full_precision(x.maps):
        maps = F.conv2d(x.maps.movedim(-1, 1), weight, padding=x.padding)
    rest = Activation(maps.movedim(1, -1).contiguous(), x.slope, x.pool)
    return activate_after(Affine(x.bias), rest)
