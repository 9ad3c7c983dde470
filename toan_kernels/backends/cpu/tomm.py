"""TOMM on the CPU."""

from typing import Any

import torch
from torch import Tensor

from toan_kernels.backends.cpu.runtime import (
    empty,
    empty_padded,
    gradient_of,
    kernel_type,
    padded,
    run,
    trimmed,
    zeros,
)
from toan_kernels.inputs import Attention


def attention(x: Attention, dtype: torch.dtype) -> dict[str, Any]:
    """The kernels' description of x, which reads the shots from the offsets."""
    fields = x._asdict()
    del fields["shots"]
    query, key = padded(x.query, dtype), padded(x.key, dtype)
    value = key if x.value is x.key else padded(x.value, dtype)
    return fields | {"query": query, "key": key, "value": value}


def empty_statistics(x: Attention) -> Tensor:
    """Each softmax's highest score and inverse sum, or with `keep` all of its weights."""
    (batch, supports, m, _), rows = x.key.shape, x.query.shape[1] * x.query.shape[2]
    shape = batch, supports, m if x.keep else 2, rows
    # A joint softmax writes only the statistics of each class's first shot.
    return zeros(*shape) if x.joint else empty(*shape)


def empty_gradients(x: Attention, dtype: torch.dtype) -> dict[str, Tensor]:
    names = "query", "key", "value"
    return {name: empty_padded(*getattr(x, name).shape, dtype=dtype) for name in names}


def trimmed_gradients(x: Attention, gradients: dict[str, Tensor]) -> tuple[Tensor, Tensor, Tensor]:
    return (
        gradient_of(x.query, gradients["query"]),
        gradient_of(x.key, gradients["key"]),
        gradient_of(x.value, gradients["value"]),
    )


def tomm_forward(x: Attention) -> tuple[Tensor, Tensor]:
    (batch, queries, n, _), channels = x.query.shape, x.value.shape[-1]
    dtype, stats = kernel_type(x.query), empty_statistics(x)
    out = empty_padded(batch, queries, x.ways, n, channels, dtype=dtype)
    run("tomm_forward", attention(x, dtype), stats, out, dtype=dtype)
    return trimmed(out, channels, x.query.dtype), stats


def tomm_backward(
    x: Attention, out: Tensor | None, statistics: Tensor, grad: Tensor
) -> tuple[Tensor, Tensor, Tensor]:
    """The gradients of query, key and value. Only the Triton back end reads `out`."""
    dtype = kernel_type(x.query)
    found = empty_gradients(x, dtype)
    run("tomm_backward", attention(x, dtype), statistics, padded(grad, dtype), found, dtype=dtype)
    return trimmed_gradients(x, found)
