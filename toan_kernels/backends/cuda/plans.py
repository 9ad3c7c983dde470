"""The plans of `gpbp` and `tomm_gpbp`. What the kernel doesn't do, Triton's plans do."""

import math
from typing import Any

from torch import Tensor

from toan_kernels.backends.plan import Gradients, Saved
from toan_kernels.backends.triton.attention import TommPlan
from toan_kernels.backends.triton.gpbp import GpbpPlan as TritonGpbpPlan
from toan_kernels.backends.triton.launch import ALIGNMENT, TritonPlan
from toan_kernels.backends.triton.normalise import PoolAndActivate
from toan_kernels.inputs import AlignedRelation, Relation, X, copy_tensors

from .limits import attends
from .one_pass import OnePass
from .variant import can_pool


class CudaPlan(TritonPlan[X]):
    backend = "cuda"


def _all_dense(*tensors: Any) -> bool:
    """Whether `dense` would copy none of them, in a tenth of its time."""
    aligned = math.gcd(*map(Tensor.data_ptr, tensors)) % ALIGNMENT == 0
    return aligned and all(map(Tensor.is_contiguous, tensors))


class GpbpPlan(CudaPlan[Relation]):
    def __init__(self, x: Relation, differentiated: bool) -> None:
        super().__init__(x, differentiated)
        self.relate = OnePass(x.bilinear, x.prototypes.shape[2], None, pool=False, slope=1.0)
        if differentiated:
            self.triton = TritonGpbpPlan(x, differentiated)

    def lay_out(self, x: Relation) -> Relation:
        return self.triton.lay_out(x) if self.differentiated else x

    def forward(self, x: Relation) -> tuple[Tensor, Saved]:
        """Triton's backward pass takes more layouts than the kernel, which gets its own copies."""
        if not _all_dense(x.prototypes, *x.bilinear[:-1]):
            x = super().lay_out(x)
        return self.relate(x.prototypes, x.bilinear), ()

    def backward(self, x: Relation, saved: Saved, grad: Tensor) -> Gradients:
        return self.triton.backward(x, (), grad)


class OnePassPlan(CudaPlan[AlignedRelation]):
    def __init__(self, x: AlignedRelation, differentiated: bool) -> None:
        super().__init__(x, differentiated)
        attention, features = x.attention, x.bilinear.features
        self.tomm = None if attends(features.dtype) else TommPlan(attention, differentiated=False)
        pools = x.pool and can_pool(features.shape[2])
        self.finish = None if pools else PoolAndActivate(x)
        in_kernel = attention if self.tomm is None else None
        self.relate = OnePass(x.bilinear, attention.ways, in_kernel, pools, x.slope)

    def lay_out(self, x: AlignedRelation) -> AlignedRelation:
        a, b = x.attention, x.bilinear
        if self.tomm is not None:
            bilinear = b if _all_dense(*b[:-1]) else copy_tensors(b, self.dense)
            return x._replace(attention=self.tomm.lay_out(a), bilinear=bilinear)
        labelled = () if a.offsets is None else (a.offsets,)
        if _all_dense(a.query, a.key, a.value, *labelled, *b[:-1]):
            return x
        return super().lay_out(x)

    def forward(self, x: AlignedRelation) -> tuple[Tensor, Saved]:
        if self.tomm is None:
            out = self.relate(x.attention.query, x.bilinear, x.attention)
        else:
            prototypes, _ = self.tomm.forward(x.attention)
            out = self.relate(prototypes, x.bilinear)
        return out if self.finish is None else self.finish(out), ()
