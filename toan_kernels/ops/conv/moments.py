"""The mean and covariance of GPBP's inputs, with a backward pass that reads them once."""

from typing import Any

import torch
from torch import Tensor

from toan_kernels.backends import reference
from toan_kernels.backends.select import PLAIN, Backend, package
from toan_kernels.inputs import MomentsGradient, Rows, contiguous, full_precision
from toan_kernels.ops.common import choice, derivatives
from toan_kernels.ops.common.eager import call
from toan_kernels.private import transformed


def group_moments(rows: Tensor, width: int, backend: Backend) -> tuple[Tensor, Tensor, Tensor]:
    """[n, c] → the rows, and their moments as `Rows` describes them. Call it outside autocast.

    Carry on with the returned rows: their gradient then joins the moments' in the same pass.
    """
    x = Rows(rows, width)
    chosen = choice.backend_for("moments", x, backend, True)
    # Neither `torch.func` nor a saved TorchScript trace can hold this `Function`.
    if chosen == "reference" or transformed() or torch.jit.is_tracing():
        return rows, *reference.moments(x)
    return _Moments.apply(rows, width, chosen)


class _Moments(torch.autograd.Function):
    """The two ops below, joined by a `Function`: a custom op may not return its own input."""

    @staticmethod
    def forward(ctx: Any, rows: Tensor, width: int, backend: str) -> tuple[Tensor, Tensor, Tensor]:
        if backend in PLAIN:
            mean, covariance = reference.moments(Rows(rows, width))
        else:
            mean, covariance = call(moments_forward, rows, width, backend)
        ctx.save_for_backward(rows, mean)
        ctx.width, ctx.backend = width, backend
        return rows.view_as(rows), mean, covariance

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor, None, None]:
        carried, dmean, dcovariance = grads
        rows, mean = ctx.saved_tensors
        slope, offset = (dcovariance + dcovariance.T) / rows.shape[0], dmean / rows.shape[0]
        args = rows, ctx.width, carried, mean, slope, offset
        with full_precision(rows):
            if ctx.backend in PLAIN or torch.is_grad_enabled():  # the second is create_graph=True
                return reference.moments_gradient(_record(*args)), None, None
            return call(moments_backward, *args, ctx.backend), None, None


def _record(rows: Tensor, width: int, *tensors: Tensor) -> MomentsGradient:
    return MomentsGradient(Rows(rows, width), *tensors)


@torch.library.custom_op("toan::moments", mutates_args=())
def moments_forward(rows: Tensor, width: int, backend: str) -> tuple[Tensor, Tensor]:
    x = Rows(rows.contiguous(), width)
    backend = choice.settle("moments", x, backend, True)
    return reference.moments(x) if backend == "torch" else package(backend).moments_forward(x)


@moments_forward.register_fake
def _(rows: Tensor, width: int, backend: str) -> tuple[Tensor, Tensor]:
    return reference.moments(Rows(rows, width))


derivatives.register_formula(
    moments_forward, lambda rows, width, backend: reference.moments(Rows(rows, width))
)


@torch.library.custom_op("toan::moments_backward", mutates_args=())
def moments_backward(
    rows: Tensor,
    width: int,
    carried: Tensor,
    mean: Tensor,
    slope: Tensor,
    offset: Tensor,
    backend: str,
) -> Tensor:
    """The gradient of the rows, as `MomentsGradient` describes it."""
    x = _record(rows.contiguous(), width, *contiguous(carried, mean, slope, offset))
    backend = choice.settle("moments", x.inputs, backend, True)
    if backend == "torch":
        return reference.moments_gradient(x)
    return package(backend).moments_backward(x)


@moments_backward.register_fake
def _(rows: Tensor, width: int, carried: Tensor, *_: Any) -> Tensor:
    return carried.new_empty(carried.shape)
