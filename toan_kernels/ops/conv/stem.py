"""An encoder's first block: an unpadded 3×3 conv of images [N, h, w, 3], LeakyReLU and a pool."""

from typing import Any

import torch
from torch import Tensor

from toan_kernels.backends import reference
from toan_kernels.backends.select import PLAIN, package
from toan_kernels.inputs import Conv, Images, needs_gradient
from toan_kernels.ops.common import choice, derivatives
from toan_kernels.ops.common.eager import call


def stem(images: Tensor, weight: Tensor, bias: Tensor, slope: float, backend: str) -> Tensor:
    """For images that need no gradient: the backward kernel gives none for them."""
    x = _record(images, weight, bias, slope)
    backend = choice.backend_for("stem", x, backend, needs_gradient(weight, bias))
    if backend in PLAIN:
        return reference.conv(x)
    return call(stem_forward, x.maps, x.weight, x.bias, slope, backend)


def stem_moments(images: Tensor, backend: str) -> tuple[Tensor, Tensor]:
    """As `inputs.Images` describes them. They give the conv's batch statistics without the conv."""
    backend = choice.backend_for("stem_moments", Images(images), backend, False)
    if backend in PLAIN:
        return reference.stem_moments(Images(images))
    return call(stem_moments_forward, images, backend)


def _record(images: Tensor, weight: Tensor, bias: Tensor, slope: float) -> Conv:
    return Conv(images.contiguous(), weight.contiguous(), bias.contiguous(), 0, slope, pool=True)


@torch.library.custom_op("toan::stem", mutates_args=())
def stem_forward(
    images: Tensor, weight: Tensor, bias: Tensor, slope: float, backend: str
) -> Tensor:
    x = _record(images, weight, bias, slope)
    backend = choice.settle("stem", x, backend, False)
    if backend == "torch":
        return reference.conv(x).contiguous()
    return package(backend).stem_forward(x)


@stem_forward.register_fake
def _(images: Tensor, weight: Tensor, bias: Tensor, slope: float, backend: str) -> Tensor:
    count, height, width, _ = images.shape
    return images.new_empty(count, (height - 2) // 2, (width - 2) // 2, weight.shape[0])


@torch.library.custom_op("toan::stem_backward", mutates_args=())
def stem_backward(
    grad: Tensor, images: Tensor, weight: Tensor, bias: Tensor, slope: float, backend: str
) -> tuple[Tensor, Tensor]:
    """The gradients of weight and bias."""
    x = _record(images, weight, bias, slope)
    backend = choice.settle("stem", x, backend, True)
    if backend == "torch":
        args = images, weight, bias, slope
        _, dweight, dbias, _ = derivatives.in_custom_op(_on_reference, args, grad)
        return dweight, dbias
    return package(backend).stem_backward(x, grad.contiguous())


@stem_backward.register_fake
def _(grad: Tensor, images: Tensor, weight: Tensor, bias: Tensor, *_: Any) -> tuple[Tensor, Tensor]:
    return weight.new_empty(weight.shape), bias.new_empty(bias.shape)


def _setup_context(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    images, weight, bias, ctx.slope, ctx.backend = inputs
    ctx.save_for_backward(images, weight, bias)


def _backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
    images, weight, bias = ctx.saved_tensors
    args = images, weight, bias, ctx.slope
    if torch.is_grad_enabled() or images.requires_grad:  # the first is create_graph=True
        return *derivatives.of_formula(_on_reference, args, grad), None
    dweight, dbias = call(stem_backward, grad, *args, ctx.backend)
    return None, dweight, dbias, None, None


def _on_reference(images: Tensor, weight: Tensor, bias: Tensor, slope: float) -> Tensor:
    return reference.conv(_record(images, weight, bias, slope))


stem_forward.register_autograd(_backward, setup_context=_setup_context)


@torch.library.custom_op("toan::stem_moments", mutates_args=())
def stem_moments_forward(images: Tensor, backend: str) -> tuple[Tensor, Tensor]:
    x = Images(images.contiguous())
    backend = choice.settle("stem_moments", x, backend, False)
    if backend == "torch":
        return reference.stem_moments(x)
    return package(backend).stem_moments_forward(x)


@stem_moments_forward.register_fake
def _(images: Tensor, backend: str) -> tuple[Tensor, Tensor]:
    return images.new_empty(27, dtype=torch.float64), images.new_empty(27, 27, dtype=torch.float64)


derivatives.register_formula(
    stem_moments_forward, lambda images, backend: reference.stem_moments(Images(images))
)
