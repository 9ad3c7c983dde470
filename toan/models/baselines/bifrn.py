"""Bi-FRN (Wu et al., AAAI 2023): a query and a class each reconstruct the other by attention."""

from typing import Any

import torch
from torch import Tensor, nn

from toan.models.align import class_means
from toan.models.backbones import BACKBONES
from toan.models.base import FewShotModel
from toan.models.blocks import row_by_row
from toan.models.encoders import EncoderSource
from toan.models.layout import descriptors
from toan.models.options import check_options
from toan.models.transformer import SelfAttention, feed_forward
from toan_kernels import tomm_distance
from toan_kernels.backends import Backend

IMAGENET_MEAN = (0.485, 0.456, 0.406)
IMAGENET_STD = (0.229, 0.224, 0.225)


class BiFRN(FewShotModel):
    builtin_name = "bifrn"
    backend: Backend = "auto"
    positions: Tensor

    def __init__(
        self, encoder: EncoderSource = "conv4", *, dropout: float = 0.1, **encoder_options: Any
    ) -> None:
        super().__init__(encoder, **encoder_options)
        check_options(dropout=dropout)
        if self.encoder.name in BACKBONES:  # any other has its own normalisation
            self.encoder.normalise_by(IMAGENET_MEAN, IMAGENET_STD)
        channels, side, _ = self.feature_shape
        self.dropout = dropout
        self.register_buffer("positions", _sinusoids(side * side, channels))
        self.refine: nn.Module = SelfReconstruction(channels)
        self.project = nn.Linear(channels, 3 * channels, bias=False)
        self.weights = nn.Parameter(torch.full((2,), 0.5))  # of the query's error, and the shots'
        self.temperature = nn.Parameter(torch.ones(1))

    def logits(self, support: Tensor, labels: Tensor | None, query: Tensor, ways: int) -> Tensor:
        """The mutual reconstruction module, FMRM."""
        s_query, s_key, s_value = self.embed(support)
        q_query, q_key, q_value = self.embed(query)
        query_errors = self.distance(q_query, s_key, s_value, q_value, labels, ways)  # [P, C]
        # The other way round, each query is a class of one shot, and each support a query.
        shot_errors = self.distance(
            s_query.flatten(0, -3), q_key[:, None], q_value[:, None], s_value.flatten(0, -3)
        )
        mean_errors = class_means(shot_errors.unflatten(0, support.shape[:-3]), labels, ways).T
        class_errors = self.shots_counted(support, ways) * mean_errors
        distances = self.weights[0] * query_errors + self.weights[1] * class_errors
        return -self.temperature * distances / query.shape[-3:].numel()

    def shots_counted(self, support: Tensor, ways: int) -> float:
        """The authors sum the errors of a class's shots, which would penalise a large class. A
        class's mean error times the episode's mean number of shots is that sum for even shots."""
        return support.shape[:-3].numel() / ways

    def pair_size(self, query: Tensor) -> int:
        return 0  # a block of classes would have another mean number of shots

    def embed(self, maps: Tensor) -> tuple[Tensor, ...]:
        """[..., c, h, w] -> the attention's queries, keys and values, each [..., hw, c]."""
        tokens = self.refine(descriptors(maps).flatten(0, -3) + self.positions)
        return self.project(tokens).unflatten(0, maps.shape[:-3]).chunk(3, -1)

    def distance(
        self,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        target: Tensor,
        labels: Tensor | None = None,
        ways: int | None = None,
    ) -> Tensor:
        return tomm_distance(
            query,
            key,
            value,
            target=target,
            layout="tokens",
            labels=labels,
            ways=ways,
            softmax="joint",
            dropout_p=self.dropout if self.training else 0.0,
            backend=self.backend,
        )


@row_by_row
class SelfReconstruction(nn.Module):
    """FSRM, on tokens [N, hw, c]. Unlike a Transformer's, `norm1` is on the residual path."""

    def __init__(self, channels: int) -> None:
        super().__init__()
        self.pre_norm = nn.LayerNorm(channels)
        self.self_attn = SelfAttention(channels, heads=1, bias=False)
        self.norm1 = nn.LayerNorm(channels)
        self.linear1 = nn.Linear(channels, channels)
        self.linear2 = nn.Linear(channels, channels)
        self.norm = nn.LayerNorm(channels)
        nn.init.normal_(self.self_attn.in_proj_weight, std=0.02)
        for layer in (self.self_attn.out_proj, self.linear1, self.linear2):
            nn.init.normal_(layer.weight, std=0.02)
            nn.init.zeros_(layer.bias)

    def forward(self, x: Tensor) -> Tensor:
        x = self.norm1(x + self.self_attn(self.pre_norm(x)))
        return self.norm(x + feed_forward(x, self.linear1, self.linear2))


def _sinusoids(positions: int, channels: int) -> Tensor:
    """The Transformer's position code: sines in the even channels, cosines in the odd."""
    channel = torch.arange(channels)
    angles = torch.arange(positions)[:, None] / 10_000 ** ((channel - channel % 2) / channels)
    return torch.where(channel % 2 == 0, angles.sin(), angles.cos())
