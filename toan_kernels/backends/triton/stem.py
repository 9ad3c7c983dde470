"""The first block: an unpadded 3×3 conv of RGB images with its activation and pool.

The conv's output is the encoder's largest tensor, and is never written. A position's 27 inputs, its
*patch*, are gathered as one row of a tile, and the backward pass makes the conv again.
"""

# mypy: allow-untyped-defs

import math

import torch
import triton
import triton.language as tl
from torch import Tensor

from toan_kernels.backends.plan import Gradients, Saved
from toan_kernels.inputs import Images, Stem

from .cells import CONFIG, beats, cell_tile, channel_values, leaky_relu, tiling_of
from .launch import TritonPlan, block, cdiv, conv_precision
from .moments import AddMoments, near_mean
from .tiles import dot, load, steps, store

ROWS = tl.constexpr(2 * CONFIG.rows)
TAPS = tl.constexpr(27)  # ordered by row, column and colour
PADDED_TAPS = tl.constexpr(32)
SIZES = ["images", "h", "w"]


@triton.jit
def patches(pixels, image, y, x, live, h, w):
    """[rows, PADDED_TAPS]"""
    taps = tl.arange(0, PADDED_TAPS)
    first = pixels + ((image * h + y) * w + x) * 3
    offsets = taps // 9 * w * 3 + taps % 9
    return tl.load(first[:, None] + offsets[None, :], live[:, None] & (taps < TAPS), other=0.0)


@triton.jit
def weight_tile(weight, channel, OUT: tl.constexpr, BLOCK: tl.constexpr):
    """[BLOCK, PADDED_TAPS], from a channels-last weight."""
    channels, taps = channel + tl.arange(0, BLOCK)[:, None], tl.arange(0, PADDED_TAPS)[None, :]
    offsets = channels * TAPS + taps
    return tl.load(weight + offsets, (channels < OUT) & (taps < TAPS), other=0.0)


@triton.jit(do_not_specialize=SIZES)
def stem_kernel(
    pixels, weight, bias, out, slope, images, h, w,
    OUT: tl.constexpr, BLOCK: tl.constexpr, PRODUCTS: tl.constexpr,
):  # fmt: skip
    """A program owns a tile of cells and a block of output channels."""
    blocks: tl.constexpr = (OUT + BLOCK - 1) // BLOCK
    channel = tl.program_id(0) % blocks * BLOCK
    start = (tl.program_id(0) // blocks).to(tl.int64) * ROWS
    image, y, x, live = cell_tile(start, images, (h - 2) // 2, (w - 2) // 2, ROWS)
    weights = tl.trans(weight_tile(weight, channel, OUT, BLOCK).to(pixels.dtype.element_ty))
    zeros = tl.full((ROWS, BLOCK), 0.0, tl.float32)
    best = tl.full((ROWS, BLOCK), -float("inf"), tl.float32)
    for corner in tl.static_range(4):
        tile = patches(pixels, image, 2 * y + corner // 2, 2 * x + corner % 2, live, h, w)
        best = tl.maximum(best, dot(tile, weights, zeros, PRODUCTS), tl.PropagateNan.ALL)
    best += channel_values(bias, channel, OUT, BLOCK)[None, :]
    store(out + (start + tl.arange(0, ROWS)) * OUT, live, channel, OUT, leaky_relu(best, slope))


@triton.jit(do_not_specialize=[*SIZES, "splits"])
def stem_bwd_kernel(
    pixels, weight, bias, grad, dweights, dbiases, slope, images, h, w, splits,
    OUT: tl.constexpr, BLOCK: tl.constexpr, PRODUCTS: tl.constexpr,
):  # fmt: skip
    """A program owns a block of output channels and a share of the cells. Tiles are made as
    [channels, cells]. `dweights` and `dbiases` take partial sums, with `splits` as first axis."""
    channel, split = tl.program_id(0) // splits * BLOCK, tl.program_id(0) % splits
    cells = images.to(tl.int64) * ((h - 2) // 2) * ((w - 2) // 2)
    weights = weight_tile(weight, channel, OUT, BLOCK).to(pixels.dtype.element_ty)
    biases = channel_values(bias, channel, OUT, BLOCK)[:, None]
    zeros = tl.full((BLOCK, ROWS), 0.0, tl.float32)
    dweight, dbias = (
        tl.full((BLOCK, PADDED_TAPS), 0.0, tl.float32),
        tl.full((BLOCK,), 0.0, tl.float32),
    )
    for start in steps(split.to(tl.int64) * ROWS, cells, splits * ROWS):
        image, y, x, live = cell_tile(start, images, (h - 2) // 2, (w - 2) // 2, ROWS)
        tiles = (
            patches(pixels, image, 2 * y, 2 * x, live, h, w),
            patches(pixels, image, 2 * y, 2 * x + 1, live, h, w),
            patches(pixels, image, 2 * y + 1, 2 * x, live, h, w),
            patches(pixels, image, 2 * y + 1, 2 * x + 1, live, h, w),
        )
        best = dot(weights, tl.trans(tiles[0]), zeros, PRODUCTS)
        winner = tl.full((BLOCK, ROWS), 0, tl.int32)
        for corner in tl.static_range(1, 4):
            value = dot(weights, tl.trans(tiles[corner]), zeros, PRODUCTS)
            later = beats(value, best)
            best, winner = tl.where(later, value, best), tl.where(later, corner, winner)
        dbest = tl.trans(load(grad + (start + tl.arange(0, ROWS)) * OUT, live, channel, OUT, BLOCK))
        dbest = tl.where(best + biases <= 0, dbest * slope, dbest).to(weights.dtype)
        dbias += tl.sum(dbest.to(tl.float32), 1)
        for corner in tl.static_range(4):
            routed = tl.where(winner == corner, dbest, tl.zeros_like(dbest))
            dweight = dot(routed, tiles[corner], dweight, PRODUCTS)

    channels, taps = channel + tl.arange(0, BLOCK), tl.arange(0, PADDED_TAPS)[None, :]
    offsets = (split * OUT + channels[:, None]) * TAPS + taps
    tl.store(dweights + offsets, dweight, (channels[:, None] < OUT) & (taps < TAPS))
    tl.store(dbiases + split * OUT + channels, dbias, channels < OUT)


@triton.jit(do_not_specialize=SIZES)
def stem_moments_kernel(pixels, sums, centre, images, h, w, PRODUCTS: tl.constexpr):
    """A program owns a share of the patches. `sums` is [programs, TAPS + 1, TAPS]: the mean
    products about `centre`, and last the mean offset from it."""
    taps = tl.arange(0, PADDED_TAPS)
    count = images.to(tl.int64) * (h - 2) * (w - 2)
    colours = near_mean(pixels, images.to(tl.int64) * h * w, 0, 3, 4)
    near = tl.sum(tl.where(taps[:, None] % 3 == tl.arange(0, 4), colours[None, :], 0.0), 1)
    products = tl.full((PADDED_TAPS, PADDED_TAPS), 0.0, tl.float32)
    for start in steps(tl.program_id(0).to(tl.int64) * ROWS, count, tl.num_programs(0) * ROWS):
        image, y, x, live = cell_tile(start, images, h - 2, w - 2, ROWS)
        tile = patches(pixels, image, y, x, live, h, w).to(tl.float32) - near[None, :]
        # A last tap of 1 makes the plain sums a row of the products.
        tile = tl.where(live[:, None], tl.where(taps < TAPS, tile, 1.0), 0.0)
        products = dot(tl.trans(tile), tile, products, PRODUCTS)
    share = sums + (tl.program_id(0) * (TAPS + 1) + taps) * TAPS
    store(share, taps <= TAPS, 0, TAPS, products / count)
    tl.store(centre + taps, near, (taps < TAPS) & (tl.program_id(0) == 0))


class StemPlan(TritonPlan[Stem]):
    def __init__(self, x: Stem, differentiated: bool) -> None:
        super().__init__(x, differentiated)
        (images, h, w, _), channels = x.images.shape, len(x.weight)
        tiling = tiling_of(x.images, conv_precision(x.images.dtype))
        width = block(channels, CONFIG.width)
        self.shape = images, (h - 2) // 2, (w - 2) // 2, channels
        blocks, tiles = cdiv(channels, width), cdiv(math.prod(self.shape[:3]), ROWS.value)
        self.sizes = float(x.slope), images, h, w
        self.constants = channels, width, tiling.products
        self.splits = tiling.splits(2 * blocks, tiles)
        self.convolve = tiling.launch(stem_kernel, tiles * blocks, x.images)
        self.to_weights = tiling.launch(stem_bwd_kernel, blocks * self.splits, x.images)

    def lay_out(self, x: Stem) -> Stem:
        """The weight and its gradient are channels-last, in the order of a patch."""
        x = super().lay_out(x._replace(weight=x.weight.movedim(1, -1)))
        return x._replace(weight=x.weight.movedim(-1, 1))

    def forward(self, x: Stem) -> tuple[Tensor, Saved]:
        out = x.images.new_empty(self.shape)
        self.convolve(x.images, x.weight, x.bias, out, *self.sizes, *self.constants)
        return out, ()

    def backward(self, x: Stem, saved: Saved, grad: Tensor) -> Gradients:
        dweights = x.bias.new_empty((self.splits, len(x.weight), 3, 3, 3))
        dbiases = x.bias.new_empty((self.splits, len(x.weight)))
        tensors = x.images, x.weight, x.bias, grad, dweights, dbiases
        self.to_weights(*tensors, *self.sizes, self.splits, *self.constants)
        return None, dweights.sum(0).to(x.weight.dtype).movedim(-1, 1), dbiases.sum(0)


class StemMomentsPlan(TritonPlan[Images]):
    def __init__(self, x: Images, differentiated: bool) -> None:
        super().__init__(x, differentiated)
        (images, h, w, _), tiling = x.images.shape, tiling_of(x.images)
        self.programs = tiling.splits(1, cdiv(images * (h - 2) * (w - 2), ROWS.value))
        self.launch = tiling.launch(stem_moments_kernel, self.programs, x.images)
        self.add = AddMoments(TAPS.value, torch.float64, x.images.device)
        self.sizes = images, h, w, tiling.products

    def forward(self, x: Images) -> tuple[tuple[Tensor, Tensor], Saved]:
        centre = x.images.new_empty(TAPS.value, dtype=torch.float32)
        sums = centre.new_empty((self.programs, TAPS.value + 1, TAPS.value))
        self.launch(x.images, sums, centre, *self.sizes)
        return self.add(sums, centre), ()
