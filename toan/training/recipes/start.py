"""The first weights that the fast and the pairs recipe give TOMM and GPBP."""

import torch
from torch import nn

from toan_kernels import GPBP
from toan_kernels.nn import Embedding

# A ReLU follows U and V, so a product of two signed values takes all four pairs of signs.
PROTOTYPE_SIGNS = (1, -1, 1, -1)
QUERY_SIGNS = (1, 1, -1, -1)


@torch.no_grad()
def start_as_a_metric(model: nn.Module) -> None:
    """Make d the identity, and GPBP's product that of each channel with itself.

    With random U and V the product says little of whether two descriptors are alike, and most of
    a short run goes on finding that out. Rows beyond the four pairs of signs stay random.
    Layers that were changed or frozen, or have been trained, are left alone.
    """
    for layer in model.modules():
        if isinstance(layer, Embedding) and _is_new(layer):
            nn.init.dirac_(layer.conv.weight)
        if isinstance(layer, GPBP) and _is_new(layer):
            _copy_channels(layer.u, PROTOTYPE_SIGNS)
            _copy_channels(layer.v, QUERY_SIGNS)


def _copy_channels(conv: nn.Conv2d, signs: tuple[int, ...]) -> None:
    """In each group, the first outputs become the group's inputs, once with each sign."""
    width = conv.weight.shape[1]
    pattern = torch.cat([sign * torch.eye(width) for sign in signs])
    rows = conv.weight.view(conv.groups, -1, width)[:, : len(pattern)]
    rows.copy_(pattern[: rows.shape[1]])


def _is_new(part: nn.Module) -> bool:
    layers = list(part.children())
    stock = all(type(layer) in (nn.Conv2d, nn.BatchNorm2d) for layer in layers)
    trainable = all(p.requires_grad for p in part.parameters())
    trained = any(getattr(layer, "num_batches_tracked", 0) for layer in layers)
    return stock and trainable and not trained
