"""Batch norm as an affine map, so that it can be folded into the layer before it."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from toan_kernels.backends import reference
from toan_kernels.backends.select import PLAIN, Backend, choose
from toan_kernels.inputs import Folding, full_precision, needs_gradient
from toan_kernels.nn.plain import is_plain
from toan_kernels.ops.common.checks import operand_type
from toan_kernels.ops.common.traced import is_traced, plan_for
from toan_kernels.ops.conv.moments import group_moments


def call_norm(norm: nn.Module, maps: Tensor) -> Tensor:
    """`norm(maps)`. Before PyTorch 2.14, MPS gets its gradients wrong on channels-last maps."""
    return norm(maps.contiguous() if maps.is_mps else maps)


def conv_norm(conv: nn.Conv2d, norm: nn.BatchNorm2d, maps: Tensor) -> Tensor:
    """`norm(conv(maps))`, as one conv where plain layers in eval mode allow."""
    if norm.training or not (is_plain(conv, nn.Conv2d) and is_plain(norm, nn.BatchNorm2d)):
        return call_norm(norm, conv(maps))
    return F.conv2d(maps, *fold_running(conv, norm), padding=conv.padding, groups=conv.groups)


def running_statistics(norm: nn.BatchNorm2d) -> tuple[Tensor, Tensor]:
    assert norm.running_mean is not None and norm.running_var is not None
    return norm.running_mean, norm.running_var


def track(norm: nn.BatchNorm2d, mean: Tensor, variance: Tensor, count: int) -> None:
    """Updates the running statistics as `norm` would for a batch with these moments."""
    if count < 2:
        raise ValueError(f"batch norm in training needs 2 or more values a channel, got {count}")
    assert norm.num_batches_tracked is not None
    running_mean, running_variance = running_statistics(norm)
    with torch.no_grad():
        norm.num_batches_tracked.add_(1)
        rate: Any = norm.momentum
        if rate is None:  # the plain mean of all batches
            rate = 1 / norm.num_batches_tracked.to(running_mean.dtype)
        running_mean.lerp_(mean.detach().to(running_mean), rate)
        unbiased = variance.detach() * (count / (count - 1))
        running_variance.lerp_(unbiased.to(running_variance), rate)


def fold(
    weight: Tensor, bias: Tensor | None, norm: nn.BatchNorm2d, mean: Tensor, variance: Tensor
) -> tuple[Tensor, Tensor]:
    """The weight and bias of one conv that equals this conv, then `norm` with these statistics."""
    x = Folding(weight, bias, norm.weight, norm.bias, mean, variance, norm.eps, weight.dtype)
    return reference.fold(x)


def fold_running(
    conv: nn.Conv2d, norm: nn.BatchNorm2d, backend: Backend = "torch"
) -> tuple[Tensor, Tensor]:
    """`fold` with the running statistics. It is cheap, so nothing is cached to go stale."""
    weight, bias = conv.weight, conv.bias
    tensors = weight, bias, norm.weight, norm.bias, *running_statistics(norm)
    # A compiler fuses these few steps by itself. Eagerly on a GPU, each would be a launch.
    on_gpu = backend not in PLAIN and choose(backend, weight.device, weight.dtype) == "triton"
    if on_gpu and not is_traced(tensors) and not needs_gradient(*tensors):
        x = Folding(*tensors, norm.eps, operand_type(weight))
        if norm.weight.device == weight.device:
            plan = plan_for(x, backend, False)
            return plan.forward(plan.lay_out(x))[0]
    return fold(weight, bias, norm, *running_statistics(norm))


def fold_batch(
    conv: nn.Conv2d, norm: nn.BatchNorm2d, maps: Tensor, backend: Backend
) -> tuple[Tensor, Tensor, Tensor]:
    """`fold` for a bias-free grouped 1×1 conv with this batch's statistics, without running it.

    For a group's input with mean μ and covariance Σ, Ua has mean Uμ and variance diag(UΣUᵀ).
    Returns the weight, the bias, and the maps to apply them to (see `group_moments`).
    """
    groups, width = conv.groups, conv.weight.shape[1]
    maps = maps.movedim(-3, -1)
    with full_precision(maps):
        rows, input_mean, covariance = group_moments(maps.flatten(0, -2), width, backend)
        blocks = covariance.view(groups, width, groups, width).diagonal(0, 0, 2).movedim(-1, 0)
        weight = conv.weight.to(blocks.dtype).reshape(groups, -1, width)
        mean = (weight * input_mean.view(groups, 1, width)).sum(-1).flatten()
        variance = (weight @ blocks * weight).sum(-1).flatten().clamp_min(0)
        track(norm, mean, variance, rows.shape[0])
        weight, bias = fold(conv.weight, None, norm, mean, variance)
    return weight, bias, rows.view(maps.shape).movedim(-1, -3)
