"""The copy of NCHW maps with their channels last, which every plan of this back end makes."""

from typing import Any

import torch
from torch import Tensor

from toan_kernels.backends.cpu.runtime import LANES, empty, run
from toan_kernels.backends.plan import Plan
from toan_kernels.inputs import X, needs_gradient

FEWEST = 1 << 17  # elements; PyTorch copies fewer in the time that it takes to call a kernel
TYPES = torch.float32, torch.bfloat16, torch.float16


class CpuPlan(Plan[X]):
    backend = "cpu"

    def dense(self, tensor: Tensor) -> Tensor:
        if tensor.nbytes < FEWEST * tensor.itemsize or not takes(tensor):
            return tensor.contiguous()
        return _Copy.apply(tensor) if needs_gradient(tensor) else contiguous(tensor)


def takes(moved: Tensor) -> bool:
    """Whether this is contiguous maps […, c, h, w], seen as […, h, w, c] or as […, h·w, c]."""
    if moved.dim() < 3 or moved.dtype not in TYPES:
        return False
    channels, positions = moved.shape[-1], moved.stride(-1)
    if min(channels, positions) < LANES:
        return False
    return moved.movedim(-1, -2 if positions == moved.shape[-2] else -3).is_contiguous()


def contiguous(moved: Tensor) -> Tensor:
    """Copies such maps."""
    maps = moved.detach().reshape(-1, moved.stride(-1), moved.shape[-1]).mT
    out = empty(*moved.shape, dtype=moved.dtype)
    if moved.element_size() == 2:
        run("channels_last_16_bits", maps.view(torch.int16), out.view(torch.int16).view(-1))
    else:
        run("channels_last", maps, out.view(-1))
    return out


class _Copy(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, moved: Tensor) -> Tensor:
        return contiguous(moved)

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> Tensor:
        return grads[0]
