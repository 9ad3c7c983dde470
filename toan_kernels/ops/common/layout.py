"""Moving the channels of maps last, as every back end wants them."""

import torch
from torch import Tensor

from toan_kernels.backends.select import choose, package
from toan_kernels.inputs import needs_gradient
from toan_kernels.ops.common.eager import is_watched


def channels_last(maps: Tensor, backend: str) -> Tensor:
    """[…, c, h, w] → contiguous […, h, w, c]."""
    moved = maps.movedim(-3, -1)
    if (
        not maps.is_cpu
        or is_watched(maps)
        or choose(backend, maps.device, maps.dtype) != "cpu"
        or not package("cpu").layout.takes(maps)
    ):
        return moved.contiguous()
    return _Copy.apply(moved) if needs_gradient(maps) else package("cpu").layout.contiguous(moved)


class _Copy(torch.autograd.Function):
    @staticmethod
    def forward(ctx: object, moved: Tensor) -> Tensor:
        return package("cpu").layout.contiguous(moved)

    @staticmethod
    def backward(ctx: object, *grads: Tensor) -> Tensor:
        return grads[0]
