"""The CPU kernels of `ConvBlock` as `torch.library` ops. Maps are [N, h, w, channels]."""

from typing import Any

import torch
from torch import Tensor
from torch.library import custom_op

from toan_kernels.ops import call, empty_like_each, first_derivatives_only


def _empty_output(maps: Tensor, channels: int, lost: int, pool: bool) -> Tensor:
    height, width = ((size - lost) // (2 if pool else 1) for size in maps.shape[1:3])
    return maps.new_empty(maps.shape[0], height, width, channels)


@custom_op("toan::conv_activate", mutates_args=())
def conv_activate(
    maps: Tensor, weight: Tensor, bias: Tensor, padding: int, slope: float, pool: bool
) -> Tensor:
    """A whole block in inference. It has no backward."""
    return call("cpu.conv", "conv_forward", maps, weight, bias, padding, slope, pool)


@conv_activate.register_fake
def _(maps: Tensor, weight: Tensor, bias: Tensor, padding: int, slope: float, pool: bool) -> Tensor:
    return _empty_output(maps, weight.shape[0], 2 - 2 * padding, pool)


@custom_op("toan::conv", mutates_args=())
def conv(maps: Tensor, weight: Tensor, bias: Tensor, padding: int) -> Tensor:
    return call("cpu.conv", "conv_forward", maps, weight, bias, padding, 1.0, False)


@conv.register_fake
def _(maps: Tensor, weight: Tensor, bias: Tensor, padding: int) -> Tensor:
    return _empty_output(maps, weight.shape[0], 2 - 2 * padding, False)


@custom_op("toan::conv_backward", mutates_args=())
def conv_backward(grad: Tensor, maps: Tensor, weight: Tensor, padding: int) -> list[Tensor]:
    return call("cpu.conv", "conv_backward", grad, maps, weight, padding)


@conv_backward.register_fake
def _(grad: Tensor, maps: Tensor, weight: Tensor, padding: int) -> list[Tensor]:
    return empty_like_each(maps, weight)


@custom_op("toan::stem_moments", mutates_args=())
def stem_moments(images: Tensor) -> tuple[Tensor, Tensor]:
    return call("cpu.block", "stem_moments", images)


@stem_moments.register_fake
def _(images: Tensor) -> tuple[Tensor, Tensor]:
    return images.new_empty(27, dtype=torch.float64), images.new_empty(27, 27, dtype=torch.float64)


@custom_op("toan::stem", mutates_args=())
def stem(images: Tensor, weight: Tensor, bias: Tensor, slope: float) -> Tensor:
    """An unpadded conv of RGB images, LeakyReLU and the pool. The images get no gradient."""
    return call("cpu.block", "stem_forward", images, weight, bias, slope)


@stem.register_fake
def _(images: Tensor, weight: Tensor, bias: Tensor, slope: float) -> Tensor:
    return _empty_output(images, weight.shape[0], 2, True)


@custom_op("toan::stem_backward", mutates_args=())
def stem_backward(
    grad: Tensor, images: Tensor, weight: Tensor, bias: Tensor, slope: float
) -> list[Tensor]:
    return call("cpu.block", "stem_backward", grad, images, weight, bias, slope)


@stem_backward.register_fake
def _(grad: Tensor, images: Tensor, weight: Tensor, bias: Tensor, slope: float) -> list[Tensor]:
    return empty_like_each(weight, bias)


@custom_op("toan::activate", mutates_args=())
def activate(maps: Tensor, slope: float, pool: bool) -> Tensor:
    """LeakyReLU and the pool in inference. It has no backward."""
    zero = maps.new_zeros(maps.shape[-1])
    return call("cpu.block", "activate", maps, zero, zero + 1, zero, slope, pool)


@activate.register_fake
def _(maps: Tensor, slope: float, pool: bool) -> Tensor:
    return _empty_output(maps, maps.shape[-1], 0, pool)


@custom_op("toan::normalise", mutates_args=())
def normalise(
    maps: Tensor, weight: Tensor, bias: Tensor, eps: float, slope: float, pool: bool
) -> tuple[Tensor, Tensor, Tensor]:
    """Batch norm in training, LeakyReLU and the pool; also the batch's mean and variance."""
    mean, variance = call("cpu.block", "channel_moments", maps)
    gain = weight * torch.rsqrt(variance + eps)
    return call("cpu.block", "activate", maps, mean, gain, bias, slope, pool), mean, variance


@normalise.register_fake
def _(
    maps: Tensor, weight: Tensor, bias: Tensor, eps: float, slope: float, pool: bool
) -> tuple[Tensor, ...]:
    return _empty_output(maps, maps.shape[-1], 0, pool), *empty_like_each(weight, weight)


@custom_op("toan::normalise_backward", mutates_args=())
def normalise_backward(
    grad: Tensor,
    maps: Tensor,
    weight: Tensor,
    bias: Tensor,
    mean: Tensor,
    variance: Tensor,
    eps: float,
    slope: float,
    pool: bool,
) -> list[Tensor]:
    statistics = mean, torch.rsqrt(variance + eps)
    return call(
        "cpu.block", "normalise_backward", grad, maps, *statistics, weight, bias, slope, pool
    )


@normalise_backward.register_fake
def _(grad: Tensor, maps: Tensor, weight: Tensor, bias: Tensor, *_: Any) -> list[Tensor]:
    return empty_like_each(maps, weight, bias)


def _save_inputs(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    ctx.save_for_backward(*inputs[:3])
    ctx.option = inputs[3]


def _conv_gradients(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
    maps, weight, _ = ctx.saved_tensors
    dbias = grad.sum((0, 1, 2), dtype=torch.float32)
    return *conv_backward(grad, maps, weight, ctx.option), dbias, None


def _stem_gradients(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
    return None, *stem_backward(grad, *ctx.saved_tensors, ctx.option), None


def _save_normalise(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, ...]) -> None:
    ctx.save_for_backward(*inputs[:3], *output[1:])
    ctx.options = inputs[3:]
    ctx.mark_non_differentiable(*output[1:])


def _normalise_gradients(ctx: Any, grad: Tensor, *_: Tensor) -> tuple[Tensor | None, ...]:
    return *normalise_backward(grad, *ctx.saved_tensors, *ctx.options), None, None, None


conv.register_autograd(_conv_gradients, setup_context=_save_inputs)
stem.register_autograd(_stem_gradients, setup_context=_save_inputs)
normalise.register_autograd(_normalise_gradients, setup_context=_save_normalise)
for backward in (conv_backward, stem_backward, normalise_backward):
    first_derivatives_only(backward)
