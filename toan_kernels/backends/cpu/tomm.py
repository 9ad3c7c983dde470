"""TOMM on the CPU."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from toan_kernels.backends.cpu import layout
from toan_kernels.backends.cpu.runtime import (
    empty,
    empty_padded,
    gradient_of,
    kernel_type,
    kernels,
    padded,
    padded_width,
    trimmed,
)
from toan_kernels.backends.plan import Gradients, Saved
from toan_kernels.inputs import Attention, Search


def even_offsets(x: Attention | Search) -> Tensor | None:
    """The kernels always read offsets, so a plan keeps those of a call without labels."""
    if x.offsets is not None:
        return None
    return torch.arange(0, x.key.shape[1] + 1, x.shots, dtype=torch.int32, device="cpu")


class TommPlan(layout.CpuPlan[Attention]):
    saves = True

    def __init__(self, x: Attention, differentiated: bool) -> None:
        super().__init__(x, differentiated)
        (batch, queries, n, d), (_, supports, m, c) = x.query.shape, x.value.shape
        self.dtype = dtype = kernel_type(x.query)
        self.kernels, self.offsets = kernels(dtype), even_offsets(x)
        # Whether the kernels can take the tensors as they are, unpadded and in their own type.
        whole_vectors = (padded_width(d, dtype), padded_width(c, dtype)) == (d, c)
        self.direct = whole_vectors and dtype == x.query.dtype
        # Saving the weights spares the backward pass a product. It is done where there are at most
        # half as many of them as the prototypes have elements.
        self.keep = differentiated and x.seed is None and 2 * supports * m <= x.ways * c
        self.small = max(t.numel() for t in x[:3]) < layout.FEWEST
        self.saves_statistics = differentiated and not self.keep
        self.statistics_shape = batch, supports, m if self.keep else 2, queries * n
        self.out_shape = batch, queries, x.ways, n, padded_width(c, dtype)

    def lay_out(self, x: Attention) -> Attention:
        dense: Callable[[Tensor], Tensor] = Tensor.contiguous if self.small else self.dense
        query, key = dense(x.query), dense(x.key)
        value = key if x.value is x.key else dense(x.value)
        key_mask = None if x.key_mask is None else x.key_mask.contiguous()
        return Attention(query, key, value, x.offsets, key_mask, *x[5:])

    def describe(self, x: Attention) -> dict[str, Any]:
        """The kernels' description of x."""
        query, key, value = x.query, x.key, x.value
        if not self.direct:
            query, key = padded(query, self.dtype), padded(key, self.dtype)
            value = key if value is x.key else padded(value, self.dtype)
        return {
            "query": query,
            "key": key,
            "value": value,
            "offsets": self.offsets if x.offsets is None else x.offsets,
            "key_mask": x.key_mask,
            "seed": x.seed,
            "joint": x.joint,
            "scale": x.scale,
            "dropout_p": x.dropout_p,
            "keep": self.keep,
        }

    def empty_statistics(self, x: Attention) -> Tensor:
        """Each softmax's highest score and inverse sum, or with `keep` all of its weights."""
        statistics = empty(*self.statistics_shape)
        # A joint softmax writes only the statistics of each class's first shot.
        return statistics.zero_() if x.joint else statistics

    def empty_gradients(self, x: Attention) -> dict[str, Tensor]:
        names = "query", "key", "value"
        return {name: empty_padded(*getattr(x, name).shape, dtype=self.dtype) for name in names}

    def forward(self, x: Attention) -> tuple[Tensor, Saved]:
        out = empty(*self.out_shape, dtype=self.dtype)
        statistics = self.empty_statistics(x) if self.differentiated else None
        self.kernels["tomm_forward"](self.describe(x), statistics, out, torch.get_num_threads())
        return out if self.direct else trimmed(out, x.value.shape[-1], x.query.dtype), (statistics,)

    def backward(self, x: Attention, saved: Saved, grad: Tensor) -> Gradients:
        found = self.empty_gradients(x)
        inputs = self.describe(x), *saved, padded(grad, self.dtype)
        self.kernels["tomm_backward"](*inputs, found, torch.get_num_threads())
        return trimmed_gradients(x, found)


def trimmed_gradients(x: Attention, gradients: dict[str, Tensor]) -> tuple[Tensor, Tensor, Tensor]:
    return (
        gradient_of(x.query, gradients["query"]),
        gradient_of(x.key, gradients["key"]),
        gradient_of(x.value, gradients["value"]),
    )
