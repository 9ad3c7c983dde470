"""Views of feature maps [..., c, h, w] whose channels are innermost in memory."""

from collections.abc import Callable

import torch
from torch import Tensor


def descriptors(maps: Tensor) -> Tensor:
    """[..., c, h, w] -> [..., hw, c]: one row for each position."""
    return maps.movedim(-3, -1).flatten(-3, -2)


def vectors(maps: Tensor) -> Tensor:
    """[..., c, h, w] -> [..., hw * c]: one row for each map."""
    return maps.movedim(-3, -1).flatten(-3)


def on_maps(layer: Callable[[Tensor], Tensor], maps: Tensor) -> Tensor:
    """Apply a layer made for [N, c, h, w] to maps with any leading axes."""
    out = layer(maps.flatten(0, -4))
    return out.unflatten(0, maps.shape[:-3])


def widen(x: Tensor) -> Tensor:
    """Half precision as float32; wider types as they are."""
    return x.to(torch.promote_types(x.dtype, torch.float32))
