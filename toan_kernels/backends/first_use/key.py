"""The classes of calls that share one choice of back end."""

import math
from typing import Any, NamedTuple

import torch
from torch import Tensor

from toan_kernels.backends.triton import launch
from toan_kernels.backends.triton.attention.layout import has_channels_first
from toan_kernels.backends.triton.samples import COUNTED_AXES, counts_of, fields_of

RACED = ("tomm", "tomm_distance", "gpbp", "tomm_gpbp", "nearest")  # `blocks.py` checks the others
ATTENDED = ("query", "key", "value")
ANY_LENGTH = ("tomm", "tomm_distance", "nearest")  # their keys round the positions up
SHOWN = ("query", "value", "features", "u", "conv_weight")  # enough to tell a reader the sizes


class CacheKey(NamedTuple):
    op: str
    device: torch.device
    dtype: torch.dtype
    precision: str  # all that PyTorch's switches decide of the arithmetic
    sizes: tuple[tuple[str, tuple[int, ...]], ...]  # each tensor's, less its counted axes
    options: tuple[str, ...]
    queries: int  # in all episodes; this and the next are rounded up to a power of 4
    supports: int
    differentiated: bool
    timed: bool

    def words(self) -> list[str]:
        """The type, the sizes and the options."""
        kind = self.precision if self.dtype == torch.float32 else str(self.dtype).split(".")[1]
        words = [kind]
        limit = "≤" if self.op in ANY_LENGTH else ""
        words += [f"{n} {limit}{'×'.join(map(str, size))}" for n, size in self.sizes if n in SHOWN]
        words += [name for name, _ in self.sizes if name in ("key_mask", "weights")]
        return [*words, *self.options]

    def __str__(self) -> str:
        words = self.words()
        words.append(f"up to {self.queries} queries and {self.supports} supports")
        if self.differentiated:
            words.append("with gradients")
        if not self.timed:
            words.append("deterministic")
        return f"{self.op} ({', '.join(words)})"


def key_of(op: str, x: Any, differentiated: bool) -> CacheKey:
    fields, counts = fields_of(x), counts_of(x)
    tensors = {name: value for name, value in fields.items() if isinstance(value, Tensor)}
    sizes = {name: tuple(t.shape)[len(COUNTED_AXES.get(name, "")) :] for name, t in tensors.items()}
    if op == "nearest":  # its kernels take any number of positions
        sizes = {name: (_power_of_4(size[0]), *size[1:]) for name, size in sizes.items() if size}
    elif op in ANY_LENGTH:  # so do the others', but their tiles of keys depend on it
        sizes = {name: _with_rounded_length(name, size) for name, size in sizes.items()}
    options = {
        "NCHW": any(has_channels_first(t) for n, t in tensors.items() if n in ATTENDED),
        "several shots": counts.S > counts.C,
        "pooled": fields.get("pool"),
        "labels": fields.get("shots") == 0,
        "joint": fields.get("joint"),
        "scale ≤ 0": fields.get("scale", 1) <= 0,
        "dropout": fields.get("dropout_p"),
        "padded": fields.get("padding"),
        "euclidean": fields.get("euclidean"),
        f"k = {fields.get('k')}": "k" in fields,
    }
    like = next(iter(tensors.values()))
    return CacheKey(
        op=op,
        device=like.device,
        dtype=like.dtype,
        precision=precision_of(op, like.dtype),
        sizes=tuple(sizes.items()),
        options=tuple(name for name, holds in options.items() if holds),
        queries=_power_of_4(counts.B * counts.P),
        supports=_power_of_4(counts.S),
        differentiated=differentiated,
        timed=not torch.are_deterministic_algorithms_enabled(),
    )


def precision_of(op: str, dtype: torch.dtype) -> str:
    if op == "gpbp":
        return launch.conv_precision(dtype)
    if op == "tomm_gpbp":
        return f"{launch.matmul_precision(dtype)}+{launch.conv_precision(dtype)}"
    return launch.matmul_precision(dtype)


def _with_rounded_length(name: str, size: tuple[int, ...]) -> tuple[int, ...]:
    """A tensor's sizes less its counted axes, with the positions rounded up."""
    if name in ("query", "target", "weights"):
        return max(64, _power_of_4(size[0])), *size[1:]
    if name in ("key", "value", "key_mask"):
        return launch.block(size[0], 256) if size[0] <= 256 else _power_of_4(size[0]), *size[1:]
    return size


def _power_of_4(count: int) -> int:
    return int(4 ** math.ceil(math.log2(count) / 2))
