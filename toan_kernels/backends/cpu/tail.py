"""The comparator after its first block, as one step."""

from typing import Any

from torch import Tensor

from toan_kernels.backends.cpu import winograd
from toan_kernels.backends.steps import Block, Job, Step, Weights, regress
from toan_kernels.inputs import Conv, Folding


class Tail(Step):
    """The first block's maps [P, C, h, w, c] → logits [P, C]."""

    def __init__(self, block: Block, hidden: Folding, output: Folding) -> None:
        self.options = block.padding, block.slope, block.pool
        self.jobs = [Job(block.layer), Job(hidden), Job(output)]

    def __call__(self, weights: Weights, *inputs: Any) -> Tensor:
        (maps,), (conv, hidden, output) = inputs, self.jobs
        weight, bias = weights[conv]
        out = winograd.convolve(Conv(maps.flatten(0, 1), weight, bias, *self.options))
        rows = out.movedim(-1, 1).reshape(*maps.shape[:2], -1)
        return regress(rows, weights[hidden], weights[output])
