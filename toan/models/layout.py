"""Views and moments of feature maps [..., c, h, w] whose channels are innermost in memory."""

from collections.abc import Callable

import torch
from torch import Tensor

from toan_kernels.nn import at_least_float32


def descriptors(maps: Tensor) -> Tensor:
    """[..., c, h, w] -> [..., hw, c]: one row for each position."""
    return maps.movedim(-3, -1).flatten(-3, -2)


def vectors(maps: Tensor) -> Tensor:
    """[..., c, h, w] -> [..., hw * c]: one row for each map."""
    return maps.movedim(-3, -1).flatten(-3)


def channels_last(maps: Tensor) -> Tensor:
    """As `contiguous(memory_format=torch.channels_last)`, which vmap doesn't have."""
    return maps.movedim(-3, -1).contiguous().movedim(-1, -3)


def on_maps(layer: Callable[[Tensor], Tensor], maps: Tensor) -> Tensor:
    """Apply a layer made for [N, c, h, w] to maps with any leading axes."""
    out = layer(maps.flatten(0, -4))
    return out.unflatten(0, maps.shape[:-3])


def autocorrelation(maps: Tensor) -> Tensor:
    """[..., c, h, w] -> [..., c, c]: the mean of xx' over positions, in float32 for half types."""
    x = at_least_float32(descriptors(maps))
    with torch.autocast(maps.device.type, enabled=False):
        return x.mT @ x / x.shape[-2]
