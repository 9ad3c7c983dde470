"""PABN's and LRPABN's heads: each pair's pooled outer product, and the two linear layers after it.

LRPABN pools the product of two projections, mean((Ua + s)·(Vb + t)). With the covariance G of a
and b over the positions, that is diag(U G Vᵀ) + (U mean(a) + s)·(V mean(b) + t). So both heads
start from the same 64 × 64 product, and no projected map is made.
"""

# mypy: allow-untyped-defs

from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
import triton
import triton.language as tl
from torch import Tensor

from toan_kernels.backends import reference
from toan_kernels.backends.steps import CheckedStep, Job, Weights, regress
from toan_kernels.inputs import Folding

from ..launch import cdiv
from .metric import EPSILON
from .operands import WIDTH, Launcher, aligned, follow, higher

POSITIONS = tl.constexpr(32)  # in one step of the outer product
RELATIONS = tl.constexpr(64)  # LRPABN's outputs in one step
PAIRS = tl.constexpr(16)  # in a tile of the linear layers
UNITS = tl.constexpr(64)  # of the hidden layer
PRODUCTS = tl.constexpr("tf32x3")  # in float32. PyTorch's defaults give matrix products no TF32


@triton.jit
def outer_product(classes, queries, ways, N: tl.constexpr):
    """This program's pair: the means of a·bᵀ, of a and of b over its N positions."""
    channels = tl.arange(0, WIDTH)[None, :]
    left = classes + tl.program_id(0) % ways * (N * WIDTH) + channels
    right = queries + tl.program_id(0) // ways * (N * WIDTH) + channels
    products = tl.zeros((WIDTH, WIDTH), tl.float32)
    # The sums are products too. If the loop also added a tile up in registers, Triton 3.6 would
    # load the next tile over one that the tensor cores are still reading.
    ones = tl.full((POSITIONS, 16), 1.0, classes.dtype.element_ty)
    a_sums = tl.zeros((WIDTH, 16), tl.float32)
    b_sums = a_sums
    for start in range(0, N, POSITIONS):
        position = start + tl.arange(0, POSITIONS)[:, None]
        a = tl.load(left + position * WIDTH, position < N, other=0.0)
        b = tl.load(right + position * WIDTH, position < N, other=0.0)
        products = tl.dot(tl.trans(a), b, products, input_precision=PRODUCTS)
        a_sums = tl.dot(tl.trans(a), ones, a_sums, input_precision=PRODUCTS)
        b_sums = tl.dot(tl.trans(b), ones, b_sums, input_precision=PRODUCTS)
    return products / N, tl.sum(a_sums, 1) / (16 * N), tl.sum(b_sums, 1) / (16 * N)


@triton.jit(do_not_specialize=["ways"])
def outer_kernel(
    classes, queries, out, ways, N: tl.constexpr, FLOOR: tl.constexpr, OVERLAP: tl.constexpr
):
    """A program owns a pair, and writes the signed root of its product as a unit vector."""
    follow(OVERLAP)
    z, _, _ = outer_product(classes, queries, ways, N)
    z *= tl.rsqrt(higher(tl.abs(z), FLOOR))
    z /= higher(tl.sqrt_rn(tl.sum(z * z)), EPSILON)
    offsets = tl.arange(0, WIDTH)[:, None] * WIDTH + tl.arange(0, WIDTH)[None, :]
    tl.store(out + tl.program_id(0) * (WIDTH * WIDTH) + offsets, z)


@triton.jit(do_not_specialize=["ways"])
def low_rank_kernel(
    classes, queries, u, u_bias, v, v_bias, out, ways,
    N: tl.constexpr, M: tl.constexpr, OVERLAP: tl.constexpr,
):  # fmt: skip
    """A program owns a pair, and writes its M pooled products."""
    follow(OVERLAP)
    products, a, b = outer_product(classes, queries, ways, N)
    covariance = (products - a[:, None] * b[None, :]).to(u.dtype.element_ty)
    for start in range(0, M, RELATIONS):
        m = start + tl.arange(0, RELATIONS)
        offsets = m[:, None] * WIDTH + tl.arange(0, WIDTH)[None, :]
        left = tl.load(u + offsets, m[:, None] < M, other=0.0)
        right = tl.load(v + offsets, m[:, None] < M, other=0.0)
        spread = tl.sum(tl.dot(left, covariance, input_precision=PRODUCTS) * right, 1)
        left_mean = tl.sum(left * a[None, :], 1) + tl.load(u_bias + m, m < M)
        right_mean = tl.sum(right * b[None, :], 1) + tl.load(v_bias + m, m < M)
        tl.store(out + tl.program_id(0) * M + m, spread + left_mean * right_mean, m < M)


@triton.jit(do_not_specialize=["pairs"])
def regress_kernel(
    rows, hidden, hidden_bias, output, output_bias, logits, pairs,
    FEATURES: tl.constexpr, DEPTH: tl.constexpr, OVERLAP: tl.constexpr,
):  # fmt: skip
    """A program owns `PAIRS` rows, and writes their float32 logits."""
    follow(OVERLAP)
    pair, units = tl.program_id(0) * PAIRS + tl.arange(0, PAIRS), tl.arange(0, UNITS)
    sums = tl.zeros((UNITS, PAIRS), tl.float32)
    for start in range(0, FEATURES, DEPTH):
        along = start + tl.arange(0, DEPTH)[None, :]
        matrix = tl.load(hidden + units[:, None] * FEATURES + along, along < FEATURES, other=0.0)
        live = (pair[:, None] < pairs) & (along < FEATURES)
        tile = tl.load(rows + pair[:, None] * FEATURES + along, live, other=0.0)
        sums = tl.dot(matrix, tl.trans(tile), sums, input_precision=PRODUCTS)
    values = higher(sums + tl.load(hidden_bias + units)[:, None], 0.0)
    result = tl.sum(values * tl.load(output + units)[:, None], 0) + tl.load(output_bias)
    tl.store(logits + pair, result, pair < pairs)


class OuterProduct(CheckedStep):
    """(prototypes [C, n, 64], queries [P, n, 64]) → PABN's relation [P, C, 64 · 64].

    `floor` is the least magnitude whose root a value is divided by.
    """

    def __init__(
        self, positions: int, floor: float, device: torch.device, dtype: torch.dtype
    ) -> None:
        self.dtype = dtype
        self.positions, self.floor = positions, floor
        self.jobs, self.constants = [], (positions, floor)
        self.launch = Launcher(outer_kernel, device)

    def __call__(self, weights: Weights, *inputs: Any) -> Tensor:
        prototypes, queries = aligned(inputs[0], self.dtype), aligned(inputs[1], self.dtype)
        P, C = queries.shape[0], prototypes.shape[0]
        out = queries.new_empty((P, C, WIDTH.value**2))
        self.launch(P * C, prototypes, queries, out, C, *self.constants)
        return out

    def sample(self, draw: Callable[..., Tensor]) -> tuple[Any, ...]:
        return _maps(draw, 2, self.positions), _maps(draw, 3, self.positions)

    def formula(self, weights: Weights, *inputs: Any) -> Tensor:
        z = torch.einsum("tni,pnj->ptij", *inputs).flatten(2) / self.positions
        return F.normalize(z * z.abs().clamp_min(self.floor).rsqrt(), dim=-1)


class LowRankProduct(CheckedStep):
    """(prototypes [C, n, 64], queries [P, n, 64]) → LRPABN's relation [P, C, M]."""

    @staticmethod
    def covers(u: Folding, v: Folding, channels: int) -> bool:
        return u.weight.shape == v.weight.shape and u.weight.shape[1] == channels == WIDTH.value

    def __init__(self, u: Folding, v: Folding, positions: int) -> None:
        self.positions, self.outputs, self.dtype = positions, len(u.weight), u.dtype
        self.jobs, self.constants = [Job(u), Job(v)], (positions, self.outputs)
        self.launch = Launcher(low_rank_kernel, u.weight.device, stages=2)

    def __call__(self, weights: Weights, *inputs: Any) -> Tensor:
        prototypes, queries = aligned(inputs[0], self.dtype), aligned(inputs[1], self.dtype)
        u, v = self.jobs
        P, C = queries.shape[0], prototypes.shape[0]
        out = queries.new_empty((P, C, self.outputs))
        self.launch(P * C, prototypes, queries, *weights[u], *weights[v], out, C, *self.constants)
        return out

    def sample(self, draw: Callable[..., Tensor]) -> tuple[Any, ...]:
        return _maps(draw, 2, self.positions), _maps(draw, 3, self.positions)

    def formula(self, weights: Weights, *inputs: Any) -> Tensor:
        a, b = (
            reference.convolve(maps[:, None], *weights[job])[:, 0]
            for maps, job in zip(inputs, self.jobs, strict=True)
        )
        return torch.einsum("tnm,pnm->ptm", a, b) / self.positions


def _maps(draw: Callable[..., Tensor], count: int, positions: int) -> Tensor:
    """Each channel has its own mean, and all rise with the position, so that they covary."""
    noise = draw(count, positions, WIDTH.value)
    return noise + draw(count, 1, WIDTH.value) * 4 * draw(positions).sort().values[:, None]


class Regressor(CheckedStep):
    """Relations [P, C, features] → float32 logits [P, C], through two linear layers."""

    @staticmethod
    def covers(hidden: Folding, output: Folding, features: int) -> bool:
        shapes = hidden.weight.shape[:2], output.weight.shape[:2]
        return shapes == ((UNITS.value, features), (1, UNITS.value))

    def __init__(self, hidden: Folding, output: Folding) -> None:
        self.features, self.dtype = hidden.weight.shape[1], hidden.dtype
        self.jobs = [Job(hidden), Job(output._replace(dtype=torch.float32))]
        self.constants = self.features, 256 // hidden.dtype.itemsize
        self.launch = Launcher(regress_kernel, hidden.weight.device, stages=4)

    def __call__(self, weights: Weights, *inputs: Any) -> Tensor:
        rows, (hidden, output) = aligned(inputs[0], self.dtype), self.jobs
        logits = rows.new_empty(rows.shape[:2], dtype=torch.float32)
        pairs, tensors = logits.numel(), (rows, *weights[hidden], *weights[output], logits)
        self.launch(cdiv(pairs, PAIRS.value), *tensors, pairs, *self.constants)
        return logits

    def sample(self, draw: Callable[..., Tensor]) -> tuple[Any, ...]:
        return (draw(7, 5, self.features),)

    def formula(self, weights: Weights, *inputs: Any) -> Tensor:
        return regress(inputs[0], *(weights[job] for job in self.jobs))
