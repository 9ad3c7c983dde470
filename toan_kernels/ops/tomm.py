"""TOMM (Eq. 6)."""

from typing import Any

import torch
from torch import Tensor

import toan_kernels.backends.torch as torch_backend
from toan_kernels.backends import reference
from toan_kernels.backends.select import Backend, package
from toan_kernels.inputs import Attention, contiguous, needs_gradient
from toan_kernels.ops.common import attention, choice, derivatives
from toan_kernels.ops.common.attention import Softmax
from toan_kernels.ops.common.checks import Layout
from toan_kernels.ops.common.eager import call
from toan_kernels.ops.common.episode import lay_out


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
        backend: "auto", "triton", "cpu", "torch" or "reference".

    Returns:
        The prototypes […, P, C, c, h, w], channels innermost.
    """
    episode, axes = lay_out(query, key, value, key_mask, layout, labels, ways, backend)
    x = attention.with_options(episode, softmax, scale, dropout_p, backend)
    return axes.restore(run(x, backend))


def run(x: Attention, backend: str) -> Tensor:
    differentiated = needs_gradient(x.query, x.key, x.value)
    backend = choice.backend_for("tomm", x, backend, differentiated)
    if backend == "reference":
        return reference.tomm(x)
    if backend == "torch":
        return torch_backend.tomm(x)
    out, _, _ = call(tomm_forward, *x, differentiated, backend)
    return out


@torch.library.custom_op("toan::tomm", mutates_args=())
def tomm_forward(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    offsets: Tensor,
    key_mask: Tensor | None,
    seed: Tensor | None,
    shots: int,
    joint: bool,
    scale: float,
    dropout_p: float,
    keep: bool,
    differentiated: bool,
    backend: str,
) -> tuple[Tensor, Tensor, Tensor]:
    """The prototypes, and for the backward pass the softmax's statistics and a receipt."""
    tensors = contiguous(query, key, value, offsets, key_mask, seed)
    x = Attention._make([*tensors, shots, joint, scale, dropout_p, keep])
    ran = choice.settle("tomm", x, backend, differentiated)
    if ran == "torch":
        out, statistics = torch_backend.tomm(x).contiguous(), attention.empty_statistics(x).zero_()
    else:
        out, statistics = package(ran).tomm_forward(x)
    return out, statistics, attention.receipt(backend, differentiated, ran)


@tomm_forward.register_fake
def _(*args: Any) -> tuple[Tensor, Tensor, Tensor]:
    *fields, differentiated, backend = args
    x = Attention(*fields)
    batch, queries, n, _ = x.query.shape
    out = x.query.new_empty(batch, queries, x.ways, n, x.value.shape[-1])
    return out, attention.empty_statistics(x), attention.receipt(backend, differentiated, backend)


@torch.library.custom_op("toan::tomm_backward", mutates_args=())
def tomm_backward(
    grad: Tensor,
    out: Tensor | None,
    statistics: Tensor,
    receipt: Tensor,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    offsets: Tensor,
    key_mask: Tensor | None,
    seed: Tensor | None,
    shots: int,
    joint: bool,
    scale: float,
    dropout_p: float,
    keep: bool,
    backend: str,
) -> tuple[Tensor, Tensor, Tensor]:
    """The gradients of query, key and value."""
    tensors = contiguous(query, key, value, offsets, key_mask, seed)
    x = Attention._make([*tensors, shots, joint, scale, dropout_p, keep])
    backend = attention.backend_of(receipt, backend, query)
    if backend == "torch":
        dquery, dkey, dvalue, *_ = derivatives.in_custom_op(_on_torch, x, grad)
        return dquery, dkey, dvalue
    return package(backend).tomm_backward(x, *contiguous(out, statistics, grad))


@tomm_backward.register_fake
def _(grad: Tensor, out: Any, statistics: Any, receipt: Any, *fields: Any) -> tuple[Tensor, ...]:
    query, key, value, *_ = fields
    return query.new_empty(query.shape), key.new_empty(key.shape), value.new_empty(value.shape)


def _setup_context(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, ...]) -> None:
    *fields, _, ctx.backend = inputs
    x, (out, statistics, receipt) = Attention(*fields), output
    # Where a prototype is one softmax's result, reading it spares Triton a pass over the keys.
    # It gets a copy, because the caller may change the result in place.
    on_triton = x.query.is_cuda or ctx.backend == "triton"
    useful = on_triton and (x.joint or x.key.shape[1] == x.ways)
    tensors = x.query, x.key, x.value, x.offsets, x.key_mask, x.seed
    ctx.save_for_backward(out.clone() if useful else None, statistics, receipt, *tensors)
    ctx.options = x.shots, x.joint, x.scale, x.dropout_p, x.keep
    ctx.mark_non_differentiable(statistics)
    ctx.set_materialize_grads(False)


def _backward(ctx: Any, grad: Tensor | None, *_: None) -> tuple[Tensor | None, ...]:
    out, statistics, receipt, *tensors = ctx.saved_tensors
    x = Attention._make([*tensors, *ctx.options])
    if grad is None:
        dquery = dkey = dvalue = None
    elif torch.is_grad_enabled():  # create_graph=True
        dquery, dkey, dvalue = derivatives.of_formula(_on_reference, x, grad)[:3]
    else:
        dquery, dkey, dvalue = call(tomm_backward, grad, out, statistics, receipt, *x, ctx.backend)
    return dquery, dkey, dvalue, *[None] * 10


def _on_reference(*fields: Any) -> Tensor:
    return reference.tomm(Attention(*fields))


def _on_torch(*fields: Any) -> Tensor:
    return torch_backend.tomm(Attention(*fields))


tomm_forward.register_autograd(_backward, setup_context=_setup_context)
