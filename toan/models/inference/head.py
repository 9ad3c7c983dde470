"""What follows the encoder in a planned call."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from torch import Tensor

from toan.models.align import class_means
from toan_kernels.nn.planning import Job, Planner, Step


class Head(NamedTuple):
    """A model's `logits` for plain layers in eval mode. It scores each pair on its own.

    `logits(weights, support, labels, query, ways)` takes the fold's weights and features with
    channels last, [..., h, w, c].
    """

    logits: Callable[..., Tensor]
    steps: Sequence[Step]  # that it calls
    jobs: Sequence[Job] = ()  # that it reads itself
    pair_size: int | None = None  # where it isn't the model's
    casts: bool = False  # whether it takes features of another type than the plan's
    # A 1x1 conv and its slope, which the encoder may apply. `logits` then also gets the results,
    # for the supports and for the queries.
    embedding: tuple[Job, float] | None = None


def plan_tail(score: Any, side: int, planner: Planner) -> Step | None:
    """A plain comparator after its first block, for relations of this side."""
    shape = len(score.block1.conv.weight), (side + 2 * score.padding - 2) // 2
    return planner.tail(score.block2, score.hidden, score.output, shape)


def prototypes_of(support: Tensor, labels: Tensor | None, ways: int) -> Tensor:
    """`class_means`, without a launch at one shot."""
    one_shot = labels is None and support.shape[1] == 1
    return support[:, 0] if one_shot else class_means(support, labels, ways)
