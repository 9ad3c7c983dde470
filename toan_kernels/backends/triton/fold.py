"""A batch norm folded into one conv, for a module that is called outside a model's plan."""

import torch
from torch import Tensor

from toan_kernels.backends.plan import Saved
from toan_kernels.backends.steps import Job
from toan_kernels.inputs import Folding

from .inference.fold import Fold, tensors_in
from .launch import TritonPlan


class FoldPlan(TritonPlan[Folding]):
    """The folded bias is float32."""

    def __init__(self, x: Folding, differentiated: bool) -> None:
        super().__init__(x, differentiated)
        weight = torch.empty_like(x.weight, memory_format=torch.contiguous_format)  # as laid out
        self.fold = Fold([Job(x._replace(weight=weight))])

    def forward(self, x: Folding) -> tuple[tuple[Tensor, Tensor], Saved]:
        return self.fold((tensors_in(x),))[0], ()
