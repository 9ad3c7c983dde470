"""GPBP on channels-last convs. V runs once a query, and under the conv Z is never whole."""

import torch
import torch.nn.functional as F
from torch import Tensor

from toan_kernels.backends.reference import convolve
from toan_kernels.backends.torch.chunks import chunk_size, in_chunks
from toan_kernels.inputs import Bilinear, Relation, at_least_float32, needs_gradient
from toan_kernels.private import transformed


def gpbp(x: Relation) -> Tensor:
    b, (batch, _, ways, height, width, _) = x.bilinear, x.prototypes.shape
    if b.conv_weight is None:
        return relate(x.prototypes, b)
    size = chunk_size(b.features, batch * ways * height * width * b.u.shape[0])
    u, v, weight = b.u, b.v, b.conv_weight.movedim(1, -1).contiguous().movedim(-1, 1)
    # The chunks' gradients are summed in these.
    if size is not None and needs_gradient(u, v, weight):
        u, v, weight = map(at_least_float32, (u, v, weight))

    def chunk(_: int, prototypes: Tensor, features: Tensor) -> Tensor:
        z = relate(prototypes, b._replace(features=features, u=u, v=v))
        return convolve(z, weight, b.conv_bias, b.padding)

    return in_chunks(chunk, size, x.prototypes, b.features, remake=size is not None)


def relate(prototypes: Tensor, x: Bilinear) -> Tensor:
    """Z, for prototypes […, C, h, w, c] and features […, h, w, c]."""
    left = _project(prototypes, x.u, x.u_bias)
    right = _project(x.features, x.v, x.v_bias).unsqueeze(-4)
    # A graph that is recorded without gradients may be differentiated later.
    recorded = torch.compiler.is_compiling() or torch.jit.is_tracing()
    if needs_gradient(left, right) or transformed() or recorded:
        return left * right
    return left.mul_(right)


def _project(maps: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
    images = maps.flatten(0, -4).contiguous().movedim(-1, 1)
    groups = maps.shape[-1] // weight.shape[1]
    # The ReLU comes before any view: autograd would copy the base of a view changed in place.
    out = F.conv2d(images, weight.to(maps)[:, :, None, None], bias.to(maps), groups=groups).relu_()
    return out.movedim(1, -1).unflatten(0, maps.shape[:-3])
