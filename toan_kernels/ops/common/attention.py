"""What the three ops that attend share: their options, and what a forward pass leaves behind."""

import math
from numbers import Real
from typing import Literal

import torch
from torch import Tensor

from toan_kernels.backends.select import FAST
from toan_kernels.inputs import Attention, needs_gradient
from toan_kernels.ops.common.episode import Episode

Softmax = Literal["per_shot", "joint"]


def with_options(
    episode: Episode, softmax: str, scale: float | None, dropout_p: float, backend: str
) -> Attention:
    """Checks `tomm`'s options, and draws the seed of its dropout."""
    if softmax not in ("per_shot", "joint"):
        raise ValueError(f"softmax must be 'per_shot' or 'joint', got {softmax!r}")
    dropout_p = dropout_rate("dropout_p", dropout_p)
    query, key, value, offsets, key_mask, shots = episode
    if scale is None:
        scale = 1 / math.sqrt(query.shape[-1])
    elif not isinstance(scale, float | Real | torch.SymFloat):
        raise TypeError(
            f"scale must be a float, got {type(scale).__name__}; to learn it, multiply query by it"
        )
    elif _changes_between_calls(scale):  # as an op's argument, each value would be compiled anew
        query, scale = query * scale, 1.0
    seed = torch.randint(2**31, (2,), device=key.device) if dropout_p else None
    keep = not dropout_p and needs_gradient(query, key, value) and _keeps_weights(episode, backend)
    joint = softmax == "joint"
    return Attention(
        query, key, value, offsets, key_mask, seed, shots, joint, float(scale), dropout_p, keep
    )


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


def _keeps_weights(episode: Episode, backend: str) -> bool:
    """Saving the weights spares the backward pass a product. That pays where products are slow,
    on a CPU, and there are at most half as many weights as the prototypes have elements."""
    value, ways = episode.value, episode.offsets.shape[0] - 1
    if not value.is_cpu or value.dtype == torch.float64 or backend not in ("auto", "cpu"):
        return False
    _, supports, positions, channels = value.shape
    return not is_recorded() and bool(2 * supports * positions <= ways * channels)


def is_recorded() -> bool:
    """Whether this call is recorded in a program, which may run on other sizes and devices."""
    return torch.compiler.is_exporting() or torch.jit.is_tracing()


def empty_statistics(x: Attention) -> Tensor:
    """Each softmax's highest score and inverse sum, or with `keep` all of its weights.

    Only the backward kernel of the back end that wrote them can read them.
    """
    (batch, supports, m, _), rows = x.key.shape, x.query.shape[1] * x.query.shape[2]
    return x.query.new_empty(batch, supports, m if x.keep else 2, rows, dtype=torch.float32)


def receipt(backend: str, differentiated: bool, ran: str) -> Tensor:
    """How a forward op tells its backward op whether a kernel wrote the statistics.

    A traced graph holds backend="auto", and by the backward pass "auto" may mean another back end,
    if the caller has changed a TF32 switch, say. The flag is on the CPU, so that reading it waits
    for no GPU. In every other call it is empty, and so keeps no graph from being captured.
    """
    if backend == "auto" and differentiated:
        return torch.full((1,), ran != "torch", dtype=torch.bool, device="cpu")
    return torch.empty(0, dtype=torch.bool, device="cpu")


def backend_of(receipt: Tensor, backend: str, like: Tensor) -> str:
    """The back end for the backward pass. `torch` needs nothing from the forward pass."""
    if backend != "auto":
        return backend
    return FAST[like.device.type] if receipt.any() else "torch"
