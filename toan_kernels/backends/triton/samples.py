"""Seeded inputs in the shapes of a call, and an op's results on them, for checks and timings."""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

import toan_kernels.backends.torch as torch_backend
import toan_kernels.backends.triton as triton_backend
from toan_kernels.backends.formula import Formula
from toan_kernels.backends.plan import Gradients, Plan
from toan_kernels.inputs import map_tensors

from .attention.layout import has_channels_first

# The leading axes that count episodes, queries, classes and supports. A sample keeps the
# sizes of all other axes.
COUNTED_AXES = {
    **dict.fromkeys(("query", "target", "weights", "features"), "BP"),
    **dict.fromkeys(("key", "value", "key_mask"), "BS"),
    "prototypes": "BPC",
    "offsets": "C",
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
    supports, offsets = fields["key"].shape[1], fields["offsets"]
    ways = supports // fields["shots"] if offsets is None else len(offsets) - 1
    return Counts(batch, queries, ways, supports)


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
        if name in ("query", "key", "value") and has_channels_first(like):  # as NCHW maps
            out = out.view(out.mT.shape).mT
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


def results_of(plan: Plan[Any], x: Any, grad: Tensor | None) -> Results:
    """The op's float results and, given the first one's gradient, those of its inputs."""
    x = plan.lay_out(x)
    gradients: Gradients = ()
    if grad is not None and isinstance(plan, Formula):  # its `backward` would run it a second time
        x = map_tensors(x, lambda t: t.detach().requires_grad_(t.is_floating_point()))
    output, saved = plan.forward(x)
    outputs = [output] if isinstance(output, Tensor) else output
    inputs = {n: v for n, v in fields_of(x).items() if torch.is_tensor(v) and v.is_floating_point()}
    if grad is not None and isinstance(plan, Formula):
        gradients = torch.autograd.grad(outputs[0], list(inputs.values()), grad)
    elif grad is not None:
        gradients = plan.backward(x, saved, plan.dense(grad))
    named = zip(("result", "second result", "third result"), outputs, strict=False)
    results = {name: out.detach() for name, out in named if out.is_floating_point()}
    pairs = zip(inputs, gradients, strict=False)
    return results | {f"gradient of {name}": g for name, g in pairs if g is not None}


def triton_plan(x: Any, differentiated: bool) -> Plan[Any]:
    plan = triton_backend.plan(x, differentiated)
    assert plan is not None, "Triton has no kernel for this record"
    return plan


def on_triton(x: Any, grad: Tensor | None) -> Results:
    return results_of(triton_plan(x, grad is not None), x, grad)


def on_torch(x: Any, grad: Tensor | None) -> Results:
    return results_of(torch_backend.plan(x, grad is not None), x, grad)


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
