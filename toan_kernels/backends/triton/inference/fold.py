"""One launch folds all of a model's batch norms, and casts and packs all of its weights.

The layers' tensors are the launch's own arguments, and their sizes are compiled in. So nothing
stays on the device between calls, where a CUDA graph could outlive it.

A packed weight is [pieces, rows, run], where a row is an output channel. Its pieces are, by order:

    STEM    (colour, corner): the 3×3 weights at that corner of 4×4 zeros
    CONV    (kernel row, block of `run` input channels, kernel column): as the conv's loop reads
    HIDDEN  one for each of SLOTS cells, of a linear layer on maps flattened channel by channel
"""

# mypy: allow-untyped-defs

from collections.abc import Sequence
from dataclasses import dataclass

import torch
import triton
import triton.language as tl
from torch import Tensor

from toan_kernels.backends import steps
from toan_kernels.backends.steps import Job
from toan_kernels.inputs import Folding

from ..launch import cdiv
from ..scales import scale_for, unit_for
from .operands import MOST, WIDTH, Launcher, as_operand, follow, within

# Weights for each program. The interpreter's time goes by the number of programs.
TILE = 2**16 if triton.knobs.runtime.interpret else 1024
SLOTS = tl.constexpr(16)  # for the cells of a pair's last map, of which the paper's size has 9
STEM, CONV, HIDDEN = (tl.constexpr(order) for order in (steps.STEM, steps.CONV, steps.HIDDEN))

Tensors = tuple[Tensor | None, ...]


@dataclass(frozen=True)  # Triton 3.6 drops the field names of a tuple within a tuple
class Sizes:
    """A job's constants. Its weight is [rows, channels, side, side]."""

    first: int  # of the programs that are this job's
    programs: int
    rows: int
    channels: int
    side: int
    row_stride: int
    channel_stride: int
    y_stride: int
    x_stride: int
    eps: float
    order: int
    run: int
    length: int  # of a packed row, through all pieces
    block_rows: int
    block_length: int
    scaled: bool
    rounded: bool


@triton.jit
def source_of(place, S: tl.constexpr):
    """Where in its row the weight for each `place` of a packed row lies, and if there is one."""
    piece, along, present = place // S.run, place % S.run, place < S.length
    if S.order == STEM:
        channel, y, x = piece // 4, along // 4 - piece % 4 // 2, along % 4 - piece % 2
        present &= within(y, 3) & within(x, 3)
    elif S.order == CONV:
        BLOCKS: tl.constexpr = S.channels // S.run
        channel, y, x = piece // 3 % BLOCKS * S.run + along, piece // 3 // BLOCKS, piece % 3
    elif S.order == HIDDEN:
        CELLS: tl.constexpr = S.channels // WIDTH
        channel, y, x = along * CELLS + piece, 0, 0
        present &= piece < CELLS
    else:
        channel, y, x = place // (S.side * S.side), place // S.side % S.side, place % S.side
    return channel * S.channel_stride + y * S.y_stride + x * S.x_stride, present


@triton.jit
def optional(vector, row, live, DEFAULT: tl.constexpr):
    if vector is None:
        return tl.full(row.shape, DEFAULT, tl.float32)
    else:
        return tl.load(vector + row, live, other=DEFAULT).to(tl.float32)


@triton.jit
def fold_tile(program, layer, packed, figures, SIZES: tl.constexpr, JOB: tl.constexpr):
    """`figures` takes each row's bias, and in scaled form then its unit and its absolute sum."""
    S: tl.constexpr = SIZES[JOB]
    PARTS: tl.constexpr = (S.length + S.block_length - 1) // S.block_length
    row = program // PARTS * S.block_rows + tl.arange(0, S.block_rows)
    start, live = program % PARTS * S.block_length, row < S.rows
    place = start + tl.arange(0, S.block_length)

    # `layer` is in the order of `tensors_in`.
    gain = optional(layer[2], row, live, 1.0)
    gain /= tl.sqrt_rn(optional(layer[5], row, live, 1.0) + S.eps)
    offset = optional(layer[1], row, live, 0.0) - optional(layer[4], row, live, 0.0)
    tl.store(figures + row, optional(layer[3], row, live, 0.0) + gain * offset, live & (start == 0))

    source, present = source_of(place, S)
    weights = layer[0] + row[:, None] * S.row_stride + source[None, :]
    tile = tl.load(weights, live[:, None] & present[None, :], other=0.0) * gain[:, None]
    if S.scaled:
        reach = tl.sum(tl.abs(tile), 1) / (4 if S.order == STEM else 1)  # of one corner
        tile *= scale_for(reach, MOST=MOST)[:, None]
        tl.store(figures + S.rows + row, unit_for(reach, MOST=MOST), live)
        tl.store(figures + 2 * S.rows + row, reach, live)
    if S.rounded:
        tile = as_operand(tile, packed.dtype.element_ty)
    target = (place // S.run * (S.rows * S.run) + place % S.run)[None, :] + row[:, None] * S.run
    tl.store(packed + target, tile, live[:, None] & (place < S.length)[None, :])


@triton.jit
def fold_kernel(layers, packed, figures, SIZES: tl.constexpr, OVERLAP: tl.constexpr):
    """A program owns several short rows of one job, or a part of a long row."""
    follow(OVERLAP)
    for i in tl.static_range(len(SIZES)):
        program = tl.program_id(0) - SIZES[i].first
        if within(program, SIZES[i].programs):
            fold_tile(program, layers[i], packed[i], figures[i], SIZES, i)


def tensors_in(layer: Folding) -> Tensors:
    """As the kernel takes them. The weight may have any strides, but no vector may have gaps."""
    return layer.weight, layer.bias, layer.gain, layer.shift, layer.mean, layer.variance


def sizes_of(job: Job, first: int) -> Sizes:
    weight = job.layer.weight
    rows, channels, side, _ = weight.shape
    lengths = {steps.STEM: 3 * 4 * 16, steps.HIDDEN: SLOTS.value * WIDTH.value}
    length = lengths.get(job.order, channels * side * side)
    block_length = min(TILE, triton.next_power_of_2(length))
    assert not job.scaled or length <= TILE, "a scale needs the whole row"
    block_rows = min(TILE // block_length, triton.next_power_of_2(rows))
    row_stride, channel_stride, y_stride, x_stride = weight.stride()
    return Sizes(
        first, cdiv(rows, block_rows) * cdiv(length, block_length), rows, channels, side,
        row_stride, channel_stride, y_stride, x_stride, float(job.layer.eps),
        job.order, job.run or length, length, block_rows, block_length, job.scaled, job.rounded,
    )  # fmt: skip


class Fold:
    """Does these jobs on any layers that lie as theirs do. It keeps none of their tensors."""

    def __init__(self, jobs: Sequence[Job]) -> None:
        self.device, self.count = jobs[0].layer.weight.device, len(jobs)
        self.programs, sizes = 0, []
        for job in jobs:
            sizes.append(sizes_of(job, self.programs))
            self.programs += sizes[-1].programs
        self.sizes = tuple(sizes)
        self.launch = Launcher(fold_kernel, self.device)

        # One allocation for each type serves all jobs: first their weights, then their figures.
        counts = [s.rows * s.length for s in sizes] + [s.rows * (1 + 2 * s.scaled) for s in sizes]
        types = [job.layer.dtype for job in jobs] + [torch.float32] * len(jobs)
        self.parts: dict[torch.dtype, list[int]] = {dtype: [] for dtype in types}
        self.places = []
        for count, dtype in zip(counts, types, strict=True):
            self.places.append((dtype, len(self.parts[dtype])))
            self.parts[dtype].append(cdiv(count, 8) * 8)  # so that the next is 16-byte aligned
        self.plain = [
            (i, (s.rows, s.channels, s.side, s.side), (s.length, s.side**2, s.side, 1))
            for i, s in enumerate(sizes)
            if s.order == steps.PLAIN
        ]

    def __call__(self, layers: tuple[Tensors, ...]) -> list[tuple[Tensor, Tensor]]:
        """Each job's weight and figures. Only those in the plain order get their shapes."""
        scratch = {
            dtype: torch.empty(sum(parts), dtype=dtype, device=self.device).split_with_sizes(parts)
            for dtype, parts in self.parts.items()
        }
        flat = tuple([scratch[dtype][index] for dtype, index in self.places])
        packed, figures = flat[: self.count], flat[self.count :]
        self.launch(self.programs, layers, packed, figures, self.sizes)
        results = list(zip(packed, figures, strict=True))
        for i, shape, strides in self.plain:
            bias = figures[i].as_strided(shape[:1], (1,))
            results[i] = packed[i].as_strided(shape, strides), bias
        return results
