"""TOMM and GPBP on the CPU."""

import torch
from torch import Tensor

from toan_kernels.backends.cpu import gpbp
from toan_kernels.backends.cpu.layout import CpuPlan
from toan_kernels.backends.cpu.runtime import empty
from toan_kernels.backends.cpu.tomm import TommPlan
from toan_kernels.backends.plan import Saved
from toan_kernels.backends.reference import pool_and_activate
from toan_kernels.inputs import AlignedRelation, Relation, tensors_of

CHUNK = 1 << 22  # elements of prototypes that exist at a time, where the two run in turn


class OnePassPlan(CpuPlan[AlignedRelation]):
    """The one-pass kernel is float32, so with bfloat16 products the two ops are faster apart."""

    def __init__(self, x: AlignedRelation, differentiated: bool) -> None:
        super().__init__(x, differentiated)
        self.tomm = TommPlan(x.attention, differentiated=False)
        self.contiguous = all(tensor.is_contiguous() for tensor in tensors_of(x))

    def lay_out(self, x: AlignedRelation) -> AlignedRelation:
        return x if self.contiguous else super().lay_out(x)

    def forward(self, x: AlignedRelation) -> tuple[Tensor, Saved]:
        if self.tomm.dtype != torch.float32:
            return _in_turn(x), ()
        source, ways = self.tomm.describe(x.attention), x.attention.ways
        return gpbp.relate("tomm_gpbp_forward", source, ways, x.bilinear, x.pool, x.slope), ()


def _in_turn(relation: AlignedRelation) -> Tensor:
    a, x, pool, slope = relation
    size = max(torch.get_num_threads(), CHUNK // (x.features[:, 0].numel() * a.ways))
    for first in range(0, a.query.shape[1], size):
        chunk = slice(first, first + size)
        few = a._replace(query=a.query[:, chunk].contiguous())
        prototypes, _ = TommPlan(few, differentiated=False).forward(few)
        part = x._replace(features=x.features[:, chunk])
        maps = gpbp.gpbp_forward(Relation(prototypes.unflatten(3, x.features.shape[2:4]), part))
        maps = pool_and_activate(maps, pool, slope)
        if first == 0:
            out = empty(*a.query.shape[:2], *maps.shape[2:], dtype=maps.dtype)
        out[:, chunk] = maps
    return out
