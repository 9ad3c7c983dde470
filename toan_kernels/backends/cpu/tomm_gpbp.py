"""TOMM and GPBP on the CPU."""

import torch
import torch.nn.functional as F
from torch import Tensor

from toan_kernels.backends.cpu import gpbp, tomm
from toan_kernels.backends.cpu.runtime import empty, kernel_type
from toan_kernels.inputs import AlignedRelation, Relation

CHUNK = 1 << 22  # elements of prototypes that exist at a time, where the two run in turn


def tomm_gpbp_forward(relation: AlignedRelation) -> Tensor:
    """The one-pass kernel is float32, so with bfloat16 products the two ops are faster apart."""
    a, x, pool = relation
    if kernel_type(a.query) == torch.float32:
        return gpbp.relate("tomm_gpbp_forward", tomm.attention(a, torch.float32), a.ways, x, pool)
    size = max(torch.get_num_threads(), CHUNK // (x.features[:, 0].numel() * a.ways))
    for first in range(0, a.query.shape[1], size):
        chunk = slice(first, first + size)
        prototypes, _ = tomm.tomm_forward(a._replace(query=a.query[:, chunk]))
        part = x._replace(features=x.features[:, chunk])
        maps = gpbp.gpbp_forward(Relation(prototypes.unflatten(3, x.features.shape[2:4]), part))
        if pool:
            pooled = F.max_pool2d(maps.flatten(0, 2).movedim(-1, 1), 2)
            maps = pooled.movedim(1, -1).unflatten(0, maps.shape[:3])
        if first == 0:
            out = empty(*a.query.shape[:2], *maps.shape[2:], dtype=maps.dtype)
        out[:, chunk] = maps
    return out
