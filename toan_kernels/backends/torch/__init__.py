"""The `torch` back end: the fastest forms that PyTorch has without a custom kernel, on any device.

The conv block's ops and the moments have no better form than the reference's.
"""

from collections.abc import Callable
from typing import Any

from toan_kernels.backends import reference
from toan_kernels.backends.formula import Formula
from toan_kernels.backends.plan import Plan
from toan_kernels.backends.torch.gpbp import gpbp
from toan_kernels.backends.torch.nearest import NearestPlan, nearest_backward, nearest_forward
from toan_kernels.backends.torch.tomm import tomm
from toan_kernels.backends.torch.tomm_distance import tomm_distance
from toan_kernels.backends.torch.tomm_gpbp import tomm_gpbp
from toan_kernels.inputs import AlignedRelation, Attention, Distance, Relation, Search

__all__ = ["FORMULAS", "nearest_backward", "nearest_forward", "plan"]

# `nearest` has none: autograd would keep all of its scores.
FORMULAS: dict[type, Callable[[Any], Any]] = {
    **{record: formula for record, formula in reference.FORMULAS.items() if record is not Search},
    Attention: tomm,
    Distance: tomm_distance,
    Relation: gpbp,
    AlignedRelation: tomm_gpbp,
}


def plan(x: Any, differentiated: bool) -> Plan[Any]:
    if isinstance(x, Search):
        return NearestPlan(x, differentiated)
    return Formula("torch", FORMULAS[type(x)])
