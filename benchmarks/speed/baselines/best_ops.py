"""The ops in the fastest forms that PyTorch offers. Maps are [..., h, w, c], channels last.

Each form wins on some device or shape.
"""

from collections.abc import Callable
from contextlib import nullcontext

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel

from benchmarks.speed.baselines.variant import Variant
from toan_kernels.backends.reference import convolve
from toan_kernels.backends.torch.gpbp import relate
from toan_kernels.inputs import Bilinear

HAS_ONEDNN = torch.backends.mkldnn.is_available()

# Each formulation takes query [P, n, d], key [C, K, m, d] and value [C, K, m, c], and returns
# [P, n, C, c] with whatever strides it gets for free.


def _sdpa_rows(query: Tensor, key: Tensor, value: Tensor) -> Tensor:
    """The positions of all queries are one sequence, and supports are the heads."""
    keys, values = key.flatten(0, 1)[None], value.flatten(0, 1)[None]
    rows = query.flatten(0, 1).expand(1, keys.shape[1], -1, -1)
    aligned = F.scaled_dot_product_attention(rows, keys, values).squeeze(0)
    if key.shape[1] > 1:
        aligned = aligned.unflatten(0, key.shape[:2]).mean(1)
    return aligned.transpose(0, 1).unflatten(0, query.shape[:2])


def _sdpa_shots(query: Tensor, key: Tensor, value: Tensor) -> Tensor:
    """As _sdpa_rows, a shot at a time, so that only one shot's maps exist at once."""
    shots = zip(key.split(1, 1), value.split(1, 1), strict=True)
    total = _sdpa_rows(query, *next(shots))
    for shot in shots:
        aligned = _sdpa_rows(query, *shot)
        total = total + aligned if total.requires_grad else total.add_(aligned)
    return total if key.shape[1] == 1 else total / key.shape[1]


def _sdpa_pairs(query: Tensor, key: Tensor, value: Tensor) -> Tensor:
    """Queries are the batch, supports the heads."""
    keys, values = (x.flatten(0, 1).expand(len(query), -1, -1, -1) for x in (key, value))
    rows = query[:, None].expand(-1, keys.shape[1], -1, -1)
    aligned = F.scaled_dot_product_attention(rows, keys, values)
    aligned = aligned.transpose(1, 2)
    return aligned if key.shape[1] == 1 else aligned.unflatten(2, key.shape[:2]).mean(3)


def product(variant: Variant, left: Tensor, right: Tensor) -> Tensor:
    """left [R, d] times right [M, d] transposed."""
    if variant.product != "conv":
        return left @ right.T
    # As a 1x1 conv it runs in oneDNN, which on some CPUs beats the BLAS. On one thread `conv2d`
    # would go back to the BLAS, so oneDNN is asked by name, except by the compiler, which chooses.
    maps, weight = left[None, None].movedim(-1, 1), right[:, :, None, None]
    if torch.compiler.is_compiling():
        return F.conv2d(maps, weight)[0, :, 0].T
    return torch.mkldnn_convolution(maps, weight, None, (0, 0), (1, 1), (1, 1), 1)[0, :, 0].T


def _gemm(query: Tensor, key: Tensor, value: Tensor, bias: Tensor | None = None) -> Tensor:
    """One product gives all the logits, and the next also sums over the shots."""
    ways, shots, positions, width = key.shape
    rows, zero = query.flatten(0, 1), query.new_zeros(())
    bias, beta = (zero, 0) if bias is None else (bias, 1)
    logits = torch.addmm(bias, rows, key.flatten(0, 2).T, beta=beta, alpha=width**-0.5)
    weights = logits.unflatten(1, (-1, positions)).softmax(-1).view(len(rows), ways, -1)
    aligned = torch.baddbmm(
        zero, weights.transpose(0, 1), value.flatten(1, 2), beta=0, alpha=1 / shots
    )
    return aligned.transpose(0, 1).unflatten(0, query.shape[:2])


def _gemm_aligned(query: Tensor, key: Tensor, value: Tensor) -> Tensor:
    """As _gemm, with each shot padded to a multiple of 8 keys, as cuBLAS's fast kernels want."""
    ways, shots, positions, _ = key.shape
    padding = 0, 0, 0, -positions % 8
    bias = F.pad(key.new_zeros(ways, shots, positions), padding[2:], value=-torch.inf)
    return _gemm(query, F.pad(key, padding), F.pad(value, padding), bias.flatten())


def _convs(query: Tensor, key: Tensor, value: Tensor) -> Tensor:
    """The two products as 1x1 convs: they run in oneDNN, which on some CPUs beats the BLAS."""
    ways, shots, positions, width = key.shape
    logits = convolve((query * width**-0.5)[:, :, None], key.reshape(-1, width, 1, 1), None)
    weights = logits.unflatten(-1, (-1, positions)).softmax(-1).flatten(-2)
    values = value.flatten(1, 2).mT.reshape(-1, shots * positions, 1, 1)
    aligned = convolve(weights, values, None)[:, :, 0].unflatten(-1, (ways, -1))
    return aligned if shots == 1 else aligned / shots


ATTENTION: dict[str | None, Callable[[Tensor, Tensor, Tensor], Tensor]] = {
    "sdpa-rows": _sdpa_rows,
    "sdpa-shots": _sdpa_shots,
    "sdpa-pairs": _sdpa_pairs,
    "gemm": _gemm,
    "gemm-aligned": _gemm_aligned,
    "convs": _convs,
}


def tomm(variant: Variant, query: Tensor, key: Tensor, value: Tensor) -> Tensor:
    """[P, h, w, d], [C, K, h', w', d], [C, K, h', w', c] -> [P, C, h, w, c]"""
    with sdpa_kernel(getattr(SDPBackend, variant.sdpa)) if variant.sdpa else nullcontext():
        attend = ATTENTION[variant.attention]
        aligned = attend(query.flatten(1, 2), key.flatten(2, 3), value.flatten(2, 3))
    return aligned.transpose(1, 2).unflatten(2, query.shape[1:3])


def tomm_distance(
    variant: Variant, query: Tensor, key: Tensor, value: Tensor, target: Tensor
) -> Tensor:
    """As `tomm`, with target [P, h, w, c] -> [P, C]"""
    if variant.attention == "gram":
        return _gram_distance(query, key, value, target)
    prototypes, target = tomm(variant, query, key, value), target[:, None]
    apart = prototypes - target if prototypes.requires_grad else prototypes.sub_(target)
    if torch.compiler.is_compiling():
        return apart.float().square().sum((2, 3, 4))
    return torch.linalg.vector_norm(apart, dim=-1, dtype=torch.float32).square().sum((2, 3))


def _gram_distance(query: Tensor, key: Tensor, value: Tensor, target: Tensor) -> Tensor:
    """|AV - T|² = A(VVᵀ)Aᵀ - 2A(VTᵀ) + |T|², which writes no prototype, and pays where there are
    fewer keys than channels. It cancels when a prototype is near the target; ours may not."""
    ways, shots, height, width, channels = key.shape
    logits = query.flatten(0, 2) @ (key.flatten(0, 3) * channels**-0.5).T
    weights = logits.unflatten(1, (-1, height * width)).softmax(-1).view(len(logits), ways, -1)
    weights, values = weights.transpose(0, 1), value.flatten(1, 3) / shots  # [C, R, Km], [C, Km, c]
    cross = (target.flatten(0, 2) @ values.flatten(0, 1).T).unflatten(1, (ways, -1))
    terms = weights * torch.baddbmm(cross.transpose(0, 1), weights, values @ values.mT, beta=-2)
    squares = torch.linalg.vector_norm(target, dim=-1, dtype=torch.float32).square().sum((1, 2))
    return (
        terms.unflatten(1, (len(query), -1)).sum((2, 3), dtype=torch.float32).T + squares[:, None]
    )


def prepare(variant: Variant, channels: int, weights: dict[str, Tensor]) -> dict[str, Tensor]:
    """GPBP's weights as `gpbp` wants them."""
    weights = weights | {name: weights[name].flatten(1) for name in "uv" if name in weights}
    for name in "uv" if variant.dense else ():
        weights[name] = torch.block_diag(*weights[name].chunk(channels // weights[name].shape[1]))
    return {name: channels_last(weight) for name, weight in weights.items()}


def channels_last(x: Tensor) -> Tensor:
    return x.contiguous(memory_format=torch.channels_last) if x.dim() == 4 else x


def gpbp(
    prototypes: Tensor,
    query: Tensor,
    *,
    u: Tensor,
    v: Tensor,
    u_bias: Tensor,
    v_bias: Tensor,
    conv_weight: Tensor | None = None,
    conv_bias: Tensor | None = None,
) -> Tensor:
    """[P, C, h, w, c], [P, h, w, c] -> [P, C, h, w, M], or its conv. V runs once a query."""
    z = relate(prototypes, Bilinear(query, u, v, u_bias, v_bias, None, None, padding=0))
    return z if conv_weight is None else convolve(z, conv_weight, conv_bias)
