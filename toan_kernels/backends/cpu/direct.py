"""The weights of GPBP's direct conv in bfloat16 on AMX, laid out for csrc/cpu/gpbp/direct.h."""

import torch
import torch.nn.functional as F
from torch import Tensor

from toan_kernels.backends.cpu.runtime import BLOCK, instruction_set, round_up
from toan_kernels.inputs import Bilinear

PANEL = 32  # columns
MOST_POSITIONS = 1024  # of a map: this conv holds whole maps in the cache, and cuts none


def takes(x: Bilinear) -> bool:
    return (
        x.conv_weight is not None
        and x.features.dtype == torch.bfloat16
        and x.padding == 0
        and x.features.shape[2:4].numel() <= MOST_POSITIONS
        and instruction_set() == "amx"
    )


def _padded(weight: Tensor) -> Tensor:
    outputs, inputs = weight.shape[:2]
    more_inputs, more_outputs = round_up(inputs, BLOCK) - inputs, round_up(outputs, PANEL) - outputs
    return F.pad(weight.bfloat16().flatten(2), (0, 0, 0, more_inputs, 0, more_outputs))


def forward_taps(weight: Tensor) -> Tensor:
    """[blocks, panels, 9, pairs of inputs, outputs, 2]"""
    taps = _padded(weight).unflatten(1, (-1, BLOCK // 2, 2)).unflatten(0, (-1, PANEL))
    return taps.permute(2, 0, 5, 3, 1, 4).contiguous()


def backward_taps(weight: Tensor) -> Tensor:
    """[blocks, panels, 9 reversed, pairs of outputs, inputs, 2]"""
    taps = _padded(weight).flip(2).unflatten(1, (-1, BLOCK // PANEL, PANEL)).unflatten(0, (-1, 2))
    return taps.permute(2, 3, 5, 0, 4, 1).contiguous()


def weight_gradient(weight: Tensor, sums: Tensor) -> Tensor:
    """From the parts' sums, [parts, blocks, 9, O, 64]."""
    taps = sums.sum(0).permute(2, 0, 3, 1).flatten(1, 2)[: len(weight), : weight.shape[1]]
    return weight.new_empty(weight.shape).copy_(taps.unflatten(2, (3, 3)))
