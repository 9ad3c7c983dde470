"""TOMM with its embedding d (Eq. 5 and 6)."""

import math

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from toan_kernels.backends.select import Backend
from toan_kernels.nn.batch_norm import call_norm, fold_running, split_bias
from toan_kernels.nn.conv_block import normalise
from toan_kernels.nn.plain import foldable, is_plain
from toan_kernels.ops.common.attention import Softmax, dropout_rate
from toan_kernels.ops.common.checks import expect_channels
from toan_kernels.ops.tomm import tomm
from toan_kernels.private import BatchNorm

SLOPE = 0.2  # of d's LeakyReLU; the paper gives none, and this is DN4's


class Embedding(nn.Module):
    """d of Eq. 5: a 1×1 conv, batch norm and LeakyReLU, on maps [N, c, h, w]."""

    def __init__(self, channels: int, key_channels: int) -> None:
        super().__init__()
        self.conv = nn.Conv2d(channels, key_channels, 1)
        self.norm = nn.BatchNorm2d(key_channels)

    def fusible(self) -> bool:
        return foldable(self.conv, self.norm, 1) and self.conv.groups == 1

    def forward(self, maps: Tensor, backend: Backend = "auto") -> Tensor:
        if not self.fusible():
            return F.leaky_relu(call_norm(self.norm, self.conv(maps)), SLOPE)
        maps = maps.movedim(1, -1)
        if self.norm.training:
            added, left_out = split_bias(self.conv, backend)
            maps = F.linear(maps, self.conv.weight.flatten(1), added).movedim(-1, 1)
            return normalise(maps, left_out, self.norm, SLOPE, False, backend)
        return embed(maps, *fold_running(self.conv, self.norm, backend)).movedim(-1, 1)


def embed(maps: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
    """d on maps […, c], with its batch norm folded into this weight and bias."""
    rows = F.linear(maps.flatten(0, -2), weight.flatten(1), bias.to(weight))
    return F.leaky_relu_(rows, SLOPE).view(*maps.shape[:-1], weight.shape[0])


class TOMM(nn.Module):
    """The target-oriented matching mechanism (Eq. 5 and 6).

    Args:
        channels: c, of the query and support maps.
        key_channels: c′, of the embedding d. None attends on the maps themselves.
        shared: whether one module is both d_α (supports) and d_β (queries).
        dropout: on the attention weights, in training mode.
        softmax, backend: as in `tomm`.
    """

    def __init__(
        self,
        channels: int,
        key_channels: int | None = 64,
        *,
        shared: bool = True,
        softmax: Softmax = "per_shot",
        dropout: float = 0.0,
        backend: Backend = "auto",
    ) -> None:
        super().__init__()
        if channels < 1 or (key_channels is not None and key_channels < 1):
            raise ValueError(
                f"channels and key_channels must be positive, got {channels} and {key_channels}"
            )
        self.channels, self.softmax, self.backend = channels, softmax, backend
        self.dropout = dropout_rate("dropout", dropout)
        self.d = None if key_channels is None else Embedding(channels, key_channels)
        self.d_query = None if key_channels is None or shared else Embedding(channels, key_channels)

    def fusible(self) -> bool:
        return all(d is None or is_plain(d, Embedding) for d in (self.d, self.d_query))

    def embed(self, query: Tensor, support: Tensor) -> tuple[Tensor, Tensor]:
        """d_β(query) and d_α(support), the attention's query and key (Eq. 5).

        A shared d takes both as one batch, so that they share their batch statistics.
        """
        expect_channels("query", query, self.channels)
        expect_channels("support", support, self.channels)
        d = self.d
        if d is None:
            return query, support
        if self.d_query is not None:
            return self._call(self.d_query, query), self._call(d, support)
        same_size = support.shape[-2:] == query.shape[-2:]
        # Without batch statistics two calls equal one, and save a copy. But a changed d is called
        # once where it can be, as its hooks expect.
        if not _has_batch_statistics(d) and (is_plain(d, Embedding) or not same_size):
            return self._call(d, query), self._call(d, support)
        if same_size:
            return self._embed_as_maps(d, query, support)
        return self._embed_as_runs(d, query, support)

    def _embed_as_maps(self, d: nn.Module, query: Tensor, support: Tensor) -> tuple[Tensor, Tensor]:
        supports, queries = (maps.movedim(-3, -1).flatten(0, -4) for maps in (support, query))
        embedded = self._call(d, torch.cat([supports, queries]).movedim(-1, 1))
        keys, queries = embedded.split([supports.shape[0], queries.shape[0]])
        return queries.unflatten(0, query.shape[:-3]), keys.unflatten(0, support.shape[:-3])

    def _embed_as_runs(self, d: nn.Module, query: Tensor, support: Tensor) -> tuple[Tensor, Tensor]:
        """Maps of two sizes make one batch as runs of positions, since d treats positions alike."""
        length = math.gcd(math.prod(query.shape[-2:]), math.prod(support.shape[-2:]))

        def cut(maps: Tensor) -> Tensor:
            return maps.movedim(-3, -1).reshape(-1, 1, length, self.channels).movedim(-1, 1)

        def join(runs: Tensor, like: Tensor) -> Tensor:
            shape = *like.shape[:-3], *like.shape[-2:], runs.shape[1]
            return runs.movedim(1, -1).reshape(shape).movedim(-1, -3)

        queries, keys = self._embed_as_maps(d, cut(query), cut(support))
        return join(queries, query), join(keys, support)

    def _call(self, d: nn.Module, maps: Tensor) -> Tensor:
        batch = maps.flatten(0, -4)
        out = d(batch, backend=self.backend) if is_plain(d, Embedding) else d(batch)
        return out.unflatten(0, maps.shape[:-3])

    def forward(
        self,
        query: Tensor,
        support: Tensor,
        labels: Tensor | None = None,
        ways: int | None = None,
        key_mask: Tensor | None = None,
    ) -> Tensor:
        """[…, P, c, h, w] and […, C, K, c, h′, w′] (or […, S, c, h′, w′] with labels [S]) →
        prototypes […, P, C, c, h, w]."""
        return tomm(
            *self.embed(query, support),
            support,
            labels=labels,
            ways=ways,
            softmax=self.softmax,
            key_mask=key_mask,
            dropout_p=self.dropout if self.training else 0.0,
            backend=self.backend,
        )


def _has_batch_statistics(d: nn.Module) -> bool:
    norms = (m for m in d.modules() if isinstance(m, BatchNorm))
    return any(norm.training or norm.running_mean is None for norm in norms)
