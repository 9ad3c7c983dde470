"""The heads of Table IX's other six models on a GPU, each as a few launches.

Each function takes a model's plain parts and the shape (c, h, w) of its features. It gives None
where the planner has no kernels for them.
"""

import math
from typing import Any

import torch
from torch import Tensor, nn

from toan.models.inference.head import Head, plan_tail, prototypes_of
from toan_kernels import nearest
from toan_kernels.backends import Backend
from toan_kernels.nn import is_plain
from toan_kernels.nn.planning import Job, Planner, Weights, foldable

Shape = tuple[int, int, int]


def plan_protonet(cosine: bool, factor: float, shape: Shape, planner: Planner) -> Head | None:
    """`factor` times a query's cosine with a class's mean, or their squared distance a position."""
    if not isinstance(factor, int | float):  # a tensor in its place may be edited in place
        return None
    factor = factor if cosine else factor / (shape[1] * shape[2])
    metric = planner.metric(math.prod(shape), cosine=cosine, factor=factor)
    if metric is None:
        return None

    def logits(weights: Weights, support: Tensor, labels: Any, query: Tensor, ways: int) -> Tensor:
        return metric(weights, prototypes_of(support, labels, ways), query)

    return Head(logits, [metric])


def plan_matchingnet(vote: nn.Module, shape: Shape, planner: Planner) -> Head | None:
    cosines = planner.metric(math.prod(shape), cosine=True, factor=1.0)
    if cosines is None:
        return None

    def logits(weights: Weights, support: Tensor, labels: Any, query: Tensor, ways: int) -> Tensor:
        return vote(cosines(weights, support.flatten(0, -4), query), labels, ways)

    return Head(logits, [cosines])


def plan_relationnet(class_sum: Any, score: Any, shape: Shape, planner: Planner) -> Head | None:
    if not (planner.on_gpu and planner.can_read(score)):
        return None
    first = planner.concatenated_block(score.block1, shape, class_sum.shots)
    tail = plan_tail(score, shape[-1], planner)
    if first is None or tail is None:
        return None

    def logits(weights: Weights, support: Tensor, labels: Any, query: Tensor, ways: int) -> Tensor:
        return tail(weights, first(weights, prototypes_of(support, labels, ways), query))

    return Head(logits, [first, tail])


def plan_dn4(k: int, backend: Backend, shape: Shape, planner: Planner) -> Head | None:
    directions = planner.directions(shape[0])
    if directions is None:
        return None

    def logits(weights: Weights, support: Tensor, labels: Any, query: Tensor, ways: int) -> Tensor:
        rows, keys = (directions(weights, maps).flatten(-3, -2) for maps in (query, support))
        options: dict[str, Any] = {"labels": labels, "ways": ways, "backend": backend}
        cosines, _ = nearest(rows, keys, k=k, layout="tokens", **options)
        return cosines.sum((2, 3))

    return Head(logits, [directions])


def plan_pabn(floor: float, score: Any, shape: Shape, planner: Planner) -> Head | None:
    channels, positions = shape[0], shape[1] * shape[2]
    relate = planner.outer_product(positions, channels, floor)
    regress = planner.regressor(score.hidden, score.output, channels * channels)
    if relate is None or regress is None:
        return None

    def logits(weights: Weights, support: Tensor, labels: Any, query: Tensor, ways: int) -> Tensor:
        return regress(weights, relate(weights, prototypes_of(support, labels, ways), query))

    return Head(logits, [relate, regress])


def plan_lrpabn(
    position_map: Any, relate: Any, score: Any, shape: Shape, planner: Planner
) -> Head | None:
    channels, positions = shape[0], shape[1] * shape[2]
    projections = (relate.u, relate.u_norm), (relate.v, relate.v_norm)
    if not (
        planner.on_gpu
        and all(foldable(conv, norm, 1) and conv.groups == 1 for conv, norm in projections)
        and is_plain(position_map, nn.Linear)
        and planner.can_read(position_map, relate)
        and position_map.weight.shape == (positions, positions)
    ):
        return None
    u, v = (planner.folding(conv, norm) for conv, norm in projections)
    product = planner.low_rank_product(u, v, positions, channels)
    regress = planner.regressor(score.hidden, score.output, len(u.weight))
    if product is None or regress is None:
        return None
    mapping = Job(planner.linear(position_map))

    def logits(weights: Weights, support: Tensor, labels: Any, query: Tensor, ways: int) -> Tensor:
        matrix, shift = weights[mapping]
        means = prototypes_of(support, labels, ways).flatten(1, 2)
        moved = torch.bmm(matrix.flatten(1).expand(ways, -1, -1), means).add_(shift[:, None])
        return regress(weights, product(weights, moved, query))

    return Head(logits, [product, regress], [mapping], max(positions * channels, len(u.weight)))
