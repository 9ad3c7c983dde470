"""The plans of `tomm` and `tomm_distance`."""

import torch
from torch import Tensor

from toan_kernels.backends.plan import Gradients, Saved
from toan_kernels.inputs import Attention, Distance

from .launch import TritonPlan, cdiv
from .tomm_bwd import BackwardPass
from .tomm_call import Call, ForwardPass, Operands, Window
from .tomm_distance_fwd import tomm_distance_kernel
from .tomm_fwd import tomm_fwd_kernel

# Bytes for each SM: a tile of 64 rows of 64 channels in half precision, for eight classes.
RESIDUAL_BYTES = 64 << 10


class TommPlan(TritonPlan[Attention]):
    saves = True

    def __init__(self, x: Attention, differentiated: bool) -> None:
        super().__init__(x, differentiated)
        call = Call(x)
        self.shape = call.B, call.P, call.C, call.n, call.c
        self.attend = ForwardPass(call, "tomm_fwd", tomm_fwd_kernel, x.query)
        if differentiated:
            self.gradients = BackwardPass(call, x.query, whole=True)

    def lay_out(self, x: Attention) -> Attention:
        query, key = x.query.contiguous(), x.key.contiguous()
        value = key if x.value is x.key else x.value.contiguous()
        x = Attention(query, key, value, *x[3:])
        aligned = (query.data_ptr() | key.data_ptr() | value.data_ptr()) % 16 == 0
        return x if aligned and x.key_mask is None else super().lay_out(x)

    def forward(self, x: Attention) -> tuple[Tensor, Saved]:
        out = x.query.new_empty(self.shape)
        stats = self.attend(x, out)
        # A copy, because the caller may change the result in place.
        copy = out.clone() if self.differentiated and self.gradients.reads_out else None
        return out, (stats, copy)

    def backward(self, x: Attention, saved: Saved, grad: Tensor) -> Gradients:
        stats, out = saved
        return self.gradients(x, stats, out, grad)


class DistancePlan(TritonPlan[Distance]):
    """Its backward pass is TOMM's own, on gradients that are made a window at a time.

    A key's gradient needs the prototypes' gradient at every row, which in turn needs all the keys
    of the class. To keep it in registers, each tile of keys would have to repeat the whole forward
    pass, or add to the others' sums atomically. So it passes through scratch that stays in L2.
    """

    saves = True

    def __init__(self, x: Distance, differentiated: bool) -> None:
        super().__init__(x, differentiated)
        self.call = call = Call(x.attention)
        self.attend = ForwardPass(call, "tomm_distance", tomm_distance_kernel, x.target)
        tiling, A = call.tiling("tomm_distance")
        self.squares = call.B, call.P, call.C, A.c_blocks, call.n
        if differentiated:
            windows = cdiv(call.C * x.target.nbytes, RESIDUAL_BYTES * tiling.sms)
            self.gradients = BackwardPass(call, x.target, whole=False, at_least=windows)
            self.residuals = {
                window: tiling.launch(
                    tomm_distance_kernel, call.class_programs(window, A), x.target
                )
                for window in self.gradients.windows
            }

    def forward(self, x: Distance) -> tuple[Tensor, Saved]:
        squares = x.target.new_empty(self.squares, dtype=torch.float32)
        stats = self.attend(x.attention, x.target, x.weights, None, squares, None)
        return squares.sum((3, 4)), (stats,)

    def backward(self, x: Distance, saved: Saved, grad: Tensor) -> Gradients:
        call, dtarget = self.call, x.target.new_empty(x.target.shape)
        squares = None if x.weights is None else x.weights.new_empty(self.squares)

        def residuals_of(window: Window, X: Operands) -> Tensor:
            residuals = x.target.new_empty((call.B, call.C, window.size, call.c))
            tensors = x.target, x.weights, grad, squares, residuals, None
            self.residuals[window](*call.counts(window), X, *tensors, self.attend.A)
            torch.sum(residuals, 1, out=dtarget.flatten(1, 2).narrow(1, *window))
            return residuals

        gradients = self.gradients(x.attention, saved[0], None, residuals_of)
        return *gradients, dtarget.neg_(), None if squares is None else squares.sum((2, 3))
