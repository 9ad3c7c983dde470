"""PABN (Huang et al., arXiv 1904.03580) and its low-rank successor, LRPABN."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from toan.models.align import ClassMean
from toan.models.backbones import init_convs
from toan.models.base import FewShotModel
from toan.models.baselines.metric import SquaredDistance
from toan.models.blocks import row_by_row
from toan.models.comparator import Regressor, regression_loss
from toan.models.encoders import EncoderSource
from toan.models.episode import check_query_labels
from toan.models.inference.baselines import plan_lrpabn, plan_pabn
from toan.models.inference.head import Head
from toan.models.layout import descriptors
from toan.models.options import check_options
from toan_kernels.nn import at_least_float32, conv_norm, is_plain
from toan_kernels.nn.planning import Planner

HIDDEN = 64
ROOT_EPSILON = 1e-8  # keeps the slope of the square root finite at 0
# The term is least when all features are equal, so it must stay far below the main loss.
ALIGNMENT_WEIGHT = 0.001


class PairwiseBilinear(FewShotModel):
    """What both models do: pool the product of a prototype and a query, and regress it."""

    align: nn.Module
    relate: nn.Module
    score: nn.Module
    alignment_loss: str

    def logits(self, support: Tensor, labels: Tensor | None, query: Tensor, ways: int) -> Tensor:
        return self.score(self.relations(support, labels, query, ways))

    def relations(self, support: Tensor, labels: Tensor | None, query: Tensor, ways: int) -> Tensor:
        return self.relate(self.align(query, support, labels, ways), query)

    def scores(self, logits: Tensor) -> Tensor:
        return logits.sigmoid()

    def criterion(self, logits: Tensor, query_labels: Tensor) -> Tensor:
        return regression_loss(logits, query_labels)

    def loss_and_logits(
        self, support: Tensor, labels: Tensor | None, query: Tensor, query_labels: Tensor
    ) -> tuple[Tensor, Tensor]:
        """The criterion, plus the alignment loss on the features."""
        if self.alignment_loss == "none" or getattr(support, "ndim", 0) == 6:
            return super().loss_and_logits(support, labels, query, query_labels)
        labels, ways = self._check_images(support, labels, query, None, self.device)
        support_maps, query_maps = self._encode_episode(support, query)
        if is_plain(self, PABN, LRPABN):
            logits = self.compare_unchecked(support_maps, labels, query_maps, ways)
        else:  # a hook or another `forward` has to run, though that encodes the images again
            logits = self(support, labels, query)
        loss = self.criterion(logits, check_query_labels(query_labels, logits))
        prototypes = self.align(query_maps, support_maps, labels, ways)
        return loss + ALIGNMENT_WEIGHT * self.misalignment(prototypes, query_maps), logits

    def misalignment(self, prototypes: Tensor, query: Tensor) -> Tensor:
        """PABN's Eq. 5 or 6 over all pairs, divided by c so that one weight suits both."""
        channels = query.shape[-3]
        if self.alignment_loss == "loss2":
            prototypes, query = prototypes.sum(-3, keepdim=True), query.sum(-3, keepdim=True)
        return SquaredDistance()(prototypes, query).mean() / channels


class PABN(PairwiseBilinear):
    builtin_name = "pabn"

    def __init__(
        self,
        encoder: EncoderSource = "convnet64",
        *,
        alignment_loss: str = "loss2",
        **encoder_options: Any,
    ) -> None:
        super().__init__(encoder, **encoder_options)
        check_options(alignment_loss=alignment_loss)
        channels = self.feature_shape[0]
        self.alignment_loss = alignment_loss
        self.align = ClassMean()
        self.relate = OuterProduct()
        self.score = Regressor(channels * channels, HIDDEN)

    def pair_size(self, query: Tensor) -> int:
        return max(query.shape[-3:].numel(), query.shape[-3] ** 2)

    def _plan_head(self, planner: Planner) -> Head | None:
        plain = is_plain(self.align, ClassMean) and is_plain(self.relate, OuterProduct)
        if not (plain and is_plain(self.score, Regressor)):
            return None
        return plan_pabn(ROOT_EPSILON, self.score, self.feature_shape, planner)


class LRPABN(PairwiseBilinear):
    builtin_name = "lrpabn"

    def __init__(
        self,
        encoder: EncoderSource = "convnet64",
        *,
        bilinear_dim: int = 512,
        alignment_loss: str = "loss1",
        **encoder_options: Any,
    ) -> None:
        super().__init__(encoder, **encoder_options)
        check_options(bilinear_dim=bilinear_dim, alignment_loss=alignment_loss)
        channels, side, _ = self.feature_shape
        self.bilinear_dim, self.alignment_loss = bilinear_dim, alignment_loss
        self.align = PositionMap(side * side)
        self.relate = LowRankProduct(channels, bilinear_dim)
        self.score = Regressor(bilinear_dim, HIDDEN)

    def pair_size(self, query: Tensor) -> int:
        return max(query.shape[-3], self.bilinear_dim) * query.shape[-2:].numel()

    def _plan_head(self, planner: Planner) -> Head | None:
        plain = is_plain(self.align, PositionMap) and is_plain(self.relate, LowRankProduct)
        if not (plain and is_plain(self.score, Regressor)):
            return None
        return plan_lrpabn(self.align.map, self.relate, self.score, self.feature_shape, planner)


@row_by_row
class OuterProduct(nn.Module):
    """PABN: the outer product pooled over positions, signed root, L2 norm. -> [P, C, c * c]"""

    def forward(self, prototypes: Tensor, query: Tensor) -> Tensor:
        a, b = descriptors(prototypes), descriptors(query)
        z = at_least_float32(torch.einsum("tni,pnj->ptij", a / a.shape[1], b)).flatten(2)
        # A clamp, because the ONNX optimiser drops an addend this small as if it were 0.
        return F.normalize(z * z.abs().clamp_min(ROOT_EPSILON).rsqrt(), dim=-1)


@row_by_row
class LowRankProduct(nn.Module):
    """LRPABN: the Hadamard product of two projections, pooled over positions. -> [P, C, M]"""

    def __init__(self, channels: int, bilinear_dim: int) -> None:
        super().__init__()
        self.u = nn.Conv2d(channels, bilinear_dim, 1, bias=False)
        self.v = nn.Conv2d(channels, bilinear_dim, 1, bias=False)
        self.u_norm = nn.BatchNorm2d(bilinear_dim)
        self.v_norm = nn.BatchNorm2d(bilinear_dim)
        init_convs(self)

    def forward(self, prototypes: Tensor, query: Tensor) -> Tensor:
        # With channels outermost, each of the M channels is one matrix product over positions, and
        # no Hadamard product is written. Transposing c channels costs less than M would.
        a = conv_norm(self.u, self.u_norm, prototypes.contiguous()).flatten(2)  # [C, M, hw]
        b = conv_norm(self.v, self.v_norm, query.contiguous()).flatten(2)  # [P, M, hw]
        pooled = (a / a.shape[-1]).transpose(0, 1) @ b.permute(1, 2, 0)  # [M, C, P]
        return pooled.permute(2, 1, 0)


@row_by_row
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
        moved = self.map(means.flatten(2)).mT.contiguous()
        return moved.unflatten(1, means.shape[-2:]).movedim(-1, 1)
