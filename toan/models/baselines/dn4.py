"""DN4 (Li et al., CVPR 2019): each query position's nearest neighbours among a class's."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from toan.models.align import ClassMean, count_shots, each_alone
from toan.models.backbones import DN4_BACKBONES
from toan.models.base import FewShotModel
from toan.models.blocks import row_by_row
from toan.models.encoders import EncoderSource
from toan.models.inference.baselines import plan_dn4
from toan.models.inference.head import Head
from toan.models.layout import descriptors
from toan_kernels import nearest
from toan_kernels.backends import Backend
from toan_kernels.nn import at_least_float32, is_plain
from toan_kernels.nn.planning import Planner

NEIGHBOURS = 3  # the paper's k


class DN4(FewShotModel):
    builtin_name = "dn4"
    backend: Backend = "auto"

    def __init__(self, encoder: EncoderSource = "convnet64", **encoder_options: Any) -> None:
        super().__init__(encoder, backbones=DN4_BACKBONES, **encoder_options)
        self.require_side(2)  # a map must have k positions
        self.align = ClassMean()
        self.relate = NearestDescriptors()
        self.score = NeighbourVote()

    def logits(self, support: Tensor, labels: Tensor | None, query: Tensor, ways: int) -> Tensor:
        if self.can_fuse():  # the same, with no matrix of cosines written
            cosines, _ = nearest(
                _directions(query),
                _directions(support),
                k=NEIGHBOURS,
                layout="tokens",
                labels=labels,
                ways=ways,
                backend=self.backend,
            )
            return cosines.sum((2, 3))
        by_shot = self.relate(self.align(query, each_alone(support)), query)
        return self.score(by_shot, labels, ways)

    def can_fuse(self) -> bool:
        return (
            self.backend != "reference"  # whose `nearest` sorts every score
            and is_plain(self.align, ClassMean)
            and is_plain(self.relate, NearestDescriptors)
            and is_plain(self.score, NeighbourVote)
        )

    def pair_size(self, query: Tensor) -> int:
        channels, positions = query.shape[-3], query.shape[-2:].numel()
        if self.can_fuse():
            return 2 * NEIGHBOURS * positions  # the indices are twice as wide as floats
        return positions * max(channels, positions)

    def _plan_head(self, planner: Planner) -> Head | None:
        if not self.can_fuse():
            return None
        return plan_dn4(NEIGHBOURS, self.backend, self.feature_shape, planner)


def _directions(maps: Tensor) -> Tensor:
    """[..., c, h, w] -> unit descriptors [..., hw, c]."""
    return F.normalize(descriptors(maps), dim=-1)


@row_by_row
class NearestDescriptors(nn.Module):
    """DN4: each query position's 3 best cosines among a map's positions. -> [P, C, hw, 3]"""

    def forward(self, prototypes: Tensor, query: Tensor) -> Tensor:
        a, b = _directions(prototypes), _directions(query)
        cosines = (b @ a.flatten(0, 1).T).unflatten(-1, a.shape[:2])  # [P, hw, C, hw]
        return at_least_float32(cosines.topk(NEIGHBOURS).values.transpose(1, 2))


@row_by_row
class NeighbourVote(nn.Module):
    """DN4: the sum, over a query's positions, of the k best cosines among a class's shots."""

    def forward(self, by_shot: Tensor, labels: Tensor | None, ways: int) -> Tensor:
        k = by_shot.shape[-1]
        cosines = by_shot.transpose(1, 2).flatten(2)  # [P, hw, S * k]
        if labels is None:
            return cosines.unflatten(2, (ways, -1)).topk(k).values.sum((1, 3))
        # Sorted by cosine and then, stably, by class, each class's k best come first in its run.
        cosines, order = cosines.sort(descending=True)
        by_class = labels[order // k].argsort(stable=True)
        shots = count_shots(labels, ways)
        best = k * (shots.cumsum(0) - shots)[:, None] + torch.arange(k, device=labels.device)
        return cosines.gather(2, by_class[..., best.flatten()]).unflatten(2, (ways, k)).sum((1, 3))
