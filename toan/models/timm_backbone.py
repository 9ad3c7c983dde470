"""Backbones from timm, convolutional or ViT."""

import math
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from toan.errors import InputError

# As `pretrained`: the weights will come from a run or a classifier. Earlier releases took a class
# token for a map, and what they stored must open.
STORED: Any = None
_ONLY_POOLED = "so it suits only what pools its features: `toan predict` and the model 'cosine'"


class TimmBackbone(nn.Module):
    """A timm model's last feature map [N, c, h, w], or its own pooled features [N, c, 1, 1]."""

    def __init__(self, net: nn.Module, pooled: bool) -> None:
        super().__init__()
        self.net: Any = net
        self.pooled = pooled

    def forward(self, x: Tensor) -> Tensor:
        if self.pooled:
            return self.net(x)[..., None, None]
        return feature_maps(self.net, self.net.forward_features(x))


def feature_maps(net: nn.Module, features: Any) -> Tensor:
    """What `net.forward_features` returned, as maps [N, c, h, w]."""
    if not isinstance(features, Tensor):
        raise InputError(f"it ends in several feature maps, not one, {_ONLY_POOLED}")
    if features.ndim == 3:  # tokens [N, prefix + hw, c]; class and register tokens have no place
        # CoaT and VOLO have a class token, but don't count it.
        side = math.isqrt(features.shape[1] - getattr(net, "num_prefix_tokens", 0))
        return features[:, -side * side :].unflatten(1, (side, side)).movedim(-1, 1)
    return features.movedim(-1, 1) if getattr(net, "output_fmt", None) == "NHWC" else features


class Timm(NamedTuple):
    """A backbone, with what it takes and gives."""

    backbone: TimmBackbone
    image_size: int
    feature_shape: tuple[int, int, int]
    mean: tuple[float, ...]
    std: tuple[float, ...]


def load_timm(
    name: str, image_size: int | None, pooled: bool, frozen: bool, pretrained: bool
) -> Timm:
    """What `backbone="timm:NAME"` stands for. `image_size` defaults to the backbone's own."""
    try:
        import timm
    except ImportError as error:
        raise InputError(
            f"backbone 'timm:{name}' needs timm: pip install timm ({error})"
        ) from error

    # Only models in timm's own registry can be rebuilt offline. The Hub lists them as timm/NAME.
    name = name.removeprefix("timm/")
    try:
        published = timm.models.get_pretrained_cfg(name) if timm.is_model(name) else None
    except RuntimeError as error:
        raise InputError(f"backbone 'timm:{name}': {error} See timm.list_pretrained().") from error
    if published is None:
        raise InputError(
            f"backbone 'timm:{name}' is not in timm {timm.__version__}; "
            "use a name from timm.list_pretrained(), such as 'timm:resnet18.a1_in1k'"
        )

    image_size = image_size or published.input_size[-1]
    sized = {"img_size": image_size} if published.fixed_input_size else {}
    try:
        net = timm.create_model(name, pretrained=bool(pretrained), num_classes=0, **sized)
        backbone = TimmBackbone(net, pooled).eval()
        probe = torch.zeros(1, 3, image_size, image_size)
        with torch.no_grad():
            _, c, h, w = backbone(probe).shape
            no_map = not pooled and h == 1 and net.forward_features(probe).ndim == 3
        if no_map and pretrained is not STORED:
            raise InputError(f"it ends in a single token, not a feature map, {_ONLY_POOLED}")
        if not pooled and not frozen:
            _freeze_head(net, probe)
    except Exception as error:  # timm's families refuse a size in ways of their own
        raise InputError(
            f"backbone 'timm:{name}' could not be loaded for image_size={image_size}: {error}"
        ) from error
    return Timm(backbone, image_size, (c, h, w), published.mean, published.std)


def _freeze_head(net: Any, probe: Tensor) -> None:
    """Layers after the last map never get a gradient, and distributed training would wait."""
    with torch.no_grad():
        features = net.forward_features(probe)
    pooled = net.forward_head(features)
    if pooled.requires_grad:
        pooled.sum().backward()
    for parameter in net.parameters():
        if parameter.grad is not None:
            parameter.requires_grad_(False).grad = None
