"""BiTOMM's head on a GPU: its layers on single tokens are two launches, around the attention."""

import weakref
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from toan.models.inference.head import Head
from toan.models.transformer import PreNormLayer, SelfAttention
from toan_kernels import tomm
from toan_kernels.nn import is_plain
from toan_kernels.nn.planning import Job, Planner, TokenLayers, Weights, copied, without_norm


def plan_bitomm(model: Any, make_parts: Callable[..., Any], planner: Planner) -> Head | None:
    layers = _token_layers(model, planner) if planner.on_gpu else None
    if layers is None:
        return None
    attention = model.refine.self_attn
    steps = planner.token_steps(layers, model.feature_shape, attention.heads)
    if steps is None:
        return None
    (project, finish), backend = steps, attention.backend
    owner = weakref.proxy(model)  # which keeps this head, and shouldn't be kept alive by it

    def logits(weights: Weights, support: Tensor, labels: Any, query: Tensor, ways: int) -> Tensor:
        maps = torch.cat([support.flatten(0, -4), query])
        rows, keys, values = project(weights, maps)[:, :, None]
        attended = tomm(rows, keys[:, None], values[:, None], layout="tokens", backend=backend)
        keys, values, scores = finish(weights, maps, attended)
        parts = make_parts(keys, values, scores.softmax(-1))
        return owner.compare_parts(parts, support.shape[:-3], labels, ways)

    return Head(logits, steps)


def _token_layers(model: Any, planner: Planner) -> TokenLayers | None:
    """None unless all are plain layers with the tensors that BiTOMM gives them."""
    refine, norm = model.refine, model.norm
    if not (is_plain(refine, PreNormLayer) and is_plain(refine.self_attn, SelfAttention)):
        return None
    attention, norms = refine.self_attn, (refine.norm1, refine.norm2)
    unbiased = model.place, model.key, model.value, model.weigh
    linears = *unbiased, attention.out_proj, refine.linear1, refine.linear2
    if not (
        all(is_plain(layer, nn.Linear) for layer in linears)
        and all(layer.bias is None for layer in unbiased)
        and all(is_plain(layer, nn.LayerNorm) for layer in norms)
        and is_plain(norm, nn.BatchNorm1d)
        and planner.can_read(*linears)
    ):
        return None
    pairs = [(layer.weight, layer.bias) for layer in (*norms, norm)]
    pairs += (
        (norm.running_var, norm.running_mean),
        (attention.in_proj_weight, attention.in_proj_bias),
    )
    sharpness = model.log_sharpness
    if not all(planner.can_read_pair(*pair) for pair in (*pairs, (sharpness, sharpness))):
        return None

    def linear(layer: nn.Linear) -> Job:
        return Job(planner.linear(layer))

    return TokenLayers(
        place=linear(model.place),
        norm1=copied(*pairs[0]),
        in_proj=Job(without_norm(*pairs[4], planner.dtype)),
        out_proj=linear(attention.out_proj),
        norm2=copied(*pairs[1]),
        linear1=linear(refine.linear1),
        linear2=linear(refine.linear2),
        affine=copied(*pairs[2]),
        statistics=copied(*pairs[3]),
        key=linear(model.key),
        value=linear(model.value),
        weigh=linear(model.weigh),
        log_sharpness=copied(sharpness),
        norm1_eps=float(refine.norm1.eps),
        norm2_eps=float(refine.norm2.eps),
        batch_norm_eps=float(norm.eps),
    )
