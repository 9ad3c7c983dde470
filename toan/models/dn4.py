"""DN4 (Li et al., CVPR 2019): each query position's nearest neighbours among a class's."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from toan.models.align import ClassMean, count_shots, each_alone
from toan.models.backbones import DN4_BACKBONES
from toan.models.base import FewShotModel
from toan.models.encoders import EncoderSource
from toan.models.layout import descriptors
from toan_kernels import nearest
from toan_kernels.backends import Backend
from toan_kernels.nn import is_plain

NEIGHBOURS = 3  # the paper's k


class DN4(FewShotModel):
    builtin_name = "dn4"

    def __init__(self, encoder: EncoderSource = "convnet64", **encoder_options: Any) -> None:
        super().__init__(encoder, backbones=DN4_BACKBONES, **encoder_options)
        self.require_side(2)  # a map must have k positions
        self.align = ClassMean()
        self.relate = NearestDescriptors()
        self.score = NeighbourVote()

    def logits(self, support: Tensor, labels: Tensor | None, query: Tensor, ways: int) -> Tensor:
        if self.can_fuse():  # one search of all a class's shots, in place of one for each shot
            return self.relate.search(query, support, labels, ways).sum((2, 3))
        cosines = self.relate(self.align(query, each_alone(support)), query)
        return self.score(cosines, labels, ways)

    def can_fuse(self) -> bool:
        return (
            is_plain(self.align, ClassMean)
            and is_plain(self.relate, NearestDescriptors)
            and is_plain(self.score, NeighbourVote)
        )

    def pair_size(self, query: Tensor) -> int:
        positions = query.shape[-2:].numel()
        if getattr(self.relate, "backend", None) == "reference":  # which writes every cosine
            return 2 * positions * (positions + NEIGHBOURS)  # and sorts them, with int64 indices
        return 2 * positions * NEIGHBOURS


class NearestDescriptors(nn.Module):
    """DN4: each query position's 3 best cosines among a map's positions. -> [P, C, hw, 3]"""

    backend: Backend = "auto"

    def forward(self, prototypes: Tensor, query: Tensor) -> Tensor:
        return self.search(query, prototypes[:, None], None, len(prototypes))

    def search(self, query: Tensor, support: Tensor, labels: Tensor | None, ways: int) -> Tensor:
        """As `forward`, among the positions of all a class's shots."""
        return nearest(
            F.normalize(descriptors(query), dim=-1),
            F.normalize(descriptors(support), dim=-1),
            k=NEIGHBOURS,
            layout="tokens",
            labels=labels,
            ways=ways,
            backend=self.backend,
        ).values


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
