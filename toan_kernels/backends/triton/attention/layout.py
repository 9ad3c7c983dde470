"""Attention reads its inputs where they lie, with channels last or as NCHW maps."""

# mypy: allow-untyped-defs

import triton
import triton.language as tl
from torch import Tensor

from toan_kernels.inputs import Attention

from ..launch import ALIGNMENT, aligned


def has_channels_first(tensor: Tensor) -> bool:
    """Whether […, positions, channels] is a view of contiguous NCHW maps, each of a size that
    32 bits can address."""
    is_small = tensor.shape[-2:].numel() < 2**30
    return is_small and not tensor.is_contiguous() and tensor.mT.is_contiguous()


def arranged(tensor: Tensor, channels_first: bool) -> Tensor:
    return aligned(tensor.mT.contiguous().mT if channels_first else tensor.contiguous())


def dense_mask(x: Attention) -> Tensor | None:
    return None if x.key_mask is None else aligned(x.key_mask.contiguous())


class Layout:
    """How the kernels of one signature read the query, the key and the value."""

    def __init__(self, x: Attention) -> None:
        query, key, value = map(has_channels_first, x[:3])
        if x.joint and x.shots > 1:  # a class's keys must follow each other: see `counts_of`
            key = value = False
        self.channels_first = query, key, value
        pairs = zip(x[:3], self.channels_first, strict=True)
        dense = all(first or tensor.is_contiguous() for tensor, first in pairs)
        self.in_place = dense and x.key_mask is None

    def lay_out(self, x: Attention) -> Attention:
        """For a record with the signature's strides."""
        addresses = x.query.data_ptr() | x.key.data_ptr() | x.value.data_ptr()
        return x if self.in_place and addresses % ALIGNMENT == 0 else self.arrange(x)

    def arrange(self, x: Attention) -> Attention:
        """For a record with any strides, as a hook on saved tensors may hand back."""
        query_first, key_first, value_first = self.channels_first
        key = arranged(x.key, key_first)
        value = arranged(key if x.value is x.key else x.value, value_first)
        query = arranged(x.query, query_first)
        return x._replace(query=query, key=key, value=value, key_mask=dense_mask(x))


@triton.jit
def read_rows(
    source, images, positions, live, count, channel,
    WIDTH: tl.constexpr, BLOCK: tl.constexpr, CHANNELS_FIRST: tl.constexpr,
):  # fmt: skip
    """BLOCK channels from `channel`, of images that have `count` positions and WIDTH channels.

    `images` has 64 bits.
    """
    channels = channel + tl.arange(0, BLOCK)
    if CHANNELS_FIRST:
        starts = source + images * count * WIDTH + positions
        mask = live[None, :] & (channels < WIDTH)[:, None]
        return tl.load(starts[None, :] + channels[:, None] * count, mask, other=0.0).T
    else:
        starts = source + (images * count + positions) * WIDTH
        mask = live[:, None] & (channels < WIDTH)[None, :]
        return tl.load(starts[:, None] + channels[None, :], mask, other=0.0)
