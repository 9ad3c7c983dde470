"""What the three ops that attend share: their options, and their statistics in a traced graph."""

import math
from collections.abc import Sequence
from numbers import Real
from typing import Any, Literal

import torch
from torch import Tensor

from toan_kernels.backends.plan import Plan, Saved
from toan_kernels.inputs import Attention, Distance, X
from toan_kernels.ops.common.episode import Episode
from toan_kernels.ops.common.traced import CustomOp

Softmax = Literal["per_shot", "joint"]

ATTENTION_FIELDS = (
    "Tensor query, Tensor key, Tensor value, Tensor? offsets, Tensor? key_mask, Tensor? seed, "
    "SymInt shots, bool joint, float scale, float dropout_p"
)


class AttentionCall(Episode):
    """`tomm`'s arguments, checked."""

    def __init__(
        self,
        query: Tensor,
        key: Tensor,
        value: Tensor | None,
        key_mask: Tensor | None,
        labels: Tensor | None,
        layout: str,
        ways: int | None,
        softmax: str,
        scale: float | None,
        dropout_p: float,
    ) -> None:
        super().__init__(query, key, value, key_mask, labels, layout, ways)
        if softmax not in ("per_shot", "joint"):
            raise ValueError(f"softmax must be 'per_shot' or 'joint', got {softmax!r}")
        self.dropout_p = dropout_rate("dropout_p", dropout_p)
        self.query_factor = None
        if scale is None:
            scale = 1 / math.sqrt(self.width)
        elif not isinstance(scale, float | Real | torch.SymFloat):
            raise TypeError(
                f"scale must be a float, got {type(scale).__name__}; "
                "to learn it, multiply query by it"
            )
        elif _changes_between_calls(scale):  # as an op's argument, each would be compiled anew
            self.query_factor, scale = scale, 1.0
        self.options = self.shots, softmax == "joint", float(scale), self.dropout_p

    def attention(
        self,
        query: Tensor,
        key: Tensor,
        value: Tensor | None,
        key_mask: Tensor | None,
        labels: Tensor | None,
    ) -> Attention:
        """The record of one call, with a new seed for its dropout."""
        if self.query_factor is not None:
            query = query.to(self.dtype) * self.query_factor
        seed = torch.randint(2**31, (2,), device=key.device) if self.dropout_p else None
        return Attention(*self.flatten(query, key, value, key_mask, labels), seed, *self.options)


def dropout_rate(name: str, rate: float) -> float:
    if not isinstance(rate, (float, Real)) or not 0 <= rate < 1:
        raise ValueError(f"{name} must be at least 0 and below 1, got {rate!r}")
    return float(rate)


def _changes_between_calls(number: float) -> bool:
    """Whether a compiler has made this number an input of its graph."""
    if not torch.compiler.is_compiling():
        return False
    from torch.fx.experimental.symbolic_shapes import has_static_value  # it imports SymPy

    return not has_static_value(number)


class AttentionOp(CustomOp[X]):
    """Its last result is the softmax's statistics, which spare the backward pass a forward pass.

    They are zeros if the plan saves something else. Looking at them would wait for a GPU, so there
    they are empty.
    """

    def __call__(self, x: X, backend: str) -> Tensor:
        output = super().__call__(x, backend)
        return output if isinstance(output, Tensor) else output[0]

    def results(self, plan: Plan[X], x: X) -> list[Tensor]:
        result, saved = plan.forward(x)
        if plan.saves_statistics:
            return [result, saved[0]]
        return [result, empty_statistics(x).zero_()]

    def saved(self, plan: Plan[X], x: X, kept: Sequence[Tensor]) -> Saved:
        # The entry that is read is the inverse of the first softmax's sum.
        if plan.saves_statistics and kept and kept[0].numel() and kept[0][0, 0, 1, 0] != 0:
            return (plan.dense(kept[0]),)
        return plan.forward(x)[1] if plan.saves else ()


def empty_statistics(x: Any) -> Tensor:
    query, key, *_ = x.attention if isinstance(x, Distance) else x
    shape = (*key.shape[:2], 2, query.shape[1] * query.shape[2]) if query.is_cpu else (0,)
    return query.new_empty(shape, dtype=torch.float32)
