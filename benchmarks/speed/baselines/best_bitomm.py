"""BiTOMM as fast as PyTorch runs it. Maps are [..., h, w, c], and tokens [N, n, c]."""

from collections.abc import Callable
from contextlib import nullcontext
from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.nn.attention import SDPBackend, sdpa_kernel

from benchmarks.speed.baselines import best_ops
from benchmarks.speed.baselines.plain import places, refine
from benchmarks.speed.baselines.variant import Variant, in_chunks, maybe_compiled


def _embed(model: nn.Module, maps: Tensor) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """Keys, values, weights and the tokens that they came from, by one product."""
    channels = maps.shape[-1]
    tokens = refine(model.refine, maps.flatten(1, 2) + model.place(places(maps.shape[1], maps)))
    tokens = model.norm(tokens.flatten(0, 1)).view_as(tokens)
    both = F.linear(tokens, torch.cat([model.key.weight, model.value.weight]))
    keys, values = F.normalize(both.unflatten(-1, (2, channels)), dim=-1).unbind(2)
    # Attention divides its logits by the root of the width, and BiTOMM doesn't.
    keys = keys * ((model.log_sharpness / 2).exp() * channels**0.25)
    weights = model.weigh(tokens)[..., 0].float().softmax(-1)
    return keys.to(both.dtype), values.to(both.dtype).contiguous(), weights, tokens


def _weighted_squares(rebuilt: Tensor, targets: Tensor, weights: Tensor) -> Tensor:
    """[A, n, B, c], [A, n, c], [A, n] -> [A, B]"""
    targets = targets[:, :, None]
    apart = rebuilt - targets if rebuilt.requires_grad else rebuilt.sub_(targets)
    if torch.compiler.is_compiling() or apart.requires_grad:
        squares = apart.float().square().sum(-1)
    else:
        squares = torch.linalg.vector_norm(apart, dim=-1, dtype=torch.float32).square()
    return (squares * weights[..., None]).sum(1)


def _errors(
    variant: Variant,
    keys: Tensor,
    values: Tensor,
    queries: Tensor,
    targets: Tensor,
    weights: Tensor,
) -> Tensor:
    """How badly each of A images is rebuilt from each of B sets of keys and values -> [A, B]"""
    with sdpa_kernel(getattr(SDPBackend, variant.sdpa)) if variant.sdpa else nullcontext():
        rebuilt = best_ops.ATTENTION[variant.attention](queries, keys[:, None], values[:, None])
    return _weighted_squares(rebuilt, targets, weights)


def _each_way(variant: Variant, shots: list[Tensor], ways: int, *queries: Tensor) -> Tensor:
    """Each direction has an attention of its own -> [P, C]"""
    classes = [x.unflatten(0, (ways, -1)).flatten(1, 2) for x in shots[:2]]
    of_shots = _errors(variant, *queries[:2], *shots).unflatten(0, (ways, -1)).mean(1)
    return _errors(variant, *classes, *queries) + of_shots.T


def _shared(
    variant: Variant, shots: list[Tensor], ways: int, keys: Tensor, values: Tensor, weights: Tensor
) -> Tensor:
    """Both directions from one matrix of logits, and one exponential of each -> [P, C]

    No maximum is taken off first, which is safe while the sharpness stays below 80.
    """
    shot_keys, shot_values, shot_weights = shots
    (queries, n, channels), count = keys.shape, len(shot_keys)
    scaled = (shot_keys * channels**-0.5).flatten(0, 1)
    logits = best_ops.product(variant, keys.flatten(0, 1), scaled)
    raised = logits.exp_().unflatten(0, (queries, n))  # [P, n, S * n]

    by_class = raised.view(queries * n, ways, -1).transpose(0, 1)
    rebuilt = by_class @ shot_values.view(ways, -1, channels)
    rebuilt = rebuilt.div_(by_class.sum(2, keepdim=True)).transpose(0, 1)
    of_queries = _weighted_squares(rebuilt.unflatten(0, (queries, n)), values, weights)

    rebuilt = (raised.mT @ values).div_(raised.sum(1)[..., None]).transpose(0, 1)
    of_shots = _weighted_squares(rebuilt.unflatten(0, (count, n)), shot_values, shot_weights)
    return of_queries + of_shots.unflatten(0, (ways, -1)).mean(1).T


def head(model: nn.Module, variant: Variant) -> Callable[[Tensor, Tensor], Tensor]:
    """Features [C, K, h, w, c], [P, h, w, c] -> logits [P, C], in eval mode."""
    embed = maybe_compiled(partial(_embed, model), variant.compiled, freeze=True)
    both_ways = partial(_shared if variant.attention == "shared" else _each_way, variant)
    both_ways = maybe_compiled(both_ways, variant.compiled)

    def logits(support: Tensor, query: Tensor) -> Tensor:
        *shots, _ = embed(support.flatten(0, 1))

        def distances(some: Tensor) -> Tensor:
            *queries, _ = embed(some)
            return both_ways(shots, len(support), *queries)

        return in_chunks(distances, variant.chunk, query) * (-model.log_temperature.exp() / 2)

    return logits


def all_pairs(model: nn.Module, variant: Variant) -> Callable[[Tensor], tuple[Tensor, Tensor]]:
    """Maps [N, c, h, w] -> the logits [N, N] of each against each, and their summaries [N, c]."""
    embed = maybe_compiled(partial(_embed, model), variant.compiled)
    errors = maybe_compiled(partial(_errors, variant), variant.compiled)

    def run(maps: Tensor) -> tuple[Tensor, Tensor]:
        keys, values, weights, tokens = embed(maps.movedim(1, -1))
        distances = in_chunks(partial(errors, keys, values), variant.chunk, keys, values, weights)
        logits = (distances + distances.T) * (-model.log_temperature.exp() / 2)
        return logits, (weights[..., None] * tokens).sum(1)

    return run
