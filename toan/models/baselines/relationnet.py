"""RelationNet (Sung et al., CVPR 2018), and TOAN's Tables IV and V: it with TOMM or with GPBP."""

from typing import Any

import torch
from torch import Tensor, nn

from toan.models.align import ClassSum, make_tomm, tomm_size
from toan.models.base import FewShotModel
from toan.models.bilinear import Relation, make_gpbp, relation_size
from toan.models.blocks import row_by_row
from toan.models.comparator import Comparator, regression_loss
from toan.models.encoders import EncoderSource
from toan.models.inference.baselines import plan_relationnet
from toan.models.inference.head import Head
from toan.models.layout import on_maps
from toan_kernels.backends import Backend
from toan_kernels.nn import conv3x3, is_plain
from toan_kernels.nn.planning import Planner


class RelationNet(FewShotModel):
    builtin_name = "relationnet"

    def __init__(self, encoder: EncoderSource = "convnet64", **encoder_options: Any) -> None:
        super().__init__(encoder, **encoder_options)
        self.require_side(Comparator.SMALLEST_SIDE)
        channels, side, _ = self.feature_shape
        self.align: nn.Module = ClassSum()
        self.relate = Concatenation()
        self.score = Comparator(2 * channels, side)

    def logits(self, support: Tensor, labels: Tensor | None, query: Tensor, ways: int) -> Tensor:
        prototypes = self.align(query, support, labels, ways)
        if self.can_fuse():
            return self.score.finish(self.relate(prototypes, query, **self.score.first_conv()))
        return self.score(self.relate(prototypes, query))

    def can_fuse(self) -> bool:
        return is_plain(self.relate, Concatenation) and is_plain(self.score, Comparator)

    def scores(self, logits: Tensor) -> Tensor:
        return logits.sigmoid()

    def criterion(self, logits: Tensor, query_labels: Tensor) -> Tensor:
        return regression_loss(logits, query_labels)

    def relations(self, support: Tensor, labels: Tensor | None, query: Tensor, ways: int) -> Tensor:
        return self.relate(self.align(query, support, labels, ways), query).mean((-2, -1))

    def pair_size(self, query: Tensor) -> int:
        relation = 0 if self.can_fuse() else 2 * query.shape[-3:].numel()
        return max(tomm_size(self.align, query), relation)

    def _plan_head(self, planner: Planner) -> Head | None:
        if not (is_plain(self.align, ClassSum) and self.can_fuse()):
            return None
        return plan_relationnet(self.align, self.score, self.feature_shape, planner)


class RelationNetTOMM(RelationNet):
    builtin_name = "relationnet+tomm"

    def __init__(
        self,
        encoder: EncoderSource = "convnet64",
        *,
        embedding: str = "shared",
        key_channels: int = 64,
        **encoder_options: Any,
    ) -> None:
        super().__init__(encoder, **encoder_options)
        self.align = make_tomm(self.feature_shape[0], embedding, key_channels)


class RelationNetGPBP(FewShotModel):
    """TOAN with RelationNet's sum of shots in place of TOMM."""

    builtin_name = "relationnet+gpbp"

    def __init__(
        self,
        encoder: EncoderSource = "convnet64",
        *,
        bilinear_dim: int = 1024,
        groups: int = 4,
        grouping: str = "split",
        **encoder_options: Any,
    ) -> None:
        super().__init__(encoder, **encoder_options)
        self.require_side(Comparator.SMALLEST_SIDE)
        channels, side, _ = self.feature_shape
        self.bilinear_dim = bilinear_dim
        self.align = ClassSum()
        self.relate = make_gpbp(channels, bilinear_dim, groups, grouping)
        self.score = Comparator(bilinear_dim, side)

    def logits(self, support: Tensor, labels: Tensor | None, query: Tensor, ways: int) -> Tensor:
        prototypes = self.align(query, support, labels, ways)
        return Relation(self.relate, prototypes, query).scored_by(self.score)

    def scores(self, logits: Tensor) -> Tensor:
        return logits.sigmoid()

    def criterion(self, logits: Tensor, query_labels: Tensor) -> Tensor:
        return regression_loss(logits, query_labels)

    def relations(self, support: Tensor, labels: Tensor | None, query: Tensor, ways: int) -> Tensor:
        prototypes = self.align(query, support, labels, ways)
        return Relation(self.relate, prototypes, query).written().mean((-2, -1))

    def pair_size(self, query: Tensor) -> int:
        relation = relation_size(self.relate, self.score, self.bilinear_dim, query)
        return max(query.shape[-3:].numel(), relation)


@row_by_row
class Concatenation(nn.Module):
    """RelationNet: the prototype's channels, then the query's. -> [P, C, 2c, h, w]"""

    backend: Backend = "auto"

    def forward(
        self,
        prototypes: Tensor,
        query: Tensor,
        conv_weight: Tensor | None = None,
        conv_bias: Tensor | None = None,
        conv_padding: int = 0,
    ) -> Tensor:
        """As with GPBP, `conv_weight` asks for the relation's conv instead."""
        if conv_weight is None:
            return torch.cat(torch.broadcast_tensors(prototypes, query[:, None]), 2)
        # The conv of a concatenation is a sum of two convs, and each serves many pairs.
        a_weight, b_weight = conv_weight.chunk(2, 1)
        a = on_maps(lambda x: conv3x3(x, a_weight, None, conv_padding, self.backend), prototypes)
        b = conv3x3(query, b_weight, conv_bias, conv_padding, self.backend)
        return (a.movedim(-3, -1) + b.movedim(-3, -1)[:, None]).movedim(-1, -3)
