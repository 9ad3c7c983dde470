"""TOMM and GPBP in one pass (Eq. 4)."""

from torch import Tensor

from toan_kernels.backends import Backend
from toan_kernels.inputs import AlignedRelation, Relation, needs_gradient
from toan_kernels.ops import gpbp, tomm
from toan_kernels.ops.checks import expect_shape, operand
from toan_kernels.ops.op import Op

OP = Op("tomm_gpbp", AlignedRelation, lambda x: gpbp.empty_relation(x.bilinear, x.attention.ways))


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
    softmax: tomm.Softmax = "per_shot",
    scale: float | None = None,
    backend: Backend = "auto",
) -> Tensor:
    """`gpbp(tomm(query, key, value), query_features, …)`, in one pass unless it needs gradients.

    `query_features` is […, P, c, h, w]; the other arguments are those of `tomm` and `gpbp`.
    """
    attention, axes = tomm.attention(
        query, key, value, "maps", labels, ways, softmax, scale, backend
    )
    features = operand("query_features", query_features, attention.query)
    shape = *query.shape[:-3], attention.value.shape[-1], *axes.positions
    expect_shape("query_features", features, "[…, P, c, h, w]", *shape)
    weights = u, v, u_bias, v_bias, conv_weight, conv_bias
    bilinear = gpbp.bilinear(features, *weights, conv_padding, backend)
    if needs_gradient(*attention, *bilinear):  # the backward pass reads the prototypes
        prototypes = tomm.OP(attention, backend)[0].unflatten(3, axes.positions)
        return gpbp.as_maps(gpbp.OP(Relation(prototypes, bilinear), backend)[0], query)
    return gpbp.as_maps(OP(AlignedRelation(attention, bilinear), backend)[0], query)
