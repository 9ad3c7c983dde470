"""The plan of `nearest`."""

from torch import Tensor

from toan_kernels.backends.plan import Gradients, Saved
from toan_kernels.inputs import Search

from .launch import TritonPlan
from .nearest_bwd import NearestBackward
from .nearest_fwd import NearestForward


class NearestPlan(TritonPlan[Search]):
    def __init__(self, x: Search, differentiated: bool) -> None:
        super().__init__(x, differentiated)
        self.search = NearestForward(x)
        if differentiated:
            self.gradients = NearestBackward(x)

    def forward(self, x: Search) -> tuple[tuple[Tensor, Tensor], Saved]:
        values, indices = self.search(x)
        return (values, indices), (indices,)

    def backward(self, x: Search, saved: Saved, grad: Tensor) -> Gradients:
        return self.gradients(x, saved[0], grad)
