"""GPBP on the CPU, with or without the conv after it."""

from typing import Any

import torch
from torch import Tensor

from toan_kernels.backends.cpu import direct, winograd
from toan_kernels.backends.cpu.layout import CpuPlan
from toan_kernels.backends.cpu.runtime import (
    BLOCK,
    empty,
    empty_padded,
    gradient_of,
    padded,
    padded_per_channel,
    parts,
    round_up,
    run,
    trimmed,
    zeros,
)
from toan_kernels.backends.plan import Gradients, Saved
from toan_kernels.inputs import Bilinear, Relation


def _diagonal(dense: Tensor, x: Bilinear) -> Tensor:
    """The groups' own weights [2, N, M/N, c/N], as a view of U and V in full, [2, ≥M, ≥c]."""
    (outputs, width), channels = x.u.shape, x.features.shape[-1]
    groups = channels // width, -1
    blocks = dense[:, :outputs, :channels].unflatten(2, groups).unflatten(1, groups)
    return blocks.diagonal(dim1=1, dim2=3).movedim(-1, 1)


def _bilinear(x: Bilinear) -> dict[str, Any]:
    """The kernels' description of the product."""
    (outputs, width), channels = x.u.shape, x.features.shape[-1]
    groups = channels // width
    dense = zeros(2, round_up(outputs, BLOCK), round_up(channels))
    _diagonal(dense, x).copy_(torch.stack([x.u, x.v]).unflatten(1, (groups, -1)))
    return {
        "query": padded(x.features).flatten(0, 1),
        "weights": dense.unflatten(1, (-1, BLOCK)).mT.contiguous(),
        "transposed": dense[:, : round_up(outputs)].contiguous(),
        "biases": padded(torch.stack([x.u_bias, x.v_bias])),
        "group_inputs": width,
        "group_outputs": outputs // groups,
        "groups": groups,
    }


def relate(
    kernel: str, source: Any, ways: int, x: Bilinear, pool: bool = False, slope: float = 1.0
) -> Tensor:
    """Runs a forward kernel, which takes the prototypes from `source`."""
    batch, queries, height, width, _ = x.features.shape
    if x.conv_weight is None or x.conv_bias is None:
        channels, conv = len(x.u), None
        out = empty_padded(batch, queries, ways, height, width, channels)
    else:
        channels, size = len(x.conv_weight), winograd.output_size(height, width, x.padding, pool)
        out = empty_padded(batch, queries, ways, *size, channels)
        weights = x.conv_weight, x.conv_bias
        conv = winograd.describe_forward(*weights, out.shape, x.padding, slope, pool)
    run(kernel, source, _bilinear(x), conv, out.flatten(0, 1))
    return trimmed(out, channels, x.features.dtype)


def torch_is_faster(x: Bilinear) -> bool:
    if x.conv_weight is None or direct.takes(x):
        return False
    return winograd.torch_is_faster(x.features)


def gpbp_forward(relation: Relation) -> Tensor:
    prototypes, x = padded(relation.prototypes), relation.bilinear
    if x.conv_weight is None or x.conv_bias is None or not direct.takes(x):
        return relate("gpbp_forward", prototypes, prototypes.shape[2], x)
    *pairs, height, width, _ = prototypes.shape
    outputs, dtype = len(x.conv_weight), torch.bfloat16
    out = empty_padded(*pairs, height - 2, width - 2, outputs, dtype=dtype)
    conv = direct.forward_taps(x.conv_weight), padded_per_channel(out, x.conv_bias)
    run("gpbp_direct_forward", prototypes, _bilinear(x), *conv, out.flatten(0, 1), dtype=dtype)
    return trimmed(out, outputs, dtype)


def gpbp_backward(
    relation: Relation, grad: Tensor
) -> tuple[Tensor, Tensor, Tensor, Tensor, Tensor, Tensor, Tensor | None, Tensor | None]:
    """The gradients of prototypes, features, u, v, u_bias, v_bias, conv_weight and conv_bias."""
    prototypes, x = relation
    bilinear, count = _bilinear(x), parts(x.features.shape[:2].numel())
    kernel, dtype = "gpbp_backward", torch.float32
    conv: Any = None
    dconv: Any = None
    if x.conv_weight is not None and direct.takes(x):
        kernel, dtype = "gpbp_direct_backward", torch.bfloat16
        conv = direct.backward_taps(x.conv_weight)
        dconv = empty(count, len(conv), 9, round_up(grad.shape[-1], direct.PANEL), BLOCK)
    elif x.conv_weight is not None:
        conv, dconv = winograd.describe_backward(x.conv_weight, grad, x.padding, count)
    to = {
        "prototypes": empty_padded(*prototypes.shape),
        "query": empty_padded(*x.features.shape),
        "weights": zeros(count, *bilinear["weights"].shape),
        "biases": zeros(count, *bilinear["biases"].shape),
        "conv": dconv,
    }
    run(
        kernel,
        padded(prototypes),
        bilinear,
        conv,
        padded(grad, dtype).flatten(0, 1),
        to,
        dtype=dtype,
    )

    dprototypes = gradient_of(prototypes, to["prototypes"])
    dfeatures = gradient_of(x.features, to["query"])
    du, dv = (
        x.u.new_empty(x.u.shape).copy_(factor.flatten(0, 1))
        for factor in _diagonal(to["weights"].sum(0).mT.flatten(1, 2), x)
    )
    du_bias, dv_bias = (bias[:, : len(x.u)].sum(0) for bias in to["biases"].unbind(1))
    dconv_weight = dconv_bias = None
    if x.conv_weight is not None:
        layout = direct if direct.takes(x) else winograd
        dconv_weight = layout.weight_gradient(x.conv_weight, dconv)
        dconv_bias = grad.sum((0, 1, 2, 3, 4), dtype=torch.float32)
    return dprototypes, dfeatures, du, dv, du_bias, dv_bias, dconv_weight, dconv_bias


class GpbpPlan(CpuPlan[Relation]):
    def forward(self, x: Relation) -> tuple[Tensor, Saved]:
        return gpbp_forward(x), ()

    def backward(self, x: Relation, saved: Saved, grad: Tensor) -> Gradients:
        return gpbp_backward(x, grad)
