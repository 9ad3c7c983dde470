"""TOMM's distances on the CPU. The kernels give each position's square, [B, P, C, n]."""

import torch
from torch import Tensor

from toan_kernels.backends.cpu.layout import CpuPlan
from toan_kernels.backends.cpu.runtime import LANES, empty, empty_padded, gradient_of, padded, run
from toan_kernels.backends.cpu.tomm import TommPlan, trimmed_gradients
from toan_kernels.backends.plan import Gradients, Saved
from toan_kernels.inputs import Distance

MANY_KEYS = 128  # in a class; with fewer, making a prototype again is as quick as saving it


def _saves_differences(x: Distance) -> bool:
    """Saving each prototype − target spares the backward pass a product. That pays where a class
    has many keys, and is done only where they take no more memory than the inputs."""
    a, target, _ = x
    as_written = target.dtype == torch.float32 and target.shape[-1] % LANES == 0
    many_keys = a.key.shape[1] * a.key.shape[2] >= MANY_KEYS * a.ways
    inputs = a.query.numel() + a.key.numel() + a.value.numel() + target.numel()
    return as_written and many_keys and a.ways * target.numel() <= inputs


def _weighted(squares: Tensor, x: Distance) -> Tensor:
    return squares if x.weights is None else squares * x.weights[:, :, None]


class DistancePlan(CpuPlan[Distance]):
    saves = True

    def __init__(self, x: Distance, differentiated: bool) -> None:
        super().__init__(x, differentiated)
        self.tomm = TommPlan(x.attention, differentiated)
        self.saves_differences = differentiated and _saves_differences(x)
        self.saves_statistics = self.tomm.saves_statistics and not self.saves_differences

    def forward(self, x: Distance) -> tuple[Tensor, Saved]:
        dtype, shape = self.tomm.dtype, self.tomm.out_shape
        statistics, squares = self.tomm.empty_statistics(x.attention), empty(*shape[:-1])
        differences = empty(*shape) if self.saves_differences else None
        inputs = self.tomm.describe(x.attention), statistics, padded(x.target, dtype)
        run("tomm_distance_forward", *inputs, squares, differences, dtype=dtype)
        return _weighted(squares, x).sum(-1), (statistics, differences)

    def backward(self, x: Distance, saved: Saved, grad: Tensor) -> Gradients:
        dtype, squares, grad = self.tomm.dtype, empty(*self.tomm.out_shape[:-1]), grad[..., None]
        inputs = self.tomm.describe(x.attention), saved[0], padded(x.target, dtype)
        dsquares = _weighted(grad, x).expand_as(squares).contiguous()
        gradients = self.tomm.empty_gradients(x.attention)
        dtarget = empty_padded(*x.target.shape, dtype=dtype)
        outputs = gradients, dtarget, None if x.weights is None else squares
        differences = saved[1] if self.saves_differences else None
        run("tomm_distance_backward", *inputs, dsquares, *outputs, differences, dtype=dtype)
        dweights = None if x.weights is None else (grad * squares).sum(2)
        return *trimmed_gradients(x.attention, gradients), gradient_of(x.target, dtarget), dweights
