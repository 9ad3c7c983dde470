"""The backward pass of the distance: TOMM's own, on gradients that are made a window at a time.

A key's gradient needs the prototypes' gradient at every row, which in turn needs all the keys of
the class. To keep it in registers, each tile of keys would have to repeat the whole forward pass,
or add to the others' sums atomically. So it passes through a scratch tensor that stays in L2.
"""

import torch
from torch import Tensor

from toan_kernels.inputs import Distance

from .launch import cdiv
from .tomm_bwd import through_attention
from .tomm_call import Call, Operands, Window
from .tomm_distance_fwd import empty_squares, tomm_distance_kernel

# Bytes for each SM: a tile of 64 rows of 64 channels in half precision, for eight classes.
RESIDUAL_BYTES = 64 << 10


def tomm_distance_backward(
    x: Distance, stats: Tensor, grad: Tensor
) -> tuple[Tensor, Tensor, Tensor, Tensor, Tensor | None]:
    """The gradients of query, key, value, target and weights."""
    call = Call(x.attention)
    plan, A = call.plan("tomm_distance")
    dtarget = x.target.new_empty(x.target.shape)
    squares = None if x.weights is None else empty_squares(call, A)

    def residuals_of(window: Window, X: Operands) -> Tensor:
        residuals = x.target.new_empty((call.B, call.C, window.size, call.c))
        args = X, x.target, x.weights, grad, squares, None, residuals, A
        call.launch(tomm_distance_kernel, call.class_programs(window, A), plan, window, *args)
        torch.sum(residuals, 1, out=dtarget.flatten(1, 2).narrow(1, *window))
        return residuals

    windows = cdiv(call.C * x.target.nbytes, RESIDUAL_BYTES * plan.sms)
    dquery, dkey, dvalue = through_attention(call, stats, None, residuals_of, windows)
    return dquery, dkey, dvalue, dtarget.neg_(), None if squares is None else squares.sum((2, 3))
