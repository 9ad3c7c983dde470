"""Checks a model's fold and its steps against float64, each step on small inputs of its own.

The weights are drawn too, so the verdict holds for every model with these layers. The steps save
launches and passes over memory at every size, so they are not timed.
"""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from toan_kernels.backends import reference
from toan_kernels.backends.first_use import check, gpu
from toan_kernels.backends.steps import CheckedStep, Job
from toan_kernels.backends.triton.inference.fold import Fold, tensors_in
from toan_kernels.backends.triton.launch import conv_precision
from toan_kernels.backends.triton.samples import Results, changed
from toan_kernels.inputs import Folding


class StepsKey(NamedTuple):
    """A class of models that run the same compiled kernels."""

    op: str
    device: torch.device
    dtype: torch.dtype
    precision: str
    steps: tuple[tuple[str, str], ...]  # each one's name and constants
    fold: str

    def __str__(self) -> str:
        kind = self.precision if self.dtype == torch.float32 else str(self.dtype).split(".")[1]
        return f"{self.op} ({', '.join([kind, *(name for name, _ in self.steps)])})"


def key_of(
    steps: Sequence[CheckedStep], jobs: Sequence[Job], device: torch.device, dtype: torch.dtype
) -> StepsKey:
    named = tuple((type(step).__name__, repr(step.constants)) for step in steps)
    types = [[t if t is None else t.dtype for t in tensors_in(job.layer)] for job in jobs]
    fold = repr((Fold(jobs).sizes if jobs else (), types))
    return StepsKey("inference", device, dtype, conv_precision(dtype), named, fold)


def check_steps(key: StepsKey, steps: Sequence[CheckedStep], jobs: Sequence[Job]) -> check.Choice:
    """Call it in a new thread, as `check.check_and_time`."""
    gpu.wait_for(key.device)
    try:
        got, truth = results_of(steps, jobs, key.device, key.dtype)
        check.compare(got, truth, check.bound_for(key.dtype, key.precision))
    except check.TritonFault as fault:
        return check.Choice("torch", {}, str(fault), fault.lasting)
    return check.Choice("triton", {})


@torch.no_grad()
def results_of(
    steps: Sequence[CheckedStep], jobs: Sequence[Job], device: torch.device, dtype: torch.dtype
) -> tuple[Results, Results]:
    """What the kernels give, and what PyTorch gives in float64 on the CPU."""
    generator = torch.Generator().manual_seed(0)

    def draw(*shape: int) -> Tensor:
        return torch.rand(shape, generator=generator, dtype=torch.float32, device="cpu").to(dtype)

    layers = [_sample(job.layer, generator) for job in jobs]
    exact = [changed(layer, check.in_float64)._replace(dtype=torch.float64) for layer in layers]
    true_weights = dict(zip(jobs, map(reference.fold, exact), strict=True))
    with check.errors_as_tritons(device):
        folded = Fold(jobs)(tuple(map(tensors_in, layers))) if jobs else []
    weights = dict(zip(jobs, folded, strict=True))

    got, truth = {}, {}
    for i, job in enumerate(jobs):
        if not job.run:  # a packed weight shows in the result of its step
            names = f"folded weight of layer {i}", f"folded bias of layer {i}"
            for name, ours, true in zip(names, weights[job], true_weights[job], strict=True):
                if true.any():
                    got[name], truth[name] = ours, true
    for step in steps:
        inputs = step.sample(draw)
        with check.errors_as_tritons(device):
            results = step(weights, *(x.to(device) for x in inputs))
        expected = step.formula(true_weights, *(x.double() for x in inputs))
        if isinstance(results, Tensor):
            results, expected = [results], [expected]
        for i, (ours, true) in enumerate(zip(results, expected, strict=True)):
            if true is not None:
                name = f"result {i} of {type(step).__name__}"
                got[name], truth[name] = ours, true
    return got, truth


def _sample(layer: Folding, generator: torch.Generator) -> Folding:
    """A layer with the same strides and types, which keeps its inputs' size."""

    def draw(name: str, like: Tensor | None) -> Tensor | None:
        if not isinstance(like, Tensor):
            return like
        values = torch.rand(like.shape, generator=generator, dtype=torch.float32, device="cpu")
        fan_in = like[0].numel()
        if name == "weight" and fan_in > 1 and len(like) > 1:
            values = (4 * values - 2) / fan_in**0.5
        elif name in ("weight", "gain", "variance"):  # so no divisor is 0, and no logit cancels
            values = values + 0.5
        else:
            values = values / 2
        room = 1 + sum((n - 1) * step for n, step in zip(like.shape, like.stride(), strict=True))
        sample = like.new_zeros(room)
        # By index, because an expanded tensor's elements overlap.
        places = torch.arange(room, device="cpu").as_strided(like.shape, like.stride())
        sample[places.to(like.device)] = values.to(like.device, like.dtype)
        return sample.as_strided(like.shape, like.stride())

    return changed(layer, draw)
