"""What a classifier knows of photos once the model has seen them."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor


class Encoded(NamedTuple):
    """Of N photos."""

    features: Tensor  # [N, ...], from the model's `encode`
    tokens: Tensor | None = None  # [N, side, side, channels], from `votes.tokens_of`
    layouts: Tensor | None = None  # [N, bits], from `near_copies.layouts_of`

    def map(self, function: Callable[[Tensor], Tensor]) -> Encoded:
        """With `function` applied to each tensor that is there."""
        tokens = None if self.tokens is None else function(self.tokens)
        layouts = None if self.layouts is None else function(self.layouts)
        return Encoded(function(self.features), tokens, layouts)

    def rows(self, index: Tensor | list[int]) -> Encoded:
        return self.map(lambda tensor: tensor[index])

    def without_tokens(self) -> Encoded:
        return self._replace(tokens=None)


def concatenated(parts: Sequence[Encoded]) -> Encoded:
    """Tokens and layouts are kept only if every part has them."""

    def joined(tensors: list[Tensor | None]) -> Tensor | None:
        present = [tensor for tensor in tensors if tensor is not None]
        return torch.cat(present) if len(present) == len(tensors) else None

    return Encoded(
        torch.cat([part.features for part in parts]),
        joined([part.tokens for part in parts]),
        joined([part.layouts for part in parts]),
    )


def directions(features: Tensor) -> Tensor:
    """Unit vectors [N, c] on the CPU. Maps [N, c, h, w] are first averaged over their positions."""
    features = features.float()
    pooled = features.mean((2, 3)) if features.ndim == 4 else features.flatten(1)
    return F.normalize(pooled.cpu())
