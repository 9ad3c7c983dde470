"""Each query position's best matches among the positions of a class's shots."""

from collections.abc import Sequence
from typing import Literal, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

import toan_kernels.backends.torch as torch_backend
from toan_kernels.backends.plan import Gradients
from toan_kernels.backends.select import Backend
from toan_kernels.backends.torch.classes import first_supports
from toan_kernels.inputs import Search, at_least_float32
from toan_kernels.ops.common import checks, eager
from toan_kernels.ops.common.checks import Layout
from toan_kernels.ops.common.episode import Episode
from toan_kernels.ops.common.labels import count_ways
from toan_kernels.ops.common.traced import CustomOp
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
    if labels is not None and ways is None:
        ways = count_ways(labels)
    tensors, options = (query, key, key_mask, labels), (layout, ways, k, metric)
    call, run = eager.find(NEAREST, _SearchCall, tensors, options, backend)
    query, key, _, offsets, key_mask = call.flatten(query, key, None, key_mask, labels)
    values, indices = run(Search(query, key, offsets, key_mask, call.shots, call.k, call.euclidean))
    return Nearest(call.restore(values, call.k), call.restore(indices, call.k))


class _SearchCall(Episode):
    def __init__(
        self,
        query: Tensor,
        key: Tensor,
        key_mask: Tensor | None,
        labels: Tensor | None,
        layout: str,
        ways: int | None,
        k: int,
        metric: str,
    ) -> None:
        if metric not in ("dot", "euclidean"):
            raise ValueError(f"metric must be 'dot' or 'euclidean', got {metric!r}")
        self.k, self.euclidean = checks.positive_size("k", k), metric == "euclidean"
        super().__init__(query, key, None, key_mask, labels, layout, ways)
        if labels is not None and _is_for_onnx():
            raise ValueError("ONNX can't sort the keys by `labels`: pad the shots, with `key_mask`")
        if self.euclidean:  # autocast lowers the precision of a product, but not that of `cdist`
            self.dtype = torch.promote_types(query.dtype, key.dtype)


class _SearchOp(CustomOp[Search]):
    """The torch back end runs inside this op too, so that a compiler doesn't unroll its loops."""

    def __call__(self, x: Search, backend: str) -> tuple[Tensor, Tensor]:
        if _is_for_onnx():
            indices = _indices_by_topk(x)
            return _scores_at(x, indices), indices
        if not transformed() or backend == "reference" or x.query.numel() == 0:
            return super().__call__(x, backend)
        # The search has no derivative, so only the winners' scores are plain ops.
        detached = x._replace(query=x.query.detach(), key=x.key.detach())
        _, indices = super().__call__(detached, backend)
        return _scores_at(x, indices), indices

    def gradients(self, x: Search, kept: Sequence[Tensor], grad: Tensor, backend: str) -> Gradients:
        if torch.is_grad_enabled():  # create_graph=True. The reference would write all the scores
            return torch_backend.nearest_backward(x, kept[0], grad)
        return super().gradients(x, kept, grad, backend)


def _is_for_onnx() -> bool:
    """ONNX knows no custom op, and no stable sort. `torch.onnx` is slow to import, so ask last."""
    exporting = torch.compiler.is_exporting() or torch.jit.is_tracing()
    return exporting and torch.onnx.is_in_onnx_export()


def _indices_by_topk(x: Search) -> Tensor:
    """From all the scores at once. In ONNX, unlike in PyTorch, a tie goes to the lowest index."""
    (batch, queries, n, _), length = x.query.shape, x.shots * x.key.shape[2]
    rows, keys = (at_least_float32(tensor.detach()).flatten(1, 2) for tensor in (x.query, x.key))
    if x.euclidean:  # −|q − k|² = 2 (q·k − |k|² / 2) − |q|², whose terms cancel in float32
        rows, keys = rows.double(), keys.double()
        scores = rows @ keys.mT - keys.square().sum(-1)[:, None] / 2
    else:
        scores = rows @ keys.mT
    if x.key_mask is not None:
        scores = scores.where(x.key_mask.flatten(1)[:, None], -torch.inf)
    scores = scores.view(batch, queries, n, x.ways, length)
    if length < x.k:
        scores = F.pad(scores, (0, x.k - length), value=-torch.inf)
    best, indices = scores.topk(x.k)
    return indices.where(best != -torch.inf, -1).transpose(2, 3)


def _scores_at(x: Search, indices: Tensor) -> Tensor:
    firsts = first_supports(x, torch.arange(x.ways, device=x.key.device))
    places = (firsts[:, None, None] * x.key.shape[2] + indices).clamp_min(0)
    episodes = torch.arange(x.key.shape[0], device=x.key.device).view(-1, 1, 1, 1, 1)
    found = indices >= 0
    keys = at_least_float32(x.key).flatten(1, 2)[episodes, places]  # [B, P, C, n, k, d]
    keys, query = keys.where(found[..., None], 0), at_least_float32(x.query)[:, :, None, :, None]
    scores = -(query - keys).square().sum(-1) if x.euclidean else (query * keys).sum(-1)
    return scores.where(found, -torch.inf)


def _fake(x: Search) -> tuple[Tensor, Tensor]:
    batch, queries, n, _ = x.query.shape
    shape = batch, queries, x.ways, n, x.k
    dtype = torch.promote_types(x.query.dtype, torch.float32)
    return x.query.new_empty(shape, dtype=dtype), x.query.new_empty(shape, dtype=torch.int64)


NEAREST = _SearchOp(
    Search,
    "Tensor query, Tensor key, Tensor? offsets, Tensor? key_mask, SymInt shots, SymInt k, "
    "bool euclidean",
    _fake,
    results=2,
    gradients=2,
)
