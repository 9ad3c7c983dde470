"""From the supports' labels to their order by class."""

import torch
from torch import Tensor

from toan_kernels.ops.common.checks import expect_shape, expect_tensor, positive_size
from toan_kernels.ops.common.traced import is_traced


def count_ways(labels: Tensor) -> int:
    """C, where the caller gave none. It depends on the labels' values, so every call asks."""
    _expect_integers(labels)
    return max(int(labels.max()) + 1, 1) if labels.numel() else 1


def check_labels(labels: Tensor, ways: int | None, supports: int) -> int:
    """Checks all but the labels' values, and returns C."""
    _expect_integers(labels)
    expect_shape("labels", labels, "[S]", supports)
    assert ways is not None
    ways = positive_size("ways", ways)
    if ways > supports:
        raise ValueError(
            f"labels and ways imply {ways} classes for {supports} supports, so a class has no "
            "shots: labels must be 0..C−1, each at least once"
        )
    return ways


def _expect_integers(labels: Tensor) -> None:
    expect_tensor("labels", labels)
    if labels.is_floating_point() or labels.is_complex() or labels.dtype == torch.bool:
        raise TypeError(f"labels must have an integer dtype, got {labels.dtype}")


def sort_by_class(labels: Tensor, ways: int) -> tuple[Tensor, Tensor]:
    """The order that sorts the supports by class, and each class's offset in it.

    A model that has just checked these labels says so in their attribute `checked_ways`, which
    saves reading them a second time.
    """
    sorted_labels, order = labels.sort(stable=True)
    if is_traced([labels]):
        return order, _traced_offsets(sorted_labels, ways)
    if getattr(labels, "checked_ways", None) == ways:
        return order, _offsets(sorted_labels, ways)
    return order, class_offsets(sorted_labels, ways)


def _offsets(labels: Tensor, ways: int) -> Tensor:
    classes = torch.arange(ways + 1, device=labels.device)
    return torch.searchsorted(labels, classes, out_int32=True)


def class_offsets(labels: Tensor, ways: int) -> Tensor:
    """It also checks the sorted labels' values, except in a capture, which can't read them."""
    if not (labels.is_cuda and torch.cuda.is_current_stream_capturing()):
        present = set(labels.tolist())
        if stray := present.difference(range(ways)):
            raise ValueError(f"labels must lie in 0..{ways - 1}, got {min(stray)}")
        if absent := set(range(ways)) - present:
            raise ValueError(f"class {min(absent)} has no shots: labels must cover 0..{ways - 1}")
    return _offsets(labels, ways)


# An op, so that a compiled graph checks its labels too.
_traced_offsets = torch.library.custom_op("toan::class_offsets", class_offsets, mutates_args=())


@_traced_offsets.register_fake
def _(labels: Tensor, ways: int) -> Tensor:
    return labels.new_empty(ways + 1, dtype=torch.int32)
