"""Seeded inputs in the shapes of a call, and an op's results on them, for checks and timings."""

import math
from collections.abc import Callable
from types import ModuleType
from typing import Any, NamedTuple

import torch
from torch import Tensor

import toan_kernels.backends.torch
import toan_kernels.backends.triton

# The leading axes that count episodes, queries, classes and supports. The kernels are compiled
# for all other axes.
COUNTED_AXES = {
    **dict.fromkeys(("query", "target", "weights", "features"), "BP"),
    **dict.fromkeys(("key", "value", "key_mask"), "BS"),
    "prototypes": "BPC",
    "offsets": "C",
}
GRADIENTS = {  # in the order of each op's backward function
    "tomm": ("query", "key", "value"),
    "tomm_distance": ("query", "key", "value", "target", "weights"),
    "gpbp": ("prototypes", "features", "u", "v", "u_bias", "v_bias", "conv_weight", "conv_bias"),
    "tomm_gpbp": (),
    "nearest": ("query", "key"),
}

Results = dict[str, Tensor]  # "result", and "gradient of NAME" for each input that has one


class Counts(NamedTuple):
    B: int
    P: int
    C: int
    S: int


def fields_of(x: Any) -> dict[str, Any]:
    """The fields of a record of `inputs.py`, with those of the records in it."""
    fields: dict[str, Any] = {}
    for name, value in x._asdict().items():
        fields.update(fields_of(value) if isinstance(value, tuple) else {name: value})
    return fields


def changed(x: Any, change: Callable[[str, Any], Any]) -> Any:
    """The record with `change(name, value)` in each of `fields_of`."""
    return x._make(
        changed(value, change) if isinstance(value, tuple) else change(name, value)
        for name, value in x._asdict().items()
    )


def counts_of(x: Any) -> Counts:
    fields = fields_of(x)
    if "prototypes" in fields:
        batch, queries, ways = fields["prototypes"].shape[:3]
        return Counts(batch, queries, ways, ways)
    batch, queries = fields["query"].shape[:2]
    return Counts(batch, queries, len(fields["offsets"]) - 1, fields["key"].shape[1])


def sample(op: str, x: Any, counts: Counts, device: torch.device) -> Any:
    """Inputs like x, with these counts. It reads none of x's values, and no global generator."""
    generator = torch.Generator(device).manual_seed(0)
    # Where a small error could flip a ReLU or change the nearest key, the inputs lie on a grid on
    # which the sums are exact in every type.
    normal = () if op == "nearest" else ("query", "key", "value", "target", "conv_weight")

    def draw(name: str, like: Any) -> Any:
        if name == "shots":
            return counts.S // counts.C if like else 0
        if name == "scale":
            return (1 if like > 0 else -1) / math.sqrt(fields_of(x)["query"].shape[-1])
        if not isinstance(like, Tensor):
            return like
        if name == "offsets":
            return (torch.arange(counts.C + 1, device=device) * counts.S // counts.C).to(like.dtype)
        axes = COUNTED_AXES.get(name, "")
        shape = *(getattr(counts, axis) for axis in axes), *like.shape[len(axes) :]
        out = torch.empty(shape, dtype=like.dtype, device=device)
        if name in normal:
            fan_in = math.prod(shape[1:]) if name == "conv_weight" else 1
            return out.normal_(std=fan_in**-0.5, generator=generator)
        if name == "key_mask":
            return out.bernoulli_(0.8, generator=generator)
        if name == "seed":
            return out.random_(2**31, generator=generator)
        out.random_(-4, 5, generator=generator).div_(8)
        return out.add_(1 / 128) if name.endswith("bias") else out  # so that no ReLU's input is 0

    return changed(x, draw)


def output_gradient(out: Tensor) -> Tensor:
    """The same numbers on every device and in every type, with a period that no tile has."""
    generator = torch.Generator().manual_seed(1)
    period = (torch.randint(-8, 9, (4099,), generator=generator) / 8).to(out)
    return period.repeat(-(-out.numel() // len(period)))[: out.numel()].view(out.shape)


def on_triton(op: str, x: Any, grad: Tensor | None) -> Results:
    """The op's result and, given the result's gradient, those of its inputs."""
    kernels = toan_kernels.backends.triton
    gradients: tuple[Tensor | None, ...] = ()
    if op == "tomm":
        out, stats = kernels.tomm_forward(x)
        if grad is not None:
            gradients = kernels.tomm_backward(x, out, stats, grad)
    elif op == "tomm_distance":
        out, stats = kernels.tomm_distance_forward(x)
        if grad is not None:
            gradients = kernels.tomm_distance_backward(x, stats, grad)
    elif op == "gpbp":
        out = kernels.gpbp_forward(x)
        if grad is not None:
            gradients = kernels.gpbp_backward(x, grad)
    elif op == "nearest":
        out, indices = kernels.nearest_forward(x)
        if grad is not None:
            gradients = kernels.nearest_backward(x, indices, grad)
    else:
        out = kernels.tomm_gpbp_forward(x)
    return _by_name(out, dict(zip(GRADIENTS[op], gradients, strict=False)))


def on_torch(
    op: str, x: Any, grad: Tensor | None, plain: ModuleType = toan_kernels.backends.torch
) -> Results:
    """As `on_triton`, on the `torch` back end. `plain` may be `reference`, except for `nearest`."""
    if op == "nearest":
        out, indices = toan_kernels.backends.torch.nearest_forward(x)
        if grad is None:
            return _by_name(out, {})
        dquery, dkey = toan_kernels.backends.torch.nearest_backward(x, indices, grad)
        return _by_name(out, {"query": dquery, "key": dkey})
    function = getattr(plain, op)
    if grad is None:
        return _by_name(function(x), {})
    fields = fields_of(x)
    leaves = {
        n: fields[n].detach().requires_grad_() for n in GRADIENTS[op] if fields[n] is not None
    }
    out = function(changed(x, leaves.get))
    gradients = torch.autograd.grad(out, list(leaves.values()), grad)
    return _by_name(out.detach(), dict(zip(leaves, gradients, strict=True)))


def _by_name(out: Tensor, gradients: dict[str, Tensor | None]) -> Results:
    named = {f"gradient of {name}": g for name, g in gradients.items() if g is not None}
    return {"result": out, **named}


def relative_error(got: Tensor, truth: Tensor) -> float:
    """Relative L2 error, where equal infinities agree. Against exact zeros, as the gradients are
    with one key, any finite rounding is no error."""
    difference = norm = 0.0
    # In pieces, because a whole float32 copy would be larger than the results.
    for a, b in zip(got.flatten().split(2**20), truth.flatten().split(2**20), strict=True):
        a, b = a.to(b.device, torch.float32), b.float()
        difference += float(torch.where(a == b, 0.0, a - b).square().sum())
        norm += float(b.nan_to_num(neginf=0.0).square().sum())
    return math.sqrt(difference / (norm if norm > 1e-18 else math.inf))
