"""The order in memory of the conv weights while a GPU trains them."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch
from torch import nn

from toan_kernels.nn import ConvBlock, is_plain


@contextmanager
def channels_last_weights(model: nn.Module) -> Iterator[None]:
    """Holds the weights of the model's conv blocks channels-last, as their maps are.

    cuDNN then takes a weight, and gives its gradient, with no copy. Make the optimiser inside this
    context, as its state must be in the same order. Afterwards the weights are contiguous again.
    """
    blocks = [m for m in model.modules() if isinstance(m, ConvBlock) and is_plain(m, ConvBlock)]
    weights = [block.conv.weight for block in blocks if block.conv.weight.is_contiguous()]

    def reorder(memory_format: torch.memory_format) -> None:
        for weight in weights:
            weight.data, weight.grad = weight.data.contiguous(memory_format=memory_format), None

    reorder(torch.channels_last)
    try:
        yield
    finally:
        reorder(torch.contiguous_format)
