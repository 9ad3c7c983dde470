"""The choices that an expert in PyTorch has. The race times them and keeps the fastest."""

from collections.abc import Callable
from dataclasses import dataclass, fields
from functools import partial
from typing import Any

import torch
import torch._inductor.config
from torch import Tensor, nn


@dataclass(frozen=True)
class Variant:
    """A field that is None or False doesn't apply, or is not used."""

    attention: str | None = None  # a key of best_ops.ATTENTION
    sdpa: str | None = None  # an SDPBackend; None lets PyTorch choose
    chunk: int | None = None  # queries at a time, so that their tensors stay in cache
    align_first: bool = False  # attention for all queries, and only the rest in chunks
    dense: bool = False  # U and V as block-diagonal matrices instead of grouped convs
    moments: bool = False  # in training, batch norm from the inputs' moments, which allows chunks
    remake: bool = False  # a chunk's intermediates are made again in the backward pass
    product: str | None = None  # a large matrix product as a "gemm", or as a 1x1 "conv"
    select: str | None = None  # of `nearest`: "topk", "blocks" or "tournament"
    rows: int | None = None  # of `nearest`: a tile's query positions
    keys: int | None = None  # and its keys
    gradient: str | None = None  # of `nearest`: "bags" or "scatter"
    compiled: bool = False
    encoder_chunk: int | None = None
    encoder_compiled: bool = False
    torch_back_end: bool = False  # our own plain-PyTorch back end, which makes its own choices

    def __str__(self) -> str:
        values = {field.name.replace("_", " "): getattr(self, field.name) for field in fields(self)}
        words = [name if v is True else f"{name} {v}" for name, v in values.items() if v]
        return ", ".join(words) or "eager"

    @classmethod
    def parse(cls, text: str) -> "Variant":
        """The variant whose `str` this is."""
        names = {field.name for field in fields(cls)}
        values: dict[str, Any] = {}
        for words in [] if text == "eager" else text.split(", "):
            name, _, value = words.rpartition(" ")
            if (flag := words.replace(" ", "_")) in names:
                values[flag] = True
            else:
                values[name.replace(" ", "_")] = int(value) if value.isdigit() else value
        return cls(**values)

    @property
    def compiles(self) -> bool:
        return self.compiled or self.encoder_compiled

    @property
    def uses_sdpa(self) -> bool:
        return self.attention is not None and self.attention.startswith("sdpa")

    @property
    def at_edge(self) -> bool:
        """Whether it takes the smallest chunk there is, so that a finer split might be faster."""
        return 1 in (self.chunk, self.encoder_chunk)


TORCH_BACKEND = Variant(torch_back_end=True)


class _Bound(nn.Module):
    """A function with its weights as buffers, which the compiler can treat as constants."""

    def __init__(self, function: Callable[..., Any], weights: dict[str, Tensor]) -> None:
        super().__init__()
        self.function, self.names = function, list(weights)
        for name, weight in weights.items():
            self.register_buffer(name, weight.detach())

    def forward(self, *inputs: Tensor) -> Any:
        return self.function(*inputs, **{name: getattr(self, name) for name in self.names})


def maybe_compiled(
    function: Callable[..., Any], compiled: bool, freeze: bool = False
) -> Callable[..., Any]:
    if not compiled:
        return function
    fast = torch.compile(function, fullgraph=True, dynamic=False)
    # Many variants share one piece of code, and each is a recompilation of it.
    fast = torch._dynamo.config.patch(recompile_limit=256)(fast)
    return torch._inductor.config.patch(freezing=freeze)(fast)  # type: ignore[no-any-return]


def bind(
    function: Callable[..., Any], weights: dict[str, Tensor], compiled: bool
) -> Callable[..., Any]:
    """`function` with fixed weights, for inference. Compiled, it packs them once for its convs."""
    if not compiled:
        return partial(function, **weights)
    return maybe_compiled(_Bound(function, weights).eval().__call__, True, freeze=True)


def in_chunks(function: Callable[..., Tensor], chunk: int | None, *batches: Tensor) -> Tensor:
    if chunk is None:
        return function(*batches)
    parts = zip(*(batch.split(chunk) for batch in batches), strict=True)
    return torch.cat([function(*part) for part in parts])
