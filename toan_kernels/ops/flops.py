"""What `torch.utils.flop_counter.FlopCounterMode` counts for each op.

As PyTorch does for its own ops, it is twice the multiply-adds in the equations' matrix products
and convs, whatever a kernel saves or makes again. Each formula gets shapes in place of tensors.
"""

import math
from typing import Any

import torch
from torch.utils.flop_counter import register_flop_formula

# Importing them defines the ops.
from toan_kernels.ops import gpbp, nearest, tomm, tomm_distance, tomm_gpbp  # noqa: F401
from toan_kernels.ops.conv import conv, moments, stem  # noqa: F401

Shape = torch.Size
ops = torch.ops.toan


def _products(query: Shape, key: Shape) -> int:
    """Of every position of the queries with every position of their episode's supports."""
    return 2 * math.prod(query[:-1]) * math.prod(key[1:])


def _attention(query: Shape, key: Shape, value: Shape) -> int:
    return _products(query, key) + _products(query, value)


def _conv(out: Shape, weight: Shape) -> int:
    return 2 * math.prod(out[:-1]) * math.prod(weight)


def _relation(out: Shape, features: Shape, u: Shape, conv_weight: Shape | None) -> int:
    ways = out[2]
    projections = (ways + 1) * _conv(features, u)  # U on each prototype, and V on the query
    return projections if conv_weight is None else projections + _conv(out, conv_weight)


@register_flop_formula([ops.tomm, ops.tomm_distance])
def _(query: Shape, key: Shape, value: Shape, *rest: Any, out_shape: Any) -> int:
    return _attention(query, key, value)


@register_flop_formula([ops.tomm_backward, ops.tomm_distance_backward])
def _(*args: Any, out_shape: Any) -> int:
    dquery, dkey, dvalue, *_ = out_shape
    return 2 * _attention(dquery, dkey, dvalue)


@register_flop_formula(ops.nearest)
def _(query: Shape, key: Shape, *rest: Any, out_shape: Any) -> int:
    return _products(query, key)


@register_flop_formula(ops.nearest_backward)
def _(grad: Shape, query: Shape, *rest: Any, out_shape: Any) -> int:
    """It is sparse: each match adds to one row of each gradient."""
    return 2 * 2 * math.prod(grad) * query[-1]


@register_flop_formula(ops.gpbp)
def _(*args: Any, out_shape: Shape) -> int:
    _prototypes, features, u, _v, _u_bias, _v_bias, conv_weight, *_ = args
    return _relation(out_shape, features, u, conv_weight)


@register_flop_formula(ops.gpbp_backward)
def _(grad: Shape, *args: Any, out_shape: Any) -> int:
    _prototypes, features, u, _v, _u_bias, _v_bias, conv_weight, *_ = args
    return 2 * _relation(grad, features, u, conv_weight)


@register_flop_formula(ops.tomm_gpbp)
def _(*args: Any, out_shape: Shape) -> int:
    x: Any = tomm_gpbp.TOMM_GPBP.join(*args[:-2])
    attention, bilinear = x.attention, x.bilinear
    batch, queries, height, width, _ = bilinear.features
    ways, added = out_shape[2], 2 * bilinear.padding - 2
    unpooled = Shape([batch, queries, ways, height + added, width + added, out_shape[-1]])
    relation = _relation(unpooled, bilinear.features, bilinear.u, bilinear.conv_weight)
    return _attention(attention.query, attention.key, attention.value) + relation


@register_flop_formula(ops.conv)
def _(maps: Shape, weight: Shape, bias: Shape, padding: int, *rest: Any, out_shape: Any) -> int:
    count, height, width, _ = maps
    return 2 * count * (height + 2 * padding - 2) * (width + 2 * padding - 2) * math.prod(weight)


@register_flop_formula(ops.conv_backward)
def _(grad: Shape, maps: Shape, weight: Shape, *rest: Any, out_shape: Any) -> int:
    return 2 * _conv(grad, weight)


@register_flop_formula(ops.stem)
def _(images: Shape, weight: Shape, *rest: Any, out_shape: Any) -> int:
    count, height, width, _ = images
    return 2 * count * (height - 2) * (width - 2) * math.prod(weight)


@register_flop_formula(ops.stem_backward)
def _(grad: Shape, images: Shape, weight: Shape, *rest: Any, out_shape: Any) -> int:
    """Of the weight's gradient alone."""
    count, height, width, _ = images
    return 2 * count * (height - 2) * (width - 2) * math.prod(weight)


@register_flop_formula([ops.moments, ops.moments_gradient])
def _(rows: Shape, *rest: Any, out_shape: Any) -> int:
    count, channels = rows
    return 2 * count * channels * channels
