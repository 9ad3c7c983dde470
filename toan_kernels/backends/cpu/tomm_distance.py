"""TOMM's distances on the CPU. The kernels give each position's square, [B, P, C, n]."""

from torch import Tensor

from toan_kernels.backends.cpu import tomm
from toan_kernels.backends.cpu.runtime import (
    empty,
    empty_padded,
    gradient_of,
    kernel_type,
    padded,
    run,
)
from toan_kernels.inputs import Distance


def _empty_squares(x: Distance) -> Tensor:
    batch, queries, n, _ = x.target.shape
    return empty(batch, queries, x.attention.ways, n)


def _weighted(squares: Tensor, x: Distance) -> Tensor:
    return squares if x.weights is None else squares * x.weights[:, :, None]


def tomm_distance_forward(x: Distance, differences: Tensor | None = None) -> tuple[Tensor, Tensor]:
    """If `differences` is given, it receives each prototype − target, [B, P, C, n, c].

    The inputs must then need no conversion and no padding: float32, with c a multiple of 16.
    """
    dtype, statistics = kernel_type(x.target), tomm.empty_statistics(x.attention)
    inputs = tomm.attention(x.attention, dtype), statistics, padded(x.target, dtype)
    squares = _empty_squares(x)
    run("tomm_distance_forward", *inputs, squares, differences, dtype=dtype)
    return _weighted(squares, x).sum(-1), statistics


def tomm_distance_backward(
    x: Distance, statistics: Tensor, grad: Tensor, differences: Tensor | None = None
) -> tuple[Tensor, Tensor, Tensor, Tensor, Tensor | None]:
    """The gradients of query, key, value, target and weights."""
    dtype, squares, grad = kernel_type(x.target), _empty_squares(x), grad[..., None]
    inputs = tomm.attention(x.attention, dtype), statistics, padded(x.target, dtype)
    dsquares = _weighted(grad, x).expand_as(squares).contiguous()
    gradients = tomm.empty_gradients(x.attention, dtype)
    dtarget = empty_padded(*x.target.shape, dtype=dtype)
    outputs = gradients, dtarget, None if x.weights is None else squares
    run("tomm_distance_backward", *inputs, dsquares, *outputs, differences, dtype=dtype)
    dweights = None if x.weights is None else (grad * squares).sum(2)
    dquery, dkey, dvalue = tomm.trimmed_gradients(x.attention, gradients)
    return dquery, dkey, dvalue, gradient_of(x.target, dtarget), dweights
