"""What follows the conv in `nn.ConvBlock`, on maps [N, h, w, channels]."""

from typing import Any

import torch
from torch import Tensor

from toan_kernels.backends import reference
from toan_kernels.backends.select import PLAIN, package
from toan_kernels.inputs import Activation, Normalisation, needs_gradient
from toan_kernels.ops.common import choice, derivatives
from toan_kernels.ops.common.eager import call


def activate(x: Activation, backend: str) -> Tensor:
    """LeakyReLU and an optional max-pool, for inference."""
    backend = choice.backend_for("activate", x, backend, False)
    return reference.activate(x) if backend in PLAIN else call(activate_forward, *x, backend)


def normalise(x: Normalisation, backend: str) -> tuple[Tensor, Tensor, Tensor]:
    """Batch norm with the batch's statistics, then `activate` → also the mean and the variance."""
    (maps, slope, pool), weight, bias, eps = x
    backend = choice.backend_for("normalise", x, backend, needs_gradient(maps, weight, bias))
    if backend in PLAIN:
        return reference.normalise(x)
    return call(normalise_forward, maps, weight, bias, eps, slope, pool, backend)


def _empty_activated(maps: Tensor, pool: bool) -> Tensor:
    count, height, width, channels = maps.shape
    if pool:
        height, width = height // 2, width // 2
    return maps.new_empty(count, height, width, channels)


@torch.library.custom_op("toan::activate", mutates_args=())
def activate_forward(maps: Tensor, slope: float, pool: bool, backend: str) -> Tensor:
    x = Activation(maps.contiguous(), slope, pool)
    backend = choice.settle("activate", x, backend, False)
    if backend == "torch":
        return _empty_activated(maps, pool).copy_(reference.activate(x))  # that may be `maps`
    return package(backend).activate_forward(x)


@activate_forward.register_fake
def _(maps: Tensor, slope: float, pool: bool, backend: str) -> Tensor:
    return _empty_activated(maps, pool)


derivatives.register_formula(
    activate_forward,
    lambda maps, slope, pool, backend: reference.activate(Activation(maps, slope, pool)),
)


def _record(
    maps: Tensor, weight: Tensor, bias: Tensor, eps: float, slope: float, pool: bool
) -> Normalisation:
    activation = Activation(maps.contiguous(), slope, pool)
    return Normalisation(activation, weight.contiguous(), bias.contiguous(), eps)


@torch.library.custom_op("toan::normalise", mutates_args=())
def normalise_forward(
    maps: Tensor, weight: Tensor, bias: Tensor, eps: float, slope: float, pool: bool, backend: str
) -> tuple[Tensor, Tensor, Tensor]:
    """The mean and the variance are for the running statistics, and have no gradient."""
    x = _record(maps, weight, bias, eps, slope, pool)
    backend = choice.settle("normalise", x, backend, True)
    if backend == "torch":
        out, mean, variance = reference.normalise(x)
        return out.contiguous(), mean, variance
    return package(backend).normalise_forward(x)


@normalise_forward.register_fake
def _(
    maps: Tensor, weight: Tensor, bias: Tensor, eps: float, slope: float, pool: bool, backend: str
) -> tuple[Tensor, Tensor, Tensor]:
    mean, variance = weight.new_empty(weight.shape), weight.new_empty(weight.shape)
    return _empty_activated(maps, pool), mean, variance


@torch.library.custom_op("toan::normalise_backward", mutates_args=())
def normalise_backward(
    grad: Tensor,
    mean: Tensor,
    variance: Tensor,
    maps: Tensor,
    weight: Tensor,
    bias: Tensor,
    eps: float,
    slope: float,
    pool: bool,
    backend: str,
) -> tuple[Tensor, Tensor, Tensor]:
    """The gradients of maps, weight and bias."""
    args = maps, weight, bias, eps, slope, pool
    x = _record(*args)
    backend = choice.settle("normalise", x, backend, True)
    if backend == "torch":
        dmaps, dweight, dbias, *_ = derivatives.in_custom_op(_on_reference, args, grad)
        return dmaps, dweight, dbias
    return package(backend).normalise_backward(x, mean, variance, grad.contiguous())


@normalise_backward.register_fake
def _(grad: Tensor, mean: Tensor, variance: Tensor, *args: Any) -> tuple[Tensor, Tensor, Tensor]:
    maps, weight, bias, *_ = args
    return maps.new_empty(maps.shape), weight.new_empty(weight.shape), bias.new_empty(bias.shape)


def _setup_context(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, ...]) -> None:
    maps, weight, bias, *ctx.options, ctx.backend = inputs
    _, mean, variance = output
    ctx.save_for_backward(mean, variance, maps, weight, bias)
    ctx.mark_non_differentiable(mean, variance)


def _backward(ctx: Any, grad: Tensor, *_: Tensor) -> tuple[Tensor | None, ...]:
    mean, variance, maps, weight, bias = ctx.saved_tensors
    args = maps, weight, bias, *ctx.options
    if torch.is_grad_enabled():  # create_graph=True
        return *derivatives.of_formula(_on_reference, args, grad), None
    dmaps, dweight, dbias = call(normalise_backward, grad, mean, variance, *args, ctx.backend)
    return dmaps, dweight, dbias, None, None, None, None


def _on_reference(*args: Any) -> Tensor:
    out, _, _ = reference.normalise(_record(*args))
    return out


normalise_forward.register_autograd(_backward, setup_context=_setup_context)
