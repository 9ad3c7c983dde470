"""Calling a custom op without PyTorch's dispatcher, where nothing needs to see the call.

For a small call that needs gradients, the dispatcher and its autograd wrapper add half again to
the host's time. A custom op's first call through the dispatcher also imports Dynamo, for seconds.
"""

from typing import Any

import torch
from torch import Tensor
from torch.library import CustomOpDef

from toan_kernels import private
from toan_kernels.inputs import needs_gradient


def call(op: CustomOpDef, *args: Any) -> Any:
    """The same as `op(*args)`."""
    if is_watched(*args):
        return op(*args)
    if needs_gradient(*args):
        return _Direct.apply(*args, op)
    body, _, _ = private.functions_of(op)
    return body(*args)


def is_watched(*args: Any) -> bool:
    """Whether a tracer, a dispatch mode, a transform or a tensor subclass must see an op here."""
    if torch.compiler.is_compiling() or torch.jit.is_tracing():
        return True
    if private.in_dispatch_mode() or private.transformed():
        return True
    return not all(_is_ordinary(arg) for arg in args if isinstance(arg, Tensor))


def _is_ordinary(tensor: Tensor) -> bool:
    plain_type = type(tensor) in (Tensor, torch.nn.Parameter)
    return plain_type and not tensor.is_meta and private.has_storage(tensor)


class _Direct(torch.autograd.Function):
    """Runs an op's body, and then the functions that `register_autograd` gave it."""

    @staticmethod
    def forward(ctx: Any, *inputs: Any) -> Any:
        args, op = inputs[:-1], inputs[-1]  # last, so that `needs_input_grad` counts as in the op
        body, setup_context, ctx.op_backward = private.functions_of(op)
        output = body(*args)
        output = _no_view(output) if isinstance(output, Tensor) else tuple(map(_no_view, output))
        setup_context(ctx, args, output)
        return output

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor | None, ...]:
        return *ctx.op_backward(ctx, *grads), None


def _no_view(result: Tensor) -> Tensor:
    """A kernel may return a view of its own buffer, and the caller may change it in place."""
    return result.detach() if private.is_view(result) else result
