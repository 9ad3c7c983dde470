"""TOMM, and the squared distance of its prototypes from a target."""

from typing import Any

import torch
from torch import Tensor

from toan_kernels.backends.select import Backend
from toan_kernels.inputs import Attention, Distance
from toan_kernels.ops.common import eager
from toan_kernels.ops.common.attention import (
    ATTENTION_FIELDS,
    AttentionCall,
    AttentionOp,
    Softmax,
    empty_statistics,
)
from toan_kernels.ops.common.checks import Layout, expect_operand, expect_shape, floats
from toan_kernels.ops.common.labels import count_ways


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
    """Σ over positions of weights · ‖tomm(query, key, value) − target‖², one tile at a time.

    Args:
        target: laid out as `query`, with the value's channels. Default: `query`.
        weights: […, P, h, w], or […, P, n] for tokens. Default: ones.

    The other arguments are those of `tomm`.

    Returns:
        The distances […, P, C], in float32 for half types.
    """
    if labels is not None and ways is None:
        ways = count_ways(labels)
    tensors = query, target, weights, key, value, key_mask, labels
    options = layout, ways, softmax, scale, dropout_p
    call, run = eager.find(TOMM_DISTANCE, _DistanceCall, tensors, options, backend)
    attention = call.attention(query, key, value, key_mask, labels)
    if target is None and call.query_factor is None:
        target = attention.query
    else:
        target = call.rows(query if target is None else target, call.query_rows, call.channels)
    if weights is not None:
        weights = weights.to(call.sum_type).reshape(call.query_rows)
    return run(Distance(attention, target, weights)).view(call.pairs)


class _DistanceCall(AttentionCall):
    def __init__(
        self, query: Tensor, target: Tensor | None, weights: Tensor | None, *rest: Any
    ) -> None:
        super().__init__(query, *rest)
        axes, queries = self.axes, self.pairs[:-1]
        form = "[…, P, n, c]" if axes.tokens else "[…, P, c, h, w]"
        if target is not None:
            expect_operand("target", target, query)
            image = axes.image_shape(self.channels, axes.positions)
            expect_shape("target", target, form, *queries, *image)
        elif self.width != self.channels:
            raise ValueError(
                f"target defaults to query, which has {self.width} channels where value has "
                f"{self.channels}: pass a target {form}"
            )
        if weights is not None:
            form = "like query without its channels"
            floats("weights", weights, query)
            expect_shape("weights", weights, form, *queries, *axes.positions)
        self.sum_type = torch.promote_types(self.dtype, torch.float32)


def _fake(x: Distance) -> tuple[Tensor, Tensor]:
    out = x.target.new_empty(*x.target.shape[:2], x.attention.ways, dtype=torch.float32)
    return out, empty_statistics(x)


TOMM_DISTANCE = AttentionOp(
    Distance,
    f"{ATTENTION_FIELDS}, Tensor target, Tensor? weights",
    _fake,
    results=2,
    gradients=5,
    join=lambda *values: Distance(Attention(*values[:-2]), *values[-2:]),
)
