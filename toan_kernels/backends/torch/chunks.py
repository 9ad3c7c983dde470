"""Working on a few queries at a time, so that a large intermediate is never whole."""

from collections.abc import Callable

import torch
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from toan_kernels.private import transformed

# Elements of a chunk's largest intermediate. A CPU wants it in cache, a GPU enough to stay busy.
CPU_ELEMENTS = 2**21
GPU_ELEMENTS = 2**26


def chunk_size(like: Tensor, elements: int) -> int | None:
    """How many of the queries `like` to take at a time, if each has this many elements.

    None means all at once. A tracer always gets that: it would unroll the loop over the chunks,
    and so fix their number.
    """
    if torch.compiler.is_compiling() or torch.jit.is_tracing():
        return None
    size = max(1, (CPU_ELEMENTS if like.is_cpu else GPU_ELEMENTS) // max(1, elements))
    return size if size < like.shape[1] else None


def in_chunks(
    function: Callable[..., Tensor], size: int | None, *tensors: Tensor | None, remake: bool
) -> Tensor:
    """Joins `function(first query, *chunks)` over chunks of tensors [B, P, …].

    With `remake`, a chunk's intermediates are made again in the backward pass instead of kept.
    """

    def run(*args: int | Tensor | None) -> Tensor:
        if remake and torch.is_grad_enabled() and not transformed():
            return checkpoint(function, *args, use_reentrant=False, preserve_rng_state=False)
        return function(*args)

    assert tensors[0] is not None
    if size is None:
        return run(0, *tensors)
    firsts = range(0, tensors[0].shape[1], size)
    chunks = [[None] * len(firsts) if t is None else t.split(size, 1) for t in tensors]
    return torch.cat([run(*args) for args in zip(firsts, *chunks, strict=True)], 1)
