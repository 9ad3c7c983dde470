"""The plan of `gpbp`. Its backward pass makes Z again, from operands of its own."""

import torch
from torch import Tensor

from toan_kernels.backends.plan import Gradients, Saved
from toan_kernels.inputs import Relation

from .gpbp_bwd import Backward
from .gpbp_fwd import gpbp_fwd_kernel, relate_launch, tile_step
from .gpbp_operands import Packing
from .gpbp_tiles import gpbp_sizes, gpbp_tiling
from .launch import TritonPlan, cdiv


class GpbpPlan(TritonPlan[Relation]):
    """It saves nothing, so `backward` may also follow another back end's forward pass."""

    def __init__(self, x: Relation, differentiated: bool) -> None:
        super().__init__(x, differentiated)
        (B, P, C), tiling = x.prototypes.shape[:3], gpbp_tiling("gpbp_fwd", x.bilinear)
        G = gpbp_sizes(tiling, x.bilinear)
        self.packing = Packing(x.bilinear, G)
        programs = cdiv(B * P * C * G.out_h * G.line, tile_step(G))
        self.relate = relate_launch(gpbp_fwd_kernel, programs, tiling, x.bilinear, G)
        self.shape = B, P, C, G.out_h, G.out_w, G.o or G.m
        self.sizes = B * P * C, C, G.span_blocks, tile_step(G), G
        if differentiated:
            self.gradients = Backward(x, G)

    def lay_out(self, x: Relation) -> Relation:
        """The conv's weight may also be channels-last, as it is in training."""
        weight = x.bilinear.conv_weight
        if weight is None or not weight.is_contiguous(memory_format=torch.channels_last):
            return super().lay_out(x)
        x = super().lay_out(with_weight(x, weight.movedim(1, -1)))
        assert x.bilinear.conv_weight is not None
        return with_weight(x, x.bilinear.conv_weight.movedim(-1, 1))

    def forward(self, x: Relation) -> tuple[Tensor, Saved]:
        operands, out = self.packing.operands(*x), x.prototypes.new_empty(self.shape)
        self.relate(operands, x.bilinear.conv_bias, out, *self.sizes)
        return out, ()

    def backward(self, x: Relation, saved: Saved, grad: Tensor) -> Gradients:
        return self.gradients(x, grad)


def with_weight(x: Relation, conv_weight: Tensor) -> Relation:
    return Relation(x.prototypes, x.bilinear._replace(conv_weight=conv_weight))
