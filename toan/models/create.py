"""`create_model`: the papers' models as choices of parts, and the options that each takes."""

from typing import Any, NamedTuple, get_args

from torch import nn

from toan.errors import InputError
from toan.models import align, encode, relate, score
from toan.models.pipeline import FewShotModel
from toan.models.timm_backbone import timm_encoder
from toan_kernels import GPBP, TOMM
from toan_kernels.backends import Backend


class Parts(NamedTuple):
    align: str
    relate: str
    score: str


# The names, like the options below, are stored in run folders.
PARTS = {
    "toan": Parts("tomm", "gpbp", "comparator"),
    "protonet": Parts("mean", "distance", "negative"),
    "matchingnet": Parts("mean", "cosine", "attention"),
    "relationnet": Parts("sum", "concatenation", "comparator"),
    "dn4": Parts("mean", "nearest", "neighbours"),
    "pabn": Parts("mean", "outer", "regressor"),
    "lrpabn": Parts("positions", "low rank", "regressor"),
    "protonet+tomm": Parts("tomm", "distance", "negative"),
    "matchingnet+tomm": Parts("tomm", "cosine", "attention"),
    "relationnet+tomm": Parts("tomm", "concatenation", "comparator"),
    "relationnet+gpbp": Parts("sum", "gpbp", "comparator"),
    "cosine": Parts("mean", "cosine", "scale"),
}
MODELS = tuple(PARTS)

COMMON_OPTIONS = {"backbone": "convnet64", "image_size": None, "freeze_backbone": False}
PART_OPTIONS: dict[str, dict[str, Any]] = {
    "tomm": {"embedding": "shared", "key_channels": 64},
    "gpbp": {"bilinear_dim": 1024, "groups": 4, "grouping": "split"},
    "outer": {"alignment_loss": "loss2"},
    "low rank": {"bilinear_dim": 512, "alignment_loss": "loss1"},
}
CHOICES = {
    "embedding": ("shared", "separate", "none"),
    "grouping": ("split", "learned"),
    "alignment_loss": ("none", "loss1", "loss2"),
}
BACKBONES = {
    f"{family}{width}": (family, width)
    for family in ("convnet", "resnet")
    for width in (64, 128, 256, 512)
}
PAPER_IMAGE_SIZE = 84


def create_model(
    name: str = "toan", *, backend: str = "auto", pretrained: bool = True, **options: Any
) -> FewShotModel:
    """Build one of `MODELS`, in training mode. `create_model(**model.config)` builds it again.

    `backend` is that of the ops. With `pretrained=False` a timm backbone downloads nothing.
    docs/models.md lists the options; one given as None keeps its default.
    """
    _check_choice("the model's name", name, MODELS)
    _check_choice("backend", backend, get_args(Backend))
    parts = PARTS[name]
    config = _configure(name, {key: value for key, value in options.items() if value is not None})

    encoder = _make_encoder(config, pretrained)
    config["image_size"] = encoder.image_size
    channels, side, _ = encoder.feature_shape
    smallest = {"comparator": score.Comparator.SMALLEST_SIDE, "neighbours": 2}.get(parts.score, 1)
    if side < smallest:
        raise InputError(
            f"image_size={encoder.image_size} is too small: {name} needs feature maps of at least "
            f"{smallest}x{smallest}, and {config['backbone']} makes {max(side, 0)}x{max(side, 0)}"
        )

    aligner = _make_align(parts.align, config, channels, side)
    relater, relation_channels = _make_relate(parts.relate, config, channels)
    scorer = _make_score(parts.score, relation_channels, side)
    model = FewShotModel(encoder, aligner, relater, scorer, config)

    from_scratch = [aligner, relater, scorer] + [encoder] * (config["backbone"] in BACKBONES)
    for layer in nn.ModuleList(from_scratch).modules():
        if isinstance(layer, nn.Conv2d):
            nn.init.kaiming_normal_(layer.weight, mode="fan_out", nonlinearity="relu")
            if layer.bias is not None:
                nn.init.zeros_(layer.bias)
    set_backend(model, backend)
    return model


def set_backend(model: nn.Module, backend: str) -> None:
    """Make every fused layer of `model` run on `backend`."""
    for layer in model.modules():
        if hasattr(layer, "backend"):
            layer.backend = backend  # type: ignore[assignment]


def _configure(name: str, given: dict[str, Any]) -> dict[str, Any]:
    """The model's options, checked, with defaults filled in."""
    defaults: dict[str, Any] = dict(COMMON_OPTIONS)
    for part in PARTS[name]:
        defaults |= PART_OPTIONS.get(part, {})
    for key, value in given.items():
        if key not in defaults:
            raise InputError(f"{name} has no option {key!r}; it has {', '.join(defaults)}")
        if key in CHOICES:
            _check_choice(key, value, CHOICES[key])
        elif key == "backbone":
            if not (isinstance(value, str) and value.startswith("timm:")):
                _check_choice(key, value, (*BACKBONES, "timm:NAME"))
        elif key == "freeze_backbone":
            if not isinstance(value, bool):
                raise InputError(f"{key} must be True or False, got {value!r}")
        elif type(value) is not int or value < 1:
            raise InputError(f"{key} must be a positive integer, got {value!r}")

    config = {"name": name} | defaults | given
    if config.get("embedding") == "none":
        if "key_channels" in given:
            raise InputError("key_channels is the width of d, which embedding='none' leaves out")
        del config["key_channels"]
    if config["freeze_backbone"] and config["backbone"] in BACKBONES:
        raise InputError(
            f"freeze_backbone needs a pretrained backbone ('timm:NAME'), got {config['backbone']}"
        )
    return config


def _check_choice(name: str, value: object, choices: tuple[str, ...]) -> None:
    if value not in choices:
        raise InputError(f"{name} must be one of {', '.join(choices)}; got {value!r}")


def _make_encoder(config: dict[str, Any], pretrained: bool) -> encode.Encoder:
    pooled = config["name"] == "cosine"
    if config["backbone"] not in BACKBONES:
        return timm_encoder(
            config["backbone"].removeprefix("timm:"),
            config["image_size"],
            pooled=pooled,
            frozen=config["freeze_backbone"],
            pretrained=pretrained,
        )
    family, width = BACKBONES[config["backbone"]]
    convnet = encode.dn4_convnet if config["name"] == "dn4" else encode.convnet
    make = convnet if family == "convnet" else encode.resnet
    encoder = make(width, config["image_size"] or PAPER_IMAGE_SIZE)
    if pooled and encoder.feature_shape[-1] > 0:
        backbone = nn.Sequential(*encoder.backbone.children(), nn.AdaptiveAvgPool2d(1))
        return encode.Encoder(backbone, encoder.image_size, (width, 1, 1))
    return encoder


def _make_align(part: str, config: dict[str, Any], channels: int, side: int) -> nn.Module:
    match part:
        case "tomm":
            shared = config["embedding"] != "separate"
            return TOMM(channels, config.get("key_channels"), shared=shared)
        case "positions":
            return align.PositionMap(side * side)
        case "sum":
            return align.ClassSum()
        case _:
            return align.ClassMean()


def _make_relate(part: str, config: dict[str, Any], channels: int) -> tuple[nn.Module, int]:
    """The part, and the channels of its relation."""
    match part:
        case "gpbp":
            dim, groups = config["bilinear_dim"], config["groups"]
            if channels % groups or dim % groups:
                raise InputError(
                    f"groups={groups} must divide both bilinear_dim={dim} "
                    f"and the {channels} channels of {config['backbone']}"
                )
            make = relate.LearnedGroupGPBP if config["grouping"] == "learned" else GPBP
            return make(channels, dim, groups), dim
        case "concatenation":
            return relate.Concatenation(), 2 * channels
        case "outer":
            return relate.OuterProduct(), channels * channels
        case "low rank":
            return relate.LowRankProduct(channels, config["bilinear_dim"]), config["bilinear_dim"]
        case "nearest":
            return relate.NearestDescriptors(), relate.NEIGHBOURS
        case "distance":
            return relate.SquaredDistance(), 1
        case _:
            return relate.Cosine(), 1


def _make_score(part: str, channels: int, side: int) -> nn.Module:
    match part:
        case "comparator":
            return score.Comparator(channels, side)
        case "regressor":
            return score.Regressor(channels, hidden=64)
        case "attention":
            return score.AttentionVote()
        case "neighbours":
            return score.NeighbourVote()
        case "negative":
            return score.Scale(-1.0)
        case _:
            return score.Scale(score.COSINE_SCALE)
