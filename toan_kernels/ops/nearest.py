"""Each query position's best matches among the positions of a class's shots."""

from typing import Any, Literal, NamedTuple

import torch
from torch import Tensor

import toan_kernels.backends.torch as torch_backend
from toan_kernels.backends import reference
from toan_kernels.backends.select import Backend, package
from toan_kernels.inputs import Search, at_least_float32, contiguous, needs_gradient
from toan_kernels.ops.common import checks, choice
from toan_kernels.ops.common.checks import Layout
from toan_kernels.ops.common.eager import call
from toan_kernels.ops.common.episode import lay_out
from toan_kernels.private import transformed

Metric = Literal["dot", "euclidean"]


class Nearest(NamedTuple):
    values: Tensor
    indices: Tensor


def nearest(
    query: Tensor,
    key: Tensor,
    *,
    k: int = 1,
    metric: Metric = "dot",
    layout: Layout = "maps",
    labels: Tensor | None = None,
    ways: int | None = None,
    key_mask: Tensor | None = None,
    backend: Backend = "auto",
) -> Nearest:
    """For each query position, its k best matches among all the positions of a class's shots.

    Args:
        query: […, P, d, h, w].
        key: […, C, K, d, h′, w′], or […, S, d, h′, w′] with `labels`.
        k: the number of matches.
        metric: "dot", or "euclidean" for minus the squared distance. For cosines, normalise first.

    The other arguments are those of `tomm`.

    Returns:
        `values` and `indices`, best first: […, P, C, k, h, w], or […, P, C, n, k] for tokens.
        The values are differentiable, and float32 for half types. An index is shot · m + position,
        with shots counted within the class, and a tie goes to the lowest. With fewer than k keys
        left, the rest are −inf with index −1, and get no gradient.
    """
    if metric not in ("dot", "euclidean"):
        raise ValueError(f"metric must be 'dot' or 'euclidean', got {metric!r}")
    k = checks.positive_size("k", k)
    e, axes = lay_out(query, key, None, key_mask, layout, labels, ways, backend)
    x = Search(e.query, e.key, e.offsets, e.key_mask, e.shots, k, metric == "euclidean")
    values, indices = run(x, backend)
    return Nearest(axes.restore(values), axes.restore(indices))


def run(x: Search, backend: str) -> tuple[Tensor, Tensor]:
    differentiated = needs_gradient(x.query, x.key)
    backend = choice.backend_for("nearest", x, backend, differentiated)
    if backend == "reference":
        return reference.nearest(x)
    if transformed():  # the search has no derivative, so only the winners' scores are plain ops
        detached = x._replace(query=x.query.detach(), key=x.key.detach())
        _, indices = nearest_forward(*detached, False, backend)
        return _scores_at(x, indices), indices
    return call(nearest_forward, *x, differentiated, backend)


def _scores_at(x: Search, indices: Tensor) -> Tensor:
    places = (x.offsets[:-1, None, None].long() * x.key.shape[2] + indices).clamp_min(0)
    episodes = torch.arange(x.key.shape[0], device=x.key.device).view(-1, 1, 1, 1, 1)
    found = indices >= 0
    keys = at_least_float32(x.key).flatten(1, 2)[episodes, places]  # [B, P, C, n, k, d]
    keys, query = keys.where(found[..., None], 0), at_least_float32(x.query)[:, :, None, :, None]
    scores = -(query - keys).square().sum(-1) if x.euclidean else (query * keys).sum(-1)
    return scores.where(found, -torch.inf)


# The torch back end runs inside these ops too, so that a compiler doesn't unroll its loops.
@torch.library.custom_op("toan::nearest", mutates_args=())
def nearest_forward(
    query: Tensor,
    key: Tensor,
    offsets: Tensor,
    key_mask: Tensor | None,
    shots: int,
    k: int,
    euclidean: bool,
    differentiated: bool,
    backend: str,
) -> tuple[Tensor, Tensor]:
    x = Search._make([*contiguous(query, key, offsets, key_mask), shots, k, euclidean])
    return package(choice.settle("nearest", x, backend, differentiated)).nearest_forward(x)


@nearest_forward.register_fake
def _(query: Tensor, key: Tensor, offsets: Tensor, *options: Any) -> tuple[Tensor, Tensor]:
    (batch, queries, n, _), (_, _, k, *_) = query.shape, options
    shape = batch, queries, offsets.shape[0] - 1, n, k
    dtype = torch.promote_types(query.dtype, torch.float32)
    return query.new_empty(shape, dtype=dtype), query.new_empty(shape, dtype=torch.int64)


@torch.library.custom_op("toan::nearest_backward", mutates_args=())
def nearest_backward(
    grad: Tensor,
    indices: Tensor,
    query: Tensor,
    key: Tensor,
    offsets: Tensor,
    key_mask: Tensor | None,
    shots: int,
    k: int,
    euclidean: bool,
    backend: str,
) -> tuple[Tensor, Tensor]:
    """Indices mean the same on every back end, so this need not be the forward pass's."""
    x = Search._make([*contiguous(query, key, offsets, key_mask), shots, k, euclidean])
    kernels = package(choice.settle("nearest", x, backend, True))
    return kernels.nearest_backward(x, indices.contiguous(), grad.contiguous())


@nearest_backward.register_fake
def _(grad: Tensor, indices: Tensor, query: Tensor, key: Tensor, *_: Any) -> tuple[Tensor, Tensor]:
    return query.new_empty(query.shape), key.new_empty(key.shape)


def _setup_context(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, Tensor]) -> None:
    query, key, offsets, key_mask, shots, k, euclidean, _, ctx.backend = inputs
    _, indices = output
    ctx.save_for_backward(indices, query, key, offsets, key_mask)
    ctx.options = shots, k, euclidean
    ctx.set_materialize_grads(False)


def _backward(ctx: Any, grad: Tensor | None, _: None) -> tuple[Tensor | None, ...]:
    indices, query, key, offsets, key_mask = ctx.saved_tensors
    x = Search(query, key, offsets, key_mask, *ctx.options)
    if grad is None:
        dquery = dkey = None
    elif torch.is_grad_enabled():  # create_graph=True
        dquery, dkey = torch_backend.nearest_backward(x, indices, grad)
    else:
        dquery, dkey = call(nearest_backward, grad, indices, *x, ctx.backend)
    return dquery, dkey, *[None] * 7


nearest_forward.register_autograd(_backward, setup_context=_setup_context)
