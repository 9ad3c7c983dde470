"""What a back end provides: a *plan* for each op, made once for all calls with one *signature*.

A signature is the tensors' shapes, strides, types and device, the options, and PyTorch's switches.
"""

import threading
from collections.abc import Hashable, Sequence
from typing import Any, Generic

from torch import Tensor

from toan_kernels.inputs import X, copy_tensors

MOST_PLANS = 1024  # a few kilobytes each. A model's training and inference take about 50

Saved = tuple[Any, ...]  # tensors, or None in the place of one
Gradients = Sequence[Tensor | None]  # of a record's float tensors, in order


class Plan(Generic[X]):
    """One back end's way to run an op, with every decision made in the constructor.

    Threads and streams share a plan, and a CUDA graph may outlive it. So it keeps none of the
    caller's tensors and no memory on a GPU, and a call changes nothing in it. The tensors that it
    gets are not empty, and those that it returns are new and contiguous.
    """

    backend: str
    saves = False  # whether `backward` needs more of `forward` than the op's own results
    saves_statistics = False  # whether that is just attention's float32 [B, S, 2, P·n]
    provisional = False  # whether the next call should choose again

    def __init__(self, x: X, differentiated: bool) -> None:
        self.differentiated = differentiated  # whether `backward` may follow

    def dense(self, tensor: Tensor) -> Tensor:
        """The tensor as the kernels read it. Autograd can differentiate this."""
        return tensor.contiguous()

    def lay_out(self, x: X) -> X:
        """The record as `forward` and `backward` take it."""
        return copy_tensors(x, self.dense)

    def forward(self, x: X) -> tuple[Any, Saved]:
        """The op's result or results, and the tensors that `backward` needs."""
        raise NotImplementedError

    def backward(self, x: X, saved: Saved, grad: Tensor) -> Gradients:
        """`grad` is that of the first result, and has been through `dense`."""
        raise NotImplementedError


# By signature: a plan, or a public op's checked arguments with their plan. Reading takes no lock.
known: dict[Hashable, Any] = {}
_changing = threading.Lock()


def remember(signature: Hashable, settled: object) -> None:
    """The oldest makes room. If it is still in use, it is soon made again."""
    with _changing:
        if len(known) >= MOST_PLANS:
            del known[next(iter(known))]
        known[signature] = settled


def forget_plans() -> None:
    """For when something changes that is in no signature, such as the table of tiles."""
    with _changing:
        known.clear()
