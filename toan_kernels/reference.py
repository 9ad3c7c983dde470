"""The paper's equations in plain PyTorch. Every other back end is checked against these."""

import torch
import torch.nn.functional as F
from torch import Tensor


def tomm(query: Tensor, key: Tensor, value: Tensor, joint: bool, scale: float) -> Tensor:
    """Eq. 6: […, P, d, h, w], […, C, K, d, h′, w′], […, C, K, c, h′, w′] → […, P, C, c, h, w]."""
    scores = torch.einsum("...pdi,...tkdj->...ptikj", query.flatten(-2), key.flatten(-2)) * scale
    wide = torch.promote_types(scores.dtype, torch.float32)
    if joint:
        attention = scores.flatten(-2).softmax(-1, dtype=wide).reshape(scores.shape)
    else:
        attention = scores.softmax(-1, dtype=wide) / key.shape[-4]
    prototypes = torch.einsum("...ptikj,...tkcj->...ptic", attention.to(value), value.flatten(-2))
    return prototypes.unflatten(-2, query.shape[-2:]).movedim(-1, -3)


def project(maps: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    """Eq. 7 and one factor of Eq. 11: […, c, h, w], [M, c/N], [M] → […, M, h, w]."""
    groups = maps.shape[-3] // weight.shape[1]
    bias = None if bias is None else bias.to(maps)
    out = F.conv2d(maps.flatten(0, -4), weight[:, :, None, None], bias, groups=groups)
    return out.relu().unflatten(0, maps.shape[:-3])


def gpbp(
    prototypes: Tensor,
    query: Tensor,
    u: Tensor,
    v: Tensor,
    u_bias: Tensor | None,
    v_bias: Tensor | None,
    conv_weight: Tensor | None,
    conv_bias: Tensor | None,
    padding: int,
) -> Tensor:
    """Eq. 7–11: […, P, C, c, h, w], […, P, c, h, w] → Z […, P, C, M, h, w], or its 3×3 conv."""
    relation = project(prototypes, u, u_bias) * project(query, v, v_bias).unsqueeze(-4)
    if conv_weight is None:
        return relation
    conv_bias = None if conv_bias is None else conv_bias.to(relation)
    out = F.conv2d(relation.flatten(0, -4), conv_weight, conv_bias, padding=padding)
    return out.unflatten(0, relation.shape[:-3])
