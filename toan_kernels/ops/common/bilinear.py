"""What `gpbp` and `tomm_gpbp` share: the checks of the weights, and the shape of the result."""

import math

import torch
from torch import Tensor

from toan_kernels.inputs import Bilinear
from toan_kernels.ops.common.checks import expect_shape, floats, in_type_of_sums, is_size, operand
from toan_kernels.ops.common.layout import channels_last


def check_bilinear(
    features: Tensor,
    u: Tensor,
    v: Tensor,
    u_bias: Tensor | None,
    v_bias: Tensor | None,
    conv_weight: Tensor | None,
    conv_bias: Tensor | None,
    padding: int,
    backend: str,
) -> Bilinear:
    """Checks `gpbp`'s weights against the query's features, and lays them out for the back ends."""
    u, v = _projection("u", u, features), _projection("v", v, features)
    expect_shape("v", v, "[M, c/N] like u", *u.shape)
    if not is_size(padding) or padding not in (0, 1):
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
    features = flatten_maps(features, 4, backend)
    return Bilinear(features, u, v, u_bias, v_bias, conv_weight, conv_bias, int(padding))


def empty_relation(x: Bilinear, ways: int) -> Tensor:
    """Z [B, P, C, h, w, M], or its conv."""
    batch, queries, height, width, _ = x.features.shape
    if x.conv_weight is None:
        return x.features.new_empty(batch, queries, ways, height, width, x.u.shape[0])
    height, width = height + 2 * x.padding - 2, width + 2 * x.padding - 2
    return x.features.new_empty(batch, queries, ways, height, width, x.conv_weight.shape[0])


def as_maps(out: Tensor, query: Tensor) -> Tensor:
    """A back end's result, with the query's leading axes and its order of channels and rows."""
    return out.contiguous().view(*query.shape[:-4], *out.shape[1:]).movedim(-1, -3)


def flatten_maps(maps: Tensor, axes: int, backend: str) -> Tensor:
    """Moves the channels last, and flattens all but the last `axes` axes into one."""
    maps = channels_last(maps, backend)
    return maps.view(math.prod(maps.shape[:-axes]), *maps.shape[-axes:])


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


def _bias(name: str, bias: Tensor | None, layout: str, weight: Tensor) -> Tensor:
    """A bias may have any precision: the kernels add it in float32."""
    if bias is None:
        dtype = torch.promote_types(weight.dtype, torch.float32)
        return weight.new_zeros(weight.shape[0], dtype=dtype)
    expect_shape(name, floats(name, bias, weight), layout, weight.shape[0])
    return in_type_of_sums(bias, weight)
