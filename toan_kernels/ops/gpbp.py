"""GPBP (Eq. 7–11), with or without the conv after it."""

import math
from numbers import Integral

import torch
from torch import Tensor

from toan_kernels.backends import Backend
from toan_kernels.inputs import Bilinear, Relation
from toan_kernels.ops import checks
from toan_kernels.ops.checks import expect_shape, floats, operand, widened
from toan_kernels.ops.layout import channels_last
from toan_kernels.ops.op import Op


def empty_relation(x: Bilinear, ways: int) -> Tensor:
    batch, queries, height, width, _ = x.features.shape
    lost, weight = (0, x.u) if x.conv_weight is None else (2 - 2 * x.padding, x.conv_weight)
    return x.features.new_empty(batch, queries, ways, height - lost, width - lost, weight.shape[0])


OP = Op(
    "gpbp",
    Relation,
    lambda x: empty_relation(x.bilinear, x.prototypes.shape[2]),
    gradients=("prototypes", "features", "u", "v", "u_bias", "v_bias", "conv_weight", "conv_bias"),
)


def gpbp(
    prototypes: Tensor,
    query: Tensor,
    *,
    u: Tensor,
    v: Tensor,
    u_bias: Tensor | None = None,
    v_bias: Tensor | None = None,
    conv_weight: Tensor | None = None,
    conv_bias: Tensor | None = None,
    conv_padding: int = 0,
    backend: Backend = "auto",
) -> Tensor:
    """The relation Z = relu(U·prototypes + u_bias) ⊙ relu(V·query + v_bias) (Eq. 7–11).

    Args:
        prototypes: […, P, C, c, h, w].
        query: […, P, c, h, w].
        u, v: [M, c/N] or [M, c/N, 1, 1], as the weight of a 1×1 conv with N groups.
        u_bias, v_bias: [M].
        conv_weight: [O, M, 3, 3]. The result is then conv2d(Z), and Z is never whole.
        conv_bias: [O].
        conv_padding: 0 or 1.
        backend: "auto", "triton", "cpu", "torch" or "reference".

    Returns:
        Z […, P, C, M, h, w], or its conv with O channels; channels innermost.
    """
    query = checks.queries(query, "c", "h", "w")
    prototypes = operand("prototypes", prototypes, query)
    shape = *query.shape[:-3], "C", *query.shape[-3:]
    expect_shape("prototypes", prototypes, "[…, P, C, c, h, w]", *shape)
    x = bilinear(query, u, v, u_bias, v_bias, conv_weight, conv_bias, conv_padding, backend)
    return as_maps(OP(Relation(_flattened(prototypes, 5, backend), x), backend)[0], query)


def bilinear(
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
    if not isinstance(padding, int | Integral | torch.SymInt) or padding not in (0, 1):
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
    features = _flattened(features, 4, backend)
    return Bilinear(features, u, v, u_bias, v_bias, conv_weight, conv_bias, int(padding))


def as_maps(out: Tensor, query: Tensor) -> Tensor:
    """A back end's result, with the query's leading axes and its order of channels and rows."""
    return out.contiguous().view(*query.shape[:-4], *out.shape[1:]).movedim(-1, -3)


def _flattened(maps: Tensor, axes: int, backend: str) -> Tensor:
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
    return widened(bias, weight)
