"""The Target-Oriented Alignment Network (Huang et al., arXiv 2005.13820), Figure 3."""

from typing import Any

from torch import Tensor

from toan.models.align import make_tomm, tomm_size
from toan.models.base import FewShotModel
from toan.models.bilinear import can_fuse_conv, for_each_query, make_gpbp, relation_size
from toan.models.blocks import has_batch_statistics
from toan.models.comparator import Comparator, regression_loss
from toan.models.encoders import EncoderSource
from toan.models.layout import channels_last
from toan_kernels import TOMM, tomm_gpbp
from toan_kernels.nn import is_plain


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
        if can_fuse_conv(self.relate, self.score):
            return fused_logits(self, support, labels, query, ways)  # the same, with no Z written
        prototypes = for_each_query(self.align(query, support, labels, ways), query)  # Eq. 5 and 6
        relation = self.relate(prototypes, query)  # Z, Eq. 7 to 11: [P, C, M, h, w]
        return self.score(relation)  # Eq. 12: [P, C]

    def scores(self, logits: Tensor) -> Tensor:
        return logits.sigmoid()

    def criterion(self, logits: Tensor, query_labels: Tensor) -> Tensor:
        return regression_loss(logits, query_labels)

    def relations(self, support: Tensor, labels: Tensor | None, query: Tensor, ways: int) -> Tensor:
        """Z averaged over positions, [P, C, M], for the paper's t-SNE picture."""
        prototypes = for_each_query(self.align(query, support, labels, ways), query)
        return self.relate(prototypes, query).mean((-2, -1))

    def pair_size(self, query: Tensor) -> int:
        relation = relation_size(self.relate, self.score, self.bilinear_dim, query)
        return max(tomm_size(self.align, query), relation)


def fused_logits(
    model: TOAN, support: Tensor, labels: Tensor | None, query: Tensor, ways: int
) -> Tensor:
    """`TOAN.logits` with the comparator's first conv inside GPBP's kernel."""
    align, relate, score = model.align, model.relate, model.score
    if not is_plain(align, TOMM) or any(map(has_batch_statistics, (align, relate, score))):
        # GPBP's batch statistics need all the prototypes first.
        prototypes = for_each_query(align(query, support, labels, ways), query)
        return score.finish(relate(prototypes, query, **score.first_conv()))

    # The other positions never reach the logit. One copy serves both uses of the query.
    query = channels_last(query[..., : score.used_side, : score.used_side])
    embedded_query, key = align.embed(query, support)
    weights: dict[str, Any] = relate.folded() | score.first_conv()
    pooled = tomm_gpbp(  # Eq. 4 in one pass, which writes no prototype either
        embedded_query,
        key,
        support,
        query_features=query,
        labels=labels,
        ways=ways,
        softmax=align.softmax,
        backend=align.backend,
        conv_pool=True,
        **weights,
    )
    return score.finish_pooled(pooled)
