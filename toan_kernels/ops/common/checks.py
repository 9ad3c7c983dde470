"""Checks on tensors that the ops share, and their casts under autocast."""

from numbers import Integral
from typing import Literal

import torch
from torch import Tensor

Layout = Literal["maps", "tokens"]


def operand_type(tensor: Tensor) -> torch.dtype:
    """The type in which autocast would hand the tensor to a matrix product."""
    # `tensor.device.type` alone would take a microsecond.
    device = "cuda" if tensor.is_cuda else "cpu" if tensor.is_cpu else tensor.device.type
    if device == "meta" or not torch.is_autocast_enabled(device) or tensor.dtype == torch.float64:
        return tensor.dtype
    return torch.get_autocast_dtype(device)


def autocast(tensor: Tensor) -> Tensor:
    return tensor.to(operand_type(tensor))


def expect_tensor(name: str, tensor: Tensor, like: Tensor | None = None) -> None:
    if not isinstance(tensor, Tensor):
        raise TypeError(f"{name} must be a torch.Tensor, got {type(tensor).__name__}")
    if like is not None and tensor.device != like.device:
        raise ValueError(f"{name} is on device {tensor.device}, but query is on {like.device}")


def is_size(value: object) -> bool:
    """Whether this is an integer, or what a tracer puts in the place of one."""
    if isinstance(value, int | Integral | torch.SymInt):
        return not isinstance(value, bool)
    return torch.jit.is_tracing() and isinstance(value, Tensor)


def positive_size(name: str, value: int) -> int:
    if not is_size(value) or value < 1:
        raise ValueError(f"{name} must be a positive integer, got {value!r}")
    return value if isinstance(value, int | torch.SymInt | Tensor) else int(value)


def floats(name: str, tensor: Tensor, like: Tensor | None = None) -> Tensor:
    """A floating-point tensor of any precision, on the device of `like`."""
    expect_tensor(name, tensor, like)
    if not tensor.is_floating_point():
        raise TypeError(f"{name} must have a floating-point dtype, got {tensor.dtype}")
    return tensor


def expect_operand(name: str, tensor: Tensor, like: Tensor) -> None:
    """A factor of a matrix product must match `like` in device and, after autocast, in type."""
    got, wanted = operand_type(floats(name, tensor, like)), operand_type(like)
    if got != wanted:
        raise TypeError(f"{name} has dtype {got}, but query has {wanted}")


def expect_shape(name: str, tensor: Tensor, layout: str, *sizes: int | str) -> None:
    """Raises unless the shape is `sizes`, where a string names an axis of any size."""
    shape = tensor.shape
    if len(shape) != len(sizes) or any(
        not isinstance(want, str) and want != got for want, got in zip(sizes, shape, strict=True)
    ):
        wanted = ", ".join(map(str, sizes))
        raise ValueError(f"{name} must have shape {layout}, here [{wanted}], got {list(shape)}")


def expect_content(name: str, tensor: Tensor, axes: int = 3) -> None:
    if 0 in tuple(tensor.shape)[-axes:]:
        raise ValueError(f"{name} needs a channel and a position, got shape {list(tensor.shape)}")


def expect_queries(query: Tensor, *axes: str) -> None:
    """The queries […, P, *axes], which set the device, type and leading axes of a call."""
    if floats("query", query).dim() <= len(axes):
        raise ValueError(
            f"query must have shape […, P, {', '.join(axes)}], got {list(query.shape)}"
        )
    expect_content("query", query, len(axes))


def expect_channels(name: str, maps: Tensor, channels: int) -> None:
    if floats(name, maps).dim() < 4 or maps.shape[-3] != channels:
        raise ValueError(
            f"{name} must be a batch of maps […, {channels}, h, w], got shape {list(maps.shape)}"
        )
