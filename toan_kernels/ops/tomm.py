"""TOMM (Eq. 6)."""

from torch import Tensor

from toan_kernels.backends.select import Backend
from toan_kernels.inputs import Attention
from toan_kernels.ops.common import eager
from toan_kernels.ops.common.attention import (
    ATTENTION_FIELDS,
    AttentionCall,
    AttentionOp,
    Softmax,
    empty_statistics,
)
from toan_kernels.ops.common.checks import Layout
from toan_kernels.ops.common.labels import count_ways


def tomm(
    query: Tensor,
    key: Tensor,
    value: Tensor | None = None,
    *,
    layout: Layout = "maps",
    labels: Tensor | None = None,
    ways: int | None = None,
    softmax: Softmax = "per_shot",
    scale: float | None = None,
    key_mask: Tensor | None = None,
    dropout_p: float = 0.0,
    backend: Backend = "auto",
) -> Tensor:
    """Aligns every support to every query, and averages each class's shots (Eq. 6).

    Args:
        query: […, P, d, h, w].
        key: […, C, K, d, h′, w′], or […, S, d, h′, w′] with `labels`.
        value: like `key`, with c channels. Default: `key`.
        layout: "tokens" has [n, d] in place of every [d, h, w], in the result too.
        labels: [S], each support's class in 0..C−1, in any order. Shots may be uneven.
        ways: C. Without it, `labels` must be read on the host, which can't be compiled.
        softmax: "per_shot" over each support's positions, or "joint" over all of a class's.
        scale: multiplies the logits. Default: 1/√d.
        key_mask: bool, like `key` without its channels. True takes part, and a shot with
            no key left counts as absent.
        dropout_p: the share of attention weights that are dropped, in eval mode too.
        backend: "auto", "cuda", "triton", "cpu", "torch" or "reference".

    Returns:
        The prototypes […, P, C, c, h, w], channels innermost.
    """
    if labels is not None and ways is None:
        ways = count_ways(labels)
    tensors = query, key, value, key_mask, labels
    options = layout, ways, softmax, scale, dropout_p
    call, run = eager.find(TOMM, AttentionCall, tensors, options, backend)
    return call.restore(run(call.attention(*tensors)), call.channels)


def _fake(x: Attention) -> tuple[Tensor, Tensor]:
    batch, queries, n, _ = x.query.shape
    return x.query.new_empty(batch, queries, x.ways, n, x.value.shape[-1]), empty_statistics(x)


TOMM = AttentionOp(Attention, ATTENTION_FIELDS, _fake, results=2, gradients=3)
