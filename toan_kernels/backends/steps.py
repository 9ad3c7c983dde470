"""The parts of a model's planned inference: one *fold*, and then *steps*.

A step is a run of layers as one back end's kernels. It is made once, serves any number of images,
and keeps no memory of its own. Its *jobs* name the weights that it needs. The fold does the jobs of
all steps at each call, from the layers' own tensors, so an edit in place is always seen.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol

import torch
import torch.nn.functional as F
from torch import Tensor

from toan_kernels.backends import reference
from toan_kernels.inputs import Folding

# The orders of a folded weight. All but PyTorch's own are described in Triton's `fold.py`.
PLAIN, STEM, CONV, HIDDEN = range(4)


@dataclass(frozen=True, eq=False)  # hashed by identity
class Job:
    """One layer to fold, and the form in which a step reads it."""

    layer: Folding
    order: int = PLAIN
    run: int = 0  # the weights of one row that lie together, unless the order is plain
    scaled: bool = False  # each row by its own power of two, for float16 in place of TF32
    rounded: bool = False  # to TF32, where the type is float32


def without_norm(weight: Tensor, bias: Tensor | None, dtype: torch.dtype) -> Folding:
    """A linear layer as a 1×1 conv that no batch norm follows, so its fold is only a cast."""
    weight = weight.detach()[:, :, None, None]
    return Folding(weight, bias, None, None, None, None, 0.0, dtype)


def copied(first: Tensor, second: Tensor | None = None) -> Job:
    """A job that gives a few contiguous values to a kernel in float32, as its weight and bias."""
    bias = None if second is None else second.detach().view(-1)
    return Job(without_norm(first.detach().view(-1, 1), bias, torch.float32))


class Weights(Protocol):
    """What one call's fold has made."""

    def __getitem__(self, job: Job, /) -> tuple[Tensor, Tensor]:
        """The weight and the float32 bias."""


class FoldInPyTorch:
    """`Weights` in the plain order. Each is made when it is asked for, and so is soon freed."""

    def __getitem__(self, job: Job) -> tuple[Tensor, Tensor]:
        return reference.fold(job.layer)


class Block(NamedTuple):
    """A conv block in eval mode."""

    layer: Folding
    padding: int
    pool: bool
    slope: float

    def side_after(self, side: int) -> int:
        return (side + 2 * self.padding - 2) // (2 if self.pool else 1)


class TokenLayers(NamedTuple):
    """BiTOMM's layers on single tokens. A norm is `copied(weight, bias)`."""

    place: Job
    norm1: Job
    in_proj: Job
    out_proj: Job
    norm2: Job
    linear1: Job
    linear2: Job
    affine: Job  # the batch norm's
    statistics: Job  # its running variance and mean
    key: Job  # this and the next two have no bias
    value: Job
    weigh: Job
    log_sharpness: Job
    norm1_eps: float
    norm2_eps: float
    batch_norm_eps: float


def sides_of(blocks: Sequence[Block], size: int) -> list[int]:
    """Of each block's maps. The first block leaves out an odd last row that a pool would drop."""
    sides = [blocks[0].side_after(size)]
    if blocks[1].pool and blocks[1].padding == 0:
        sides[0] -= sides[0] % 2
    for block in blocks[1:]:
        sides.append(block.side_after(sides[-1]))
    return sides


def regress(rows: Tensor, hidden: tuple[Tensor, Tensor], output: tuple[Tensor, Tensor]) -> Tensor:
    """Two folded linear layers with a ReLU between them, in PyTorch: […, features] → […]."""
    units = F.linear(rows, hidden[0].flatten(1), hidden[1].to(rows.dtype)).relu_()
    return F.linear(units, output[0].flatten(1), output[1].to(rows.dtype))[..., 0]


class Step(ABC):
    """Maps are contiguous, with channels last. A step is called as `step(weights, *inputs)`."""

    jobs: list[Job]

    @abstractmethod
    def __call__(self, weights: Weights, *inputs: Any) -> Any: ...


class EncoderStep(Step):
    """One or two batches of images [N, 3, size, size] → the features of all, and their embedding
    or None."""

    shape: tuple[int, int, int]  # of one image's features: (c, h, w)


class CheckedStep(Step):
    """A step with what the first-use check needs to hold it to float64."""

    # All that its kernels are compiled for, besides the shapes and forms of its jobs.
    constants: tuple[Any, ...]

    @abstractmethod
    def sample(self, draw: Callable[..., Tensor]) -> tuple[Any, ...]:
        """Small inputs. `draw(*shape)` gives values in [0, 1], of the model's type."""

    @abstractmethod
    def formula(self, weights: Weights, *inputs: Any) -> Any:
        """The same results in PyTorch, from weights in the plain order."""
