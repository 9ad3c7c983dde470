"""The arguments that `tomm`, `tomm_distance`, `tomm_gpbp` and `nearest` share.

They are checked here, and laid out as the back ends want them: channels last, the leading axes
flattened, and the supports sorted by class.
"""

import math
from typing import Any, NamedTuple

import torch
from torch import Tensor

from toan_kernels.ops.common import checks
from toan_kernels.ops.common.checks import expect_shape, operand
from toan_kernels.ops.common.labels import count_ways, sort_by_class
from toan_kernels.ops.common.layout import channels_last


class Axes(NamedTuple):
    """How the caller's tensors are laid out."""

    tokens: bool
    lead: tuple[int, ...]
    positions: tuple[int, ...]  # of a query: (n,) or (h, w)

    def image_shape(self, channels: Any, positions: tuple[Any, ...]) -> tuple[Any, ...]:
        return (*positions, channels) if self.tokens else (channels, *positions)

    def flatten(self, tensor: Tensor, images: int, backend: str) -> Tensor:
        """The caller's images as contiguous [B, images, positions, channels]."""
        tensor = tensor.contiguous() if self.tokens else channels_last(tensor, backend)
        *positions, channels = tuple(tensor.shape)[-1 - len(self.positions) :]
        return tensor.view(math.prod(self.lead), images, math.prod(positions), channels)

    def restore(self, result: Tensor) -> Tensor:
        """A result [B, P, C, n, channels] in the caller's layout, with channels innermost."""
        _, queries, ways, _, channels = result.shape
        result = result.contiguous().view(*self.lead, queries, ways, *self.positions, channels)
        return result if self.tokens else result.movedim(-1, -3)


class Episode(NamedTuple):
    """The fields of `inputs.Attention` that hold the queries and the supports."""

    query: Tensor
    key: Tensor
    value: Tensor
    offsets: Tensor
    key_mask: Tensor | None
    shots: int


def lay_out(
    query: Tensor,
    key: Tensor,
    value: Tensor | None,
    key_mask: Tensor | None,
    layout: str,
    labels: Tensor | None,
    ways: int | None,
    backend: str,
) -> tuple[Episode, Axes]:
    if layout not in ("maps", "tokens"):
        raise ValueError(f"layout must be 'maps' or 'tokens', got {layout!r}")
    if layout == "tokens":
        query = checks.queries(query, "n", "d")
        *lead, queries, n, width = query.shape
        axes = Axes(True, tuple(lead), (n,))
    else:
        query = checks.queries(query, "d", "h", "w")
        *lead, queries, width, h, w = query.shape
        axes = Axes(False, tuple(lead), (h, w))
    key = operand("key", key, query)
    value = None if value is None else operand("value", value, query)
    counts = _check_supports(key, value, key_mask, axes, width, labelled=labels is not None)

    if torch.jit.is_tracing():  # it records the default scale, and the branches on the shots
        key = _fix_size(key, -1 if axes.tokens else -3)
        key = key if labels is not None else _fix_size(key, len(lead) + 1)
    supports = math.prod(counts)
    key = axes.flatten(key, supports, backend)
    value = None if value is None else axes.flatten(value, supports, backend)
    key_mask = None if key_mask is None else key_mask.reshape(key.shape[:-1])
    if labels is None:
        classes, shots = counts
        if ways is not None and not (checks.is_size(ways) and ways == classes):
            raise ValueError(f"ways is {ways}, but key has {classes} classes")
        offsets = torch.arange(0, supports + 1, shots, dtype=torch.int32, device=key.device)
    else:
        ways, shots = count_ways(labels, ways, supports), 0
        order, offsets = sort_by_class(labels.to(key.device, torch.int64), ways)
        key = key.index_select(1, order)
        value = None if value is None else value.index_select(1, order)
        key_mask = None if key_mask is None else key_mask.index_select(1, order)

    query = axes.flatten(query, queries, backend)
    return Episode(query, key, key if value is None else value, offsets, key_mask, shots), axes


def _fix_size(tensor: Tensor, axis: int) -> Tensor:
    """The same tensor, through an op that makes a trace raise if this axis has another size."""
    return tensor.unflatten(axis, (int(tensor.shape[axis]),))


def _check_supports(
    key: Tensor,
    value: Tensor | None,
    key_mask: Tensor | None,
    axes: Axes,
    width: int,
    labelled: bool,
) -> tuple[int, ...]:
    """Checks the shapes against the query's, and returns (S,) with labels, or else (C, K)."""
    count_names = ("S",) if labelled else ("C", "K")
    position_names = ("m",) if axes.tokens else ("h′", "w′")
    image_axes = len(position_names) + 1

    names = *count_names, *axes.image_shape("d", position_names)
    image = axes.image_shape(width, position_names)
    expect_shape("key", key, f"[…, {', '.join(names)}]", *axes.lead, *count_names, *image)
    checks.expect_content("key", key, image_axes)
    shape = tuple(key.shape)
    counts = shape[len(axes.lead) : -image_axes]
    positions = shape[-2:-1] if axes.tokens else shape[-2:]
    if 0 in counts:
        raise ValueError(f"key needs a class, and a shot in each, got shape {list(key.shape)}")

    if value is not None:
        names = *count_names, *axes.image_shape("c", position_names)
        image = axes.image_shape("c", positions)
        expect_shape("value", value, f"[…, {', '.join(names)}]", *axes.lead, *counts, *image)
        checks.expect_content("value", value, image_axes)
    if key_mask is not None:
        checks.expect_tensor("key_mask", key_mask, key)
        if key_mask.dtype != torch.bool:
            raise TypeError(f"key_mask must be bool, True taking part, got {key_mask.dtype}")
        layout = "like key without its channels"
        expect_shape("key_mask", key_mask, layout, *axes.lead, *counts, *positions)
    return counts
