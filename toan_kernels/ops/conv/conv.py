"""The 3×3 conv of `nn.ConvBlock`, on maps [N, h, w, channels].

Only the cpu back end has a backward kernel, and only for the conv without activation and pool.
"""

from torch import Tensor

from toan_kernels.inputs import Conv
from toan_kernels.ops.common import eager
from toan_kernels.ops.common.traced import CustomOp


def conv(x: Conv, backend: str) -> Tensor:
    return eager.run(CONV, x, backend)


def _fake(x: Conv) -> Tensor:
    count, height, width, _ = x.maps.shape
    height, width = height + 2 * x.padding - 2, width + 2 * x.padding - 2
    if x.pool:
        height, width = height // 2, width // 2
    return x.maps.new_empty(count, height, width, x.weight.shape[0])


CONV = CustomOp(
    Conv,
    "Tensor maps, Tensor weight, Tensor bias, SymInt padding, float slope, bool pool",
    _fake,
    gradients=3,
)
