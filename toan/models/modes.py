"""Running someone's module without leaving a trace on it."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch
from torch import nn
from torch.nn.modules.batchnorm import _BatchNorm


@contextmanager
def evaluating(module: nn.Module, batch_statistics: bool = False) -> Iterator[None]:
    """Eval mode without gradients, with each layer's mode restored afterwards.

    With `batch_statistics` the batch norms stay in training mode, and their buffers are restored.
    """
    modes = {layer: layer.training for layer in module.modules()}
    buffers = [(b, b.clone()) for b in module.buffers()] if batch_statistics else []
    try:
        module.train(batch_statistics)  # a frozen backbone stays in eval mode
        for layer in modes:
            if not isinstance(layer, _BatchNorm):
                layer.training = False
        with torch.no_grad():
            yield
    finally:
        module.train(modes[module])  # which may do more than set the flags
        for layer, mode in modes.items():
            layer.training = mode
        for buffer, value in buffers:
            buffer.copy_(value)


def placement(module: nn.Module) -> tuple[torch.device, torch.dtype]:
    """The device and type of a module's first float tensor, if it has one."""
    for tensors in (module.parameters(), module.buffers()):
        for tensor in tensors:
            if tensor.is_floating_point():
                return tensor.device, tensor.dtype
    return torch.device("cpu"), torch.float32
