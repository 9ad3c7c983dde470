"""The distance from each chunk of prototypes, as soon as it is made."""

from torch import Tensor

from toan_kernels.backends.reference import distance
from toan_kernels.backends.torch.tomm import aligned
from toan_kernels.inputs import Distance


def tomm_distance(x: Distance) -> Tensor:
    return aligned(x.attention, distance, x.target, x.weights)
