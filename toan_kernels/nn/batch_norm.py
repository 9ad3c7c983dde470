"""Batch norm as an affine map, so that it can be folded into the layer before it."""

import torch.nn.functional as F
from torch import Tensor, nn

from toan_kernels.backends import reference
from toan_kernels.backends.select import PLAIN, Backend, choose
from toan_kernels.inputs import BatchFolding, Folding, Tracking, full_precision, needs_gradient
from toan_kernels.nn.plain import is_plain
from toan_kernels.ops.common.checks import operand_type
from toan_kernels.ops.common.traced import is_traced, plan_for
from toan_kernels.ops.conv import batch_fold
from toan_kernels.ops.conv.moments import group_moments
from toan_kernels.ops.conv.stem import stem_moments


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


def split_bias(conv: nn.Conv2d, backend: Backend) -> tuple[Tensor | None, Tensor | None]:
    """The bias of a conv before a batch norm in training: as (added, None), or as (None, left out).

    The norm takes away whatever is added to a channel, so the kernels leave the bias out. It then
    shows only in the running mean, and its gradient is 0.
    """
    if choose(backend, conv.weight.device, operand_type(conv.weight)) in PLAIN:
        return conv.bias, None
    return None, conv.bias


def track(
    norm: nn.BatchNorm2d,
    mean: Tensor,
    variance: Tensor,
    count: int,
    left_out: Tensor | None,
    backend: Backend,
) -> None:
    """Updates the running statistics as `norm` would for a batch with these moments."""
    if count < 2:
        raise ValueError(f"batch norm in training needs 2 or more values a channel, got {count}")
    assert norm.num_batches_tracked is not None
    buffers = *running_statistics(norm), norm.num_batches_tracked
    bias = None if left_out is None else left_out.detach()
    x = Tracking(*buffers, mean.detach(), variance.detach(), bias, count, norm.momentum)
    batch_fold.track(x, backend)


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


def fold_moments(
    rows: Tensor,
    bias: Tensor | None,
    norm: nn.BatchNorm2d,
    moments: tuple[Tensor, Tensor],
    count: int,
    backend: Backend,
) -> tuple[Tensor, Tensor]:
    """The weight and bias of one layer that equals a grouped linear layer and `norm` in training.

    `rows` [M, width] and `bias` are the layer's, and `moments` those of its `count` inputs.
    """
    x = BatchFolding(rows, norm.weight, norm.bias, *moments, norm.eps, operand_type(rows), bias)
    folded, mean, variance = batch_fold.batch_fold(x, backend)
    track(norm, mean, variance, count, bias, backend)
    weight, bias = folded.split([rows.numel(), rows.shape[0]])
    return weight.view(rows.shape).to(rows.dtype), bias


def fold_batch(
    conv: nn.Conv2d, norm: nn.BatchNorm2d, maps: Tensor, backend: Backend
) -> tuple[Tensor, Tensor, Tensor]:
    """`fold_moments` for a grouped 1×1 conv of these maps.

    Returns the weight, the bias, and the maps to apply them to (see `group_moments`).
    """
    weight, maps = conv.weight.flatten(1), maps.movedim(-3, -1)
    with full_precision(maps):
        rows, mean, covariance = group_moments(maps.flatten(0, -2), weight.shape[1], backend)
    weight, bias = fold_moments(weight, conv.bias, norm, (mean, covariance), rows.shape[0], backend)
    return weight, bias, rows.view(maps.shape).movedim(-1, -3)


def fold_stem(
    conv: nn.Conv2d, norm: nn.BatchNorm2d, images: Tensor, backend: Backend
) -> tuple[Tensor, Tensor]:
    """`fold_moments` for an unpadded 3×3 conv of images [N, h, w, 3]."""
    count = images.shape[0] * (images.shape[1] - 2) * (images.shape[2] - 2)
    taps, moments = conv.weight.movedim(1, -1).flatten(1), stem_moments(images.detach(), backend)
    weight, bias = fold_moments(taps, conv.bias, norm, moments, count, backend)
    return weight.unflatten(1, (3, 3, 3)).movedim(-1, 1), bias
