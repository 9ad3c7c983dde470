"""The 3×3 conv of `nn.ConvBlock`, on maps [N, h, w, channels].

The reference is its best form in PyTorch. Only the cpu back end has a backward kernel.
"""

from typing import Any

import torch
from torch import Tensor

from toan_kernels.backends import reference
from toan_kernels.backends.select import PLAIN, package
from toan_kernels.inputs import Conv, needs_gradient
from toan_kernels.ops.common import choice, derivatives
from toan_kernels.ops.common.eager import call


def conv(x: Conv, backend: str) -> Tensor:
    """The activation and the pool are for inference: the backward kernel is of the conv alone."""
    backend = choice.backend_for("conv", x, backend, needs_gradient(*x))
    return reference.conv(x) if backend in PLAIN else call(conv_forward, *x, backend)


@torch.library.custom_op("toan::conv", mutates_args=())
def conv_forward(
    maps: Tensor, weight: Tensor, bias: Tensor, padding: int, slope: float, pool: bool, backend: str
) -> Tensor:
    x = Conv(maps.contiguous(), weight.contiguous(), bias.contiguous(), padding, slope, pool)
    backend = choice.settle("conv", x, backend, False)
    if backend == "torch":
        return reference.conv(x).contiguous()
    return package(backend).conv_forward(x)


@conv_forward.register_fake
def _(
    maps: Tensor, weight: Tensor, bias: Tensor, padding: int, slope: float, pool: bool, backend: str
) -> Tensor:
    count, height, width, _ = maps.shape
    height, width = height + 2 * padding - 2, width + 2 * padding - 2
    if pool:
        height, width = height // 2, width // 2
    return maps.new_empty(count, height, width, weight.shape[0])


@torch.library.custom_op("toan::conv_backward", mutates_args=())
def conv_backward(
    grad: Tensor, maps: Tensor, weight: Tensor, bias: Tensor, padding: int, backend: str
) -> tuple[Tensor, Tensor, Tensor]:
    """The gradients of maps, weight and bias."""
    x = Conv(maps.contiguous(), weight.contiguous(), bias.contiguous(), padding)
    backend = choice.settle("conv", x, backend, True)
    if backend == "torch":
        dmaps, dweight, dbias, *_ = derivatives.in_custom_op(_on_reference, x, grad)
        return dmaps, dweight, dbias
    return package(backend).conv_backward(x, grad.contiguous())


@conv_backward.register_fake
def _(grad: Tensor, maps: Tensor, weight: Tensor, bias: Tensor, *_: Any) -> tuple[Tensor, ...]:
    return maps.new_empty(maps.shape), weight.new_empty(weight.shape), bias.new_empty(bias.shape)


def _setup_context(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    maps, weight, bias, ctx.padding, ctx.slope, ctx.pool, ctx.backend = inputs
    ctx.save_for_backward(maps, weight, bias)


def _backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
    maps, weight, bias = ctx.saved_tensors
    x = Conv(maps, weight, bias, ctx.padding, ctx.slope, ctx.pool)
    if torch.is_grad_enabled() or x.slope != 1 or x.pool:  # the first is create_graph=True
        dmaps, dweight, dbias, *_ = derivatives.of_formula(_on_reference, x, grad)
    else:
        dmaps, dweight, dbias = call(
            conv_backward, grad, maps, weight, bias, x.padding, ctx.backend
        )
    return dmaps, dweight, dbias, None, None, None, None


def _on_reference(*fields: Any) -> Tensor:
    return reference.conv(Conv(*fields))


conv_forward.register_autograd(_backward, setup_context=_setup_context)
