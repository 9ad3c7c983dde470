"""The plan of `gpbp`. Its backward pass makes Z again, so it saves nothing."""

from torch import Tensor

from toan_kernels.backends.plan import Gradients, Saved
from toan_kernels.inputs import Relation

from .gpbp_bwd import GpbpBackward
from .gpbp_fwd import GpbpForward
from .launch import TritonPlan


class GpbpPlan(TritonPlan[Relation]):
    def __init__(self, x: Relation, differentiated: bool) -> None:
        super().__init__(x, differentiated)
        self.relate = GpbpForward(x.bilinear, ways=x.prototypes.shape[2])
        if differentiated:
            self.gradients = GpbpBackward(x.bilinear, ways=x.prototypes.shape[2])

    def forward(self, x: Relation) -> tuple[Tensor, Saved]:
        return self.relate(*x), ()

    def backward(self, x: Relation, saved: Saved, grad: Tensor) -> Gradients:
        return self.gradients(*x, grad)
