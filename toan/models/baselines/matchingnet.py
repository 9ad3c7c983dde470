"""MatchingNet (Vinyals et al., NeurIPS 2016): attention over the supports, by their cosines."""

from typing import Any

import torch
from torch import Tensor, nn

from toan.models.align import ClassMean, count_shots, each_alone, make_tomm, tomm_size
from toan.models.base import FewShotModel
from toan.models.baselines.metric import COSINE_SCALE, Cosine
from toan.models.blocks import row_by_row
from toan.models.encoders import EncoderSource
from toan.models.inference.baselines import plan_matchingnet
from toan.models.inference.head import Head
from toan_kernels.nn import is_plain
from toan_kernels.nn.planning import Planner


class MatchingNet(FewShotModel):
    builtin_name = "matchingnet"

    def __init__(self, encoder: EncoderSource = "convnet64", **encoder_options: Any) -> None:
        super().__init__(encoder, **encoder_options)
        self.align: nn.Module = ClassMean()
        self.relate = Cosine()
        self.score = AttentionVote()

    def logits(self, support: Tensor, labels: Tensor | None, query: Tensor, ways: int) -> Tensor:
        cosines = self.relate(self.align(query, each_alone(support)), query)  # [P, S]
        return self.score(cosines, labels, ways)

    def pair_size(self, query: Tensor) -> int:
        return tomm_size(self.align, query)

    def _plan_head(self, planner: Planner) -> Head | None:
        plain = is_plain(self.align, ClassMean) and is_plain(self.relate, Cosine)
        if not (plain and is_plain(self.score, AttentionVote)):
            return None
        return plan_matchingnet(self.score, self.feature_shape, planner)


class MatchingNetTOMM(MatchingNet):
    builtin_name = "matchingnet+tomm"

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


@row_by_row
class AttentionVote(nn.Module):
    """MatchingNet: the log of a class's share of the attention over all supports.

    The share is a mean, not a sum, so that a class gains nothing from having more shots.
    """

    def forward(self, cosines: Tensor, labels: Tensor | None, ways: int) -> Tensor:
        # Exponents lie in [-30, 30], which float32 holds without a running maximum.
        attention = torch.exp(COSINE_SCALE * cosines)
        if labels is None:
            share = attention.unflatten(1, (ways, -1)).mean(2)
        else:
            sums = attention.new_zeros(attention.shape[0], ways).index_add(1, labels, attention)
            share = sums / count_shots(labels, ways)
        return share.log()
