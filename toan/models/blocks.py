"""Cutting a batch or an episode into blocks that fit in memory, where that changes nothing."""

import math
from collections.abc import Callable, Iterator
from typing import TypeVar

import torch
from torch import Tensor, nn
from torch.nn.modules.batchnorm import _BatchNorm

from toan_kernels import GPBP, TOMM
from toan_kernels.backends import Backend, choose
from toan_kernels.private import has_hooks

# Elements in the largest tensor of one block of pairs: 128 MiB of float32 on the CPU. The papers'
# TOAN episodes fit in one block. A GPU needs larger blocks to stay busy.
CPU_BLOCK = 2**25
GPU_BLOCK = 2**27

# The types of the built-in models' parts. A part of any other type, put in a built-in model, may
# look across queries or classes.
ROW_BY_ROW: set[type] = {TOMM, GPBP, nn.Linear, nn.BatchNorm1d, nn.Dropout, nn.Sequential}

Part = TypeVar("Part", bound=type)


def row_by_row(part: Part) -> Part:
    """Declares that this class, in eval mode, treats each query and each class on its own."""
    ROW_BY_ROW.add(part)
    return part


def logits_in_blocks(
    logits: Callable[[Tensor, Tensor | None, Tensor, int], Tensor],
    support: Tensor,
    labels: Tensor | None,
    query: Tensor,
    ways: int,
    pair_size: int,
    may_cut: Callable[[], bool],
) -> Tensor:
    """`logits(support, labels, query, ways)`, a block at a time if the episode is large."""
    if fits_one_block(support, query, pair_size) or not may_cut():
        return logits(support, labels, query, ways)
    block = CPU_BLOCK if query.is_cpu else GPU_BLOCK
    pairs, columns = max(1, block // pair_size), []
    for shots, shot_labels, classes, step in class_blocks(support, labels, ways, len(query), pairs):
        rows = [logits(shots, shot_labels, some, classes) for some in query.split(step)]
        columns.append(torch.cat(rows))
    return torch.cat(columns, 1)


def fits_one_block(support: Tensor, query: Tensor, pair_size: int) -> bool:
    pairs = query.shape[0] * support.shape[:-3].numel()
    return pair_size * pairs <= (CPU_BLOCK if query.is_cpu else GPU_BLOCK)


def has_kernels(backend: Backend, maps: Tensor) -> bool:
    """Whether the ops are fused for these maps, and so write no attention matrix or relation."""
    return choose(backend, maps.device, maps.dtype) in ("cpu", "triton")


def has_batch_statistics(module: nn.Module) -> bool:
    """Whether one input's result may depend on the others: in training, any layer's may."""
    return any(
        layer.training or (isinstance(layer, _BatchNorm) and layer.running_mean is None)
        for layer in module.modules()
    )


def is_intercepted(module: nn.Module) -> bool:
    """Whether a call of the module runs a hook or a replaced `forward`, which nothing may skip."""
    return has_hooks(module) or "forward" in module.__dict__


def can_cut(module: nn.Module) -> bool:
    """Whether calls on the parts of a batch do what one call does. A hook would see the parts."""
    return not has_batch_statistics(module) and not any(map(is_intercepted, module.modules()))


def class_blocks(
    support: Tensor, labels: Tensor | None, ways: int, queries: int, pairs: int
) -> Iterator[tuple[Tensor, Tensor | None, int, int]]:
    """Cut an episode into blocks of about `pairs` (query, support image) pairs.

    Yields (support, labels, ways, queries a block) for runs of whole classes, in order. Blocks
    are near square, so that work on one image alone is shared by many pairs.
    """
    shots = [support.shape[1]] * ways if labels is None else labels.bincount().tolist()
    limit = pairs // min(queries, math.isqrt(pairs))
    start = 0
    while start < ways:
        stop, images = start + 1, shots[start]
        while stop < ways and images + shots[stop] <= limit:
            stop, images = stop + 1, images + shots[stop]
        step = max(1, pairs // images)
        if labels is None:
            yield support[start:stop], None, stop - start, step
        else:
            chosen = (labels >= start) & (labels < stop)
            yield support[chosen], labels[chosen] - start, stop - start, step
        start = stop
