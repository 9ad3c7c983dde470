"""Pixels to features and tokens, in half precision where that is faster and harmless."""

import math
from collections.abc import Sequence
from contextlib import nullcontext
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from toan.errors import InputError
from toan.models import FewShotModel
from toan.models.timm_backbone import feature_maps
from toan.prediction.encoded import Encoded, directions
from toan.prediction.near_copies import layouts_of
from toan.prediction.votes import tokens_of
from toan.runtime.compute import without_autocast

SMALLEST_MAP = 4  # the side of the smallest feature map whose positions can vote

# Half precision is tried on a few examples. It is used if it moves their features by less than
# this share of the distance between them. For DINOv2 it is about 0.02.
TRIED_IN_HALF = 4
MOST_ROUNDING = 0.1

ALTERED_COPIES = 16  # over which `spread` is a mean


@torch.no_grad()
def encode(
    model: FewShotModel, pixels: Tensor, *, tokens: bool = False, half: bool = False
) -> Encoded:
    """Images [N, 3, H, W] in [0, 1]. `tokens` and `half` are for a pretrained backbone alone."""
    layouts = layouts_of(pixels).to(model.device)
    pixels, kind = pixels.to(model.device), model.device.type
    use_half = half and has_native_bfloat16(model.device)
    with torch.autocast(kind, torch.bfloat16) if use_half else nullcontext():
        encoded = _with_tokens(model, pixels) if tokens else Encoded(model.encode(pixels))
    features = encoded.features.to(model.dtype) if use_half else encoded.features
    return Encoded(finite("features", features), encoded.tokens, layouts)


def has_native_bfloat16(device: torch.device) -> bool:
    """Where bfloat16 is emulated it is slower than float32."""
    if device.type == "cuda":
        with torch.cuda.device(device):
            return torch.cuda.is_bf16_supported(including_emulation=False)
    has = torch.cpu.get_capabilities()
    return device.type == "cpu" and any(has.get(x) for x in ("avx512_bf16", "amx_bf16", "bf16"))


def half_is_harmless(model: FewShotModel, pixels: Tensor) -> bool:
    """Whether bfloat16's rounding is small beside the differences between these images.

    Some backbones lose much to it, and so does any on photos that barely differ.
    """
    if len(pixels) < 2 or not has_native_bfloat16(model.device):
        return False
    exact, rounded = (directions(encode(model, pixels, half=h).features) for h in (False, True))
    rounding = (exact - rounded).norm(dim=1).max()
    return bool(rounding < MOST_ROUNDING * torch.pdist(exact).median())


def spread(model: FewShotModel, images: Sequence[Tensor], half: bool) -> float:
    """The mean cosine distance from these images [3, H, W] to altered copies of them.

    It shows how much the model's features vary within a class, where no second example does.
    """
    originals = torch.stack(list(images))
    sources = torch.arange(ALTERED_COPIES) % len(originals)
    before = directions(encode(model, originals, half=half).features)[sources]
    after = directions(encode(model, altered(originals[sources]), half=half).features)
    return 1 - (before * after).sum(1).mean().item()


def altered(images: Tensor) -> Tensor:
    """What other photos of the same things might look like."""
    return warped(images, zoom=0.65, shift=0.15, degrees=12, light=0.3, mirror=True)


@without_autocast()
def warped(
    images: Tensor, *, zoom: float, shift: float, degrees: float, light: float, mirror: bool
) -> Tensor:
    """Zoom in on images [N, 3, H, W], and move, turn and light each by up to so much.

    `zoom` and `shift` are shares of a side. The random draws are the same on every call.
    """
    generator = torch.Generator().manual_seed(0)
    draws = torch.rand(4, len(images), generator=generator, dtype=torch.float32) * 2 - 1
    turn, right, down, brighter = draws
    angle = math.radians(degrees) * turn
    cos, sin = zoom * angle.cos(), zoom * angle.sin()
    across = -1 if mirror else 1
    right, down = 2 * shift * right, 2 * shift * down  # the grid runs from -1 to 1
    affine = torch.stack([across * cos, -sin, right, across * sin, cos, down], 1)
    grid = F.affine_grid(affine.view(-1, 2, 3), list(images.shape), align_corners=False)
    moved = F.grid_sample(images, grid, "bicubic", "reflection", align_corners=False)
    return (moved * (1 + light * brighter.view(-1, 1, 1, 1))).clamp(0, 1)


def finite(name: str, values: Tensor) -> Tensor:
    if not values.isfinite().all():
        raise InputError(f"the model's weights give NaN or infinite {name}")
    return values


def _with_tokens(model: Any, pixels: Tensor) -> Encoded:
    """timm splits a model in two, so one pass gives both its last map and its pooled feature."""
    encoder, net = model.encoder, model.encoder.backbone.net
    if not (hasattr(net, "forward_features") and hasattr(net, "forward_head")):
        return Encoded(model.encode(pixels))
    images = (pixels.to(model.dtype) - encoder.mean) / encoder.std
    last = net.forward_features(images.contiguous(memory_format=torch.channels_last))
    pooled = net.forward_head(last)[..., None, None]
    if isinstance(last, Tensor) and last.ndim in (3, 4):  # a few families end in a list of maps
        maps = feature_maps(net, last)
        if min(maps.shape[2:]) >= SMALLEST_MAP:
            return Encoded(pooled, tokens_of(maps))
    return Encoded(pooled)
