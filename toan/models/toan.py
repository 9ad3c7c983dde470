"""The Target-Oriented Alignment Network (Huang et al., arXiv 2005.13820), Figure 3."""

from typing import Any

from torch import Tensor

from toan.models.align import make_tomm, tomm_size
from toan.models.base import FewShotModel
from toan.models.bilinear import Relation, make_gpbp, relation_size
from toan.models.comparator import Comparator, regression_loss
from toan.models.encoders import EncoderSource
from toan.models.inference.head import Head
from toan.models.inference.one_pass import plan_one_pass
from toan_kernels.nn.planning import Planner


class TOAN(FewShotModel):
    """Eq. 3: align each class to the query, relate the two, and score the relation.

    Args:
        encoder, encoder_options: as in `FewShotModel`.
        embedding: one "shared" d (Eq. 5), "separate" ones for supports and queries, or "none".
        key_channels: c', the width of d.
        bilinear_dim: M, the relation's channels.
        groups: N, which divides M and the encoder's channels.
        grouping: "split" the channels into groups, or have them "learned" (TOAN-GP*).
    """

    builtin_name = "toan"

    def __init__(
        self,
        encoder: EncoderSource = "convnet64",
        *,
        embedding: str = "shared",
        key_channels: int = 64,
        bilinear_dim: int = 1024,
        groups: int = 4,
        grouping: str = "split",
        **encoder_options: Any,
    ) -> None:
        super().__init__(encoder, **encoder_options)
        self.require_side(Comparator.SMALLEST_SIDE)
        channels, side, _ = self.feature_shape
        self.bilinear_dim = bilinear_dim
        self.align = make_tomm(channels, embedding, key_channels)
        self.relate = make_gpbp(channels, bilinear_dim, groups, grouping)
        self.score = Comparator(bilinear_dim, side)

    def logits(self, support: Tensor, labels: Tensor | None, query: Tensor, ways: int) -> Tensor:
        prototypes = self.align(query, support, labels, ways)  # Eq. 5 and 6: [P, C, c, h, w]
        relation = Relation(self.relate, prototypes, query)  # Eq. 7 to 11: Z, never written whole
        return relation.scored_by(self.score)  # Eq. 12: [P, C]

    def scores(self, logits: Tensor) -> Tensor:
        return logits.sigmoid()

    def criterion(self, logits: Tensor, query_labels: Tensor) -> Tensor:
        return regression_loss(logits, query_labels)

    def relations(self, support: Tensor, labels: Tensor | None, query: Tensor, ways: int) -> Tensor:
        """Z averaged over positions, [P, C, M], for the paper's t-SNE picture."""
        prototypes = self.align(query, support, labels, ways)
        return Relation(self.relate, prototypes, query).written().mean((-2, -1))

    def pair_size(self, query: Tensor) -> int:
        relation = relation_size(self.relate, self.score, self.bilinear_dim, query)
        return max(tomm_size(self.align, query), relation)

    def _plan_head(self, planner: Planner) -> Head | None:
        return plan_one_pass(self.align, self.relate, self.score, self.feature_shape[-1], planner)
