"""A batch norm's running statistics folded into the conv before it: one launch, not eight."""

# mypy: allow-untyped-defs

import torch
import triton
import triton.language as tl
from torch import Tensor

from toan_kernels.inputs import Folding, contiguous

from .cells import plan_of
from .launch import cdiv, launch
from .normalise import Affine

BLOCK = tl.constexpr(1024)


@triton.jit(do_not_specialize=["size", "fan_in"])
def fold_kernel(weight, bias, norm, folded_weight, folded_bias, size, fan_in):
    """A program owns a run of the weights. That of a channel's first weight also makes its bias."""
    place = tl.program_id(0).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)
    channel, live = place // fan_in, place < size
    gain = tl.load(norm.weight + channel, live).to(tl.float32)
    gain *= tl.rsqrt(tl.load(norm.variance + channel, live, other=1.0).to(tl.float32) + norm.eps)
    tl.store(folded_weight + place, tl.load(weight + place, live) * gain, live)

    first = live & (place == channel * fan_in)
    shift = -tl.load(norm.mean + channel, first).to(tl.float32)
    if bias is not None:
        shift += tl.load(bias + channel, first)
    tl.store(folded_bias + channel, tl.load(norm.bias + channel, first) + gain * shift, first)


def fold_forward(x: Folding) -> tuple[Tensor, Tensor]:
    """The bias is float32."""
    weight = x.weight
    if not weight.is_contiguous(memory_format=torch.channels_last):  # any order within a channel
        weight = weight.contiguous()
    bias, shift, gain, mean, variance = contiguous(x.bias, x.shift, x.gain, x.mean, x.variance)
    folded_weight = torch.empty_like(weight, dtype=x.dtype)
    folded_bias = weight.new_empty(len(weight), dtype=torch.float32)
    tensors = weight, bias, Affine(shift, gain, mean, variance, x.eps), folded_weight, folded_bias
    sizes = weight.numel(), weight.shape[1:].numel()
    launch(fold_kernel, cdiv(sizes[0], BLOCK.value), plan_of(weight), weight, *tensors, *sizes)
    return folded_weight, folded_bias
