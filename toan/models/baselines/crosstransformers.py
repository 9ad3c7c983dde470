"""CrossTransformers (Doersch et al., NeurIPS 2020): the distance to a query-aligned prototype."""

from typing import Any

from torch import Tensor, nn

from toan.models.base import FewShotModel
from toan.models.blocks import has_kernels
from toan.models.encoders import EncoderSource
from toan.models.layout import descriptors
from toan.models.options import check_options
from toan_kernels import tomm_distance
from toan_kernels.backends import Backend


class CrossTransformers(FewShotModel):
    builtin_name = "crosstransformers"
    backend: Backend = "auto"

    def __init__(
        self,
        encoder: EncoderSource = "conv4",
        *,
        key_channels: int = 128,
        value_channels: int = 128,
        **encoder_options: Any,
    ) -> None:
        super().__init__(encoder, **encoder_options)
        check_options(key_channels=key_channels, value_channels=value_channels)
        channels = self.feature_shape[0]
        self.width = max(channels, key_channels, value_channels)
        self.key = nn.Linear(channels, key_channels, bias=False)  # Γ, and Ω for the queries
        self.value = nn.Linear(channels, value_channels, bias=False)  # Λ

    def logits(self, support: Tensor, labels: Tensor | None, query: Tensor, ways: int) -> Tensor:
        support, query = descriptors(support), descriptors(query)
        distances = tomm_distance(
            self.key(query),
            self.key(support),
            self.value(support),
            target=self.value(query),
            layout="tokens",
            labels=labels,
            ways=ways,
            softmax="joint",  # over all positions of all a class's shots
            backend=self.backend,
        )
        return -distances / query.shape[1]

    def pair_size(self, query: Tensor) -> int:
        positions = query.shape[-2:].numel()
        if has_kernels(self.backend, query):
            return positions * self.width
        return positions * max(self.width, positions)  # the attention matrix is written
