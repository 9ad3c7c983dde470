"""The copy of NCHW maps with their channels last."""

import torch
from torch import Tensor

from toan_kernels.backends.cpu.runtime import LANES, empty, run

FEWEST = 1 << 17  # elements; PyTorch copies fewer in the time that it takes to call a kernel
TYPES = torch.float32, torch.bfloat16, torch.float16


def takes(maps: Tensor) -> bool:
    """Whether the kernel copies these maps […, c, h, w]."""
    if maps.numel() < FEWEST or maps.dtype not in TYPES or not maps.is_contiguous():
        return False
    return min(maps.shape[-3], maps.shape[-2:].numel()) >= LANES


def contiguous(moved: Tensor) -> Tensor:
    """Copies such maps, seen as […, h, w, c]."""
    *_, height, width, channels = moved.shape
    maps = moved.detach().reshape(-1, height * width, channels).mT
    out = empty(*moved.shape, dtype=moved.dtype)
    if moved.element_size() == 2:
        run("channels_last_16_bits", maps.view(torch.int16), out.view(torch.int16).view(-1))
    else:
        run("channels_last", maps, out.view(-1))
    return out
