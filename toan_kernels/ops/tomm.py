"""TOMM (Eq. 6)."""

import math
from numbers import Integral, Real
from typing import Any, Literal, NamedTuple

import torch
from torch import Tensor

from toan_kernels.backends import Backend
from toan_kernels.inputs import Attention, needs_gradient
from toan_kernels.ops import checks
from toan_kernels.ops.checks import Layout, expect_shape, operand
from toan_kernels.ops.labels import count_ways, sort_by_class
from toan_kernels.ops.layout import channels_last
from toan_kernels.ops.op import Op

Softmax = Literal["per_shot", "joint"]


def empty_statistics(x: Attention) -> Tensor:
    """Each softmax's highest score and inverse sum, or all weights, for the same back end."""
    (batch, supports, m, _), rows = x.key.shape, x.query.shape[1] * x.query.shape[2]
    return x.query.new_empty(batch, supports, m if x.keep else 2, rows, dtype=torch.float32)


def _keeps(query: Tensor, value: Tensor, ways: int, backend: str) -> bool:
    """Saving the weights spares the backward pass a product. That pays where products are slow, in
    float32 on a CPU, and the weights are at most half the size of the prototypes."""
    if not query.is_cpu or query.dtype != torch.float32 or backend not in ("auto", "cpu"):
        return False
    _, supports, positions, channels = value.shape
    # An exported program would be tied to the sizes on one side of the rule.
    return not torch.compiler.is_exporting() and bool(2 * supports * positions <= ways * channels)


def _empty(x: Attention) -> tuple[Tensor, Tensor]:
    batch, queries, n, _ = x.query.shape
    return x.query.new_empty(batch, queries, x.ways, n, x.value.shape[-1]), empty_statistics(x)


OP = Op(
    "tomm", Attention, _empty, results=2, gradients=("query", "key", "value"), keeps_output=True
)


def tomm(
    query: Tensor,
    key: Tensor,
    value: Tensor | None = None,
    *,
    layout: Layout = "maps",
    labels: Tensor | None = None,
    ways: int | None = None,
    softmax: Softmax = "per_shot",
    scale: float | None = None,
    key_mask: Tensor | None = None,
    dropout_p: float = 0.0,
    backend: Backend = "auto",
) -> Tensor:
    """Aligns every support to every query, and averages each class's shots (Eq. 6).

    Args:
        query: […, P, d, h, w].
        key: […, C, K, d, h′, w′], or […, S, d, h′, w′] with `labels`.
        value: like `key`, with c channels. Default: `key`.
        layout: "tokens" has [n, d] in place of every [d, h, w], in the result too.
        labels: [S], each support's class in 0..C−1, in any order. Shots may be uneven.
        ways: C. Without it, `labels` must be read on the host, which can't be compiled.
        softmax: "per_shot" over each support's positions, or "joint" over all of a class's.
        scale: multiplies the logits. Default: 1/√d.
        key_mask: bool, like `key` without its channels. True takes part.
        dropout_p: the share of attention weights that are dropped, in eval mode too.
        backend: "auto", "triton", "cpu", "torch" or "reference".

    Returns:
        The prototypes […, P, C, c, h, w], channels innermost.
    """
    x, axes = attention(
        query, key, value, layout, labels, ways, softmax, scale, backend, key_mask, dropout_p
    )
    out = OP(x, backend)[0].contiguous()
    _, queries, ways, _, channels = out.shape
    out = out.view(*axes.lead, queries, ways, *axes.positions, channels)
    return out if axes.tokens else out.movedim(-1, -3)


class Axes(NamedTuple):
    """How the caller's tensors are laid out."""

    tokens: bool
    lead: tuple[int, ...]
    positions: tuple[int, ...]  # of a query
    backend: str

    def item(self, channels: Any, positions: tuple[Any, ...]) -> tuple[Any, ...]:
        """The axes of one image, in order."""
        return (*positions, channels) if self.tokens else (channels, *positions)

    def rows(self, tensor: Tensor, images: int) -> Tensor:
        """The caller's images as contiguous [B, images, positions, channels]."""
        tensor = tensor.contiguous() if self.tokens else channels_last(tensor, self.backend)
        *positions, channels = tuple(tensor.shape)[-1 - len(self.positions) :]
        return tensor.view(math.prod(self.lead), images, math.prod(positions), channels)


def attention(
    query: Tensor,
    key: Tensor,
    value: Tensor | None,
    layout: str,
    labels: Tensor | None,
    ways: int | None,
    softmax: str,
    scale: float | None,
    backend: str,
    key_mask: Tensor | None = None,
    dropout_p: float = 0.0,
) -> tuple[Attention, Axes]:
    """Checks `tomm`'s arguments, and lays them out for the back ends."""
    if layout not in ("maps", "tokens"):
        raise ValueError(f"layout must be 'maps' or 'tokens', got {layout!r}")
    if softmax not in ("per_shot", "joint"):
        raise ValueError(f"softmax must be 'per_shot' or 'joint', got {softmax!r}")
    tokens = layout == "tokens"
    query = checks.queries(query, *(("n", "d") if tokens else ("d", "h", "w")))
    shape, rank = tuple(query.shape), 2 if tokens else 3
    axes = Axes(tokens, shape[: -rank - 1], shape[-2:-1] if tokens else shape[-2:], backend)
    width = shape[-1 if tokens else -3]

    key = operand("key", key, query)
    names = ("C", "K") if labels is None else ("S",)
    outer, item = ", ".join(names), axes.item(width, ("m",) if tokens else ("h′", "w′"))
    form = f"[…, {outer}, m, d]" if tokens else f"[…, {outer}, d, h′, w′]"
    expect_shape("key", key, form, *axes.lead, *names, *item)
    checks.expect_content("key", key, rank)
    sizes = tuple(key.shape)
    images, positions = sizes[:-rank], sizes[-2:-1] if tokens else sizes[-2:]
    counts = images[len(axes.lead) :]
    if 0 in counts:
        raise ValueError(f"key needs a class, and a shot in each, got shape {list(key.shape)}")
    if value is not None:
        value, item = operand("value", value, query), axes.item("c", positions)
        expect_shape("value", value, form.replace("d", "c"), *images, *item)
        checks.expect_content("value", value, rank)
    if key_mask is not None:
        checks.expect_tensor("key_mask", key_mask, query)
        if key_mask.dtype != torch.bool:
            raise TypeError(f"key_mask must be bool, True taking part, got {key_mask.dtype}")
        expect_shape("key_mask", key_mask, "like key without its channels", *images, *positions)
    scale = 1 / math.sqrt(width) if scale is None else _scale(scale)
    dropout_p = dropout_rate("dropout_p", dropout_p)

    supports = math.prod(counts)
    key = axes.rows(key, supports)
    value = None if value is None else axes.rows(value, supports)
    key_mask = None if key_mask is None else key_mask.reshape(key.shape[:-1])
    if labels is None:
        if ways is not None and (
            not isinstance(ways, Integral | torch.SymInt) or ways != counts[0]
        ):
            raise ValueError(f"ways is {ways}, but key has {counts[0]} classes")
        shots = counts[1]
        offsets = torch.arange(0, supports + 1, shots, dtype=torch.int32, device=key.device)
    else:
        ways, shots = count_ways(labels, ways, supports), 0
        order, offsets = sort_by_class(labels.to(key.device, torch.int64), ways)
        key = key.index_select(1, order)
        value, key_mask = (t if t is None else t.index_select(1, order) for t in (value, key_mask))

    query, value = axes.rows(query, shape[-rank - 1]), key if value is None else value
    keep = not dropout_p and needs_gradient(query, key, value)
    x = Attention(
        query=query,
        key=key,
        value=value,
        offsets=offsets,
        key_mask=key_mask,
        seed=torch.randint(2**31, (2,), device=key.device) if dropout_p else None,
        shots=shots,
        joint=softmax == "joint",
        scale=scale,
        dropout_p=dropout_p,
        keep=keep and _keeps(query, value, offsets.shape[0] - 1, backend),
    )
    return x, axes


def _scale(scale: float) -> float:
    if not isinstance(scale, float | Real | torch.SymFloat):
        raise TypeError(
            f"scale must be a float, got {type(scale).__name__}; to learn it, multiply query by it"
        )
    return float(scale)


def dropout_rate(name: str, rate: float) -> float:
    if not isinstance(rate, (float, Real)) or not 0 <= rate < 1:
        raise ValueError(f"{name} must be at least 0 and below 1, got {rate!r}")
    return float(rate)
