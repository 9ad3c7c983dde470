"""PCM (Wei et al., arXiv 1805.04288): a class's bilinear feature is mapped to its classifier."""

from typing import Any

import torch.nn.functional as F
from torch import Tensor, nn

from toan.models.align import class_means
from toan.models.base import FewShotModel
from toan.models.encoders import EncoderSource
from toan.models.layout import autocorrelation
from toan.models.options import check_options


class PCM(FewShotModel):
    builtin_name = "pcm"

    def __init__(
        self, encoder: EncoderSource = "convnet64", *, hidden_dim: int = 256, **encoder_options: Any
    ) -> None:
        super().__init__(encoder, **encoder_options)
        check_options(hidden_dim=hidden_dim)
        channels = self.feature_shape[0]

        # Each of the feature's c rows is a piece with an MLP of its own: here, a conv's group.
        def layer(inputs: int, outputs: int) -> nn.Module:
            return nn.Conv1d(channels * inputs, channels * outputs, 1, groups=channels)

        self.mapping = nn.Sequential(
            layer(channels, hidden_dim),
            nn.ELU(),
            layer(hidden_dim, hidden_dim),
            nn.ELU(),
            layer(hidden_dim, channels),
        )

    def logits(self, support: Tensor, labels: Tensor | None, query: Tensor, ways: int) -> Tensor:
        exemplars = class_means(_bilinear(support), labels, ways)  # [C, c * c]
        # Times c, a unit vector's entries have the size that a layer's first weights expect.
        classifiers = self.mapping(query.shape[-3] * exemplars.to(query.dtype)[..., None])[..., 0]
        return _bilinear(query).to(classifiers.dtype) @ classifiers.T

    def pair_size(self, query: Tensor) -> int:
        return max(super().pair_size(query), query.shape[-3] ** 2)


def _bilinear(maps: Tensor) -> Tensor:
    return F.normalize(autocorrelation(maps).flatten(-2), dim=-1)
