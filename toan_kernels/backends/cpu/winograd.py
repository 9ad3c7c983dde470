"""The Winograd 3×3 conv on the CPU. Maps are [N, h, w, channels]."""

import math
from collections.abc import Sequence
from functools import lru_cache, partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from toan_kernels.backends.cpu.layout import CpuPlan
from toan_kernels.backends.cpu.runtime import (
    BLOCK,
    LANES,
    empty,
    empty_padded,
    gradient_of,
    instruction_set,
    padded,
    parts,
    round_up,
    run,
    trimmed,
)
from toan_kernels.backends.plan import Gradients, Saved
from toan_kernels.inputs import Conv

WEIGHT_TILES = 80  # tiles whose products take as long as transforming and reading the weights


def torch_is_faster(maps: Tensor) -> bool:
    """Whether PyTorch's conv of these maps runs on AMX tiles, which outrun float32 vectors."""
    on_tiles = instruction_set() == "amx" and torch.backends.mkldnn.is_available()
    return maps.dtype == torch.bfloat16 and on_tiles and bool(torch.backends.mkldnn.enabled)


def output_size(height: int, width: int, padding: int, pool: bool) -> tuple[int, int]:
    height, width = height + 2 * padding - 2, width + 2 * padding - 2
    return (height // 2, width // 2) if pool else (height, width)


def tile_products(tile: tuple[int, int], height: int, width: int) -> int:
    """For one pair of channels, in an output of this size."""
    tiles = math.ceil(height / tile[0]) * math.ceil(width / tile[1])
    return tiles * (tile[0] + 2) * (tile[1] + 2)


@lru_cache(maxsize=1024)
def winograd_tile(inputs: int, maps: int, height: int, width: int) -> tuple[int, int]:
    """A tile's height and width, for this many input channels and outputs of this size.

    The larger tiles round four to five times as much as 4×4, so they must save a sixth of the
    products, in a conv that is deep enough for its products to be most of its time. And there must
    be enough maps to pay for their larger weights.
    """
    products = partial(tile_products, height=height, width=width)
    small, large = (4, 4), min((4, 8), (6, 6), key=products)
    weights = WEIGHT_TILES * (tile_products(large, 1, 1) - tile_products(small, 1, 1))
    saved = products(small) - products(large)
    pays = inputs > BLOCK and 6 * saved >= products(small) and maps * saved >= weights
    return large if pays else small


def _transformed(weight: Tensor, order: tuple[int, ...], out_size: tuple[int, ...]) -> Tensor:
    """The Winograd transform of the weight, seen as [O, blocks, 64, 9] and put in this order."""
    outputs, inputs = weight.shape[:2]
    taps = weight.float().flatten(2)
    if inputs % BLOCK or outputs % LANES:
        more_inputs, more_outputs = round_up(inputs, BLOCK) - inputs, round_up(outputs) - outputs
        taps = F.pad(taps, (0, 0, 0, more_inputs, 0, more_outputs))
    taps = taps.unflatten(1, (-1, BLOCK)).permute(order).contiguous().flatten(2)
    tile = winograd_tile(inputs, *out_size)
    out = empty(taps.shape[0], tile_products(tile, 1, 1), taps.shape[2])
    run("winograd_weights", taps, out)
    return out


def describe_forward(
    weight: Tensor,
    bias: Tensor,
    out: Sequence[int],
    padding: int,
    slope: float = 1.0,
    pool: bool = False,
) -> Any:
    """The kernels' description of the conv whose result has the shape `out`."""
    step = 2 if pool else 1
    size = math.prod(out[:-3]), out[-3] * step, out[-2] * step
    weights = _transformed(weight, (1, 3, 2, 0), size)
    return dict(weights=weights, bias=padded(bias), padding=padding, slope=slope, pool=pool)


def describe_backward(weight: Tensor, grad: Tensor, padding: int, count: int) -> tuple[Any, Tensor]:
    """The same for the backward pass, and room for `count` parts of the weight's gradient."""
    weights = _transformed(weight, (1, 3, 0, 2), (grad.shape[:-3].numel(), *grad.shape[-3:-1]))
    fields = dict(weights=weights, bias=None, padding=padding, slope=1.0, pool=False)
    return fields, empty(count, *weights.shape)


def weight_gradient(weight: Tensor, sums: Tensor) -> Tensor:
    blocks = sums.shape[1]
    taps = empty(blocks, 9, sums.shape[3])
    run("winograd_weights_backward", sums, taps)
    taps = taps.view(blocks, 3, 3, BLOCK, -1).permute(4, 0, 3, 1, 2).flatten(1, 2)
    taps = taps[: weight.shape[0], : weight.shape[1]]
    return taps.to(weight.dtype, memory_format=torch.contiguous_format, copy=True)


def convolve(x: Conv) -> Tensor:
    count, height, width, _ = x.maps.shape
    outputs = x.weight.shape[0]
    out = empty_padded(count, *output_size(height, width, x.padding, x.pool), outputs)
    conv = describe_forward(x.weight, x.bias, out.shape, x.padding, x.slope, x.pool)
    run("conv_forward", padded(x.maps), conv, out)
    return trimmed(out, outputs, x.maps.dtype)


class ConvPlan(CpuPlan[Conv]):
    def forward(self, x: Conv) -> tuple[Tensor, Saved]:
        return convolve(x), ()

    def backward(self, x: Conv, saved: Saved, grad: Tensor) -> Gradients:
        """For a conv with no activation or pool."""
        dmaps = empty_padded(*x.maps.shape)
        conv, sums = describe_backward(x.weight, grad, x.padding, parts(len(x.maps)))
        run("conv_backward", padded(x.maps), conv, padded(grad), dmaps, sums)
        dbias = grad.sum((0, 1, 2), dtype=torch.float32)
        return gradient_of(x.maps, dmaps), weight_gradient(x.weight, sums), dbias
