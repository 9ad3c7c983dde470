"""Modules that between them launch every kernel of a conv block and of GPBP's statistics."""

import copy
from contextlib import nullcontext
from dataclasses import dataclass

import torch

import toan_kernels as tk
from toan_kernels.nn import ConvBlock

from ..kernels.accuracy import assert_within_bounds
from ..kernels.test_modules import randomised, results
from ..kernels.tf32 import ProductsInTf32


@dataclass(frozen=True)
class Block:
    channels: tuple[int, int]
    size: tuple[int, int]
    padding: int = 0
    pool: bool = True
    slope: float = 0.0
    bias: bool = True
    mean: float = 0.0  # of the input
    draws: int = 1  # of weights and inputs, whose errors are pooled

    def module(self):
        options = dict(padding=self.padding, pool=self.pool, slope=self.slope, bias=self.bias)
        return ConvBlock(*self.channels, **options)

    def inputs(self):
        return [torch.randn(3, self.channels[0], *self.size) + self.mean]


@dataclass(frozen=True)
class Statistics:
    channels: int
    groups: int

    def module(self):
        return tk.GPBP(self.channels, 4 * self.groups, self.groups)

    def inputs(self):
        return [torch.randn(*lead, self.channels, 5, 4) + 2 for lead in ((3, 2), (3,))]


QUICK = {
    "stem": Block((3, 64), (13, 12), mean=1),
    "block": Block((8, 64), (11, 8), slope=0.2),
    "statistics": Statistics(64, 4),
}
SLOW = {
    "odd-stem": Block((3, 83), (4, 41), padding=1, slope=0.2, bias=False, mean=5),
    "narrow-stem": Block((3, 5), (4, 4)),
    "no-pool": Block((5, 70), (5, 7), padding=1, pool=False, bias=False),
    # Of two equally good sums over three channels, one errs twice as much in a draw of seven.
    "narrow-block": Block((4, 3), (2, 3), padding=1, draws=8),
    "wide-statistics": Statistics(144, 3),
}
BLOCKS = QUICK | SLOW


def outcome(module, inputs, backend, device, dtype, training):
    """In training, all that `results` gives; else the output where no gradient is wanted."""
    module = copy.deepcopy(module).to(device).train(training)
    module.backend = backend
    inputs = [x.to(device) for x in inputs]
    if dtype == torch.float64:
        module, inputs = module.double(), [x.double() for x in inputs]

    def forward(module, *leaves):
        with torch.autocast(device, dtype) if dtype.itemsize == 2 else nullcontext():
            return module(*(leaves or inputs))

    if not training:
        with torch.no_grad():
            return {"out": forward(module)}
    images = inputs[0].shape[1] == 3  # they need no gradient, or the stem wouldn't take them
    return results(module, forward, [] if images else inputs)


def check_block(target, case, training):
    """Held to the reference in float64, with twice PyTorch's own error in the narrower types."""
    torch.manual_seed(0)
    draws = [
        (randomised(case.module()), [x.bfloat16().float() for x in case.inputs()])
        for _ in range(getattr(case, "draws", 1))
    ]

    def pooled(backend, dtype):
        each = [outcome(*draw, backend, target.device, dtype, training) for draw in draws]
        return {name: torch.stack([one[name] for one in each]) for name in each[0]}

    truth, plain = pooled("reference", torch.float64), None
    if not target.full_precision:
        with ProductsInTf32() if target.tf32 else nullcontext():
            plain = pooled("reference", target.dtype)
    got = pooled("triton", target.dtype)
    assert_within_bounds(got, truth, plain, full_precision=target.full_precision)
