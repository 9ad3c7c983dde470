"""Batch norm, the activation and the pool of a conv block, on maps [N, h, w, c]."""

# mypy: allow-untyped-defs

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from toan_kernels.backends.plan import Gradients, Saved
from toan_kernels.inputs import Activation, AlignedRelation, Normalisation

from .cells import CONFIG, beats, cell_tile, channel_values, leaky_relu, tiling_of
from .launch import TritonPlan, block, cdiv
from .moments import near_mean
from .tiles import load, steps, store

ROWS = tl.constexpr(CONFIG.rows)
SIZES = ["images", "h", "w"]


class Affine(NamedTuple):
    """What comes before the pool: batch norm, or only its bias, or with no bias nothing."""

    bias: Tensor | None = None
    weight: Tensor | None = None
    mean: Tensor | None = None
    variance: Tensor | None = None
    eps: float = 0.0


@triton.jit
def standardised(values, affine, channel, C: tl.constexpr, BLOCK: tl.constexpr):
    values = values.to(tl.float32)
    if affine.mean is not None:
        scale = tl.rsqrt(channel_values(affine.variance, channel, C, BLOCK) + affine.eps)
        values = (values - channel_values(affine.mean, channel, C, BLOCK)[None, :]) * scale[None, :]
    return values


@triton.jit
def pooled(
    maps, affine, image, y, x, live, h, w, channel,
    SIDE: tl.constexpr, C: tl.constexpr, BLOCK: tl.constexpr,
):  # fmt: skip
    """Each cell's highest value after `affine`, its corner, and its value when standardised."""
    for corner in tl.static_range(SIDE * SIDE):
        rows = maps + ((image * h + y * SIDE + corner // SIDE) * w + x * SIDE + corner % SIDE) * C
        standard = standardised(load(rows, live, channel, C, BLOCK), affine, channel, C, BLOCK)
        value = standard
        if affine.weight is not None:
            value *= channel_values(affine.weight, channel, C, BLOCK)[None, :]
        if affine.bias is not None:
            value += channel_values(affine.bias, channel, C, BLOCK)[None, :]
        if corner == 0:
            best, winner, its_standard = value, tl.full(value.shape, 0, tl.int32), standard
        else:
            later = beats(value, best)
            best, winner = tl.where(later, value, best), tl.where(later, corner, winner)
            its_standard = tl.where(later, standard, its_standard)
    return best, winner, its_standard


@triton.jit(do_not_specialize=SIZES)
def activate_kernel(
    maps, affine, out, slope, images, h, w,
    SIDE: tl.constexpr, C: tl.constexpr, BLOCK: tl.constexpr,
):  # fmt: skip
    """A program owns a tile of cells and a block of channels."""
    blocks: tl.constexpr = (C + BLOCK - 1) // BLOCK
    channel = tl.program_id(0) % blocks * BLOCK
    start = (tl.program_id(0) // blocks).to(tl.int64) * ROWS
    image, y, x, live = cell_tile(start, images, h // SIDE, w // SIDE, ROWS)
    best, _, _ = pooled(maps, affine, image, y, x, live, h, w, channel, SIDE, C, BLOCK)
    store(out + (start + tl.arange(0, ROWS)) * C, live, channel, C, leaky_relu(best, slope))


@triton.jit(do_not_specialize=["rows", "splits"])
def channel_sums_kernel(maps, sums, rows, splits, C: tl.constexpr, BLOCK: tl.constexpr):
    """A program sums a share of the rows, and their squares, about a point near their mean.

    `sums` is [splits, 2, C].
    """
    channel, split = tl.program_id(0) // splits * BLOCK, tl.program_id(0) % splits
    centre = near_mean(maps, rows, channel, C, BLOCK)[None, :]
    total = tl.full((2 * ROWS, BLOCK), 0.0, tl.float32)
    squares = total
    for start in steps(split.to(tl.int64) * 2 * ROWS, rows, splits * 2 * ROWS):
        row = start + tl.arange(0, 2 * ROWS)
        tile = load(maps + row * C, row < rows, channel, C, BLOCK).to(tl.float32)
        tile = tl.where(row[:, None] < rows, tile - centre, 0.0)
        total += tile
        squares += tile * tile
    store_sums(sums, split, channel, total, squares, C)


@triton.jit
def store_sums(sums, split, channel, first, second, C: tl.constexpr):
    channels = channel + tl.arange(0, first.shape[1])
    tl.store(sums + split * 2 * C + channels, tl.sum(first, 0), channels < C)
    tl.store(sums + (split * 2 + 1) * C + channels, tl.sum(second, 0), channels < C)


@triton.jit(do_not_specialize=["rows", "splits"])
def add_sums_kernel(maps, sums, first, second, zeros, rows, splits, C: tl.constexpr):
    """A program adds up the shares of 16 channels. Given `maps`, it makes the mean and variance."""
    channel = tl.program_id(0) * 16
    a = tl.full((256, 16), 0.0, tl.float32)
    b = a
    for start in steps(0, splits, 256):
        split = start + tl.arange(0, 256)
        a += load(sums + split * 2 * C, split < splits, channel, C, 16)
        b += load(sums + (split * 2 + 1) * C, split < splits, channel, C, 16)
    total, other = tl.sum(a, 0), tl.sum(b, 0)
    if maps is not None:
        offset = total / rows
        total = near_mean(maps, rows, channel, C, 16) + offset
        other = other / rows - offset * offset
        other = tl.where(other < 0, 0.0, other)
    channels = channel + tl.arange(0, 16)
    tl.store(first + channels, total, channels < C)
    tl.store(second + channels, other, channels < C)
    if zeros is not None:  # the gradient of a bias that was left out
        tl.store(zeros + channels, 0.0, channels < C)


@triton.jit(do_not_specialize=[*SIZES, "splits"])
def normalise_sums_kernel(
    maps, affine, grad, sums, slope, images, h, w, splits,
    SIDE: tl.constexpr, C: tl.constexpr, BLOCK: tl.constexpr,
):  # fmt: skip
    """A program sums a share of the gradients of batch norm's bias and weight."""
    channel, split = tl.program_id(0) // splits * BLOCK, tl.program_id(0) % splits
    cells = images.to(tl.int64) * (h // SIDE) * (w // SIDE)
    dbias = tl.full((ROWS, BLOCK), 0.0, tl.float32)
    dweight = dbias
    for start in steps(split.to(tl.int64) * ROWS, cells, splits * ROWS):
        image, y, x, live = cell_tile(start, images, h // SIDE, w // SIDE, ROWS)
        best, _, standard = pooled(maps, affine, image, y, x, live, h, w, channel, SIDE, C, BLOCK)
        dbest = load(grad + (start + tl.arange(0, ROWS)) * C, live, channel, C, BLOCK)
        dbest = tl.where(best <= 0, dbest * slope, dbest)
        dbias += dbest
        dweight += tl.where(live[:, None], dbest * standard, 0.0)
    store_sums(sums, split, channel, dbias, dweight, C)


@triton.jit(do_not_specialize=SIZES)
def normalise_bwd_kernel(
    maps, affine, grad, dbias, dweight, dmaps, slope, images, h, w,
    SIDE: tl.constexpr, C: tl.constexpr, BLOCK: tl.constexpr,
):  # fmt: skip
    """A program owns a tile of cells and a block of channels. An odd map's last row and column,
    which the pool drops, have cells too, as they count in the statistics."""
    blocks: tl.constexpr = (C + BLOCK - 1) // BLOCK
    channel = tl.program_id(0) % blocks * BLOCK
    start = (tl.program_id(0) // blocks).to(tl.int64) * ROWS
    image, y, x, live = cell_tile(start, images, tl.cdiv(h, SIDE), tl.cdiv(w, SIDE), ROWS)
    whole = live & (y < h // SIDE) & (x < w // SIDE)
    best, winner, _ = pooled(maps, affine, image, y, x, whole, h, w, channel, SIDE, C, BLOCK)
    dbest = load(grad + ((image * (h // SIDE) + y) * (w // SIDE) + x) * C, whole, channel, C, BLOCK)
    dbest = tl.where(best <= 0, dbest * slope, dbest)

    count = images.to(tl.float32) * h * w
    shift = channel_values(dbias, channel, C, BLOCK)[None, :] / count
    stretch = channel_values(dweight, channel, C, BLOCK)[None, :] / count
    gain = channel_values(affine.weight, channel, C, BLOCK)
    gain *= tl.rsqrt(channel_values(affine.variance, channel, C, BLOCK) + affine.eps)
    for corner in tl.static_range(SIDE * SIDE):
        row, column = y * SIDE + corner // SIDE, x * SIDE + corner % SIDE
        offsets, inside = ((image * h + row) * w + column) * C, live & (row < h) & (column < w)
        values = load(maps + offsets, inside, channel, C, BLOCK)
        direct = tl.where(winner == corner, dbest, 0.0)
        through_statistics = shift + standardised(values, affine, channel, C, BLOCK) * stretch
        store(dmaps + offsets, inside, channel, C, (direct - through_statistics) * gain[None, :])


class Activate:
    """The pass over maps of this shape, whose type and device are those of `like`."""

    def __init__(self, shape: tuple[int, ...], slope: float, pool: bool, like: Tensor) -> None:
        images, h, w, c = shape
        side, self.width = 2 if pool else 1, block(c, CONFIG.width)
        self.blocks, self.shape = cdiv(c, self.width), (images, h // side, w // side, c)
        self.tiles = cdiv(images * (h // side) * (w // side), CONFIG.rows)
        self.launch = tiling_of(like).launch(activate_kernel, self.tiles * self.blocks, like)
        self.sizes, self.constants = (float(slope), images, h, w), (side, c, self.width)

    def __call__(self, maps: Tensor, affine: Affine) -> Tensor:
        out = maps.new_empty(self.shape)
        self.launch(maps, affine, out, *self.sizes, *self.constants)
        return out


class PoolAndActivate:
    """The pass over the conv's output in `tomm_gpbp`, for a kernel that ends with the conv."""

    def __init__(self, x: AlignedRelation) -> None:
        self.activate = None
        if x.pool or x.slope != 1:
            features, weight, padding = (
                x.bilinear.features,
                x.bilinear.conv_weight,
                x.bilinear.padding,
            )
            assert weight is not None
            pairs = features.shape[:2].numel() * x.attention.ways
            h, w = (side + 2 * padding - 2 for side in features.shape[2:4])
            self.activate = Activate((pairs, h, w, len(weight)), x.slope, x.pool, features)

    def __call__(self, maps: Tensor) -> Tensor:
        if self.activate is None:
            return maps
        return self.activate(maps, Affine()).unflatten(0, maps.shape[:3])


class ActivatePlan(TritonPlan[Activation]):
    def __init__(self, x: Activation, differentiated: bool) -> None:
        super().__init__(x, differentiated)
        self.activate = Activate(x.maps.shape, x.slope, x.pool, x.maps)

    def forward(self, x: Activation) -> tuple[Tensor, Saved]:
        return self.activate(x.maps, Affine()), ()


class NormalisePlan(TritonPlan[Normalisation]):
    def __init__(self, x: Normalisation, differentiated: bool) -> None:
        super().__init__(x, differentiated)
        maps, slope, pool = x.activation
        (images, h, w, c), tiling = maps.shape, tiling_of(maps)
        self.activate = Activate(maps.shape, slope, pool, maps)
        blocks, side = self.activate.blocks, 2 if pool else 1
        self.rows = images * h * w
        self.splits = tiling.splits(blocks, cdiv(self.rows, 2 * CONFIG.rows))
        self.sum_channels = tiling.launch(channel_sums_kernel, blocks * self.splits, maps)
        self.to_moments = tiling.launch(add_sums_kernel, cdiv(c, 16), x.weight)

        self.grad_splits = tiling.splits(blocks, self.activate.tiles)
        self.sum_grads = tiling.launch(normalise_sums_kernel, blocks * self.grad_splits, maps)
        self.to_affine = tiling.launch(add_sums_kernel, cdiv(c, 16), x.weight)
        programs = cdiv(images * cdiv(h, side) * cdiv(w, side), CONFIG.rows) * blocks
        self.to_maps = tiling.launch(normalise_bwd_kernel, programs, maps)

    def forward(self, x: Normalisation) -> tuple[tuple[Tensor, Tensor, Tensor], Saved]:
        maps, c = x.activation.maps, len(x.weight)
        sums = x.weight.new_empty((self.splits, 2, c))
        self.sum_channels(maps, sums, self.rows, self.splits, c, self.activate.width)
        mean, variance = sums.new_empty(c), sums.new_empty(c)
        self.to_moments(maps, sums, mean, variance, None, self.rows, self.splits, c)
        out = self.activate(maps, Affine(x.bias, x.weight, mean, variance, x.eps))
        return (out, mean, variance), (mean, variance)

    def backward(self, x: Normalisation, saved: Saved, grad: Tensor) -> Gradients:
        maps, c, (mean, variance) = x.activation.maps, len(x.weight), saved
        sizes, constants = self.activate.sizes, self.activate.constants
        inputs = maps, Affine(x.bias, x.weight, mean, variance, x.eps), grad
        sums = x.weight.new_empty((self.grad_splits, 2, c))
        self.sum_grads(*inputs, sums, *sizes, self.grad_splits, *constants)
        dbias, dweight, dmaps = sums.new_empty(c), sums.new_empty(c), torch.empty_like(maps)
        dleft_out = None if x.left_out is None else torch.empty_like(x.left_out)
        self.to_affine(None, sums, dbias, dweight, dleft_out, 0, self.grad_splits, c)
        self.to_maps(*inputs, dbias, dweight, dmaps, *sizes, *constants)
        return dmaps, dweight, dbias, dleft_out
