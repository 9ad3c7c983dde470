"""TOMM both ways, on unit descriptors, with the positions on the subject weighed above the rest."""

import math
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from toan.models.align import class_means
from toan.models.base import FewShotModel
from toan.models.blocks import has_kernels
from toan.models.encoders import EncoderSource
from toan.models.inference.bitomm import plan_bitomm
from toan.models.inference.head import Head
from toan.models.layout import descriptors
from toan.models.transformer import PreNormLayer
from toan_kernels import tomm_distance
from toan_kernels.backends import Backend
from toan_kernels.nn import at_least_float32
from toan_kernels.nn.planning import Planner

# Two learned factors start at these values.
SHARPNESS = 8.0  # multiplies the attention's cosines
TEMPERATURE = 10.0  # multiplies the logits


class Parts(NamedTuple):
    """What is compared of each image."""

    keys: Tensor  # [N, hw, c]
    values: Tensor  # [N, hw, c]
    weights: Tensor  # [N, hw], which sum to 1


class BiTOMM(FewShotModel):
    builtin_name = "bitomm"
    backend: Backend = "auto"

    def __init__(self, encoder: EncoderSource = "conv4-s8", **encoder_options: Any) -> None:
        super().__init__(encoder, **encoder_options)
        channels = self.feature_shape[0]
        heads = 2 if channels % 2 == 0 else 1
        self.place = nn.Linear(3, channels, bias=False)
        self.refine = PreNormLayer(channels, heads, hidden=2 * channels)
        self.norm = nn.BatchNorm1d(channels)
        self.key = nn.Linear(channels, channels, bias=False)
        self.value = nn.Linear(channels, channels, bias=False)
        self.weigh = nn.Linear(channels, 1, bias=False)
        self.log_sharpness = nn.Parameter(torch.tensor([math.log(SHARPNESS)]))
        self.log_temperature = nn.Parameter(torch.tensor([math.log(TEMPERATURE)]))
        nn.init.eye_(self.key.weight)
        nn.init.eye_(self.value.weight)
        nn.init.zeros_(self.weigh.weight)

    def logits(self, support: Tensor, labels: Tensor | None, query: Tensor, ways: int) -> Tensor:
        parts, _ = self.embed(torch.cat([support.flatten(0, -4), query]))
        return self.compare_parts(parts, support.shape[:-3], labels, ways)

    def compare_parts(
        self, parts: Parts, shape: torch.Size, labels: Tensor | None, ways: int
    ) -> Tensor:
        """The logits, from the parts of supports [*shape] and then those of the queries."""
        shots = Parts(*(x[: shape.numel()] for x in parts))
        queries = Parts(*(x[shape.numel() :] for x in parts))
        # A query is rebuilt from all the shots of a class, and each shot from the query.
        keys, values = shots.keys.unflatten(0, shape), shots.values.unflatten(0, shape)
        of_queries = self.distance(queries, keys, values, labels, ways)
        of_shots = self.distance(shots, queries.keys[:, None], queries.values[:, None])
        of_classes = class_means(of_shots.unflatten(0, shape), labels, ways).T
        return -self.log_temperature.exp() * (of_queries + of_classes) / 2

    def all_pairs(self, maps: Tensor) -> tuple[Tensor, Tensor]:
        """The pairs recipe's fast path, on maps [N, c, h, h] of any side.

        Returns the logits [N, N] of each map as a query against each as a class of one shot, and
        a summary [N, c] of each map. One call of the op gives both directions.
        """
        parts, summaries = self.embed(maps)
        distances = self.distance(parts, parts.keys[:, None], parts.values[:, None])
        return -self.log_temperature.exp() * (distances + distances.T) / 2, summaries

    def embed(self, maps: Tensor) -> tuple[Parts, Tensor]:
        """[N, c, h, w] -> the parts, and their weighted mean [N, c] before the projections."""
        side = maps.shape[-1]
        steps = (2 * torch.arange(side, device=maps.device) + 1).to(maps.dtype) / side - 1
        y, x = torch.meshgrid(steps, steps, indexing="ij")
        # Fractions of the side fit maps of any size, and |x| fits a mirror image.
        places = torch.stack([y, x.abs(), y * y], -1).flatten(0, 1)
        # Under autocast the tokens stay float32: on the CPU, a layer norm would otherwise sum its
        # weights' gradients in half precision.
        tokens = self.refine(descriptors(maps).to(self.log_sharpness.dtype) + self.place(places))
        tokens = self.norm(tokens.flatten(0, 1)).view_as(tokens)
        weights = at_least_float32(self.weigh(tokens))[..., 0].softmax(-1)
        keys = F.normalize(self.key(tokens), dim=-1) * (self.log_sharpness / 2).exp()
        values = F.normalize(self.value(tokens), dim=-1)
        return Parts(keys, values, weights), (weights[..., None] * tokens).sum(1)

    def distance(
        self,
        parts: Parts,
        keys: Tensor,
        values: Tensor,
        labels: Tensor | None = None,
        ways: int | None = None,
    ) -> Tensor:
        return tomm_distance(
            parts.keys,
            keys,
            values,
            target=parts.values,
            weights=parts.weights,
            layout="tokens",
            labels=labels,
            ways=ways,
            softmax="joint",
            scale=1.0,
            backend=self.backend,
        )

    def pair_size(self, query: Tensor) -> int:
        channels, positions = query.shape[-3], query.shape[-2:].numel()
        if has_kernels(self.backend, query):
            return positions * channels
        # Other back ends write attention matrices: up to two heads' for each of the two images.
        return positions * max(channels, 4 * positions)

    def _plan_head(self, planner: Planner) -> Head | None:
        if any(self.customises(method) for method in ("embed", "distance", "compare_parts")):
            return None
        return plan_bitomm(self, Parts, planner)
