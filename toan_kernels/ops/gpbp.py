"""GPBP (Eq. 7–11), with or without the conv after it."""

from typing import Any

from torch import Tensor

from toan_kernels.backends.select import Backend
from toan_kernels.inputs import Bilinear, Relation
from toan_kernels.ops.common import checks, eager
from toan_kernels.ops.common.bilinear import BILINEAR_FIELDS, BilinearCall, empty_relation
from toan_kernels.ops.common.traced import CustomOp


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
        backend: "auto", "cuda", "triton", "cpu", "torch" or "reference".

    Returns:
        Z […, P, C, M, h, w], or its conv with O channels; channels innermost.
    """
    weights = u, v, u_bias, v_bias, conv_weight, conv_bias
    call, run = eager.find(GPBP, _check, (query, prototypes, *weights), (conv_padding,), backend)
    return call.restore(run(Relation(call.flatten(prototypes, 5), call.bilinear(query, *weights))))


def _check(query: Tensor, prototypes: Tensor, *weights_and_padding: Any) -> BilinearCall:
    checks.expect_queries(query, "c", "h", "w")
    checks.expect_operand("prototypes", prototypes, query)
    shape = *query.shape[:-3], "C", *query.shape[-3:]
    checks.expect_shape("prototypes", prototypes, "[…, P, C, c, h, w]", *shape)
    return BilinearCall(query, *weights_and_padding)


GPBP = CustomOp(
    Relation,
    f"Tensor prototypes, {BILINEAR_FIELDS}",
    fake=lambda x: empty_relation(x.bilinear, x.prototypes.shape[2]),
    gradients=8,
    join=lambda prototypes, *values: Relation(prototypes, Bilinear(*values)),
)
