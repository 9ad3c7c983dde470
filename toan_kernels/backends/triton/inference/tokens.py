"""BiTOMM's layers on single tokens, as one launch before its self-attention and one after it.

The tokens are a map's positions with their places added. They stay float32 from layer to layer, and
only the operands of a product are narrowed, as under autocast.
"""

# mypy: allow-untyped-defs

from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
import triton
import triton.language as tl
from torch import Tensor

from toan_kernels.backends.steps import CheckedStep, Job, TokenLayers, Weights

from ..launch import cdiv
from .bilinear import PRODUCTS
from .metric import EPSILON
from .operands import WIDTH, Launcher, aligned, follow, higher

HEADS = tl.constexpr(2)
HEAD = tl.constexpr(WIDTH.value // HEADS.value)  # channels of each


@triton.jit
def per_channel(vector, start=0):
    return tl.load(vector + start + tl.arange(0, WIDTH))[None, :]


@triton.jit
def linear(x, weight, first_output, first_input, INPUTS: tl.constexpr):
    """x times WIDTH × WIDTH of a layer's weight [outputs, INPUTS]."""
    outputs = first_output + tl.arange(0, WIDTH)[:, None]
    matrix = tl.load(weight + outputs * INPUTS + first_input + tl.arange(0, WIDTH)[None, :])
    return tl.dot(x.to(matrix.dtype), tl.trans(matrix), input_precision=PRODUCTS)


@triton.jit
def layer_norm(x, norm, EPS: tl.constexpr):
    centred = x - tl.sum(x, 1)[:, None] / WIDTH
    scale = tl.rsqrt(tl.sum(centred * centred, 1) / WIDTH + EPS)
    return centred * scale[:, None] * per_channel(norm[0]) + per_channel(norm[1])


@triton.jit
def unit(x):
    return x / higher(tl.sqrt_rn(tl.sum(x * x, 1)), EPSILON)[:, None]


@triton.jit
def placed_tokens(maps, place, row, live, SIDE: tl.constexpr):
    """Rows of `maps`, plus the linear layer `place` of (y, |x|, y²), with x and y in (−1, 1)."""
    channels = tl.arange(0, WIDTH)[None, :]
    y, x = (2 * (row // SIDE % SIDE) + 1) / SIDE - 1, (2 * (row % SIDE) + 1) / SIDE - 1
    tokens = tl.load(maps + row * WIDTH + channels, live, other=0.0).to(tl.float32)
    tokens += y * tl.load(place + 3 * channels) + tl.abs(x) * tl.load(place + 3 * channels + 1)
    return tokens + y * y * tl.load(place + 3 * channels + 2)


@triton.jit
def by_head(row, N: tl.constexpr):
    """Where the channels of these rows lie in a tensor [images, HEADS, N, HEAD]."""
    channels = tl.arange(0, WIDTH)[None, :]
    return ((row // N * HEADS + channels // HEAD) * N + row % N) * HEAD + channels % HEAD


@triton.jit(do_not_specialize=["rows"])
def project_kernel(
    maps, out, place, norm, projection, rows,
    SIDE: tl.constexpr, EPS: tl.constexpr, ROWS: tl.constexpr, OVERLAP: tl.constexpr,
):  # fmt: skip
    """A program owns `ROWS` tokens. Each layer is the pair of its weight and its bias."""
    follow(OVERLAP)
    row = tl.program_id(0) * ROWS + tl.arange(0, ROWS)[:, None]
    x = layer_norm(placed_tokens(maps, place[0], row, row < rows, SIDE), norm, EPS)
    for i in tl.static_range(3):
        result = linear(x, projection[0], i * WIDTH, 0, WIDTH)
        result += per_channel(projection[1], i * WIDTH)
        tl.store(out + i * rows * WIDTH + by_head(row, SIDE * SIDE), result, row < rows)


@triton.jit(do_not_specialize=["rows"])
def parts_kernel(
    maps, attended, keys, values, scores,
    place, output, norm, expand, contract, affine, statistics, key, value, weigh, sharpness, rows,
    SIDE: tl.constexpr, EPS: tl.constexpr, BATCH_EPS: tl.constexpr,
    ROWS: tl.constexpr, OVERLAP: tl.constexpr,
):  # fmt: skip
    """A program owns `ROWS` tokens. Each layer is the pair of its weight and its bias."""
    follow(OVERLAP)
    row = tl.program_id(0) * ROWS + tl.arange(0, ROWS)[:, None]
    heads = tl.load(attended + by_head(row, SIDE * SIDE), row < rows, other=0.0)
    x = placed_tokens(maps, place[0], row, row < rows, SIDE)
    x += linear(heads, output[0], 0, 0, WIDTH) + per_channel(output[1])

    normal = layer_norm(x, norm, EPS)
    x += per_channel(contract[1])
    for i in tl.static_range(2):
        hidden = linear(normal, expand[0], i * WIDTH, 0, WIDTH) + per_channel(expand[1], i * WIDTH)
        hidden *= 0.5 + 0.5 * tl.erf(hidden * 0.5**0.5)  # GELU
        x += linear(hidden, contract[0], 0, i * WIDTH, 2 * WIDTH)

    x = (x - per_channel(statistics[1])) * tl.rsqrt(per_channel(statistics[0]) + BATCH_EPS)
    x = x * per_channel(affine[0]) + per_channel(affine[1])
    offsets = row * WIDTH + tl.arange(0, WIDTH)[None, :]
    length = tl.exp(tl.load(sharpness[0]) / 2)
    tl.store(keys + offsets, length * unit(linear(x, key[0], 0, 0, WIDTH)), row < rows)
    tl.store(values + offsets, unit(linear(x, value[0], 0, 0, WIDTH)), row < rows)
    tl.store(scores + row, tl.sum(x * per_channel(weigh[0]), 1)[:, None], row < rows)


class TokenStep(CheckedStep):
    """Both steps take maps [N, side, side, 64], and hand their kernel all their jobs in order."""

    def __init__(self, kernel: Any, jobs: list[Job], side: int, *epsilons: float) -> None:
        self.jobs, self.side, self.epsilons = jobs, side, epsilons
        self.dtype = jobs[0].layer.dtype
        self.rows = 16 if self.dtype == torch.float32 else 64  # three products a term would spill
        self.constants = side, *epsilons, self.rows
        self.launcher = Launcher(kernel, jobs[0].layer.weight.device)

    def launch(self, weights: Weights, maps: Tensor, *tensors: Tensor) -> None:
        rows, layers = maps.shape[:3].numel(), [weights[job] for job in self.jobs]
        arguments = aligned(maps, self.dtype), *tensors, *layers, rows, *self.constants
        self.launcher(cdiv(rows, self.rows), *arguments)

    def layers(self, weights: Weights) -> list[tuple[Tensor, Tensor]]:
        return [(weights[job][0].flatten(1).squeeze(1), weights[job][1]) for job in self.jobs]

    def placed_tokens(self, maps: Tensor, place: Tensor) -> Tensor:
        steps = (2 * torch.arange(self.side).to(maps) + 1) / self.side - 1
        y, x = torch.meshgrid(steps, steps, indexing="ij")
        return (maps + F.linear(torch.stack([y, x.abs(), y * y], -1), place)).flatten(1, 2)


class Projections(TokenStep):
    """Maps → the self-attention's queries, keys and values, [3, N · HEADS, positions, HEAD]."""

    def __init__(self, x: TokenLayers, side: int) -> None:
        super().__init__(project_kernel, [x.place, x.norm1, x.in_proj], side, x.norm1_eps)

    def __call__(self, weights: Weights, *inputs: Any) -> Tensor:
        (maps,) = inputs
        shape = 3, maps.shape[0] * HEADS.value, self.side**2, HEAD.value
        out = maps.new_empty(shape, dtype=self.dtype)
        self.launch(weights, maps, out)
        return out

    def sample(self, draw: Callable[..., Tensor]) -> tuple[Any, ...]:
        return (draw(3, self.side, self.side, WIDTH.value),)

    def formula(self, weights: Weights, *inputs: Any) -> Tensor:
        (place, _), norm, projection = self.layers(weights)
        tokens = self.placed_tokens(inputs[0], place)
        out = F.linear(F.layer_norm(tokens, [WIDTH.value], *norm, self.epsilons[0]), *projection)
        return out.unflatten(-1, (3, HEADS.value, -1)).permute(2, 0, 3, 1, 4).flatten(1, 2)


class Parts(TokenStep):
    """(maps, the self-attention's result [N · HEADS, …, positions, HEAD]) → the keys and values
    [N, positions, 64], and in float32 the logits of the positions' weights."""

    @staticmethod
    def covers(x: TokenLayers, channels: int, heads: int) -> bool:
        c = WIDTH.value
        shapes = [(c, 3), (c, 1), (3 * c, c), (c, c), (c, 1), (2 * c, c), (c, 2 * c)]
        shapes += (c, 1), (c, 1), (c, c), (c, c), (1, c), (1, 1)
        found = [job.layer.weight.shape[:2] for job in x if isinstance(job, Job)]
        return (channels, heads) == (c, HEADS.value) and found == shapes

    def __init__(self, x: TokenLayers, side: int) -> None:
        jobs = [x.place, x.out_proj, x.norm2, x.linear1, x.linear2, x.affine, x.statistics]
        jobs += x.key, x.value, x.weigh, x.log_sharpness
        super().__init__(parts_kernel, jobs, side, x.norm2_eps, x.batch_norm_eps)

    def __call__(self, weights: Weights, *inputs: Any) -> tuple[Tensor, Tensor, Tensor]:
        maps, attended = inputs[0], aligned(inputs[1], self.dtype)
        keys = attended.new_empty((maps.shape[0], self.side**2, WIDTH.value))
        values, scores = torch.empty_like(keys), keys.new_empty(keys.shape[:2], dtype=torch.float32)
        self.launch(weights, maps, attended, keys, values, scores)
        return keys, values, scores

    def sample(self, draw: Callable[..., Tensor]) -> tuple[Any, ...]:
        attended = draw(3 * HEADS.value, self.side**2, HEAD.value)
        return draw(3, self.side, self.side, WIDTH.value), attended

    def formula(self, weights: Weights, *inputs: Any) -> tuple[Tensor, Tensor, Tensor]:
        place, output, norm, expand, contract, affine, *rest = self.layers(weights)
        (variance, mean), (key, _), (value, _), (weigh, _), (log_sharpness, _) = rest
        heads = inputs[1].unflatten(0, (-1, HEADS.value)).transpose(1, 2).flatten(2)
        x = self.placed_tokens(inputs[0], place[0]) + F.linear(heads, *output)
        normal = F.layer_norm(x, [WIDTH.value], *norm, self.epsilons[0])
        x = x + F.linear(F.gelu(F.linear(normal, *expand)), *contract)
        x = (x - mean) * (variance + self.epsilons[1]).rsqrt() * affine[0] + affine[1]
        keys = F.normalize(F.linear(x, key), dim=-1) * (log_sharpness / 2).exp()
        return keys, F.normalize(F.linear(x, value), dim=-1), F.linear(x, weigh)[..., 0]
