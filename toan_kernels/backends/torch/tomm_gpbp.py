"""TOMM, then GPBP. PyTorch has no one-pass form."""

from torch import Tensor

from toan_kernels.backends.reference import pool_and_activate
from toan_kernels.backends.torch.gpbp import gpbp
from toan_kernels.backends.torch.tomm import tomm
from toan_kernels.inputs import AlignedRelation, Relation


def tomm_gpbp(x: AlignedRelation) -> Tensor:
    prototypes = tomm(x.attention).unflatten(3, x.bilinear.features.shape[2:4])
    out = gpbp(Relation(prototypes, x.bilinear))
    return pool_and_activate(out, x.pool, x.slope)
