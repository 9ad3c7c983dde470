"""Images -> feature maps, the paper's f (Eq. 5): a backbone and its normalisation."""

import math

import torch
from torch import Tensor, nn

from toan.errors import InputError
from toan.models.backbones import Backbones, init_convs
from toan.models.blocks import can_cut
from toan.models.layout import channels_last
from toan.models.modes import evaluating, placement
from toan.models.options import ENCODER_OPTIONS
from toan.models.timm_backbone import load_timm

PAPER_IMAGE_SIZE = 84
CUSTOM = "custom"  # in a configuration, the name of a module that the user passes in

# Pixels that one backbone call takes in eval mode. A fused ConvNet-64 makes 64 bytes of each, so
# on the CPU a call's maps stay in the L3 cache. A GPU needs larger calls to stay busy.
CPU_PIXELS = 2**18
GPU_PIXELS = 2**21


EncoderSource = str | nn.Module


class Encoder(nn.Module):
    """Images [N, 3, H, W] in [0, 1] -> features [N, c, h, w], channels innermost."""

    mean: Tensor
    std: Tensor

    def __init__(
        self,
        name: str,
        backbone: nn.Module,
        image_size: int,
        feature_shape: tuple[int, int, int],
        frozen: bool = False,
    ) -> None:
        super().__init__()
        self.name = name
        self.backbone = backbone.requires_grad_(False) if frozen else backbone
        self.image_size = image_size
        self.feature_shape = feature_shape
        self.frozen = frozen
        self.normalise_by(mean=(0.5, 0.5, 0.5), std=(0.5, 0.5, 0.5))
        self.train()

    def normalise_by(self, mean: tuple[float, ...], std: tuple[float, ...]) -> None:
        self.register_buffer("mean", torch.tensor(mean).view(3, 1, 1))
        self.register_buffer("std", torch.tensor(std).view(3, 1, 1))

    def train(self, mode: bool = True) -> "Encoder":
        """As `nn.Module.train`, but a frozen backbone keeps its running statistics too."""
        return super().train(mode and not self.frozen)

    def forward(self, images: Tensor) -> Tensor:
        if torch.compiler.is_compiling():
            return self._features(images)
        pixels = self._cpu_pixels() if images.is_cpu else GPU_PIXELS
        calls = math.ceil(len(images) / max(1, pixels // self.image_size**2))
        if calls == 1 or not can_cut(self.backbone):
            return self._features(images)
        return torch.cat([self._features(part) for part in images.tensor_split(calls)])

    def _cpu_pixels(self) -> int:
        """A narrow backbone has few weights to prepare at each call, so unless there are many
        threads to feed, smaller calls are as fast and take less memory."""
        narrow = self.feature_shape[0] <= 64
        return CPU_PIXELS // 2 if narrow and torch.get_num_threads() <= 4 else CPU_PIXELS

    def _features(self, images: Tensor) -> Tensor:
        x = torch.addcmul(-self.mean / self.std, images.to(self.std.dtype), 1 / self.std)
        # A user's module may call `view`. On MPS, batch norm's backward pass is wrong for
        # channels-last maps before PyTorch 2.14.
        plain_layout = self.name == CUSTOM or x.is_mps
        return channels_last(self.backbone(x.contiguous() if plain_layout else channels_last(x)))


def saves_launches(encoder: nn.Module, support: Tensor, query: Tensor) -> bool:
    """Whether to encode both as one batch: on a GPU, a call's launches cost more than the copy."""
    if query.is_cpu or torch.compiler.is_compiling():
        return False
    fits = (len(support) + len(query)) * query.shape[-2:].numel() <= GPU_PIXELS
    return fits and type(encoder) is Encoder and can_cut(encoder)


def make_encoder(
    backbone: EncoderSource,
    image_size: int | None,
    frozen: bool,
    pretrained: bool,
    pooled: bool,
    backbones: Backbones,
) -> Encoder:
    """The arguments are those of `FewShotModel`."""
    frozen = ENCODER_OPTIONS["freeze_backbone"].check("freeze_backbone", frozen)
    if image_size is not None:
        image_size = ENCODER_OPTIONS["image_size"].check("image_size", image_size)

    if isinstance(backbone, nn.Module):
        return _custom_encoder(backbone, image_size or PAPER_IMAGE_SIZE, pooled, frozen)
    if isinstance(backbone, str) and backbone.startswith("timm:"):
        net = load_timm(backbone.removeprefix("timm:"), image_size, pooled, frozen, pretrained)
        encoder = Encoder(backbone, net.backbone, net.image_size, net.feature_shape, frozen)
        encoder.normalise_by(net.mean, net.std)
        return encoder
    if not (isinstance(backbone, str) and backbone in backbones):
        choices = ", ".join([*backbones, "timm:NAME"])
        raise InputError(f"backbone must be one of {choices}; got {backbone!r}")
    if frozen:
        raise InputError(
            f"freeze_backbone needs a pretrained backbone ('timm:NAME' or a module), got {backbone}"
        )

    image_size = image_size or PAPER_IMAGE_SIZE
    layers, channels, side = backbones[backbone](image_size)
    if side == 0:
        raise InputError(f"image_size={image_size} is too small: {backbone} leaves no position")
    if pooled:
        layers, side = layers.append(nn.AdaptiveAvgPool2d(1)), 1
    return Encoder(backbone, init_convs(layers), image_size, (channels, side, side))


def _custom_encoder(module: nn.Module, image_size: int, pooled: bool, frozen: bool) -> Encoder:
    """The module gets contiguous images in [0, 1], and returns maps [N, c, h, h] or rows [N, c]."""
    device, dtype = placement(module)
    probe = torch.zeros(2, 3, image_size, image_size, device=device, dtype=dtype)
    try:
        with evaluating(module):
            maps = module(probe)
    except (RuntimeError, ValueError, TypeError, AssertionError) as error:
        raise InputError(f"the backbone fails on images {list(probe.shape)}: {error}") from error
    match got := list(maps.shape) if isinstance(maps, Tensor) else type(maps).__name__:
        case [2, channels]:
            module, side = nn.Sequential(module, nn.Unflatten(1, (channels, 1, 1))), 1
        case [2, channels, side, width] if side == width:
            if pooled:
                module, side = nn.Sequential(module, nn.AdaptiveAvgPool2d(1)), 1
        case _:
            raise InputError(
                "the backbone must return square maps [N, c, h, h] or rows [N, c]; "
                f"for images {list(probe.shape)} it gave {got}"
            )
    encoder = Encoder(CUSTOM, module, image_size, (channels, side, side), frozen)
    encoder.normalise_by(mean=(0.0, 0.0, 0.0), std=(1.0, 1.0, 1.0))
    return encoder.to(device, dtype)
