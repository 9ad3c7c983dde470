"""A batch norm in training, folded into the layer before it, and its running statistics.

Each is a few thousand numbers, for which PyTorch makes some fifty launches. Sums have the type of
the moments: float64 for the stem, whose inputs are so alike that a variance cancels many digits.
"""

# mypy: allow-untyped-defs

import torch
import triton
import triton.language as tl
from torch import Tensor

from toan_kernels.backends.plan import Gradients, Saved
from toan_kernels.inputs import BatchFolding, Tracking

from . import launch
from .launch import Launch, TritonPlan, cdiv, conv_precision
from .tiles import round_to_tf32

MOST_WIDTH = 256  # inputs of a group. The work grows with their square, and cuBLAS then wins
TILE = 1024  # weights
TYPES = {torch.bfloat16: tl.bfloat16, torch.float16: tl.float16, torch.float32: tl.float32}


@triton.jit
def as_multiplied(weights, TYPE: tl.constexpr, TF32: tl.constexpr):
    """Folded weights, rounded as the layer's products will round them.

    The bias cancels the inputs' mean times these. Made from exact weights, it would leave that mean
    times their rounding error in the output, which a batch norm after the layer does not.
    """
    rounded = weights.to(tl.float32).to(TYPE).to(tl.float32)
    return (round_to_tf32(rounded) if TF32 else rounded).to(weights.dtype)


@triton.jit
def batch_fold_kernel(
    weight, gain, shift, mean, covariance, eps, folded, out_mean, out_variance,
    M: tl.constexpr, C: tl.constexpr, WIDTH: tl.constexpr, BLOCK: tl.constexpr,
    TYPE: tl.constexpr, TF32: tl.constexpr,
):  # fmt: skip
    """A program owns BLOCK of a group's outputs. A group has WIDTH of the C inputs."""
    SUMS: tl.constexpr = covariance.dtype.element_ty
    OUTPUTS: tl.constexpr = M * WIDTH // C
    BLOCKS: tl.constexpr = (OUTPUTS + BLOCK - 1) // BLOCK
    group, local = (
        tl.program_id(0) // BLOCKS,
        tl.program_id(0) % BLOCKS * BLOCK + tl.arange(0, BLOCK),
    )
    m, live = group * OUTPUTS + local, local < OUTPUTS
    column = tl.arange(0, triton.next_power_of_2(WIDTH))[None, :]
    inputs, mask = group * WIDTH + column, live[:, None] & (column < WIDTH)
    rows = tl.load(weight + m[:, None] * WIDTH + column, mask, other=0.0).to(SUMS)

    spread = tl.zeros(rows.shape, SUMS)  # rows · covariance
    for i in tl.range(WIDTH, loop_unroll_factor=8):
        line = tl.load(covariance + (group * WIDTH + i) * C + inputs, column < WIDTH, other=0.0)
        spread += tl.load(weight + m * WIDTH + i, live, other=0.0).to(SUMS)[:, None] * line
    variance = tl.sum(spread * rows, 1).to(tl.float32)
    variance = tl.where(variance < 0, 0.0, variance)
    means = tl.load(mean + inputs, column < WIDTH, other=0.0)
    tl.store(out_mean + m, tl.sum(rows * means, 1), live)
    tl.store(out_variance + m, variance, live)

    scale = tl.load(gain + m, live, other=0.0).to(tl.float32) * tl.rsqrt(variance + eps)
    rows = as_multiplied(rows * scale[:, None], TYPE, TF32)
    tl.store(folded + m[:, None] * WIDTH + column, rows, mask)
    bias = tl.load(shift + m, live, other=0.0).to(SUMS) - tl.sum(rows * means, 1)
    tl.store(folded + M * WIDTH + m, bias, live)


@triton.jit
def batch_fold_bwd_kernel(
    weight, gain, mean, covariance, eps, variance, grad,
    dweight, dgain, dshift, dmean, dcovariance, dleft_out,
    M: tl.constexpr, C: tl.constexpr, WIDTH: tl.constexpr, BLOCK: tl.constexpr,
    TYPE: tl.constexpr, TF32: tl.constexpr,
):  # fmt: skip
    """A program owns one input: its column of the weights, its mean and its row of the covariance.

    That of a group's first input also writes the gradients of the group's vectors.
    """
    SUMS: tl.constexpr = covariance.dtype.element_ty
    OUTPUTS: tl.constexpr = M * WIDTH // C
    own = tl.program_id(0)
    group, i = own // WIDTH, own % WIDTH
    column = tl.arange(0, triton.next_power_of_2(WIDTH))
    inputs = group * WIDTH + column
    means = tl.load(mean + inputs, column < WIDTH, other=0.0)[None, :]
    line = tl.load(covariance + own * C + inputs, column < WIDTH, other=0.0)[None, :]
    dmeans, dlines = tl.zeros((BLOCK,), SUMS), tl.zeros((BLOCK, column.shape[0]), SUMS)
    for start in range(0, OUTPUTS, BLOCK):
        m, live = (
            group * OUTPUTS + start + tl.arange(0, BLOCK),
            start + tl.arange(0, BLOCK) < OUTPUTS,
        )
        offsets, mask = m[:, None] * WIDTH + column, live[:, None] & (column < WIDTH)
        rows = tl.load(weight + offsets, mask, other=0.0).to(SUMS)
        dbias = tl.load(grad + M * WIDTH + m, live, other=0.0).to(SUMS)
        dfolded = tl.load(grad + offsets, mask, other=0.0).to(SUMS) - dbias[:, None] * means
        inverse = tl.rsqrt(tl.load(variance + m, live, other=1.0) + eps)
        scale = tl.load(gain + m, live, other=0.0).to(tl.float32) * inverse
        dgains = tl.sum(dfolded * rows, 1) * inverse
        dvariance = -0.5 * dgains * scale * inverse
        tl.store(dgain + m, dgains.to(tl.float32), live & (i == 0))
        tl.store(dshift + m, dbias.to(tl.float32), live & (i == 0))
        if dleft_out is not None:
            tl.store(dleft_out + m, 0.0, live & (i == 0))

        direct = tl.sum(tl.where(column == i, dfolded, 0.0), 1) * scale
        dweights = direct + 2 * dvariance * tl.sum(rows * line, 1)
        tl.store(dweight + m * WIDTH + i, dweights.to(tl.float32), live)
        weights = tl.load(weight + m * WIDTH + i, live, other=0.0).to(SUMS)
        dmeans -= dbias * as_multiplied(weights * scale, TYPE, TF32)
        dlines += (dvariance * weights)[:, None] * rows
    tl.store(dmean + own, tl.sum(dmeans))
    tl.store(dcovariance + own * C + inputs, tl.sum(dlines, 0), column < WIDTH)
    for start in range(0, C, 256):
        others = start + tl.arange(0, 256)
        tl.store(dcovariance + own * C + others, 0.0, (others < C) & (others // WIDTH != group))


@triton.jit
def blend(running, channel, live, value, rate):
    before = tl.load(running + channel, live).to(tl.float32)
    tl.store(running + channel, before + rate * (value - before), live)


@triton.jit
def track_kernel(
    running_mean, running_variance, batches, mean, variance, left_out, unbias, momentum,
    C: tl.constexpr, BLOCK: tl.constexpr,
):  # fmt: skip
    """One program does all, as it reads and writes `batches`. A negative momentum means None."""
    count = tl.load(batches) + 1
    tl.debug_barrier()  # every thread has read it
    tl.store(batches, count)
    rate = tl.where(momentum < 0, 1 / count.to(tl.float32), momentum)
    for start in range(0, C, BLOCK):
        channel = start + tl.arange(0, BLOCK)
        live = channel < C
        means = tl.load(mean + channel, live)
        if left_out is not None:
            means += tl.load(left_out + channel, live).to(tl.float32)
        blend(running_mean, channel, live, means, rate)
        blend(running_variance, channel, live, tl.load(variance + channel, live) * unbias, rate)


class BatchFoldPlan(TritonPlan[BatchFolding]):
    def __init__(self, x: BatchFolding, differentiated: bool) -> None:
        super().__init__(x, differentiated)
        (m, width), c, device = x.weight.shape, len(x.mean), x.weight.device
        groups = c // width
        block = min(triton.next_power_of_2(m // groups), TILE // triton.next_power_of_2(width))
        tf32 = conv_precision(x.dtype) == "tf32" and not launch.describe(device).interpreted
        self.constants = m, c, width, block, tl.constexpr(TYPES[x.dtype]), tf32
        warps = cdiv(block * triton.next_power_of_2(width), 256)
        programs = groups * cdiv(m // groups, block)
        self.fold = Launch(batch_fold_kernel, programs, device, num_warps=warps)
        self.differentiate = Launch(batch_fold_bwd_kernel, c, device, num_warps=warps)

    def forward(self, x: BatchFolding) -> tuple[tuple[Tensor, Tensor, Tensor], Saved]:
        folded = x.weight.new_empty(x.weight.numel() + len(x.weight), dtype=torch.float32)
        mean, variance = folded.new_empty(len(x.weight)), folded.new_empty(len(x.weight))
        inputs = x.weight, x.gain, x.shift, x.mean, x.covariance, float(x.eps)
        self.fold(*inputs, folded, mean, variance, *self.constants)
        return (folded, mean, variance), (mean, variance)

    def backward(self, x: BatchFolding, saved: Saved, grad: Tensor) -> Gradients:
        _, variance = saved
        gradients = [torch.empty_like(t) for t in (x.weight, x.gain, x.shift, x.mean, x.covariance)]
        dleft_out = None if x.left_out is None else torch.empty_like(x.left_out)
        inputs = x.weight, x.gain, x.mean, x.covariance, float(x.eps), variance, grad
        self.differentiate(*inputs, *gradients, dleft_out, *self.constants)
        return *gradients, dleft_out


class TrackPlan(TritonPlan[Tracking]):
    def __init__(self, x: Tracking, differentiated: bool) -> None:
        super().__init__(x, differentiated)
        momentum = -1.0 if x.momentum is None else float(x.momentum)
        self.numbers = x.values / (x.values - 1), momentum, len(x.mean), TILE
        self.launch = Launch(track_kernel, 1, x.mean.device)

    def lay_out(self, x: Tracking) -> Tracking:
        return x  # `forward` must have the buffers themselves

    def forward(self, x: Tracking) -> tuple[tuple[Tensor, Tensor], Saved]:
        dense = super().lay_out(x)
        self.launch(*dense[:6], *self.numbers)
        for buffer, updated in zip(x[:3], dense[:3], strict=True):
            if updated is not buffer:  # as for a view into a flat buffer
                buffer.copy_(updated)
        return (x.running_mean, x.running_variance), ()
