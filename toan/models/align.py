"""Align: the supports of each class -> its prototype.

Every part is called as `toan_kernels.TOMM` is: `(query, support, labels, ways)`. TOMM returns
prototypes [P, C, c, h, w], aligned to each query. Those here return [C, c, h, w], which all
queries share.
"""

import torch
from torch import Tensor, nn

from toan.models.layout import descriptors, vectors, widen


class ClassMean(nn.Module):
    """The mean of a class's shots."""

    def forward(
        self, query: Tensor, support: Tensor, labels: Tensor | None = None, ways: int | None = None
    ) -> Tensor:
        c, h, w = support.shape[-3:]
        rows = vectors(support)
        if labels is None:
            means = rows.mean(1)
        else:
            assert ways is not None
            rows = widen(rows)
            sums = rows.new_zeros(ways, c * h * w).index_add(0, labels, rows)
            means = (sums / count_shots(labels, ways)[:, None]).to(support.dtype)
        return means.unflatten(1, (h, w, c)).movedim(-1, 1)


class ClassSum(ClassMean):
    """RelationNet's sum over shots, as the mean times the number of shots seen in training.

    With as many shots as in training that is the sum. With any other number a true sum would
    leave the range that the comparator has learned, and favour classes by their size.
    """

    shots: Tensor

    def __init__(self) -> None:
        super().__init__()
        self.register_buffer("shots", torch.ones(()))

    def forward(
        self, query: Tensor, support: Tensor, labels: Tensor | None = None, ways: int | None = None
    ) -> Tensor:
        means = super().forward(query, support, labels, ways)
        if self.training:
            self.shots.fill_(support.shape[:-3].numel() / len(means))
        # A copy, or the next step's fill would spoil what autograd saves here.
        return means * self.shots.clone()


class PositionMap(ClassMean):
    """LRPABN's alignment: one learned linear map over the positions of the class mean."""

    def __init__(self, positions: int) -> None:
        super().__init__()
        self.map = nn.Linear(positions, positions)
        nn.init.eye_(self.map.weight)
        nn.init.zeros_(self.map.bias)

    def forward(
        self, query: Tensor, support: Tensor, labels: Tensor | None = None, ways: int | None = None
    ) -> Tensor:
        means = super().forward(query, support, labels, ways)
        moved = self.map.weight @ descriptors(means) + self.map.bias[:, None]
        return moved.unflatten(1, means.shape[-2:]).movedim(-1, 1)


def count_shots(labels: Tensor, ways: int) -> Tensor:
    """Labels [S] -> shots of each class [C]. Unlike bincount, its shape is known to a compiler."""
    return labels.new_zeros(ways).index_add(0, labels, torch.ones_like(labels))
