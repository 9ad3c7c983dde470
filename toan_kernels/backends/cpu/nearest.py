"""`nearest` on the CPU. The kernels see the queries and the keys as lists of vectors."""

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from toan_kernels.backends.cpu.layout import CpuPlan
from toan_kernels.backends.cpu.runtime import (
    LANES,
    empty,
    gradient_of,
    padded,
    round_up,
    run,
    zeros,
)
from toan_kernels.backends.cpu.tomm import even_offsets
from toan_kernels.backends.plan import Gradients, Saved
from toan_kernels.inputs import Search

PIECE = 1 << 21  # elements that are copied at a time, where the kernels can't read a tensor itself
DENSE = 3  # keys for each match, up to which the backward pass is a matrix product
MOST_KEYS = 1 << 32  # in a batch; the kernels hold an index in 32 bits


def _read_in_place(vectors: Tensor) -> bool:
    whole_vectors = vectors.shape[1] % LANES == 0
    return vectors.dtype == torch.float32 and vectors.is_contiguous() and whole_vectors


def _pieces(tensor: Tensor) -> Iterator[tuple[int, Tensor]]:
    """Runs of the tensor's vectors as the kernels read them, each with the number of its first."""
    vectors = tensor.flatten(0, -2)
    if _read_in_place(vectors):
        yield 0, vectors
        return
    count = max(1, PIECE // round_up(vectors.shape[1]))
    for first in range(0, len(vectors), count):
        yield first, padded(vectors[first : first + count])


def _describe(x: Search, rows: tuple[int, Tensor], keys: tuple[int, Tensor]) -> dict[str, Any]:
    """The kernels' description of a search of one piece of the keys by one piece of the rows."""
    (_, queries, n, _), (_, supports, m, _) = x.query.shape, x.key.shape
    half = keys[1].dtype != torch.float32
    return {
        "first_row": rows[0],
        "query": rows[1],
        "first_key": keys[0],
        "key": None if half else keys[1],
        "half_key": keys[1].view(torch.int16) if half else None,
        "bfloat16": keys[1].dtype == torch.bfloat16,
        "offsets": x.offsets,
        "key_mask": None if x.key_mask is None else x.key_mask.contiguous(),
        "batch_rows": queries * n,
        "batch_keys": supports * m,
        "query_area": n,
        "key_area": m,
        "k": x.k,
        "euclidean": x.euclidean,
    }


def nearest_forward(x: Search) -> tuple[Tensor, Tensor]:
    (batch, queries, n, _), keys_in_batch = x.query.shape, x.key.shape[1:3].numel()
    if keys_in_batch > MOST_KEYS:
        raise ValueError(f"the cpu back end searches up to {MOST_KEYS} keys, got {keys_in_batch}")
    shape = batch, queries, x.ways, n, x.k
    # Until `nearest_results`, an index is held with its score: see csrc/cpu/nearest/best.h.
    values, indices = empty(*shape), zeros(*shape, dtype=torch.int64)
    if x.query.numel() and x.key.numel():
        keys = 0, x.key.flatten(0, -2)  # the search converts and pads them as it goes
        for rows in _pieces(x.query):
            run("nearest_search", _describe(x, rows, keys), indices)
    run("nearest_results", indices.view(-1, x.k), values)
    return values, indices


def nearest_backward(x: Search, indices: Tensor, grad: Tensor) -> tuple[Tensor, Tensor]:
    """The gradients of query and key."""
    if not (x.query.numel() and x.key.numel()):
        return x.query.new_zeros(x.query.shape), x.key.new_zeros(x.key.shape)
    matches = indices.contiguous(), grad.float().contiguous()
    if x.key.shape[1:3].numel() <= DENSE * x.ways * x.k and _are_small(x.query, x.key, grad):
        return _dense_backward(x, *matches)

    def query_gradient(rows: tuple[int, Tensor]) -> Tensor:
        sums = zeros(*rows[1].shape)
        for keys in _pieces(x.key):
            run("nearest_query_gradient", _describe(x, rows, keys), *matches, sums)
        return sums

    def key_gradient(keys: tuple[int, Tensor]) -> Tensor:
        sums = zeros(*keys[1].shape)
        for rows in _pieces(x.query):
            run("nearest_key_gradient", _describe(x, rows, keys), *matches, sums)
        return sums

    dquery = _joined(x.query, map(query_gradient, _pieces(x.query)))
    return dquery, _joined(x.key, map(key_gradient, _pieces(x.key)))


def _are_small(*tensors: Tensor) -> bool:
    """Whether all differences and weights are finite, so that a term of 0 adds exactly 0."""
    return all(abs(end.item()) < 1e38 for tensor in tensors for end in tensor.aminmax())


def _dense_backward(x: Search, indices: Tensor, grad: Tensor) -> tuple[Tensor, Tensor]:
    """From the gradient of every score, which is 0 for a key that hasn't won."""
    (batch, queries, n, _), (_, supports, m, _) = x.query.shape, x.key.shape
    count = supports * m
    if x.shots * m * x.k == 1 and x.key_mask is None:  # a class's only key always wins
        weights = grad[..., 0].transpose(2, 3)
    else:
        assert x.offsets is not None
        places = (indices + x.offsets[:-1, None, None].long() * m).masked_fill_(indices < 0, count)
        weights = zeros(batch, queries, n, count + 1)  # the last takes the absent matches
        weights.scatter_(3, places.transpose(2, 3).flatten(3), grad.transpose(2, 3).flatten(3))
        weights = weights[..., :count]
    rows, keys = padded(x.query.flatten(1, 2)), padded(x.key.flatten(1, 2))

    def gradient(tensor: Tensor, weights: Tensor, own: Tensor, other: Tensor) -> Tensor:
        weights, sums = weights.contiguous(), zeros(*own.shape)
        run("nearest_dense_gradient", weights, own, other, x.euclidean, sums)
        return gradient_of(tensor, sums).view(tensor.shape)

    dquery = gradient(x.query, weights, rows, keys)
    return dquery, gradient(x.key, weights.permute(0, 3, 1, 2), keys, rows)


def _joined(tensor: Tensor, pieces: Iterator[Tensor]) -> Tensor:
    """The tensor's gradient, from the padded float32 gradients of its pieces."""
    vectors = tensor.flatten(0, -2)
    if _read_in_place(vectors):
        return next(pieces).view(tensor.shape)
    gradient, first = empty(*vectors.shape, dtype=tensor.dtype), 0
    for piece in pieces:
        gradient[first : first + len(piece)] = piece[:, : vectors.shape[1]]
        first += len(piece)
    return gradient.view(tensor.shape)


class NearestPlan(CpuPlan[Search]):
    def __init__(self, x: Search, differentiated: bool) -> None:
        super().__init__(x, differentiated)
        self.offsets = even_offsets(x)

    def forward(self, x: Search) -> tuple[tuple[Tensor, Tensor], Saved]:
        values, indices = nearest_forward(self._with_offsets(x))
        return (values, indices), (indices,)

    def backward(self, x: Search, saved: Saved, grad: Tensor) -> Gradients:
        return nearest_backward(self._with_offsets(x), saved[0], grad)

    def _with_offsets(self, x: Search) -> Search:
        return x._replace(offsets=self.offsets) if x.offsets is None else x
