"""TOMM, and the squared distance of its prototypes from a target."""

import torch
from torch import Tensor

from toan_kernels.backends import Backend
from toan_kernels.inputs import Distance
from toan_kernels.ops.checks import Layout, expect_shape, floats, operand, widened
from toan_kernels.ops.op import Op
from toan_kernels.ops.tomm import Softmax, attention, empty_statistics


def _empty(x: Distance) -> tuple[Tensor, Tensor]:
    out = x.target.new_empty(*x.target.shape[:2], x.attention.ways, dtype=torch.float32)
    return out, empty_statistics(x.attention)


GRADIENTS = "query", "key", "value", "target", "weights"
OP = Op("tomm_distance", Distance, _empty, results=2, gradients=GRADIENTS)


def tomm_distance(
    query: Tensor,
    key: Tensor,
    value: Tensor | None = None,
    *,
    target: Tensor | None = None,
    weights: Tensor | None = None,
    layout: Layout = "maps",
    labels: Tensor | None = None,
    ways: int | None = None,
    softmax: Softmax = "per_shot",
    scale: float | None = None,
    key_mask: Tensor | None = None,
    dropout_p: float = 0.0,
    backend: Backend = "auto",
) -> Tensor:
    """Σ over positions of weights · ‖tomm(query, key, value) − target‖², with no prototype written.

    Args:
        target: laid out as `query`, with the value's channels. Default: `query`.
        weights: […, P, h, w], or […, P, n] for tokens. Default: ones.

    The other arguments are those of `tomm`.

    Returns:
        The distances […, P, C], in float32 for half types.
    """
    x, axes = attention(
        query, key, value, layout, labels, ways, softmax, scale, backend, key_mask, dropout_p
    )
    (_, queries, _, width), channels = x.query.shape, x.value.shape[-1]
    form = "[…, P, n, c]" if axes.tokens else "[…, P, c, h, w]"
    if target is not None:
        target, item = operand("target", target, x.query), axes.item(channels, axes.positions)
        expect_shape("target", target, form, *axes.lead, queries, *item)
        target = axes.rows(target, queries)
    elif width == channels:
        target = x.query
    else:
        raise ValueError(
            f"target defaults to query, which has {width} channels where value has {channels}: "
            f"pass a target {form}"
        )
    if weights is not None:
        shape = *axes.lead, queries, *axes.positions
        weights = floats("weights", weights, x.query)
        expect_shape("weights", weights, "like query without its channels", *shape)
        weights = widened(weights, x.query).reshape(x.query.shape[:-1])
    return OP(Distance(x, target, weights), backend)[0].view(*axes.lead, queries, x.ways)
