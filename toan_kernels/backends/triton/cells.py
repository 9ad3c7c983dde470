"""What the conv block's kernels share. They are bound by memory, so one configuration serves all.

A *cell* is the 2×2 positions that a pool takes one value from, or without a pool one position.
Its *corners* are numbered in reading order, and of equal values the first wins, as in PyTorch.
"""

# mypy: allow-untyped-defs

import triton
import triton.language as tl
from torch import Tensor

from .launch import Tiling, tiling_with
from .tables import Config

CONFIG = Config(rows=32, width=64, warps=4, stages=2, per_sm=4, products="tf32x3")


def tiling_of(like: Tensor, precision: str = "float32") -> Tiling:
    return tiling_with(CONFIG, like.device, precision)


@triton.jit
def cell_tile(start, images, height, width, ROWS: tl.constexpr):
    """Image, y and x of ROWS cells from `start`, where an image has height × width of them."""
    area = height * width
    local = (start % area).to(tl.uint32) + tl.arange(0, ROWS).to(tl.uint32)
    image = start // area + (local // area.to(tl.uint32)).to(tl.int64)
    place = local % area.to(tl.uint32)
    y, x = place // width.to(tl.uint32), place % width.to(tl.uint32)
    return image, y.to(tl.int32), x.to(tl.int32), image < images


@triton.jit
def channel_values(vector, channel, WIDTH: tl.constexpr, BLOCK: tl.constexpr):
    """BLOCK entries from `channel` of a vector with one for each channel, in float32."""
    channels = channel + tl.arange(0, BLOCK)
    return tl.load(vector + channels, channels < WIDTH, other=0.0).to(tl.float32)


@triton.jit
def beats(value, best):
    """Whether a later corner takes over. A NaN does, as in PyTorch."""
    return (value > best) | (value != value)


@triton.jit
def leaky_relu(x, slope):
    return tl.where(x <= 0, tl.where(slope == 0, 0.0, x * slope), x)
