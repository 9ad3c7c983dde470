"""TOMM, and the squared distance of its prototypes from a target."""

from typing import Any

import torch
from torch import Tensor

import toan_kernels.backends.torch as torch_backend
from toan_kernels.backends import reference
from toan_kernels.backends.select import Backend, package
from toan_kernels.inputs import Attention, Distance, contiguous, needs_gradient
from toan_kernels.ops.common import attention, choice, derivatives
from toan_kernels.ops.common.attention import Softmax
from toan_kernels.ops.common.checks import Layout, expect_shape, floats, in_type_of_sums, operand
from toan_kernels.ops.common.eager import call
from toan_kernels.ops.common.episode import lay_out

MANY_KEYS = 128  # in a class; with fewer, making a prototype again is as quick as saving it


def tomm_distance(
    query: Tensor,
    key: Tensor,
    value: Tensor | None = None,
    *,
    target: Tensor | None = None,
    weights: Tensor | None = None,
    layout: Layout = "maps",
    labels: Tensor | None = None,
    ways: int | None = None,
    softmax: Softmax = "per_shot",
    scale: float | None = None,
    key_mask: Tensor | None = None,
    dropout_p: float = 0.0,
    backend: Backend = "auto",
) -> Tensor:
    """Σ over positions of weights · ‖tomm(query, key, value) − target‖², one tile at a time.

    Args:
        target: laid out as `query`, with the value's channels. Default: `query`.
        weights: […, P, h, w], or […, P, n] for tokens. Default: ones.

    The other arguments are those of `tomm`.

    Returns:
        The distances […, P, C], in float32 for half types.
    """
    episode, axes = lay_out(query, key, value, key_mask, layout, labels, ways, backend)
    query = episode.query
    (_, queries, _, width), channels = query.shape, episode.value.shape[-1]
    form = "[…, P, n, c]" if axes.tokens else "[…, P, c, h, w]"
    if target is not None:
        target, image = operand("target", target, query), axes.image_shape(channels, axes.positions)
        expect_shape("target", target, form, *axes.lead, queries, *image)
        target = axes.flatten(target, queries, backend)
    elif width == channels:
        target = query
    else:
        raise ValueError(
            f"target defaults to query, which has {width} channels where value has {channels}: "
            f"pass a target {form}"
        )
    if weights is not None:
        shape = *axes.lead, queries, *axes.positions
        weights = floats("weights", weights, query)
        expect_shape("weights", weights, "like query without its channels", *shape)
        weights = in_type_of_sums(weights, query).reshape(query.shape[:-1])
    a = attention.with_options(episode, softmax, scale, dropout_p, backend)
    return run(Distance(a, target, weights), backend).view(*axes.lead, queries, a.ways)


def run(x: Distance, backend: str) -> Tensor:
    a, target, weights = x
    differentiated = needs_gradient(a.query, a.key, a.value, target, weights)
    backend = choice.backend_for("tomm_distance", x, backend, differentiated)
    if backend == "reference":
        return reference.tomm_distance(x)
    if backend == "torch":
        return torch_backend.tomm_distance(x)
    saves = differentiated and _saves_differences(x, backend)
    out, *_ = call(tomm_distance_forward, target, weights, *a, saves, differentiated, backend)
    return out


def _saves_differences(x: Distance, backend: str) -> bool:
    """Saving each prototype − target spares the C++ backward pass a product. That pays where a
    class has many keys, and is done only where they take no more memory than the inputs."""
    a, target, _ = x
    if not target.is_cpu or target.dtype != torch.float32 or backend not in ("auto", "cpu"):
        return False
    if attention.is_recorded():
        return False
    unpadded = target.shape[-1] % 16 == 0  # as the kernel writes them
    many_keys = a.key.shape[1] * a.key.shape[2] >= MANY_KEYS * a.ways
    inputs = a.query.numel() + a.key.numel() + a.value.numel() + target.numel()
    return bool(unpadded and many_keys and a.ways * target.numel() <= inputs)


def _empty_differences(target: Tensor, ways: int, saves: bool) -> Tensor:
    batch, queries, n, channels = target.shape
    return target.new_empty(batch, queries, ways, n, channels) if saves else target.new_empty(0)


def _record(target: Tensor, weights: Tensor | None, *fields: Any) -> Distance:
    """From the ops' arguments, which list a `Distance` with its `Attention` last."""
    return Distance(Attention(*fields), target, weights)


@torch.library.custom_op("toan::tomm_distance", mutates_args=())
def tomm_distance_forward(
    target: Tensor,
    weights: Tensor | None,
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
    saves_differences: bool,
    differentiated: bool,
    backend: str,
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """The distances, and for the backward pass: statistics, differences and a receipt."""
    tensors = contiguous(target, weights, query, key, value, offsets, key_mask, seed)
    x = _record(*tensors, shots, joint, scale, dropout_p, keep)
    ran = choice.settle("tomm_distance", x, backend, differentiated)
    differences = _empty_differences(target, x.attention.ways, saves_differences)
    if ran == "torch":
        out = torch_backend.tomm_distance(x).contiguous()
        statistics = attention.empty_statistics(x.attention).zero_()
        differences.zero_()
    elif saves_differences:
        out, statistics = package("cpu").tomm_distance_forward(x, differences)
    else:
        out, statistics = package(ran).tomm_distance_forward(x)
    return out, statistics, differences, attention.receipt(backend, differentiated, ran)


@tomm_distance_forward.register_fake
def _(target: Tensor, weights: Tensor | None, *args: Any) -> tuple[Tensor, ...]:
    *fields, saves_differences, differentiated, backend = args
    a = Attention(*fields)
    out = target.new_empty(*target.shape[:2], a.ways, dtype=torch.float32)
    differences = _empty_differences(target, a.ways, saves_differences)
    receipt = attention.receipt(backend, differentiated, backend)
    return out, attention.empty_statistics(a), differences, receipt


@torch.library.custom_op("toan::tomm_distance_backward", mutates_args=())
def tomm_distance_backward(
    grad: Tensor,
    statistics: Tensor,
    differences: Tensor,
    receipt: Tensor,
    target: Tensor,
    weights: Tensor | None,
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
) -> tuple[Tensor, Tensor, Tensor, Tensor, Tensor]:
    """The gradients of target, weights, query, key and value.

    An op can't return None, so without weights their gradient is empty.
    """
    tensors = contiguous(target, weights, query, key, value, offsets, key_mask, seed)
    args: tuple[Any, ...] = *tensors, shots, joint, scale, dropout_p, keep
    backend = attention.backend_of(receipt, backend, query)
    if backend == "torch":
        dtarget, dweights, dquery, dkey, dvalue, *_ = derivatives.in_custom_op(
            _on_torch, args, grad
        )
    else:
        inputs = [_record(*args), statistics.contiguous(), grad.contiguous()]
        if differences.numel() > 0:
            inputs.append(differences.contiguous())
        dquery, dkey, dvalue, dtarget, dweights = package(backend).tomm_distance_backward(*inputs)
    return dtarget, grad.new_empty(0) if dweights is None else dweights, dquery, dkey, dvalue


@tomm_distance_backward.register_fake
def _(
    grad: Tensor, statistics: Tensor, differences: Tensor, receipt: Tensor, *args: Any
) -> tuple[Tensor, ...]:
    target, weights, query, key, value, *_ = args
    weights = grad.new_empty(0) if weights is None else weights
    return tuple(t.new_empty(t.shape) for t in (target, weights, query, key, value))


def _setup_context(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, ...]) -> None:
    target, weights, *fields, _, _, ctx.backend = inputs
    a, (_, statistics, differences, receipt) = Attention(*fields), output
    tensors = a.query, a.key, a.value, a.offsets, a.key_mask, a.seed
    ctx.save_for_backward(statistics, differences, receipt, target, weights, *tensors)
    ctx.options = a.shots, a.joint, a.scale, a.dropout_p, a.keep
    ctx.mark_non_differentiable(statistics, differences)
    ctx.set_materialize_grads(False)


def _backward(ctx: Any, grad: Tensor | None, *_: None) -> tuple[Tensor | None, ...]:
    if grad is None:
        return (None,) * 16
    statistics, differences, receipt, target, weights, *tensors = ctx.saved_tensors
    args = target, weights, *tensors, *ctx.options
    if torch.is_grad_enabled():  # create_graph=True
        gradients = derivatives.of_formula(_on_reference, args, grad)
    else:
        saved = statistics, differences, receipt
        gradients = call(tomm_distance_backward, grad, *saved, *args, ctx.backend)
    dtarget, dweights, dquery, dkey, dvalue = gradients[:5]
    return dtarget, None if weights is None else dweights, dquery, dkey, dvalue, *[None] * 11


def _on_reference(*args: Any) -> Tensor:
    return reference.tomm_distance(_record(*args))


def _on_torch(*args: Any) -> Tensor:
    return torch_backend.tomm_distance(_record(*args))


tomm_distance_forward.register_autograd(_backward, setup_context=_setup_context)
