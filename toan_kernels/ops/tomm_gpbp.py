"""TOMM and GPBP in one pass (Eq. 4)."""

from typing import Any

import torch
from torch import Tensor

import toan_kernels.backends.torch as torch_backend
from toan_kernels.backends import reference
from toan_kernels.backends.select import Backend, package
from toan_kernels.inputs import (
    AlignedRelation,
    Attention,
    Bilinear,
    Relation,
    contiguous,
    needs_gradient,
)
from toan_kernels.ops import gpbp, tomm
from toan_kernels.ops.common import attention, choice, derivatives
from toan_kernels.ops.common.attention import Softmax
from toan_kernels.ops.common.bilinear import as_maps, check_bilinear, empty_relation
from toan_kernels.ops.common.checks import expect_shape, operand
from toan_kernels.ops.common.eager import call
from toan_kernels.ops.common.episode import lay_out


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
    labels: Tensor | None = None,
    ways: int | None = None,
    softmax: Softmax = "per_shot",
    scale: float | None = None,
    backend: Backend = "auto",
) -> Tensor:
    """`gpbp(tomm(query, key, value), query_features, …)`, in one pass unless it needs gradients.

    `query_features` is […, P, c, h, w]. With `conv_pool`, the conv's output goes through a 2×2
    max-pool, which drops an odd last row or column. The other arguments are those of `tomm` and
    `gpbp`.
    """
    episode, axes = lay_out(query, key, value, None, "maps", labels, ways, backend)
    a = attention.with_options(episode, softmax, scale, 0.0, backend)
    features = operand("query_features", query_features, a.query)
    shape = *query.shape[:-3], a.value.shape[-1], *axes.positions
    expect_shape("query_features", features, "[…, P, c, h, w]", *shape)
    b = check_bilinear(
        features, u, v, u_bias, v_bias, conv_weight, conv_bias, conv_padding, backend
    )
    if conv_pool:
        _check_pool(b)
    if needs_gradient(*a, *b):  # the backward pass reads the prototypes
        prototypes = tomm.run(a, backend).unflatten(3, axes.positions)
        out = gpbp.run(Relation(prototypes, b), backend)
        return as_maps(reference.max_pool(out) if conv_pool else out, query)
    return as_maps(run(AlignedRelation(a, b, bool(conv_pool)), backend), query)


def _check_pool(x: Bilinear) -> None:
    if x.conv_weight is None:
        raise ValueError("conv_pool needs a conv_weight")
    height, width = x.features.shape[2:4]
    if height + 2 * x.padding < 4 or width + 2 * x.padding < 4:
        raise ValueError(f"the conv of a {height}×{width} map is smaller than conv_pool's 2×2")


def run(x: AlignedRelation, backend: str) -> Tensor:
    a, b, pool = x
    backend = choice.backend_for("tomm_gpbp", AlignedRelation(a, b), backend, False)
    if backend == "reference":
        return reference.tomm_gpbp(x)
    if backend == "torch":
        return torch_backend.tomm_gpbp(x)
    attention_args = a.query, a.key, a.value, a.offsets, a.shots, a.joint, a.scale
    return call(tomm_gpbp_forward, *attention_args, *b, pool, backend)


def _record(*args: Any) -> AlignedRelation:
    """From the op's arguments. The attention has no mask and no dropout."""
    query, key, value, offsets, shots, joint, scale, *bilinear_fields, pool, _ = args
    a = Attention(query, key, value, offsets, None, None, shots, joint, scale, dropout_p=0.0)
    return AlignedRelation(a, Bilinear(*bilinear_fields), pool)


@torch.library.custom_op("toan::tomm_gpbp", mutates_args=())
def tomm_gpbp_forward(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    offsets: Tensor,
    shots: int,
    joint: bool,
    scale: float,
    features: Tensor,
    u: Tensor,
    v: Tensor,
    u_bias: Tensor,
    v_bias: Tensor,
    conv_weight: Tensor | None,
    conv_bias: Tensor | None,
    padding: int,
    pool: bool,
    backend: str,
) -> Tensor:
    episode = contiguous(query, key, value, offsets)
    bilinear = contiguous(features, u, v, u_bias, v_bias, conv_weight, conv_bias)
    x = _record(*episode, shots, joint, scale, *bilinear, padding, pool, backend)
    unpooled = AlignedRelation(x.attention, x.bilinear)
    backend = choice.settle("tomm_gpbp", unpooled, backend, False)
    if backend == "torch":
        return torch_backend.tomm_gpbp(x).contiguous()
    if backend == "triton" and pool:  # only the cpu back end's kernel pools
        return reference.max_pool(package(backend).tomm_gpbp_forward(unpooled)).contiguous()
    return package(backend).tomm_gpbp_forward(x)


@tomm_gpbp_forward.register_fake
def _(*args: Any) -> Tensor:
    x = _record(*args)
    out = empty_relation(x.bilinear, x.attention.ways)
    *pairs, height, width, channels = out.shape
    return out.new_empty(*pairs, height // 2, width // 2, channels) if x.pool else out


derivatives.register_formula(tomm_gpbp_forward, lambda *args: reference.tomm_gpbp(_record(*args)))
