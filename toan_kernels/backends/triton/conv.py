"""A conv block for inference. The conv is cuDNN's, and one pass then adds, pools and activates."""

import torch
import torch.nn.functional as F
from torch import Tensor

from toan_kernels.backends.plan import Saved
from toan_kernels.inputs import Conv, full_precision

from .launch import TritonPlan
from .normalise import Activate, Affine


class ConvPlan(TritonPlan[Conv]):
    def __init__(self, x: Conv, differentiated: bool) -> None:
        super().__init__(x, differentiated)
        (images, h, w, _), added = x.maps.shape, 2 * x.padding - 2
        shape = images, h + added, w + added, len(x.weight)
        self.activate = Activate(shape, x.slope, x.pool, x.maps)

    def lay_out(self, x: Conv) -> Conv:
        weight = x.weight.to(x.maps.dtype, memory_format=torch.channels_last)
        return x._replace(maps=x.maps.contiguous(), weight=weight, bias=self.dense(x.bias))

    def forward(self, x: Conv) -> tuple[Tensor, Saved]:
        with full_precision(x.maps):
            maps = F.conv2d(x.maps.movedim(-1, 1), x.weight, padding=x.padding)
        return self.activate(maps.movedim(1, -1).contiguous(), Affine(x.bias)), ()
