"""The fast back ends as `torch.library` ops, with their fakes and autograd.

Layouts are those of `backends.Kernels`.
"""

from typing import Any, NoReturn

import torch
from torch import Tensor
from torch.library import CustomOpDef, custom_op

from toan_kernels.backends import kernels


def first_derivatives_only(backward_op: CustomOpDef) -> None:
    """Makes differentiating a backward op an error that says what to do."""

    def refuse(*_: Any) -> NoReturn:
        raise RuntimeError(
            "the fused kernels have no second derivatives: pass backend='reference' for those"
        )

    backward_op.register_autograd(refuse)


def call(backend: str, function: str, *args: Any) -> Any:
    """Calls a back end. Autograd and the compiler may hand an op tensors of any strides."""
    dense = [arg.contiguous() if isinstance(arg, Tensor) else arg for arg in args]
    return getattr(kernels(backend), function)(*dense)


def empty_like_each(*tensors: Tensor | None) -> list[Tensor]:
    return [tensor.new_empty(tensor.shape) for tensor in tensors if tensor is not None]


@custom_op("toan::class_offsets", mutates_args=())
def class_offsets(sorted_labels: Tensor, ways: int) -> Tensor:
    """Where each class starts among the sorted supports, and where the last one ends: [C + 1].

    The labels are checked wherever their values can be read, which is outside graph capture.
    """
    classes = torch.arange(ways + 1, device=sorted_labels.device)
    offsets = torch.searchsorted(sorted_labels, classes, out_int32=True)
    if not (sorted_labels.is_cuda and torch.cuda.is_current_stream_capturing()):
        present = set(sorted_labels.tolist())
        if stray := present.difference(range(ways)):
            raise ValueError(f"labels must lie in 0..{ways - 1}, got {min(stray)}")
        if absent := set(range(ways)) - present:
            raise ValueError(f"class {min(absent)} has no shots: labels must cover 0..{ways - 1}")
    return offsets


@class_offsets.register_fake
def _(sorted_labels: Tensor, ways: int) -> Tensor:
    return sorted_labels.new_empty(ways + 1, dtype=torch.int32)


@custom_op("toan::tomm", mutates_args=())
def tomm(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    offsets: Tensor,
    joint: bool,
    scale: float,
    backend: str,
) -> tuple[Tensor, Tensor]:
    return call(backend, "tomm_forward", query, key, value, offsets, joint, scale)


@tomm.register_fake
def _(query: Tensor, key: Tensor, value: Tensor, offsets: Tensor, *_: Any) -> tuple[Tensor, Tensor]:
    batch, queries, height, width = query.shape[:4]
    out = query.new_empty(batch, queries, offsets.shape[0] - 1, height, width, value.shape[-1])
    stats = query.new_empty(batch, key.shape[1], 2, queries * height * width, dtype=torch.float32)
    return out, stats


@custom_op("toan::tomm_backward", mutates_args=())
def tomm_backward(
    grad: Tensor,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    offsets: Tensor,
    out: Tensor,
    stats: Tensor,
    joint: bool,
    scale: float,
    backend: str,
) -> list[Tensor]:
    return list(
        call(backend, "tomm_backward", grad, query, key, value, offsets, out, stats, joint, scale)
    )


@tomm_backward.register_fake
def _(grad: Tensor, query: Tensor, key: Tensor, value: Tensor, *_: Any) -> list[Tensor]:
    return empty_like_each(query, key, value)


@custom_op("toan::gpbp", mutates_args=())
def gpbp(
    prototypes: Tensor,
    query: Tensor,
    u: Tensor,
    v: Tensor,
    u_bias: Tensor,
    v_bias: Tensor,
    conv_weight: Tensor | None,
    conv_bias: Tensor | None,
    padding: int,
    backend: str,
) -> Tensor:
    weights = u, v, u_bias, v_bias, conv_weight, conv_bias
    return call(backend, "gpbp_forward", prototypes, query, *weights, padding)


def _empty_relation(
    query: Tensor, ways: int, u: Tensor, conv_weight: Tensor | None, padding: int
) -> Tensor:
    batch, queries, height, width = query.shape[:4]
    lost, weight = (0, u) if conv_weight is None else (2 - 2 * padding, conv_weight)
    return query.new_empty(batch, queries, ways, height - lost, width - lost, weight.shape[0])


@gpbp.register_fake
def _(prototypes: Tensor, query: Tensor, u: Tensor, *rest: Any) -> Tensor:
    *_, conv_weight, _conv_bias, padding, _backend = rest
    return _empty_relation(query, prototypes.shape[2], u, conv_weight, padding)


@custom_op("toan::gpbp_backward", mutates_args=())
def gpbp_backward(
    grad: Tensor,
    prototypes: Tensor,
    query: Tensor,
    u: Tensor,
    v: Tensor,
    u_bias: Tensor,
    v_bias: Tensor,
    conv_weight: Tensor | None,
    padding: int,
    backend: str,
) -> list[Tensor]:
    weights = u, v, u_bias, v_bias, conv_weight
    return call(backend, "gpbp_backward", grad, prototypes, query, *weights, padding)


@gpbp_backward.register_fake
def _(grad: Tensor, *inputs: Any) -> list[Tensor]:
    return empty_like_each(*inputs[:-2])


@custom_op("toan::tomm_gpbp", mutates_args=())
def tomm_gpbp(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    offsets: Tensor,
    query_features: Tensor,
    u: Tensor,
    v: Tensor,
    u_bias: Tensor,
    v_bias: Tensor,
    conv_weight: Tensor | None,
    conv_bias: Tensor | None,
    joint: bool,
    scale: float,
    padding: int,
    backend: str,
) -> Tensor:
    maps = query, key, value, offsets, query_features
    weights = u, v, u_bias, v_bias, conv_weight, conv_bias
    return call(backend, "tomm_gpbp_forward", *maps, *weights, joint, scale, padding)


@tomm_gpbp.register_fake
def _(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    offsets: Tensor,
    features: Tensor,
    u: Tensor,
    *rest: Any,
) -> Tensor:
    *_, conv_weight, _conv_bias, _joint, _scale, padding, _backend = rest
    return _empty_relation(features, offsets.shape[0] - 1, u, conv_weight, padding)


def _save_tomm(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, Tensor]) -> None:
    ctx.save_for_backward(*inputs[:4], *output)
    ctx.options = inputs[4:]
    ctx.mark_non_differentiable(output[1])
    ctx.set_materialize_grads(False)


def _tomm_gradients(ctx: Any, grad: Tensor, _stats: None) -> tuple[Tensor | None, ...]:
    return *tomm_backward(grad, *ctx.saved_tensors, *ctx.options), None, None, None, None


def _relation_gradients(grad: Tensor, inputs: list[Any], padding: int, backend: str) -> list[Any]:
    """The gradients of `gpbp`'s eight tensors."""
    *saved, conv_bias = inputs
    grads = gpbp_backward(grad, *saved, padding, backend)
    if conv_bias is None:
        return [*grads, None, None]
    return [*grads, grad.sum((0, 1, 2, 3, 4), dtype=torch.float32)]


def _save_gpbp(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    ctx.save_for_backward(*inputs[:-2])
    ctx.options = inputs[-2:]


def _gpbp_gradients(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
    return *_relation_gradients(grad, ctx.saved_tensors, *ctx.options), None, None


def _save_tomm_gpbp(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    ctx.save_for_backward(*inputs[:-4])
    ctx.options = inputs[-4:]


def _tomm_gpbp_gradients(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
    """Makes the prototypes, which the forward pass never wrote, and chains the two backwards."""
    saved = ctx.saved_tensors
    attention, relation = saved[:4], saved[4:]
    joint, scale, padding, backend = ctx.options
    prototypes, stats = tomm(*attention, joint, scale, backend)
    grad, *rest = _relation_gradients(grad, [prototypes, *relation], padding, backend)
    first = tomm_backward(grad, *attention, prototypes, stats, joint, scale, backend)
    return *first, None, *rest, None, None, None, None


tomm.register_autograd(_tomm_gradients, setup_context=_save_tomm)
gpbp.register_autograd(_gpbp_gradients, setup_context=_save_gpbp)
tomm_gpbp.register_autograd(_tomm_gpbp_gradients, setup_context=_save_tomm_gpbp)
first_derivatives_only(tomm_backward)
first_derivatives_only(gpbp_backward)
