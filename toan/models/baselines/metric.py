"""Metrics between prototypes [P, C, c, h, w] or [C, c, h, w] and queries [P, c, h, w]."""

import torch
from torch import Tensor, nn

from toan.models.blocks import row_by_row
from toan.models.layout import vectors
from toan_kernels.nn import at_least_float32

# Cosines lie in [-1, 1] and differ by hundredths: unscaled, their softmax stays nearly uniform.
COSINE_SCALE = 30.0


def _products(prototypes: Tensor, query: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """a.a, a.b and b.b of each pair's flattened maps, each broadcastable to [P, C]."""
    a, b = at_least_float32(vectors(prototypes)), at_least_float32(vectors(query))[:, None]
    # Classes differ in the third digit of these sums, which half precision doesn't have.
    with torch.autocast(query.device.type, enabled=False):
        return a.square().sum(-1), (b @ a.mT).squeeze(1), b.square().sum(-1)


@row_by_row
class SquaredDistance(nn.Module):
    """ProtoNet: the squared Euclidean distance of two maps, per position. -> [P, C]"""

    def forward(self, prototypes: Tensor, query: Tensor) -> Tensor:
        aa, ab, bb = _products(prototypes, query)
        return (aa - 2 * ab + bb) / (query.shape[-2] * query.shape[-1])


@row_by_row
class Cosine(nn.Module):
    """MatchingNet: the cosine of two flattened maps. -> [P, C]"""

    def forward(self, prototypes: Tensor, query: Tensor) -> Tensor:
        aa, ab, bb = _products(prototypes, query)
        return ab * aa.clamp_min(1e-12).rsqrt() * bb.clamp_min(1e-12).rsqrt()


@row_by_row
class Scale(nn.Module):
    """A distance or a cosine as a logit."""

    def __init__(self, factor: float) -> None:
        super().__init__()
        self.factor = factor

    def forward(self, relation: Tensor) -> Tensor:
        return self.factor * relation
