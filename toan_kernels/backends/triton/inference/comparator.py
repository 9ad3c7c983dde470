"""The comparator: its tail, and its first block where the relation is a concatenation."""

# mypy: allow-untyped-defs, disable-error-code="assignment"

from collections.abc import Callable
from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from toan_kernels import inputs
from toan_kernels.backends import reference
from toan_kernels.backends.steps import (
    CONV,
    HIDDEN,
    Block,
    CheckedStep,
    Job,
    Weights,
    copied,
    regress,
)
from toan_kernels.inputs import Folding

from ..launch import cdiv
from .conv import ROWS, Conv, cell_sums, depth_for, pool
from .fold import SLOTS
from .operands import WIDTH, Launcher, activate, aligned, as_operand, follow, higher

UNITS = tl.constexpr(8)  # of the hidden layer
CELLS = tl.constexpr(32)  # in a tile of `pair_kernel`


@triton.jit(do_not_specialize=["pairs"])
def tail_kernel(
    maps, logits, weight, bias, hidden, hidden_bias, output, output_bias, pairs,
    SIDE: tl.constexpr, SLOPE: tl.constexpr, DEPTH: tl.constexpr, OVERLAP: tl.constexpr,
):  # fmt: skip
    """A program owns ROWS / SLOTS maps [SIDE, SIDE, WIDTH], and writes their float32 logits."""
    follow(OVERLAP)
    OUT: tl.constexpr = (SIDE - 2) // 2
    PAIRS: tl.constexpr = ROWS // SLOTS
    rows, channels, units = tl.arange(0, ROWS), tl.arange(0, WIDTH), tl.arange(0, UNITS)
    pair, slot = tl.program_id(0) * PAIRS + rows // SLOTS, rows % SLOTS
    live = (pair < pairs) & (slot < OUT * OUT)
    columns = tl.arange(0, SLOTS * UNITS)
    matrix = tl.trans(tl.load(hidden + columns[:, None] * WIDTH + channels[None, :]))
    shift, unit_bias = tl.load(bias + channels)[None, :], tl.load(hidden_bias + units)[None, :]
    unit_weight, last_bias = tl.load(output + units)[None, :], tl.load(output_bias)

    sums = cell_sums(maps, weight, pair, slot // OUT * 2, slot % OUT * 2, live, SIDE, 0, 2, DEPTH)
    features = activate(pool(sums) + shift, SLOPE).to(matrix.dtype)
    # Each cell meets every slot's weights and keeps its own: one product, and no gather. Under
    # PyTorch's defaults a float32 linear layer gets no TF32.
    products = tl.dot(features, matrix, input_precision="tf32x3")
    own = tl.where(columns[None, :] // UNITS == slot[:, None], products, 0.0)
    shares = tl.sum(own.reshape(ROWS, SLOTS, UNITS), 1)
    values = higher(tl.sum(shares.reshape(PAIRS, SLOTS, UNITS), 1) + unit_bias, 0.0)
    owned = tl.program_id(0) * PAIRS + tl.arange(0, PAIRS)
    tl.store(logits + owned, tl.sum(values * unit_weight, 1) + last_bias, owned < pairs)


class Tail(CheckedStep):
    """The first block's maps [P, C, side, side, 64] → float32 logits [P, C], in one launch."""

    @staticmethod
    def covers(block: Block, hidden: Folding, output: Folding, side: int) -> bool:
        cells = max(0, block.side_after(side)) ** 2
        shapes = [layer.weight.shape[:2] for layer in (block.layer, hidden, output)]
        width, units = WIDTH.value, UNITS.value
        fitting = [(width, width), (units, width * cells), (1, units)]
        return block.pool and block.padding == 0 and cells <= SLOTS.value and shapes == fitting

    def __init__(self, block: Block, hidden: Folding, output: Folding, side: int) -> None:
        depth = depth_for(block.layer.dtype)
        self.side, self.slope, self.dtype = side, block.slope, block.layer.dtype
        self.constants = side, block.slope, depth
        self.jobs = [
            Job(block.layer, CONV, depth, rounded=True),
            Job(hidden, HIDDEN, WIDTH.value),
            Job(output._replace(dtype=torch.float32)),
        ]
        self.launch = Launcher(tail_kernel, hidden.weight.device)

    def __call__(self, weights: Weights, *inputs: Any) -> Tensor:
        maps, (conv, hidden, output) = aligned(inputs[0], self.dtype), self.jobs
        logits = maps.new_empty(maps.shape[:2], dtype=torch.float32)
        tensors = maps, logits, *weights[conv], *weights[hidden], *weights[output]
        pairs = logits.numel()
        self.launch(cdiv(pairs * SLOTS.value, ROWS.value), *tensors, pairs, *self.constants)
        return logits

    def sample(self, draw: Callable[..., Tensor]) -> tuple[Any, ...]:
        return (draw(7, 5, self.side, self.side, WIDTH.value),)

    def formula(self, weights: Weights, *tensors: Any) -> Tensor:
        (maps,), (conv, hidden, output) = tensors, self.jobs
        block = inputs.Conv(maps.flatten(0, 1), *weights[conv], 0, self.slope, True)
        rows = reference.conv(block).movedim(-1, 1).reshape(*maps.shape[:2], -1)
        return regress(rows, weights[hidden], weights[output])


@triton.jit(do_not_specialize=["cells", "ways"])
def pair_kernel(
    classes, queries, factor, out, cells, ways,
    SIDE: tl.constexpr, SLOPE: tl.constexpr, OVERLAP: tl.constexpr,
):  # fmt: skip
    """A program owns `CELLS` pooled positions of factor · classes[t] + queries[p]."""
    follow(OVERLAP)
    OUT: tl.constexpr = SIDE // 2
    cell = tl.program_id(0) * CELLS + tl.arange(0, CELLS)[:, None]
    pair, channels, live = cell // (OUT * OUT), tl.arange(0, WIDTH)[None, :], cell < cells
    corner = (cell // OUT % OUT * SIDE + cell % OUT) * 2 * WIDTH + channels
    left = classes + pair % ways * (SIDE * SIDE * WIDTH) + corner
    right = queries + pair // ways * (SIDE * SIDE * WIDTH) + corner
    gain = tl.load(factor)
    sums = ()
    for i in tl.static_range(4):
        offset = (i // 2 * SIDE + i % 2) * WIDTH
        sums += (gain * tl.load(left + offset, live) + tl.load(right + offset, live),)
    result = as_operand(activate(pool(sums), SLOPE), out.dtype.element_ty)
    tl.store(out + cell * WIDTH + channels, result, live)


class ConcatenatedBlock(CheckedStep):
    """(prototypes [C, side, side, 64], queries [P, side, side, 64]) → a pooled conv block on each
    pair's concatenation, [P, C, h, w, 64]. The prototypes are first multiplied by `factor`.

    The conv of a concatenation is a sum of two convs, each of one image and not of a pair.
    """

    @staticmethod
    def covers(block: Block, channels: int) -> bool:
        fits = channels == WIDTH.value and block.layer.weight.shape[:2] == (channels, 2 * channels)
        return fits and block.pool and block.padding in (0, 1)

    def __init__(self, block: Block, side: int, factor: Tensor) -> None:
        left, right = block.layer.weight.detach().chunk(2, 1)
        halves = [
            block.layer._replace(weight=left, bias=None, shift=None, mean=None),
            block.layer._replace(weight=right),
        ]
        self.block, self.side = block, side
        self.convs = [Conv(Block(x, block.padding, False, 1.0), side, last=True) for x in halves]
        self.jobs = [*(conv.job for conv in self.convs), copied(factor)]
        self.constants = self.convs[0].constants, block.slope
        self.launch = Launcher(pair_kernel, left.device)

    def __call__(self, weights: Weights, *inputs: Any) -> Tensor:
        prototypes, queries = (aligned(maps, self.block.layer.dtype) for maps in inputs)
        factor, _ = weights[self.jobs[2]]
        side, convolved = self.convs[0].side, []
        for conv, maps in zip(self.convs, (prototypes, queries), strict=True):
            convolved.append(maps.new_empty(maps.shape[0], side, side, WIDTH.value))
            conv(weights, maps, convolved[-1])
        ways = prototypes.shape[0]
        out = queries.new_empty(queries.shape[0], ways, side // 2, side // 2, WIDTH.value)
        cells = out.shape[:4].numel()
        arguments = *convolved, factor, out, cells, ways, side, self.block.slope
        self.launch(cdiv(cells, CELLS.value), *arguments)
        return out

    def sample(self, draw: Callable[..., Tensor]) -> tuple[Any, ...]:
        shape = self.side, self.side, WIDTH.value
        return draw(2, *shape), draw(3, *shape)

    def formula(self, weights: Weights, *tensors: Any) -> Tensor:
        (prototypes, queries), (factor, _) = tensors, weights[self.jobs[2]]
        left = reference.convolve(factor * prototypes, *weights[self.jobs[0]], self.block.padding)
        right = reference.convolve(queries, *weights[self.jobs[1]], self.block.padding)
        return reference.pool_and_activate(left + right[:, None], True, self.block.slope)
