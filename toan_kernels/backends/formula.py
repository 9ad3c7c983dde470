"""Ops as functions in plain PyTorch, and the gradients that autograd takes from them."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from toan_kernels.backends import reference
from toan_kernels.backends.plan import Gradients, Plan, Saved
from toan_kernels.inputs import (
    at_least_float32,
    first_tensor,
    full_precision,
    map_tensors,
    tensors_of,
)
from toan_kernels.private import autograd_in_custom_op


class Formula(Plan[Any]):
    """A function of the record. Autograd follows it, so only a custom op needs `backward`."""

    def __init__(self, backend: str, function: Callable[[Any], Any]) -> None:
        self.backend, self.function, self.differentiated = backend, function, False

    def forward(self, x: Any) -> tuple[Any, Saved]:
        return self.function(x), ()

    def backward(self, x: Any, saved: Saved, grad: Tensor) -> Gradients:
        with autograd_in_custom_op(), torch.no_grad():
            gradients = _gradients(self.function, x, [grad])
        return [gradient.new_empty(gradient.shape).copy_(gradient) for gradient in gradients]


def reference_gradients(x: Any, *grads: Tensor) -> Gradients:
    """The gradients of the op's formula in `reference`, given those of its first results.

    Under `create_graph=True` they are differentiable in turn, which is how every op gets its second
    derivatives. Half types are computed in float32, as the kernels compute them.
    """

    def in_float32(x: Any) -> Any:
        x = map_tensors(x, lambda t: at_least_float32(t) if t.is_floating_point() else t)
        return reference.FORMULAS[type(x)](x)

    with full_precision(first_tensor(x)):
        return _gradients(in_float32, x, grads)


def _gradients(function: Callable[[Any], Any], x: Any, grads: Sequence[Tensor]) -> Sequence[Tensor]:
    create_graph = torch.is_grad_enabled()

    def own(tensor: Tensor) -> Tensor:
        """A tensor that is given as two inputs gets a gradient for each."""
        if create_graph and tensor.requires_grad:
            return tensor.view_as(tensor)
        return tensor.detach().requires_grad_(tensor.is_floating_point())

    with torch.enable_grad():
        x = map_tensors(x, own)
        output = function(x)
        results = [output] if isinstance(output, Tensor) else output[: len(grads)]
        leaves = [tensor for tensor in tensors_of(x) if tensor.requires_grad]
        return torch.autograd.grad(
            results, leaves, grads, create_graph=create_graph, materialize_grads=True
        )
