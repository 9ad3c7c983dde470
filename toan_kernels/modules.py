"""The ops with the convs and batch norms that the paper gives them."""

import math

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from toan_kernels import arguments
from toan_kernels.backends import Backend
from toan_kernels.batch_norm import fold_batch, fold_running
from toan_kernels.conv_block import normalise
from toan_kernels.functional import Softmax, gpbp, tomm

SLOPE = 0.2  # of d's LeakyReLU; the paper gives none, and this is DN4's


def _expect_channels(name: str, maps: Tensor, channels: int) -> None:
    if arguments.operand(name, maps, bias=True).dim() < 4 or maps.shape[-3] != channels:
        raise ValueError(
            f"{name} must be a batch of maps […, {channels}, h, w], got shape {list(maps.shape)}"
        )


class Embedding(nn.Module):
    """d of Eq. 5: a 1×1 conv, batch norm and LeakyReLU."""

    def __init__(self, channels: int, key_channels: int) -> None:
        super().__init__()
        self.conv = nn.Conv2d(channels, key_channels, 1)
        self.norm = nn.BatchNorm2d(key_channels)

    def forward(self, batches: list[Tensor], backend: Backend) -> list[Tensor]:
        """Each […, c, h, w] → […, c′, h, w], all as one batch whatever their map sizes."""
        batches = [maps.movedim(-3, -1) for maps in batches]
        rows = [maps.flatten(0, -2) for maps in batches]
        if self.norm.training:
            joint = F.linear(torch.cat(rows), self.conv.weight.flatten(1), self.conv.bias)
            # Every map's positions divide into runs of this length, which serve as small maps.
            run = math.gcd(*(maps.shape[-3] * maps.shape[-2] for maps in batches))
            joint = joint.view(-1, 1, run, joint.shape[1]).movedim(-1, 1)
            joint = normalise(joint, self.norm, SLOPE, False, backend).movedim(1, -1).flatten(0, 2)
            rows = list(joint.split([part.shape[0] for part in rows]))
        else:
            weight, bias = fold_running(self.conv, self.norm)
            weight, bias = weight.flatten(1), bias.to(weight.dtype)
            rows = [F.leaky_relu_(F.linear(part, weight, bias), SLOPE) for part in rows]
        return [
            part.unflatten(0, maps.shape[:-1]).movedim(-1, -3)
            for part, maps in zip(rows, batches, strict=True)
        ]


class TOMM(nn.Module):
    """The target-oriented matching mechanism (Eq. 5 and 6).

    Args:
        channels: c, of the query and support maps.
        key_channels: c′, of the embedding d. None attends on the maps themselves.
        shared: whether one module is both d_α (supports) and d_β (queries).
        softmax, backend: as in `tomm`.
    """

    def __init__(
        self,
        channels: int,
        key_channels: int | None = 64,
        *,
        shared: bool = True,
        softmax: Softmax = "per_shot",
        backend: Backend = "auto",
    ) -> None:
        super().__init__()
        if channels < 1 or (key_channels is not None and key_channels < 1):
            raise ValueError(
                f"channels and key_channels must be positive, got {channels} and {key_channels}"
            )
        self.channels, self.softmax, self.backend = channels, softmax, backend
        self.d = None if key_channels is None else Embedding(channels, key_channels)
        self.d_query = None if key_channels is None or shared else Embedding(channels, key_channels)

    def embed(self, query: Tensor, support: Tensor) -> tuple[Tensor, Tensor]:
        """d_β(query) and d_α(support), the attention's query and key (Eq. 5)."""
        _expect_channels("query", query, self.channels)
        _expect_channels("support", support, self.channels)
        if self.d is None:
            return query, support
        if self.d_query is not None:
            return self.d_query([query], self.backend)[0], self.d([support], self.backend)[0]
        key, query = self.d([support, query], self.backend)
        return query, key

    def forward(
        self, query: Tensor, support: Tensor, labels: Tensor | None = None, ways: int | None = None
    ) -> Tensor:
        """[…, P, c, h, w] and […, C, K, c, h′, w′] (or […, S, c, h′, w′] with labels [S]) →
        prototypes […, P, C, c, h, w]."""
        query, key = self.embed(query, support)
        return tomm(
            query,
            key,
            support,
            labels=labels,
            ways=ways,
            softmax=self.softmax,
            backend=self.backend,
        )


class GPBP(nn.Module):
    """Group pair-wise bilinear pooling (Eq. 7–11): U and V, each with batch norm and ReLU.

    Args:
        channels: c, of the prototypes and the query.
        bilinear_dim: M.
        groups: N, which divides c and M.
        backend: as in `gpbp`.
    """

    def __init__(
        self, channels: int, bilinear_dim: int = 1024, groups: int = 4, *, backend: Backend = "auto"
    ) -> None:
        super().__init__()
        if min(channels, bilinear_dim, groups) < 1 or channels % groups or bilinear_dim % groups:
            raise ValueError(
                f"groups ({groups}) must divide channels ({channels}) and bilinear_dim "
                f"({bilinear_dim}), and all three must be positive"
            )
        self.backend = backend
        self.u = nn.Conv2d(channels, bilinear_dim, 1, groups=groups, bias=False)
        self.v = nn.Conv2d(channels, bilinear_dim, 1, groups=groups, bias=False)
        self.u_norm = nn.BatchNorm2d(bilinear_dim)
        self.v_norm = nn.BatchNorm2d(bilinear_dim)

    def folded(self) -> dict[str, Tensor]:
        """`u`, `v`, `u_bias` and `v_bias` with the running statistics folded in, for the ops."""
        u, u_bias = fold_running(self.u, self.u_norm)
        v, v_bias = fold_running(self.v, self.v_norm)
        return {"u": u, "v": v, "u_bias": u_bias, "v_bias": v_bias}

    def _fold(self, conv: nn.Conv2d, norm: nn.BatchNorm2d, maps: Tensor) -> tuple[Tensor, ...]:
        if norm.training and maps.numel():
            return fold_batch(conv, norm, maps, self.backend)
        return *fold_running(conv, norm), maps

    def forward(
        self,
        prototypes: Tensor,
        query: Tensor,
        conv_weight: Tensor | None = None,
        conv_bias: Tensor | None = None,
        conv_padding: int = 0,
    ) -> Tensor:
        """[…, P, C, c, h, w] and […, P, c, h, w] → Z […, P, C, M, h, w], or its 3×3 conv."""
        _expect_channels("prototypes", prototypes, self.u.in_channels)
        _expect_channels("query", query, self.v.in_channels)
        u, u_bias, prototypes = self._fold(self.u, self.u_norm, prototypes)
        v, v_bias, query = self._fold(self.v, self.v_norm, query)
        return gpbp(
            prototypes,
            query,
            u=u,
            v=v,
            u_bias=u_bias,
            v_bias=v_bias,
            conv_weight=conv_weight,
            conv_bias=conv_bias,
            conv_padding=conv_padding,
            backend=self.backend,
        )
