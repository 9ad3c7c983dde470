"""The gradients that no kernel gives, taken by autograd from a function in plain PyTorch."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.library import CustomOpDef

from toan_kernels.inputs import at_least_float32, full_precision
from toan_kernels.private import autograd_in_custom_op

Function = Callable[..., Tensor | tuple[Tensor, ...]]


def of_formula(formula: Function, inputs: Sequence[Any], *grads: Tensor) -> list[Any]:
    """The gradient of each input of `formula`, a function of `reference`, given its results'.

    Under `create_graph=True` they are differentiable in turn, which is how every op gets its second
    derivatives. Half types are computed in float32, as the kernels compute them.
    """

    def in_float32(*args: Any) -> Tensor | tuple[Tensor, ...]:
        return formula(*(at_least_float32(arg) if _is_float(arg) else arg for arg in args))

    with full_precision(inputs[0]):
        return _gradients(in_float32, inputs, grads)


def in_custom_op(function: Function, inputs: Sequence[Any], grad: Tensor) -> list[Any]:
    """The same for the body of a backward op, with the strides that its fake promises."""
    with autograd_in_custom_op(), torch.no_grad():
        gradients = _gradients(function, inputs, [grad])
    return [None if g is None else g.new_empty(g.shape).copy_(g) for g in gradients]


def register_formula(op: CustomOpDef, formula: Function) -> None:
    """Gives a backward pass to an op that has no kernel for one. `formula` takes its arguments.

    The package calls such an op only where no gradient is wanted, but a program that was exported
    without gradients may be differentiated later.
    """

    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: Any) -> None:
        ctx.save_for_backward(*(arg if isinstance(arg, Tensor) else None for arg in inputs))
        ctx.options = [None if isinstance(arg, Tensor) else arg for arg in inputs]

    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor | None, ...]:
        pairs = zip(ctx.saved_tensors, ctx.options, strict=True)
        inputs = [option if tensor is None else tensor for tensor, option in pairs]
        return tuple(of_formula(formula, inputs, *grads))

    op.register_autograd(backward, setup_context=setup_context)


def _gradients(
    function: Function, inputs: Sequence[Any], grads: Sequence[Tensor]
) -> list[Tensor | None]:
    create_graph = torch.is_grad_enabled()

    def own(tensor: Tensor) -> Tensor:
        """A tensor that is given as two inputs gets a gradient for each."""
        if create_graph and tensor.requires_grad:
            return tensor.view_as(tensor)
        return tensor.detach().requires_grad_()

    with torch.enable_grad():
        args = [own(arg) if _is_float(arg) else arg for arg in inputs]
        output = function(*args)
        results = [output] if isinstance(output, Tensor) else output
        leaves = [arg for arg in args if _is_float(arg)]
        found = iter(
            torch.autograd.grad(
                results[: len(grads)],
                leaves,
                grads,
                create_graph=create_graph,
                materialize_grads=True,
            )
        )
    return [next(found) if _is_float(arg) else None for arg in args]


def _is_float(arg: object) -> bool:
    return isinstance(arg, Tensor) and arg.is_floating_point()
