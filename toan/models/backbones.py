"""The backbones that train from scratch."""

from collections.abc import Callable, Mapping
from functools import partial
from itertools import pairwise
from typing import TypeVar

import torch.nn.functional as F
from torch import Tensor, nn

from toan_kernels.nn import ConvBlock, conv_norm

LEAKY_SLOPE = 0.2
RESNET12_SLOPE = 0.1

Backbone = tuple[nn.Sequential, int, int]  # its layers, and their output's channels and side
Backbones = Mapping[str, Callable[[int], Backbone]]  # by name, each a function of the image size
Layers = TypeVar("Layers", bound=nn.Module)


def init_convs(layers: Layers) -> Layers:
    """Start every conv in `layers` as RelationNet's code does: N(0, 2 / fan_out), no bias."""
    for layer in layers.modules():
        if isinstance(layer, nn.Conv2d):
            nn.init.kaiming_normal_(layer.weight, mode="fan_out", nonlinearity="relu")
            if layer.bias is not None:
                nn.init.zeros_(layer.bias)
    return layers


def convnet(width: int, image_size: int) -> Backbone:
    """RelationNet's four blocks: 84x84 -> width x 19x19."""
    blocks = nn.Sequential(
        ConvBlock(3, width, padding=0, pool=True),
        ConvBlock(width, width, padding=0, pool=True),
        ConvBlock(width, width, padding=1, pool=False),
        ConvBlock(width, width, padding=1, pool=False),
    )
    return blocks, width, max(0, (image_size - 6) // 4)


def dn4_convnet(width: int, image_size: int) -> Backbone:
    """DN4's four blocks: 84x84 -> width x 21x21."""
    blocks = nn.Sequential(
        _leaky_block(3, width, pool=True),
        _leaky_block(width, width, pool=True),
        _leaky_block(width, width),
        _leaky_block(width, width),
    )
    return blocks, width, image_size // 4


def resnet(width: int, image_size: int) -> Backbone:
    """DN4's ResNet-256 (64, 96, 128, 256), scaled to `width`: 84x84 -> width x 21x21."""
    a, b, c = width // 4, 3 * width // 8, width // 2
    layers = nn.Sequential(
        nn.Conv2d(3, a, 3, padding=1),
        ResidualBlock(a, a),
        nn.MaxPool2d(2),
        ResidualBlock(a, b),
        nn.MaxPool2d(2),
        ResidualBlock(b, c),
        ResidualBlock(c, width),
        nn.LeakyReLU(LEAKY_SLOPE, inplace=True),
    )
    return layers, width, image_size // 4


def conv4(image_size: int, pools: int = 4) -> Backbone:
    """ProtoNet's four blocks, each with a pool: 84x84 -> 64 x 5x5. Without the last, 10x10."""
    blocks = (ConvBlock(64 if i else 3, 64, padding=1, pool=i < pools) for i in range(4))
    return nn.Sequential(*blocks), 64, image_size // 2**pools


def resnet12(image_size: int) -> Backbone:
    """MetaOptNet's four blocks, each with a pool: 84x84 -> 640 x 5x5."""
    blocks = (ResNet12Block(*pair) for pair in pairwise((3, 64, 160, 320, 640)))
    return nn.Sequential(*blocks), 640, image_size // 16


WIDTHS = (64, 128, 256, 512)
BACKBONES: Backbones = {
    # TOAN's Table VIII.
    **{f"convnet{width}": partial(convnet, width) for width in WIDTHS},
    **{f"resnet{width}": partial(resnet, width) for width in WIDTHS},
    # Those of later papers.
    "conv4": conv4,
    "conv4-s8": partial(conv4, pools=3),
    "resnet12": resnet12,
}
# For DN4 and CovaMNet, a ConvNet is their authors' variant.
DN4_BACKBONES: Backbones = {
    **BACKBONES,
    **{f"convnet{width}": partial(dn4_convnet, width) for width in WIDTHS},
}


class ResidualBlock(nn.Module):
    """3 x (batch norm, LeakyReLU, 3x3 conv), plus a 1x1 skip."""

    def __init__(self, in_channels: int, out_channels: int) -> None:
        super().__init__()
        # Each of the first two convs is fused with the norm and activation that follow it.
        self.branch = nn.Sequential(
            nn.BatchNorm2d(in_channels),
            nn.LeakyReLU(LEAKY_SLOPE, inplace=True),
            _leaky_block(in_channels, out_channels),
            _leaky_block(out_channels, out_channels),
            nn.Conv2d(out_channels, out_channels, 3, padding=1, bias=False),
        )
        self.skip = nn.Conv2d(in_channels, out_channels, 1)

    def forward(self, x: Tensor) -> Tensor:
        return self.branch(x) + self.skip(x)


class ResNet12Block(nn.Module):
    """3 x (3x3 conv, batch norm, LeakyReLU) and a pool. A 1x1 skip joins after the last norm."""

    def __init__(self, in_channels: int, out_channels: int) -> None:
        super().__init__()
        block = partial(ConvBlock, padding=1, pool=False, bias=False, slope=RESNET12_SLOPE)
        self.blocks = nn.Sequential(
            block(in_channels, out_channels), block(out_channels, out_channels)
        )
        self.conv = nn.Conv2d(out_channels, out_channels, 3, padding=1, bias=False)
        self.norm = nn.BatchNorm2d(out_channels)
        self.skip = nn.Conv2d(in_channels, out_channels, 1, bias=False)
        self.skip_norm = nn.BatchNorm2d(out_channels)

    def forward(self, x: Tensor) -> Tensor:
        branch = conv_norm(self.conv, self.norm, self.blocks(x))
        x = branch + conv_norm(self.skip, self.skip_norm, x)
        return F.leaky_relu(F.max_pool2d(x, 2), RESNET12_SLOPE)  # the two commute


def _leaky_block(in_channels: int, out_channels: int, pool: bool = False) -> ConvBlock:
    return ConvBlock(in_channels, out_channels, padding=1, pool=pool, bias=False, slope=LEAKY_SLOPE)
