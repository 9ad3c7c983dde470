"""Learned scores: relations [P, C, ...] -> logits [P, C], whose sigmoid is regressed to labels."""

import math
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from toan.models.backbones import init_convs
from toan.models.blocks import row_by_row
from toan.models.layout import on_maps
from toan_kernels.nn import ConvBlock, is_plain

COMPARATOR_WIDTH = 64


def regression_loss(logits: Tensor, query_labels: Tensor) -> Tensor:
    """RelationNet's loss: the MSE between each pair's sigmoid and the one-hot labels."""
    one_hot = torch.zeros_like(logits).scatter(1, query_labels[:, None], 1.0)
    return F.mse_loss(logits.sigmoid(), one_hot)


@row_by_row
class Regressor(nn.Module):
    """Two linear layers."""

    def __init__(self, features: int, hidden: int) -> None:
        super().__init__()
        self.hidden = nn.Linear(features, hidden)
        self.output = nn.Linear(hidden, 1)
        # Start at chance for 5 ways. From 0.5, the first steps push every score down, which
        # can silence the few hidden units for good.
        nn.init.constant_(self.output.bias, math.log(1 / 4))

    def forward(self, relation: Tensor) -> Tensor:
        return self.regress(relation)

    def regress(self, rows: Tensor) -> Tensor:
        """[P, C, features] -> [P, C]"""
        return self.output(F.relu(self.hidden(rows))).squeeze(-1)


@row_by_row
class Comparator(Regressor):
    """Eq. 12: two conv blocks on relations [P, C, M, side, side], then two linear layers.

    `first_conv` and `finish` are the two halves of `forward`, for ops that fuse the first.
    """

    SMALLEST_SIDE = 4  # two pools must leave a position

    def __init__(self, channels: int, side: int) -> None:
        padding = 0 if side >= 10 else 1  # unpadded, a smaller map would vanish
        out_side = side // 4 if padding else (side - 6) // 4
        super().__init__(COMPARATOR_WIDTH * out_side**2, hidden=8)
        self.block1 = ConvBlock(channels, COMPARATOR_WIDTH, padding=padding, pool=True)
        self.block2 = ConvBlock(COMPARATOR_WIDTH, COMPARATOR_WIDTH, padding=padding, pool=True)
        init_convs(self)
        self.padding = padding
        # The pools drop odd rows and columns: of 19x19 positions, 18x18 reach the logit.
        self.used_side = side if padding else 4 * out_side + 6

    def forward(self, relation: Tensor) -> Tensor:
        return self.regress(on_maps(lambda z: self.block2(self.block1(z)), relation).flatten(2))

    def fusible(self) -> bool:
        """Whether the two halves, on the `used_side` alone, do what `forward` does."""
        blocks = self.block1, self.block2
        return all(is_plain(b, ConvBlock) and b.pool and b.padding == self.padding for b in blocks)

    def first_conv(self) -> dict[str, Any]:
        """The `conv_*` arguments of `gpbp` and `tomm_gpbp`."""
        weight, bias = self.block1.conv_parameters()
        return {"conv_weight": weight, "conv_bias": bias, "conv_padding": self.padding}

    def finish(self, convolved: Tensor) -> Tensor:
        """The first conv's output [P, C, 64, h, w] -> logits [P, C]."""
        maps = on_maps(lambda y: self.block2(self.block1.finish(y)), convolved)
        return self.regress(maps.flatten(2))
