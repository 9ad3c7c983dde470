"""An episode's tensors, checked."""

from numbers import Integral
from typing import Any

import torch
from torch import Tensor
from torch._C._functorch import is_functorch_wrapped_tensor
from torch._subclasses.fake_tensor import is_fake

from toan.errors import InputError

# How far outside [0, 1] a pixel may lie. Bicubic resizing and added noise overshoot by less, and
# images that are normalised, or in 0 to 255, by more.
PIXEL_MARGIN = 0.5


def check_maps(
    name: str, x: Tensor, axes: str, shape: tuple[int, ...], device: torch.device
) -> None:
    """`x` must be floats [*axes, *shape] on `device`; each letter of `axes` is a non-empty axis."""
    if torch.jit.is_tracing():
        raise InputError(
            "torch.jit.trace would keep this episode's labels and sizes as constants, and give "
            "wrong logits for another: use torch.export.export or torch.compile"
        )
    if not isinstance(x, Tensor):
        raise InputError(f"{name} must be a torch.Tensor, got {type(x).__name__}")
    if tuple(x.shape[len(axes) :]) != shape or any(n == 0 for n in x.shape):
        wanted = ", ".join([*axes, *map(str, shape)])
        raise InputError(f"{name} must have shape [{wanted}] and not be empty, got {list(x.shape)}")
    if not x.is_floating_point():
        raise InputError(f"{name} must be floats (images in [0, 1]), got {x.dtype}")
    if x.device != device:
        raise InputError(f"{name} is on {x.device}, but the model is on {device}")


def check_pixels(name: str, images: Tensor) -> None:
    """Refuses images that can't be in [0, 1]. It waits for the images' device."""
    if not has_values(images):
        return
    # In the order of memory, because the reduction would copy channels-last images.
    axes = sorted(range(images.ndim), key=images.stride, reverse=True)
    lowest, highest = map(float, images.detach().permute(axes).aminmax())
    if lowest < -PIXEL_MARGIN or highest > 1 + PIXEL_MARGIN:
        advice = "divide them by 255" if lowest >= 0 and highest > 5 else "don't normalise them"
        raise InputError(
            f"{name} has values from {lowest:.3g} to {highest:.3g}, but the model takes images "
            f"in [0, 1] and normalises them itself: {advice}"
        )


def check_episode(
    support: Tensor,
    labels: Tensor | None,
    query: Tensor,
    ways: int | None,
    shape: tuple[int, ...],
    device: torch.device,
) -> tuple[Tensor | None, int]:
    """Check images or features of the given shape. Returns int64 labels on `device`, and C."""
    if ways is not None:
        if not isinstance(ways, Integral) or ways < 1:
            raise InputError(f"ways must be a positive integer, got {ways!r}")
        ways = int(ways)
    if labels is None:
        episodes = "E" if getattr(support, "ndim", 0) == 6 else ""
        check_maps("support (without labels)", support, episodes + "CK", shape, device)
        check_maps("query", query, episodes + "P", shape, device)
        if episodes and len(support) != len(query):
            raise InputError(f"support has {len(support)} episodes, but query has {len(query)}")
        if ways not in (None, support.shape[-5]):
            raise InputError(f"ways is {ways}, but support has {support.shape[-5]} classes")
        return None, support.shape[-5]

    check_maps("support (with labels)", support, "S", shape, device)
    check_maps("query", query, "P", shape, device)
    labels = check_labels("labels", labels, support.shape[0], device)
    if ways is not None and not has_values(labels):
        return labels, ways
    present = labels.unique().tolist()
    ways = ways or max(present[-1] + 1, 1)
    check_range("labels", present[0], present[-1], ways)
    if len(present) < ways:
        missing = next(t for t, label in enumerate([*present, None]) if t != label)
        raise InputError(f"labels must name every class from 0 to {ways - 1}, but lack {missing}")
    # This tells the ops not to read the labels again. It is set on a view, and not on the caller's
    # own tensor, whose values may change before the next call.
    checked: Any = labels[:]
    checked.checked_ways = ways
    return checked, ways


def has_values(x: Tensor) -> bool:
    """False where Python can't read a tensor: in a compiler, under vmap, or in a CUDA graph."""
    if torch.compiler.is_compiling() or is_functorch_wrapped_tensor(x) or x.is_meta or is_fake(x):
        return False
    return not (x.is_cuda and torch.cuda.is_current_stream_capturing())


def check_logits(logits: Tensor, queries: int, ways: int) -> Tensor:
    """What a user's model returns must be [P, C]."""
    got = list(logits.shape) if isinstance(logits, Tensor) else type(logits).__name__
    if got != [queries, ways]:
        raise InputError(
            f"the model must return logits [queries, ways] = {[queries, ways]}, got {got}"
        )
    return logits


def check_query_labels(query_labels: Tensor, logits: Tensor) -> Tensor:
    """One class for each row of the logits [P, C], as int64 on their device."""
    if logits.ndim != 2:
        raise InputError(f"the loss takes one episode, got {logits.shape[0]}")
    queries, ways = logits.shape
    query_labels = check_labels("query_labels", query_labels, queries, logits.device)
    # Elsewhere this would be a host sync; there the loss's own kernel asserts the range.
    if query_labels.is_cpu and has_values(query_labels):
        check_range("query_labels", int(query_labels.min()), int(query_labels.max()), ways)
    return query_labels


def check_labels(name: str, labels: Tensor, count: int, device: torch.device) -> Tensor:
    """One integer for each of `count` images, as int64 on `device`."""
    if not isinstance(labels, Tensor):
        raise InputError(f"{name} must be a torch.Tensor, got {type(labels).__name__}")
    if labels.is_floating_point() or labels.is_complex() or labels.dtype == torch.bool:
        raise InputError(f"{name} must be integers, got {labels.dtype}")
    if labels.shape != (count,):
        raise InputError(
            f"{name} must have shape [{count}], one an image, got {list(labels.shape)}"
        )
    return labels.to(device, torch.int64)


def check_range(name: str, lowest: int, highest: int, ways: int) -> None:
    if lowest < 0 or highest >= ways:
        got = lowest if lowest < 0 else highest
        raise InputError(f"{name} must be from 0 to {ways - 1} for {ways} classes, got {got}")
