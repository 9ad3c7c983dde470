"""A 3×3 conv of 64 channels to 64 with its activation, its pool, and a 1×1 embedding after it.

With so few output channels the loads from L2 set the pace, not the products. So a row of a tile is
a *cell* of two neighbouring positions, or of 2×2 with the pool: for one row of the kernel, four
loads serve the six products of such a pair. Triton waits after each product that feeds another, so
an SM needs two programs at once, and the tiles are sized for that.
"""

# mypy: allow-untyped-defs, disable-error-code="assignment"

import torch
import triton
import triton.language as tl
from torch import Tensor

from toan_kernels.backends.steps import CONV, Block, Job, Weights

from ..launch import cdiv
from .operands import WIDTH, Launcher, activate, as_operand, follow, gain_and_bias, higher, within

ROWS = tl.constexpr(64)  # cells in a tile


def depth_for(operand: torch.dtype) -> int:
    """Input channels in one step of the loop: 64 bytes of each position."""
    return 64 // operand.itemsize


@triton.jit
def cell_sums(
    maps, weight, image, y, x, live,
    SIDE: tl.constexpr, PADDING: tl.constexpr, HEIGHT: tl.constexpr, DEPTH: tl.constexpr,
):  # fmt: skip
    """A tile [cells, WIDTH] for each of the HEIGHT × 2 output positions from (y, x) on."""
    depth, channels = tl.arange(0, DEPTH)[None, :], tl.arange(0, WIDTH)[:, None]
    top, left = (y - PADDING)[:, None], (x - PADDING)[:, None]
    first = maps + ((image[:, None] * SIDE + top) * SIDE + left) * WIDTH + depth
    sums = ()
    for _ in tl.static_range(2 * HEIGHT):
        sums += (tl.zeros((image.shape[0], WIDTH), tl.float32),)
    for step in range(3 * WIDTH // DEPTH):
        row = step // (WIDTH // DEPTH)
        channel = step * DEPTH - row * WIDTH
        tiles = ()
        for i in tl.static_range(4 * HEIGHT):
            down, inside = row + i // 4, live[:, None]
            if PADDING > 0 or SIDE % 2 == 1:
                inside &= within(top + down, SIDE) & within(left + i % 4, SIDE)
            offset = (down * SIDE + i % 4) * WIDTH + channel
            tiles += (tl.load(first + offset, inside, other=0.0),)
        for column in tl.static_range(3):
            piece = weight + ((step * 3 + column) * WIDTH + channels) * DEPTH + depth
            taps, added = tl.trans(tl.load(piece)), ()
            for i in tl.static_range(2 * HEIGHT):
                added += (tl.dot(tiles[i // 2 * 4 + i % 2 + column], taps, sums[i]),)
            sums = added
    return sums


@triton.jit
def pool(sums):
    return higher(higher(sums[0], sums[1]), higher(sums[2], sums[3]))


@triton.jit(do_not_specialize=["images"])
def conv_kernel(
    maps, out, embedded, weight, figures, limit, next_limit, embedding, embedding_bias, images,
    SIDE: tl.constexpr, PADDING: tl.constexpr, POOL: tl.constexpr, SLOPE: tl.constexpr,
    EMBEDDING_SLOPE: tl.constexpr, LAST: tl.constexpr, DEPTH: tl.constexpr, OVERLAP: tl.constexpr,
):  # fmt: skip
    """A program owns `ROWS` cells. `embedded` may be None. No conv reads the `LAST` one's maps."""
    follow(OVERLAP)
    OUT: tl.constexpr = (SIDE + 2 * PADDING - 2) // (2 if POOL else 1)
    LINE: tl.constexpr = OUT if POOL else (OUT + 1) // 2  # cells
    HEIGHT: tl.constexpr = 2 if POOL else 1
    cell, channels = tl.program_id(0) * ROWS + tl.arange(0, ROWS), tl.arange(0, WIDTH)
    line, x, live = cell // LINE, cell % LINE, cell < images * OUT * LINE
    gain, bias = gain_and_bias(figures, None if limit is None else tl.load(limit), next_limit)
    y = line % OUT * HEIGHT
    sums = cell_sums(maps, weight, line // OUT, y, 2 * x, live, SIDE, PADDING, HEIGHT, DEPTH)
    if POOL:
        sums = (pool(sums),)
    if embedded is not None:
        matrix = tl.trans(tl.load(embedding + channels[:, None] * WIDTH + channels[None, :]))
        shift = tl.load(embedding_bias + channels)[None, :]
    for i in tl.static_range(len(sums)):
        column = x * len(sums) + i
        offsets = (line * OUT + column)[:, None] * WIDTH + channels[None, :]
        inside = (live & (column < OUT))[:, None]
        features = activate(sums[i] * gain + bias, SLOPE)
        operand = as_operand(features, out.dtype.element_ty)
        tl.store(out + offsets, features if LAST else operand, inside)
        if embedded is not None:
            result = activate(tl.dot(operand, matrix) + shift, EMBEDDING_SLOPE)
            tl.store(embedded + offsets, result, inside)


class Conv:
    """One block's launch, on maps of this side. `block.layer.dtype` is that of its operands."""

    def __init__(
        self,
        block: Block,
        side: int,
        *,
        last: bool,
        scaled: bool = False,
        embedding: tuple[Job, float] | None = None,
    ) -> None:
        depth = depth_for(block.layer.dtype)
        self.job = Job(block.layer, CONV, depth, scaled, rounded=True)
        self.embedding = None if embedding is None else embedding[0]
        embedding_slope = 1.0 if embedding is None else embedding[1]
        self.side = block.side_after(side)
        self.cells = self.side * (self.side if block.pool else cdiv(self.side, 2))  # of an image
        self.constants = side, block.padding, block.pool, block.slope, embedding_slope, last, depth
        self.launch = Launcher(conv_kernel, block.layer.weight.device, 2 if block.pool else 3)

    def __call__(
        self,
        weights: Weights,
        maps: Tensor,
        out: Tensor,
        embedded: Tensor | None = None,
        limits: tuple[Tensor | None, ...] = (None, None),
    ) -> None:
        images = maps.shape[0]
        embedding = (None, None) if self.embedding is None else weights[self.embedding]
        tensors = maps, out, embedded, *weights[self.job], *limits, *embedding
        self.launch(cdiv(images * self.cells, ROWS.value), *tensors, images, *self.constants)
