"""TOMM and GPBP in one pass (Eq. 4)."""

from numbers import Real
from typing import Any

import torch
from torch import Tensor

from toan_kernels.backends import reference
from toan_kernels.backends.select import Backend
from toan_kernels.inputs import AlignedRelation, Attention, Bilinear, Relation, needs_gradient
from toan_kernels.ops.common import eager
from toan_kernels.ops.common.attention import ATTENTION_FIELDS, AttentionCall, Softmax
from toan_kernels.ops.common.bilinear import BILINEAR_FIELDS, BilinearCall, empty_relation
from toan_kernels.ops.common.checks import expect_operand, expect_shape
from toan_kernels.ops.common.labels import count_ways
from toan_kernels.ops.common.traced import CustomOp
from toan_kernels.ops.gpbp import GPBP
from toan_kernels.ops.tomm import TOMM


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
    conv_pool: bool = False,
    conv_slope: float = 1.0,
    labels: Tensor | None = None,
    ways: int | None = None,
    softmax: Softmax = "per_shot",
    scale: float | None = None,
    backend: Backend = "auto",
) -> Tensor:
    """`gpbp(tomm(query, key, value), query_features, …)`, in one pass unless it needs gradients.

    `query_features` is […, P, c, h, w]. With `conv_pool`, the conv's output goes through a 2×2
    max-pool, which drops an odd last row or column. A LeakyReLU with `conv_slope` comes last: 0 is
    a ReLU, and 1 is none. The other arguments are those of `tomm` and `gpbp`.
    """
    if labels is not None and ways is None:
        ways = count_ways(labels)
    related = query_features, u, v, u_bias, v_bias, conv_weight, conv_bias
    tensors, pool = (query, key, value, labels, *related), bool(conv_pool)
    options = ways, softmax, scale, conv_padding, pool, conv_slope
    checked, run = eager.find(TOMM_GPBP, _check, tensors, options, backend)
    aligns, relates = checked
    attention = aligns.attention(query, key, value, None, labels)
    bilinear = relates.bilinear(*related)
    if not needs_gradient(*tensors):
        return relates.restore(run(AlignedRelation(attention, bilinear, pool, float(conv_slope))))
    # The backward pass reads the prototypes.
    prototypes = eager.run(TOMM, attention, backend).unflatten(3, aligns.axes.positions)
    out = eager.run(GPBP, Relation(prototypes, bilinear), backend)
    return relates.restore(reference.pool_and_activate(out, pool, conv_slope))


def _check(
    query: Tensor, key: Tensor, value: Tensor | None, labels: Tensor | None, *rest: Any
) -> tuple[AttentionCall, BilinearCall]:
    features, u, v, u_bias, v_bias, conv_weight, conv_bias, *options = rest
    ways, softmax, scale, padding, pool, slope = options
    aligns = AttentionCall(query, key, value, None, labels, "maps", ways, softmax, scale, 0.0)
    expect_operand("query_features", features, query)
    shape = *query.shape[:-3], aligns.channels, *aligns.axes.positions
    expect_shape("query_features", features, "[…, P, c, h, w]", *shape)
    relates = BilinearCall(features, u, v, u_bias, v_bias, conv_weight, conv_bias, padding)
    height, width = features.shape[-2:]
    if pool and conv_weight is None:
        raise ValueError("conv_pool needs a conv_weight")
    if not isinstance(slope, float | Real | torch.SymFloat):
        raise TypeError(f"conv_slope must be a float, got {type(slope).__name__}")
    if slope != 1 and conv_weight is None:
        raise ValueError("conv_slope needs a conv_weight")
    if pool and (height + 2 * padding < 4 or width + 2 * padding < 4):
        raise ValueError(f"the conv of a {height}×{width} map is smaller than conv_pool's 2×2")
    return aligns, relates


def _fake(x: AlignedRelation) -> Tensor:
    out = empty_relation(x.bilinear, x.attention.ways)
    *pairs, height, width, channels = out.shape
    return out.new_empty(*pairs, height // 2, width // 2, channels) if x.pool else out


def _join(*values: Any) -> AlignedRelation:
    split = len(Attention._fields)
    return AlignedRelation(Attention(*values[:split]), Bilinear(*values[split:-2]), *values[-2:])


TOMM_GPBP = CustomOp(
    AlignedRelation,
    f"{ATTENTION_FIELDS}, {BILINEAR_FIELDS}, bool pool, float slope",
    _fake,
    join=_join,
)
