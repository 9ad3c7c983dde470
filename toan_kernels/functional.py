"""The public functions: check the arguments, choose a back end, and lay the tensors out for it.

P queries, C classes, K shots, S supports, M bilinear channels, N groups. `…` is any number of
leading axes, equal on all arguments.
"""

import math
from typing import Literal

import torch
from torch import Tensor

from toan_kernels import arguments, ops, reference
from toan_kernels.arguments import Attention, Bilinear
from toan_kernels.backends import Backend, choose

Softmax = Literal["per_shot", "joint"]


def tomm(
    query: Tensor,
    key: Tensor,
    value: Tensor | None = None,
    *,
    labels: Tensor | None = None,
    ways: int | None = None,
    softmax: Softmax = "per_shot",
    scale: float | None = None,
    backend: Backend = "auto",
) -> Tensor:
    """Aligns every support to every query, and averages each class's shots (Eq. 6).

    Args:
        query: […, P, d, h, w].
        key: […, C, K, d, h′, w′], or […, S, d, h′, w′] with `labels`.
        value: like `key`, with c channels. Default: `key`.
        labels: [S], each support's class in 0..C−1, in any order. Shots may be uneven.
        ways: C. Without it, `labels` must be read on the host, which can't be compiled.
        softmax: "per_shot" over each support's positions, or "joint" over all of a class's.
        scale: multiplies the logits. Default: 1/√d.
        backend: "auto", "triton", "cpu" or "reference".

    Returns:
        The prototypes […, P, C, c, h, w], channels innermost.
    """
    attention = arguments.attention(query, key, value, labels, ways, softmax, scale)
    name = _backend(backend, attention.query)
    if name == "reference":
        return _channels_innermost(_reference_tomm(attention))
    out, _ = ops.tomm(*_kernel_maps(attention), attention.joint, attention.scale, name)
    return _from_kernel(out, query)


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
        conv_weight: [O, M, 3, 3]. The result is then conv2d(Z), and Z is never written.
        conv_bias: [O].
        conv_padding: 0 or 1.
        backend: "auto", "triton", "cpu" or "reference".

    Returns:
        Z […, P, C, M, h, w], or its conv with O channels; channels innermost.
    """
    query = arguments.queries(query, "c")
    prototypes = arguments.operand("prototypes", prototypes, query)
    arguments.expect_shape(
        "prototypes", prototypes, "[…, P, C, c, h, w]", *query.shape[:-3], "C", *query.shape[-3:]
    )
    weights = arguments.bilinear(query, u, v, u_bias, v_bias, conv_weight, conv_bias, conv_padding)
    name = _backend(backend, prototypes)
    if name == "reference":
        return _channels_innermost(reference.gpbp(prototypes, query, *weights))
    maps = _to_kernel(prototypes, 5), _to_kernel(query, 4)
    return _from_kernel(ops.gpbp(*maps, *_kernel_weights(weights), weights.padding, name), query)


def tomm_gpbp(
    query: Tensor,
    key: Tensor,
    value: Tensor | None = None,
    *,
    query_features: Tensor,
    u: Tensor,
    v: Tensor,
    u_bias: Tensor | None = None,
    v_bias: Tensor | None = None,
    conv_weight: Tensor | None = None,
    conv_bias: Tensor | None = None,
    conv_padding: int = 0,
    labels: Tensor | None = None,
    ways: int | None = None,
    softmax: Softmax = "per_shot",
    scale: float | None = None,
    backend: Backend = "auto",
) -> Tensor:
    """`gpbp(tomm(query, key, value), query_features, …)` in one pass (Eq. 4).

    `query_features` is […, P, c, h, w]; the other arguments are those of `tomm` and `gpbp`.
    """
    attention = arguments.attention(query, key, value, labels, ways, softmax, scale)
    features = arguments.operand("query_features", query_features, attention.query)
    shape = *query.shape[:-3], attention.value.shape[-3], *query.shape[-2:]
    arguments.expect_shape("query_features", features, "[…, P, c, h, w]", *shape)
    weights = arguments.bilinear(
        features, u, v, u_bias, v_bias, conv_weight, conv_bias, conv_padding
    )
    name = _backend(backend, features)
    if name == "reference":
        return _channels_innermost(reference.gpbp(_reference_tomm(attention), features, *weights))
    tensors = *_kernel_maps(attention), _to_kernel(features, 4), *_kernel_weights(weights)
    out = ops.tomm_gpbp(*tensors, attention.joint, attention.scale, weights.padding, name)
    return _from_kernel(out, query)


def _backend(backend: str, maps: Tensor) -> str:
    name = choose(backend, maps.device, maps.dtype)
    # An empty batch has nothing to compute; the reference gives its shape and its zero gradients.
    return name if maps.numel() else "reference"


def _sort_by_class(labels: Tensor, ways: int) -> tuple[Tensor, Tensor]:
    """The order that sorts the supports by class, and each class's offset in it."""
    sorted_labels, order = labels.sort(stable=True)
    return order, ops.class_offsets(sorted_labels, ways)


def _reference_tomm(attention: Attention) -> Tensor:
    query, key, value, labels, ways, joint, scale = attention
    if labels is None:
        return reference.tomm(query, key, value, joint, scale)
    order, offsets = _sort_by_class(labels, ways)
    prototypes = [
        reference.tomm(
            query, key[..., shots[None], :, :, :], value[..., shots[None], :, :, :], joint, scale
        )
        for shots in order.split(offsets.diff().tolist())
    ]
    return torch.cat(prototypes, -4)


def _channels_innermost(maps: Tensor) -> Tensor:
    return maps.movedim(-3, -1).contiguous().movedim(-1, -3)


def _to_kernel(maps: Tensor, axes: int) -> Tensor:
    """Moves the channels last, and flattens all but the last `axes` axes into one."""
    maps = maps.movedim(-3, -1).contiguous()
    return maps.view(math.prod(maps.shape[:-axes]), *maps.shape[-axes:])


def _from_kernel(out: Tensor, query: Tensor) -> Tensor:
    return out.view(*query.shape[:-4], *out.shape[1:]).movedim(-1, -3)


def _kernel_maps(attention: Attention) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    query, key, value, labels, ways = attention[:5]
    if labels is None:
        offsets = torch.arange(ways + 1, dtype=torch.int32, device=key.device) * key.shape[-4]
        key, value = (_to_kernel(maps, 5).flatten(1, 2) for maps in (key, value))
    else:
        order, offsets = _sort_by_class(labels, ways)
        key, value = (_to_kernel(maps, 4).index_select(1, order) for maps in (key, value))
    return _to_kernel(query, 4), key.flatten(2, 3), value.flatten(2, 3), offsets


def _kernel_weights(weights: Bilinear) -> tuple[Tensor | None, ...]:
    def float_bias(bias: Tensor | None, weight: Tensor) -> Tensor:
        return (
            weight.new_zeros(weight.shape[0], dtype=torch.float32) if bias is None else bias.float()
        )

    u, v, u_bias, v_bias, conv_weight, conv_bias, _ = weights
    if conv_weight is not None:
        conv_bias = float_bias(conv_bias, conv_weight)
    return u, v, float_bias(u_bias, u), float_bias(v_bias, v), conv_weight, conv_bias
