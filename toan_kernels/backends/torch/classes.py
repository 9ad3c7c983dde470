"""Which class each support belongs to, found without reading the offsets on the host."""

import torch
from torch import Tensor

from toan_kernels.inputs import Attention, Search


def classes_of(x: Attention | Search) -> Tensor:
    """int64 [S], each in 0..C−1 even where the labels were never checked."""
    supports = torch.arange(x.key.shape[1], dtype=torch.int32, device=x.key.device)
    if x.offsets is None:
        return supports.long() // x.shots
    return torch.searchsorted(x.offsets[1:-1].contiguous(), supports, right=True)


def first_supports(x: Attention | Search, classes: Tensor) -> Tensor:
    """Where each of these classes, int64, begins among the supports."""
    return classes * x.shots if x.offsets is None else x.offsets[classes].long()
