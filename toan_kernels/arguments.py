"""Checks on the public functions' arguments, and their casts under autocast."""

import math
from typing import NamedTuple

import torch
from torch import Tensor


class Attention(NamedTuple):
    """TOMM's checked arguments. key and value are […, C, K, ·, h′, w′] unless there are labels."""

    query: Tensor
    key: Tensor
    value: Tensor
    labels: Tensor | None
    ways: int
    joint: bool
    scale: float


class Bilinear(NamedTuple):
    """GPBP's checked weights, with u and v as [M, c/N]."""

    u: Tensor
    v: Tensor
    u_bias: Tensor | None
    v_bias: Tensor | None
    conv_weight: Tensor | None
    conv_bias: Tensor | None
    padding: int


def autocast(tensor: Tensor) -> Tensor:
    """The tensor as autocast would hand it to a matrix product."""
    device = tensor.device.type
    if device != "meta" and torch.is_autocast_enabled(device):
        return (
            tensor if tensor.dtype == torch.float64 else tensor.to(torch.get_autocast_dtype(device))
        )
    return tensor


def operand(name: str, tensor: Tensor, like: Tensor | None = None, bias: bool = False) -> Tensor:
    """A floating-point tensor, cast for autocast. It must match `like` in device and type, but a
    bias may have any precision: the kernels add it in float32."""
    if not isinstance(tensor, Tensor):
        raise TypeError(f"{name} must be a torch.Tensor, got {type(tensor).__name__}")
    if not tensor.is_floating_point():
        raise TypeError(f"{name} must have a floating-point dtype, got {tensor.dtype}")
    if like is not None and tensor.device != like.device:
        raise ValueError(f"{name} is on device {tensor.device}, but query is on {like.device}")
    if bias:
        return tensor
    tensor = autocast(tensor)
    if like is not None and tensor.dtype != like.dtype:
        raise TypeError(f"{name} has dtype {tensor.dtype}, but query has {like.dtype}")
    return tensor


def expect_shape(name: str, tensor: Tensor, layout: str, *sizes: int | str) -> None:
    """Raises unless the shape is `sizes`, where a string names an axis of any size."""
    if tensor.dim() != len(sizes) or any(
        not isinstance(want, str) and want != got
        for want, got in zip(sizes, tensor.shape, strict=True)
    ):
        wanted = ", ".join(map(str, sizes))
        raise ValueError(
            f"{name} must have shape {layout}, here [{wanted}], got {list(tensor.shape)}"
        )


def _expect_maps(name: str, tensor: Tensor) -> None:
    if 0 in tensor.shape[-3:]:
        raise ValueError(f"{name} needs a channel and a position, got shape {list(tensor.shape)}")


def queries(query: Tensor, channels: str) -> Tensor:
    """The query maps […, P, ·, h, w], which set the device, type and leading axes of a call."""
    query = operand("query", query)
    if query.dim() < 4:
        raise ValueError(f"query must have shape […, P, {channels}, h, w], got {list(query.shape)}")
    _expect_maps("query", query)
    return query


def _labelled_ways(labels: Tensor, ways: int | None, supports: int) -> int:
    if not isinstance(labels, Tensor):
        raise TypeError(f"labels must be a torch.Tensor, got {type(labels).__name__}")
    if labels.is_floating_point() or labels.is_complex() or labels.dtype == torch.bool:
        raise TypeError(f"labels must have an integer dtype, got {labels.dtype}")
    expect_shape("labels", labels, "[S]", supports)
    if ways is None:
        ways = max(int(labels.max()) + 1, 1)
    if not isinstance(ways, int | torch.SymInt) or ways < 1:
        raise ValueError(f"ways must be a positive integer, got {ways!r}")
    if ways > supports:
        raise ValueError(
            f"labels and ways imply {ways} classes for {supports} supports, so a class has no "
            "shots: labels must be 0..C−1, each at least once"
        )
    return ways


def attention(
    query: Tensor,
    key: Tensor,
    value: Tensor | None,
    labels: Tensor | None,
    ways: int | None,
    softmax: str,
    scale: float | None,
) -> Attention:
    query = queries(query, "d")
    key = operand("key", key, query)
    value = key if value is None else operand("value", value, query)
    axes = ("C", "K") if labels is None else ("S",)
    layout = ", ".join(axes)
    lead, width = query.shape[:-4], query.shape[-3]
    expect_shape("key", key, f"[…, {layout}, d, h′, w′]", *lead, *axes, width, "h′", "w′")
    expect_shape("value", value, f"[…, {layout}, c, h′, w′]", *key.shape[:-3], "c", *key.shape[-2:])
    _expect_maps("key", key)
    _expect_maps("value", value)
    if 0 in key.shape[len(lead) : -3]:
        raise ValueError(f"key needs a class, and a shot in each, got shape {list(key.shape)}")
    if labels is not None:
        ways = _labelled_ways(labels, ways, key.shape[-4])
        labels = labels.to(query.device, torch.int64)
    elif ways is not None and ways != key.shape[-5]:
        raise ValueError(f"ways is {ways}, but key has {key.shape[-5]} classes")
    else:
        ways = key.shape[-5]
    if softmax not in ("per_shot", "joint"):
        raise ValueError(f"softmax must be 'per_shot' or 'joint', got {softmax!r}")
    if scale is None:
        scale = 1 / math.sqrt(width)
    elif not isinstance(scale, int | float | torch.SymFloat):
        raise TypeError(
            f"scale must be a float, got {type(scale).__name__}; to learn it, multiply query by it"
        )
    return Attention(query, key, value, labels, ways, softmax == "joint", float(scale))


def _projection(name: str, weight: Tensor, features: Tensor) -> Tensor:
    weight = operand(name, weight, features)
    if weight.dim() < 2 or weight.shape[2:] not in ((), (1, 1)) or weight.numel() == 0:
        raise ValueError(
            f"{name} must have shape [M, c/N] or [M, c/N, 1, 1], got {list(weight.shape)}"
        )
    channels, (outputs, inputs) = features.shape[-3], weight.shape[:2]
    if channels % inputs:
        raise ValueError(
            f"{name} reads {inputs} channels a group, which doesn't divide the maps' {channels}"
        )
    if outputs % (channels // inputs):
        raise ValueError(
            f"{name} has {outputs} rows, which {channels // inputs} groups can't share equally"
        )
    return weight.flatten(1)


def _bias(name: str, bias: Tensor | None, layout: str, weight: Tensor) -> Tensor | None:
    if bias is not None:
        expect_shape(name, operand(name, bias, weight, bias=True), layout, weight.shape[0])
    return bias


def bilinear(
    features: Tensor,
    u: Tensor,
    v: Tensor,
    u_bias: Tensor | None,
    v_bias: Tensor | None,
    conv_weight: Tensor | None,
    conv_bias: Tensor | None,
    padding: int,
) -> Bilinear:
    u, v = _projection("u", u, features), _projection("v", v, features)
    expect_shape("v", v, "[M, c/N] like u", *u.shape)
    if not isinstance(padding, int | torch.SymInt) or padding not in (0, 1):
        raise ValueError(f"conv_padding must be 0 or 1, got {padding!r}")
    if conv_weight is None:
        if conv_bias is not None or padding:
            raise ValueError("conv_bias and conv_padding need a conv_weight")
    else:
        conv_weight = operand("conv_weight", conv_weight, features)
        expect_shape("conv_weight", conv_weight, "[O, M, 3, 3]", "O", u.shape[0], 3, 3)
        if conv_weight.shape[0] == 0:
            raise ValueError("conv_weight needs an output channel, got none")
        conv_bias = _bias("conv_bias", conv_bias, "[O]", conv_weight)
        height, width = features.shape[-2:]
        if min(height, width) + 2 * padding < 3:
            raise ValueError(
                f"a {height}×{width} map is smaller than the 3×3 conv: pass conv_padding=1"
            )
    u_bias, v_bias = _bias("u_bias", u_bias, "[M]", u), _bias("v_bias", v_bias, "[M]", v)
    return Bilinear(u, v, u_bias, v_bias, conv_weight, conv_bias, padding)
