"""Eager calls. The first with a signature checks the arguments and chooses a plan, and later ones
look both up, allocate and launch. None goes through PyTorch's dispatcher."""

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext, suppress
from typing import Any, Generic, TypeVar

import torch
from torch import Tensor

from toan_kernels import private
from toan_kernels.backends.plan import Plan, known, remember
from toan_kernels.backends.select import choose_plan
from toan_kernels.inputs import X, map_tensors, needs_gradient, tensors_of
from toan_kernels.ops.common.traced import CustomOp, is_traced, of_each_value, plan_for

Checked = TypeVar("Checked")

_PLACEHOLDER = torch.empty(0, device="meta")


class Planned(Generic[X]):
    """An op for records of one signature, whose gradient is wanted in all calls or in none."""

    def __init__(self, op: CustomOp[X], backend: str, plan: Plan[X] | None = None) -> None:
        self.op, self.backend, self.plan = op, backend, plan

    def __call__(self, x: X) -> Any:
        plan = self.plan
        if plan is None or plan.provisional:
            plan = self.plan = choose_plan(x, self.backend, needs_gradient(*tensors_of(x)))
        if private.is_profiled():
            with torch.profiler.record_function(self.op.name):
                return self._run(plan, x)
        return self._run(plan, x)

    def _run(self, plan: Plan[X], x: X) -> Any:
        x = plan.lay_out(x)
        if plan.differentiated:
            return _Differentiated.apply(self.op, plan, x, *tensors_of(x))
        return plan.forward(x)[0]


def find(
    op: CustomOp[X],
    check: Callable[..., Checked],
    tensors: Sequence[Any],
    options: Sequence[Any],
    backend: str,
) -> tuple[Checked, Callable[[X], Any]]:
    """For a public op: `check(*tensors, *options)`, and the function that runs the op's record.

    The result of `check` must hold no tensor, because it serves every call with this signature.
    """
    if is_traced(tensors):
        return check(*tensors, *options), lambda x: op(x, backend)
    first = tensors[0]
    try:
        device = "cuda" if first.is_cuda else "cpu" if first.is_cpu else first.device.type
        autocast = torch.is_autocast_enabled(device) and torch.get_autocast_dtype(device)
        forms = [
            None if t is None else (t.shape, t.stride(), t.dtype, t.device, t.requires_grad)
            for t in tensors
        ]
        switches = private.switches(), autocast, torch.is_grad_enabled()
        # With the options' types, because True equals 1 and may be refused where 1 is not.
        signature = op, backend, switches, *forms, *options, *map(type, options)
        return known[signature]
    except (KeyError, TypeError, AttributeError):  # new, or bad in a way that `check` will name
        pass
    settled = check(*tensors, *options), Planned(op, backend)
    with suppress(TypeError):  # nor can a list be a back end, as `choose` will say
        remember(signature, settled)
    return settled


def run(op: CustomOp[X], x: X, backend: str) -> Any:
    """For the modules, which make their records themselves."""
    tensors = tensors_of(x)
    if is_traced(tensors):
        return op(x, backend)
    return Planned(op, backend, plan_for(x, backend, needs_gradient(*tensors)))(x)


def _profiled(name: str) -> AbstractContextManager[Any]:
    return torch.profiler.record_function(name) if private.is_profiled() else nullcontext()


class _Differentiated(torch.autograd.Function):
    """A plan's two passes. Autograd sees only arguments, so the record's tensors follow it."""

    @staticmethod
    def forward(ctx: Any, op: CustomOp[X], plan: Plan[X], x: X, *tensors: Tensor) -> Any:
        output, saved = plan.forward(x)
        first, *kept = [output] if isinstance(output, Tensor) else output
        ctx.op, ctx.plan, ctx.counts = op, plan, (len(tensors), len(tensors) + len(kept))
        ctx.record = map_tensors(x, lambda _: _PLACEHOLDER)
        ctx.save_for_backward(*tensors, *kept, *saved)
        ctx.mark_non_differentiable(*kept)
        ctx.set_materialize_grads(False)
        # A kernel may return a view of its own buffer, which the caller couldn't change in place.
        first = first.detach() if private.is_view(first) else first
        return (first, *kept) if kept else first

    @staticmethod
    def backward(ctx: Any, *grads: Any) -> tuple[Tensor | None, ...]:
        grad, plan, stored, (inputs, results) = grads[0], ctx.plan, ctx.saved_tensors, ctx.counts
        tensors, kept, saved = stored[:inputs], stored[inputs:results], stored[results:]
        if grad is None:
            return (None,) * (3 + inputs)
        remaining = iter(tensors)
        x = map_tensors(ctx.record, lambda _: next(remaining))
        if torch.is_grad_enabled() or is_traced([grad]) or not private.has_storage(grad):
            gradients = ctx.op.gradients(x, kept, grad, plan.backend)
        else:
            with _profiled(f"{ctx.op.name}_backward"):
                gradients = plan.backward(x, saved, plan.dense(grad))
        return None, None, None, *of_each_value(tensors, gradients)
