"""An op as tracers see it: the custom ops `toan::NAME` and `toan::NAME_backward`.

Their arguments are the fields of the op's record, whether a gradient is wanted, and the back end.
A graph records "auto" as it is. The body chooses a plan when it runs, on real tensors and on the
machine that it runs on, so the two passes of one call may get different plans.
"""

from collections.abc import Callable, Iterable, Sequence
from typing import Any, Generic

import torch
from torch import Tensor, nn

import toan_kernels.backends.torch as torch_backend
from toan_kernels import private
from toan_kernels.backends import reference
from toan_kernels.backends.formula import reference_gradients
from toan_kernels.backends.plan import Gradients, Plan, Saved, known, remember
from toan_kernels.backends.select import choose, choose_plan
from toan_kernels.inputs import (
    OPS,
    X,
    copy_tensors,
    first_tensor,
    needs_gradient,
    tensors_of,
    values_of,
)


def is_traced(tensors: Iterable[Tensor | None]) -> bool:
    """Whether a compiler, a tracer, a mode, a transform or a tensor subclass must see an op."""
    if torch.compiler.is_dynamo_compiling() or private.is_intercepted():
        return True
    for tensor in tensors:
        if tensor is not None and (type(tensor) not in (Tensor, nn.Parameter) or tensor.is_meta):
            return True
    return False


def plan_for(x: Any, backend: str, differentiated: bool) -> Plan[Any]:
    """`choose_plan`, once for each signature of a record."""
    fields = [
        (value.shape, value.stride(), value.dtype, value.device)
        if isinstance(value, Tensor)
        else value
        for value in values_of(x)
    ]
    signature: Any = type(x), backend, differentiated, private.switches(), *fields
    plan = known.get(signature)
    if plan is None or plan.provisional:
        plan = choose_plan(x, backend, differentiated)
        remember(signature, plan)
    return plan


def of_each_value(values: Iterable[Any], gradients: Gradients) -> list[Tensor | None]:
    """The gradients in the places of their float tensors, and None in the other places."""
    remaining = iter(gradients)
    return [
        next(remaining) if isinstance(value, Tensor) and value.is_floating_point() else None
        for value in values
    ]


def _tensors(count: int) -> str:
    return ", ".join(["Tensor"] * count)


class CustomOp(Generic[X]):
    """Defines an op. Call the object with a record and a back end.

    Args:
        record: the type of the op's inputs, which gives the op its name.
        fields: the schema of `values_of` a record.
        fake: the op's empty result or results for a record.
        results: how many those are.
        gradients: how many the kernels give at most. Only the first result then has one, and the
            other results are *kept* for the backward pass. With 0 the reference gives them, since
            a program that was exported without gradients may be differentiated later.
        join: makes a record of its values, if that holds other records.
    """

    def __init__(
        self,
        record: type[X],
        fields: str,
        fake: Callable[[X], Any],
        results: int = 1,
        gradients: int = 0,
        join: Callable[..., X] | None = None,
    ) -> None:
        self.name, self.has_backward = f"toan::{OPS[record]}", gradients > 0
        self.kept_count, self.gradient_count = results - 1, gradients
        self.join: Callable[..., X] = join or record
        self.on_reference = reference.FORMULAS[record]
        self.on_torch = torch_backend.FORMULAS.get(record)

        schema = f"({fields}, bool differentiated, str backend) -> ({_tensors(results)})"
        self.op = torch.library.custom_op(self.name, self._forward, mutates_args=(), schema=schema)
        self.op.register_fake(lambda *args: fake(self.join(*args[:-2])))
        self.op.register_autograd(self._differentiate, setup_context=self._setup_context)
        if self.has_backward:
            kept = "".join(f"Tensor? kept{index}, " for index in range(self.kept_count))
            schema = f"(Tensor grad, {fields}, {kept}str backend) -> ({_tensors(gradients)})"
            self.backward_op = torch.library.custom_op(
                f"{self.name}_backward", self._backward, mutates_args=(), schema=schema
            )
            self.backward_op.register_fake(self._fake_backward)

    def __call__(self, x: X, backend: str) -> Any:
        like = first_tensor(x)
        name = choose(backend, like.device, like.dtype)
        x = copy_tensors(x, lambda tensor: tensor.contiguous())  # once for both passes
        if name == "reference" or like.numel() == 0:
            return self.on_reference(x)
        if name == "torch" and self.on_torch is not None:
            return self.on_torch(x)
        values = values_of(x)
        return self.op(*values, self.has_backward and needs_gradient(*values), backend)

    # What an op may override.

    def results(self, plan: Plan[X], x: X) -> list[Tensor]:
        result, _ = plan.forward(x)
        return [result] if isinstance(result, Tensor) else list(result)

    def saved(self, plan: Plan[X], x: X, kept: Sequence[Tensor]) -> Saved:
        """What the plan's backward pass needs. A graph holds only tensors whose shapes were known
        before a plan was chosen, so any other is made again."""
        return plan.forward(x)[1] if plan.saves else tuple(map(plan.dense, kept))

    def returned(self, gradients: Gradients, grad: Tensor) -> tuple[Tensor, ...]:
        """An op can't return None, so the gradient of an absent tensor is empty."""
        present = [gradient.contiguous() for gradient in gradients if gradient is not None]
        return *present, *(grad.new_empty(0) for _ in range(self.gradient_count - len(present)))

    def gradients(self, x: X, kept: Sequence[Tensor], grad: Tensor, backend: str) -> Gradients:
        """The backward pass where it is traced, or is differentiated in turn."""
        if torch.is_grad_enabled():  # create_graph=True
            return reference_gradients(x, grad)
        kept_or_none: Sequence[Tensor | None] = kept or [None] * self.kept_count
        return self.backward_op(grad, *values_of(x), *kept_or_none, backend)

    # What `torch.library` calls.

    def _forward(self, *args: Any) -> Any:
        *values, differentiated, backend = args
        x = self.join(*values)
        plan = plan_for(x, backend, differentiated)
        results = self.results(plan, plan.lay_out(x))
        # A formula's result may have any strides, or be its input.
        results = [r.clone() if r is values[0] else r.contiguous() for r in results]
        return results[0] if len(results) == 1 else tuple(results)

    def _backward(self, grad: Tensor, *args: Any) -> tuple[Tensor, ...]:
        fields = len(args) - self.kept_count - 1
        x, kept = self.join(*args[:fields]), [t for t in args[fields:-1] if t is not None]
        plan = plan_for(x, args[-1], True)
        x = plan.lay_out(x)
        return self.returned(plan.backward(x, self.saved(plan, x, kept), plan.dense(grad)), grad)

    def _fake_backward(self, grad: Tensor, *args: Any) -> tuple[Tensor, ...]:
        tensors = tensors_of(args[: -self.kept_count - 1])
        return self.returned([t.new_empty(t.shape) for t in tensors if t.is_floating_point()], grad)

    def _setup_context(self, ctx: Any, inputs: tuple[Any, ...], output: Any) -> None:
        *values, _, ctx.backend = inputs
        kept = output[1:] if self.has_backward and isinstance(output, tuple) else ()
        ctx.save_for_backward(*(v if isinstance(v, Tensor) else None for v in values), *kept)
        ctx.options = [None if isinstance(value, Tensor) else value for value in values]
        ctx.mark_non_differentiable(*kept)
        ctx.set_materialize_grads(not self.has_backward)

    def _differentiate(self, ctx: Any, *grads: Any) -> tuple[Tensor | None, ...]:
        tensors, count = ctx.saved_tensors, len(ctx.options)
        if grads[0] is None:
            return (None,) * (count + 2)
        pairs = zip(tensors[:count], ctx.options, strict=True)
        values = [option if tensor is None else tensor for tensor, option in pairs]
        x = self.join(*values)
        if self.has_backward:
            gradients = self.gradients(x, tensors[count:], grads[0], ctx.backend)
        else:
            gradients = reference_gradients(x, *grads)
        return *of_each_value(values, gradients), None, None
