"""Align: the supports of each class -> its prototype.

Every part is called as `toan_kernels.TOMM` is: `(query, support, labels, ways)`. TOMM returns
prototypes [P, C, c, h, w], aligned to each query. Those here return [C, c, h, w], which all
queries share.
"""

import torch
from torch import Tensor, nn

from toan.models.backbones import init_convs
from toan.models.blocks import has_kernels, row_by_row
from toan.models.layout import vectors
from toan.models.options import check_options
from toan_kernels import TOMM
from toan_kernels.nn import at_least_float32


def make_tomm(channels: int, embedding: str, key_channels: int) -> TOMM:
    check_options(embedding=embedding, key_channels=key_channels)
    if embedding == "none":  # there is no d, so its width has nothing to set
        return TOMM(channels, key_channels=None)
    return init_convs(TOMM(channels, key_channels, shared=embedding == "shared"))


def tomm_size(align: nn.Module, query: Tensor) -> int:
    """A pair's prototype, or its attention matrix if that is written and larger."""
    channels, positions = query.shape[-3], query.shape[-2:].numel()
    if isinstance(align, TOMM) and not has_kernels(align.backend, query):
        return positions * max(channels, positions)
    return positions * channels


@row_by_row
class ClassMean(nn.Module):
    """The mean of a class's shots."""

    def forward(
        self, query: Tensor, support: Tensor, labels: Tensor | None = None, ways: int | None = None
    ) -> Tensor:
        c, h, w = support.shape[-3:]
        return class_means(vectors(support), labels, ways).unflatten(1, (h, w, c)).movedim(-1, 1)


@row_by_row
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


def class_means(values: Tensor, labels: Tensor | None, ways: int | None) -> Tensor:
    """The mean of each class's shots: [C, K, ...], or [S, ...] with labels [S] -> [C, ...]."""
    if labels is None:
        return values.mean(1)
    if ways is None:
        ways = int(labels.max()) + 1
    rows = at_least_float32(values).flatten(1)
    sums = rows.new_zeros(ways, rows.shape[1]).index_add(0, labels, rows)
    means = (sums / count_shots(labels, ways)[:, None]).to(values.dtype)
    return means.unflatten(1, values.shape[1:])


def each_alone(support: Tensor) -> Tensor:
    """Supports as [S, 1, c, h, w], each a class of its own. Without labels, class by class."""
    return support.flatten(0, -4)[:, None]


def count_shots(labels: Tensor, ways: int) -> Tensor:
    """Labels [S] -> shots of each class [C]. Unlike bincount, its shape is known to a compiler."""
    return labels.new_zeros(ways).index_add(0, labels, torch.ones_like(labels))
