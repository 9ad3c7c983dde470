"""GPBP (Eq. 7–11), with or without the conv after it."""

from typing import Any

import torch
from torch import Tensor

import toan_kernels.backends.torch as torch_backend
from toan_kernels.backends import reference
from toan_kernels.backends.select import Backend, package
from toan_kernels.inputs import Bilinear, Relation, contiguous, needs_gradient
from toan_kernels.ops.common import checks, choice, derivatives
from toan_kernels.ops.common.bilinear import as_maps, check_bilinear, empty_relation, flatten_maps
from toan_kernels.ops.common.checks import expect_shape, operand
from toan_kernels.ops.common.eager import call


def gpbp(
    prototypes: Tensor,
    query: Tensor,
    *,
    u: Tensor,
    v: Tensor,
    u_bias: Tensor | None = None,
    v_bias: Tensor | None = None,
    conv_weight: Tensor | None = None,
    conv_bias: Tensor | None = None,
    conv_padding: int = 0,
    backend: Backend = "auto",
) -> Tensor:
    """The relation Z = relu(U·prototypes + u_bias) ⊙ relu(V·query + v_bias) (Eq. 7–11).

    Args:
        prototypes: […, P, C, c, h, w].
        query: […, P, c, h, w].
        u, v: [M, c/N] or [M, c/N, 1, 1], as the weight of a 1×1 conv with N groups.
        u_bias, v_bias: [M].
        conv_weight: [O, M, 3, 3]. The result is then conv2d(Z), and Z is never whole.
        conv_bias: [O].
        conv_padding: 0 or 1.
        backend: "auto", "triton", "cpu", "torch" or "reference".

    Returns:
        Z […, P, C, M, h, w], or its conv with O channels; channels innermost.
    """
    query = checks.queries(query, "c", "h", "w")
    prototypes = operand("prototypes", prototypes, query)
    shape = *query.shape[:-3], "C", *query.shape[-3:]
    expect_shape("prototypes", prototypes, "[…, P, C, c, h, w]", *shape)
    b = check_bilinear(query, u, v, u_bias, v_bias, conv_weight, conv_bias, conv_padding, backend)
    return as_maps(run(Relation(flatten_maps(prototypes, 5, backend), b), backend), query)


def run(x: Relation, backend: str) -> Tensor:
    differentiated = needs_gradient(x.prototypes, *x.bilinear)
    backend = choice.backend_for("gpbp", x, backend, differentiated)
    if backend == "reference":
        return reference.gpbp(x)
    if backend == "torch":
        return torch_backend.gpbp(x)
    return call(gpbp_forward, x.prototypes, *x.bilinear, differentiated, backend)


def _record(prototypes: Tensor, *fields: Any) -> Relation:
    return Relation(prototypes, Bilinear(*fields))


@torch.library.custom_op("toan::gpbp", mutates_args=())
def gpbp_forward(
    prototypes: Tensor,
    features: Tensor,
    u: Tensor,
    v: Tensor,
    u_bias: Tensor,
    v_bias: Tensor,
    conv_weight: Tensor | None,
    conv_bias: Tensor | None,
    padding: int,
    differentiated: bool,
    backend: str,
) -> Tensor:
    tensors = contiguous(prototypes, features, u, v, u_bias, v_bias, conv_weight, conv_bias)
    x = _record(*tensors, padding)
    backend = choice.settle("gpbp", x, backend, differentiated)
    if backend == "torch":
        return torch_backend.gpbp(x).contiguous()
    return package(backend).gpbp_forward(x)


@gpbp_forward.register_fake
def _(prototypes: Tensor, *args: Any) -> Tensor:
    *fields, _, _ = args
    return empty_relation(Bilinear(*fields), prototypes.shape[2])


@torch.library.custom_op("toan::gpbp_backward", mutates_args=())
def gpbp_backward(
    grad: Tensor,
    prototypes: Tensor,
    features: Tensor,
    u: Tensor,
    v: Tensor,
    u_bias: Tensor,
    v_bias: Tensor,
    conv_weight: Tensor | None,
    conv_bias: Tensor | None,
    padding: int,
    backend: str,
) -> tuple[Tensor, Tensor, Tensor, Tensor, Tensor, Tensor, Tensor, Tensor]:
    """The gradients of the eight tensors. An op can't return None, so an absent conv's are empty.

    It makes Z again from the inputs, so its back end need not be the forward pass's.
    """
    tensors = contiguous(prototypes, features, u, v, u_bias, v_bias, conv_weight, conv_bias)
    x = _record(*tensors, padding)
    backend = choice.settle("gpbp", x, backend, True)
    if backend == "torch":
        *gradients, _ = derivatives.in_custom_op(_on_torch, (*tensors, padding), grad)
    else:
        gradients = package(backend).gpbp_backward(x, grad.contiguous())
    return tuple(grad.new_empty(0) if g is None else g for g in gradients)  # type: ignore[return-value]


@gpbp_backward.register_fake
def _(grad: Tensor, *args: Any) -> tuple[Tensor, ...]:
    *tensors, _, _ = args
    return tuple(grad.new_empty(0) if t is None else t.new_empty(t.shape) for t in tensors)


def _setup_context(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    *tensors, ctx.padding, _, ctx.backend = inputs
    ctx.save_for_backward(*tensors)


def _backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
    tensors = ctx.saved_tensors
    if torch.is_grad_enabled():  # create_graph=True
        *gradients, _ = derivatives.of_formula(_on_reference, (*tensors, ctx.padding), grad)
    else:
        gradients = call(gpbp_backward, grad, *tensors, ctx.padding, ctx.backend)
    gradients = [None if t is None else g for t, g in zip(tensors, gradients, strict=True)]
    return *gradients, None, None, None


def _on_reference(*args: Any) -> Tensor:
    return reference.gpbp(_record(*args))


def _on_torch(*args: Any) -> Tensor:
    return torch_backend.gpbp(_record(*args))


gpbp_forward.register_autograd(_backward, setup_context=_setup_context)
