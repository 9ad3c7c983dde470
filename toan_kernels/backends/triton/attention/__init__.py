"""`tomm` and `tomm_distance`: flash attention on narrow maps, and matrix products on wide ones."""

import torch
from torch import Tensor

from toan_kernels.backends.plan import Gradients, Saved
from toan_kernels.inputs import Attention, Distance

from ..launch import TritonPlan
from .narrow import Narrow, is_narrow
from .results import DistanceTerms, Residuals
from .wide import Wide


def passes_for(x: Attention, differentiated: bool, distance: bool) -> Narrow | Wide:
    return (Narrow if is_narrow(x) else Wide)(x, differentiated, distance)


class TommPlan(TritonPlan[Attention]):
    def __init__(self, x: Attention, differentiated: bool) -> None:
        super().__init__(x, differentiated)
        self.passes = passes_for(x, differentiated, distance=False)
        self.saves = self.passes.saves
        batch, queries, n, _ = x.query.shape
        self.shape = batch, queries, x.ways, n, x.value.shape[-1]

    def lay_out(self, x: Attention) -> Attention:
        return self.passes.layout.lay_out(x)

    def forward(self, x: Attention) -> tuple[Tensor, Saved]:
        prototypes = x.query.new_empty(self.shape)
        return prototypes, self.passes.forward(x, prototypes, None)

    def backward(self, x: Attention, saved: Saved, grad: Tensor) -> Gradients:
        return self.passes.backward(x, saved, grad)


class DistancePlan(TritonPlan[Distance]):
    """It saves nothing: the backward pass has to make the prototypes again in any case."""

    def __init__(self, x: Distance, differentiated: bool) -> None:
        super().__init__(x, differentiated)
        self.passes = passes_for(x.attention, differentiated, distance=True)
        batch, queries, n, _ = x.target.shape
        self.squares = batch, queries, x.attention.ways, self.passes.channel_blocks, n

    def lay_out(self, x: Distance) -> Distance:
        return Distance(self.passes.layout.lay_out(x.attention), *self.dense_terms(x))

    def dense_terms(self, x: Distance) -> tuple[Tensor, Tensor | None]:
        return self.dense(x.target), None if x.weights is None else self.dense(x.weights)

    def forward(self, x: Distance) -> tuple[Tensor, Saved]:
        squares = x.target.new_empty(self.squares, dtype=torch.float32)
        self.passes.forward(x.attention, None, DistanceTerms(x.target, x.weights, squares=squares))
        return squares.sum((3, 4)), ()

    def backward(self, x: Distance, saved: Saved, grad: Tensor) -> Gradients:
        target, weights = self.dense_terms(x)
        squares = None if weights is None else weights.new_empty(self.squares)
        residuals = Residuals(DistanceTerms(target, weights, grad, squares))
        gradients = *self.passes.backward(x.attention, saved, residuals), residuals.sums.neg_()
        return gradients if squares is None else (*gradients, squares.sum((2, 3)))
