"""TOMM's distances on the CPU. The kernels give each position's square, [B, P, C, n]."""

from torch import Tensor

from toan_kernels.cpu import tomm
from toan_kernels.cpu.runtime import empty, empty_padded, gradient_of, kernel_type, padded, run
from toan_kernels.inputs import Distance


def _empty_squares(x: Distance) -> Tensor:
    batch, queries, n, _ = x.target.shape
    return empty(batch, queries, x.attention.ways, n)


def _weighted(squares: Tensor, x: Distance) -> Tensor:
    return squares if x.weights is None else squares * x.weights[:, :, None]


def tomm_distance_forward(x: Distance) -> tuple[Tensor, Tensor]:
    dtype, stats = kernel_type(x.target), tomm.empty_statistics(x.attention)
    inputs = tomm.attention(x.attention, dtype), stats, padded(x.target, dtype)
    squares = _empty_squares(x)
    run("tomm_distance_forward", *inputs, squares, dtype=dtype)
    return _weighted(squares, x).sum(-1), stats


def tomm_distance_backward(
    x: Distance, statistics: Tensor, grad: Tensor
) -> tuple[Tensor, Tensor, Tensor, Tensor, Tensor | None]:
    """The gradients of query, key, value, target and weights."""
    dtype, squares, grad = kernel_type(x.target), _empty_squares(x), grad[..., None]
    inputs = tomm.attention(x.attention, dtype), statistics, padded(x.target, dtype)
    dsquares = _weighted(grad, x).expand_as(squares).contiguous()
    found = tomm.empty_gradients(x.attention, dtype)
    dtarget = empty_padded(*x.target.shape, dtype=dtype)
    again = None if x.weights is None else squares
    run("tomm_distance_backward", *inputs, dsquares, found, dtarget, again, dtype=dtype)
    dweights = None if x.weights is None else (grad * squares).sum(2)
    return *tomm.trimmed_gradients(x.attention, found), gradient_of(x.target, dtarget), dweights
