"""A batch norm's running statistics folded into the conv before it: one launch, not eight."""

# mypy: allow-untyped-defs

import torch
import triton
import triton.language as tl
from torch import Tensor

from toan_kernels.backends.plan import Saved
from toan_kernels.inputs import Folding

from .cells import tiling_of
from .launch import TritonPlan, cdiv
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


class FoldPlan(TritonPlan[Folding]):
    """The folded bias is float32."""

    def __init__(self, x: Folding, differentiated: bool) -> None:
        super().__init__(x, differentiated)
        self.sizes = x.weight.numel(), x.weight.shape[1:].numel()
        programs = cdiv(self.sizes[0], BLOCK.value)
        self.launch = tiling_of(x.weight).launch(fold_kernel, programs, x.weight)

    def forward(self, x: Folding) -> tuple[tuple[Tensor, Tensor], Saved]:
        weight = torch.empty_like(x.weight, dtype=x.dtype)
        bias = weight.new_empty(len(weight), dtype=torch.float32)
        norm = Affine(x.shift, x.gain, x.mean, x.variance, x.eps)
        self.launch(x.weight, x.bias, norm, weight, bias, *self.sizes)
        return (weight, bias), ()
