"""The arguments that `tomm`, `tomm_distance`, `tomm_gpbp` and `nearest` share."""

import math
from typing import Any, NamedTuple

import torch
from torch import Tensor

from toan_kernels.inputs import needs_gradient
from toan_kernels.ops.common import checks
from toan_kernels.ops.common.checks import expect_operand, expect_shape
from toan_kernels.ops.common.labels import check_labels, sort_by_class
from toan_kernels.ops.common.traced import is_traced

View = tuple[torch.Size, tuple[int, ...]]  # a shape and its strides


class Axes(NamedTuple):
    """How the caller's tensors are laid out."""

    tokens: bool
    lead: tuple[int, ...]
    positions: tuple[int, ...]  # of a query: (n,) or (h, w)

    def image_shape(self, channels: Any, positions: tuple[Any, ...]) -> tuple[Any, ...]:
        return (*positions, channels) if self.tokens else (channels, *positions)


class Episode:
    """Checks the queries and the supports, and keeps their sizes but no tensor.

    `flatten` then turns any tensors of these sizes into those of a record: channels last, the
    leading axes as one, and the supports sorted by class.
    """

    def __init__(
        self,
        query: Tensor,
        key: Tensor,
        value: Tensor | None,
        key_mask: Tensor | None,
        labels: Tensor | None,
        layout: str,
        ways: int | None,
    ) -> None:
        if layout not in ("maps", "tokens"):
            raise ValueError(f"layout must be 'maps' or 'tokens', got {layout!r}")
        if layout == "tokens":
            checks.expect_queries(query, "n", "d")
            *lead, queries, n, width = query.shape
            self.axes = Axes(True, tuple(lead), (n,))
        else:
            checks.expect_queries(query, "d", "h", "w")
            *lead, queries, width, h, w = query.shape
            self.axes = Axes(False, tuple(lead), (h, w))
        expect_operand("key", key, query)
        if value is not None:
            expect_operand("value", value, query)
        counts = _check_supports(key, value, key_mask, self.axes, width, labels is not None)

        supports = math.prod(counts)
        if labels is not None:
            self.ways, self.shots = check_labels(labels, ways, supports), 0
        else:
            self.ways, self.shots = counts
            if ways is not None and not (checks.is_size(ways) and ways == self.ways):
                raise ValueError(f"ways is {ways}, but key has {self.ways} classes")

        channel_axis = -1 if self.axes.tokens else -3
        keys = key.shape[-2] if self.axes.tokens else key.shape[-2] * key.shape[-1]
        self.dtype, self.width = checks.operand_type(query), width
        self.channels = width if value is None else value.shape[channel_axis]
        self.query_rows = math.prod(lead), queries, math.prod(self.axes.positions)
        self.key_rows = math.prod(lead), supports, keys
        self.pairs = *lead, queries, self.ways
        # A trace records the default scale and the branches on the shots, so it must fix both.
        self.fixed_axes = [channel_axis] if torch.jit.is_tracing() else []
        if self.fixed_axes and labels is None:
            self.fixed_axes.append(len(lead) + 1)

        # Strides are part of a signature, so later calls can make each view in one step. That is
        # for plain inference only: `as_strided` has a slow backward pass.
        self.views: list[View] = []
        self.result_view: View | None = None
        images = query, key, key if value is None else value
        plain = key_mask is None and labels is None and not is_traced(images)
        if plain and not needs_gradient(*images) and {t.dtype for t in images} == {self.dtype}:
            rows = self.flatten(query, key, value, None, None)[:3]
            if all(a.data_ptr() == b.data_ptr() for a, b in zip(rows, images, strict=True)):
                self.views = [(view.shape, view.stride()) for view in rows]

    def flatten(
        self,
        query: Tensor,
        key: Tensor,
        value: Tensor | None,
        key_mask: Tensor | None,
        labels: Tensor | None,
    ) -> tuple[Tensor, Tensor, Tensor, Tensor | None, Tensor | None]:
        """A record's query, key, value, offsets and key_mask. They are views where possible."""
        if views := self.views:
            query, key = query.as_strided(*views[0]), key.as_strided(*views[1])
            return query, key, key if value is None else value.as_strided(*views[2]), None, None
        for axis in self.fixed_axes:
            key = _fix_size(key, axis)
        query = self.rows(query, self.query_rows, self.width)
        key = self.rows(key, self.key_rows, self.width)
        value = None if value is None else self.rows(value, self.key_rows, self.channels)
        key_mask = None if key_mask is None else key_mask.reshape(self.key_rows)
        offsets = None
        if labels is not None:
            order, offsets = sort_by_class(labels.to(key.device, torch.int64), self.ways)
            key = key.index_select(1, order)
            value = None if value is None else value.index_select(1, order)
            key_mask = None if key_mask is None else key_mask.index_select(1, order)
        return query, key, key if value is None else value, offsets, key_mask

    def rows(self, images: Tensor, sizes: tuple[int, int, int], channels: int) -> Tensor:
        """The caller's images as [B, images, positions, channels], cast for autocast."""
        if images.dtype != self.dtype:
            images = images.to(self.dtype)
        batch, count, positions = sizes
        if self.axes.tokens:
            return images.reshape(batch, count, positions, channels)
        return images.reshape(batch, count, channels, positions).mT

    def restore(self, result: Tensor, channels: int) -> Tensor:
        """A result [B, P, C, n, channels] in the caller's layout, with channels innermost."""
        if self.result_view:
            return result.contiguous().as_strided(*self.result_view)
        result = result.contiguous().view(*self.pairs, *self.axes.positions, channels)
        result = result if self.axes.tokens else result.movedim(-1, -3)
        if self.views:
            self.result_view = result.shape, result.stride()
        return result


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
