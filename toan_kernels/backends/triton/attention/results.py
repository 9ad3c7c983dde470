"""What becomes of a tile of prototypes: the op's result, or a term of `tomm_distance`."""

# mypy: allow-untyped-defs

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from ..tiles import load, store
from .episode import Counts, class_rows, locate_rows


class DistanceTerms(NamedTuple):
    """`Y` in the kernels. `tomm` has none, and `tomm_distance` has these in place of `out`."""

    target: Tensor
    weights: Tensor | None
    grad: Tensor | None = None  # of the distances, in the backward pass
    # float32 [B, P, C, blocks of channels, n]: terms of the distances, or of the weights' gradient
    squares: Tensor | None = None
    residuals: Tensor | None = None  # a window's [B, C, rows, c]: the prototypes' gradient


@triton.jit
def finish(out, Y, prototypes, b, t, local, block, N, WIDTH: tl.constexpr):
    """`prototypes` holds one block of the channels, for class t and these rows of the window."""
    BLOCK: tl.constexpr = prototypes.shape[1]
    live, channel = local < N.size, block * BLOCK
    if out is not None:
        store(class_rows(out, b, t, local, N, WIDTH, True), live, channel, WIDTH, prototypes)
    else:
        rows = b * N.R + N.low + local
        query, position = locate_rows(b, N.low + local, N)
        difference = prototypes - load(Y.target + rows * WIDTH, live, channel, WIDTH, BLOCK)
        weight = tl.full(local.shape, 1.0, tl.float32)
        if Y.weights is not None:
            weight = tl.load(Y.weights + rows, live, other=0.0)
        factor = weight
        if Y.grad is not None:
            factor = tl.load(Y.grad + query * N.C + t, live, other=0.0)
            residuals = difference * (2 * factor * weight)[:, None]
            store(
                class_rows(Y.residuals, b, t, local, N, WIDTH, False),
                live,
                channel,
                WIDTH,
                residuals,
            )
        if Y.squares is not None:
            places = ((query * N.C + t) * tl.cdiv(WIDTH, BLOCK) + block) * N.n + position
            tl.store(Y.squares + places, factor * tl.sum(difference * difference, 1), live)


class Residuals:
    """The prototypes' gradient in the backward pass of `tomm_distance`, a window at a time.

    A key's gradient needs it at every row, and each row's needs all the keys of the class. To keep
    it in registers, each tile of keys would have to repeat the whole forward pass.
    """

    def __init__(self, Y: DistanceTerms) -> None:
        self.Y, self.sums = Y, Y.target.new_empty(Y.target.shape)  # over the classes

    def empty(self, window: Counts) -> DistanceTerms:
        """Where the forward pass is to leave this window's residuals."""
        batch, _, _, channels = self.sums.shape
        return self.Y._replace(
            residuals=self.sums.new_empty(batch, window.C, window.size, channels)
        )

    def take(self, Y: DistanceTerms, window: Counts) -> Tensor:
        assert Y.residuals is not None
        torch.sum(Y.residuals, 1, out=self.sums.flatten(1, 2).narrow(1, window.low, window.size))
        return Y.residuals
