"""The copy of NCHW maps with their channels last."""

import torch
from torch import Tensor

from toan_kernels.cpu.runtime import LANES, empty, run

FEWEST = 1 << 17  # elements; PyTorch copies fewer in the time that it takes to call a kernel


def takes(maps: Tensor) -> bool:
    """Whether the kernel copies these maps […, c, h, w]."""
    if maps.numel() < FEWEST or maps.dtype != torch.float32 or not maps.is_contiguous():
        return False
    return min(maps.shape[-3], maps.shape[-2:].numel()) >= LANES


def contiguous(moved: Tensor) -> Tensor:
    """Copies such maps, seen as […, h, w, c]."""
    *_, height, width, channels = moved.shape
    out = empty(*moved.shape)
    run("channels_last", moved.reshape(-1, height * width, channels).mT, out.view(-1))
    return out
