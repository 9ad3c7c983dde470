"""The mean and covariance of GPBP's inputs, with a backward pass that reads them once."""

from typing import Any

import torch
from torch import Tensor
from torch.library import custom_op

from toan_kernels.backends import Backend, choose
from toan_kernels.ops import call, first_derivatives_only


def wide(tensor: Tensor) -> Tensor:
    """The tensor in float32 or wider, the precision of all statistics."""
    return tensor.to(torch.promote_types(tensor.dtype, torch.float32))


def _plain_moments(rows: Tensor) -> tuple[Tensor, Tensor]:
    mean = rows.mean(0, dtype=torch.promote_types(rows.dtype, torch.float32))
    centred = rows - mean
    return mean, centred.T @ centred / rows.shape[0]


@custom_op("toan::moments", mutates_args=())
def _moments(rows: Tensor, width: int, backend: str) -> tuple[Tensor, Tensor]:
    if backend == "cpu":
        return call("cpu.moments", "moments", rows, width)
    return _plain_moments(rows)


@_moments.register_fake
def _(rows: Tensor, width: int, backend: str) -> tuple[Tensor, Tensor]:
    return _plain_moments(rows)


@custom_op("toan::moments_backward", mutates_args=())
def _moments_backward(
    grad: Tensor,
    rows: Tensor,
    mean: Tensor,
    slope: Tensor,
    offset: Tensor,
    width: int,
    backend: str,
) -> Tensor:
    """grad + (rows − mean) @ slope + offset."""
    if backend == "cpu":
        return call("cpu.moments", "moments_backward", grad, rows, mean, slope, offset, width)
    with torch.autocast(rows.device.type, enabled=False):
        through_moments = torch.addmm(offset, rows - mean, slope)
    return torch.add(grad, through_moments, out=rows.new_empty(rows.shape))


@_moments_backward.register_fake
def _(grad: Tensor, rows: Tensor, *_: Any) -> Tensor:
    return rows.new_empty(rows.shape)


first_derivatives_only(_moments_backward)


class _Moments(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, rows: Tensor, width: int, backend: str) -> tuple[Tensor, Tensor, Tensor]:
        mean, covariance = _moments(rows, width, backend)
        ctx.save_for_backward(rows, mean)
        ctx.options = width, backend
        return rows.view_as(rows), mean, covariance

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor, None, None]:
        grad, dmean, dcovariance = grads
        rows, mean = ctx.saved_tensors
        slope, offset = (dcovariance + dcovariance.T) / rows.shape[0], dmean / rows.shape[0]
        return _moments_backward(grad, rows, mean, slope, offset, *ctx.options), None, None


def group_moments(rows: Tensor, width: int, backend: Backend) -> tuple[Tensor, Tensor, Tensor]:
    """[n, c] → the rows, their mean [c], and their biased covariance [c, c], of which only the
    diagonal blocks of `width` channels are meaningful.

    Carry on with the returned rows: their gradient then joins the moments' in the same pass.
    """
    name = choose(backend, rows.device, rows.dtype)
    if name == "reference":
        return rows, *_plain_moments(rows)
    return _Moments.apply(rows, width, name)
