"""The mean and covariance of GPBP's inputs, with a backward pass that reads them once."""

from typing import Any

import torch
from torch import Tensor

from toan_kernels.backends import reference
from toan_kernels.backends.select import Backend
from toan_kernels.inputs import MomentsGradient, Rows, full_precision
from toan_kernels.ops.common import eager
from toan_kernels.ops.common.traced import CustomOp
from toan_kernels.private import has_storage, transformed

ROWS_FIELDS = "Tensor rows, SymInt width"


def group_moments(rows: Tensor, width: int, backend: Backend) -> tuple[Tensor, Tensor, Tensor]:
    """[n, c] → the rows, and their moments as `Rows` describes them. Call it outside autocast.

    Carry on with the returned rows: their gradient then joins the moments' in the same pass.
    """
    # Neither `torch.func` nor a saved TorchScript trace can hold this `Function`.
    if backend == "reference" or transformed() or torch.jit.is_tracing():
        return rows, *reference.moments(Rows(rows, width))
    return _Moments.apply(rows, width, backend)


class _Moments(torch.autograd.Function):
    """The two ops below, joined by a `Function`: a custom op may not return its own input."""

    @staticmethod
    def forward(ctx: Any, rows: Tensor, width: int, backend: str) -> tuple[Tensor, Tensor, Tensor]:
        mean, covariance = eager.run(MOMENTS, Rows(rows, width), backend)
        ctx.save_for_backward(rows, mean)
        ctx.width, ctx.backend = width, backend
        return rows.view_as(rows), mean, covariance

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor, None, None]:
        carried, dmean, dcovariance = grads
        rows, mean = ctx.saved_tensors
        slope, offset = (dcovariance + dcovariance.T) / rows.shape[0], dmean / rows.shape[0]
        x = MomentsGradient(Rows(rows, ctx.width), carried, mean, slope, offset)
        batched = not torch.compiler.is_compiling() and not all(map(has_storage, grads))
        with full_precision(rows):
            if torch.is_grad_enabled() or batched:  # the first is create_graph=True
                return reference.moments_gradient(x), None, None
            return eager.run(MOMENTS_GRADIENT, x, ctx.backend), None, None


MOMENTS = CustomOp(Rows, ROWS_FIELDS, fake=reference.moments, results=2)
MOMENTS_GRADIENT = CustomOp(
    MomentsGradient,
    f"{ROWS_FIELDS}, Tensor carried, Tensor mean, Tensor slope, Tensor offset",
    fake=lambda x: x.carried.new_empty(x.carried.shape),
    join=lambda rows, width, *tensors: MomentsGradient(Rows(rows, width), *tensors),
)
