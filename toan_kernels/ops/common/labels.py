"""From the supports' labels to their order by class."""

import torch
from torch import Tensor

from toan_kernels.ops.common.checks import expect_shape, expect_tensor, positive_size
from toan_kernels.ops.common.eager import call


def count_ways(labels: Tensor, ways: int | None, supports: int) -> int:
    """Checks all but the labels' values, and returns C."""
    expect_tensor("labels", labels)
    if labels.is_floating_point() or labels.is_complex() or labels.dtype == torch.bool:
        raise TypeError(f"labels must have an integer dtype, got {labels.dtype}")
    expect_shape("labels", labels, "[S]", supports)
    if ways is None:
        ways = max(int(labels.max()) + 1, 1)
    ways = positive_size("ways", ways)
    if ways > supports:
        raise ValueError(
            f"labels and ways imply {ways} classes for {supports} supports, so a class has no "
            "shots: labels must be 0..C−1, each at least once"
        )
    return ways


def sort_by_class(labels: Tensor, ways: int) -> tuple[Tensor, Tensor]:
    """The order that sorts the supports by class, and each class's offset in it."""
    sorted_labels, order = labels.sort(stable=True)
    return order, call(class_offsets, sorted_labels, ways)


@torch.library.custom_op("toan::class_offsets", mutates_args=())
def class_offsets(labels: Tensor, ways: int) -> Tensor:
    """An op, so that a compiled graph checks its labels too. Only graph capture can't read them."""
    classes = torch.arange(ways + 1, device=labels.device)
    offsets = torch.searchsorted(labels, classes, out_int32=True)
    if not (labels.is_cuda and torch.cuda.is_current_stream_capturing()):
        present = set(labels.tolist())
        if stray := present.difference(range(ways)):
            raise ValueError(f"labels must lie in 0..{ways - 1}, got {min(stray)}")
        if absent := set(range(ways)) - present:
            raise ValueError(f"class {min(absent)} has no shots: labels must cover 0..{ways - 1}")
    return offsets


@class_offsets.register_fake
def _(labels: Tensor, ways: int) -> Tensor:
    return labels.new_empty(ways + 1, dtype=torch.int32)
