"""What `gpbp` and `tomm_gpbp` share: the checks of the weights, and the shape of the result."""

import math

import torch
from torch import Tensor

from toan_kernels.inputs import Bilinear
from toan_kernels.ops.common import checks
from toan_kernels.ops.common.checks import expect_operand, expect_shape, floats

BILINEAR_FIELDS = (
    "Tensor features, Tensor u, Tensor v, Tensor u_bias, Tensor v_bias, Tensor? conv_weight, "
    "Tensor? conv_bias, SymInt padding"
)


class BilinearCall:
    """Checks `gpbp`'s weights against the query's features, and keeps their sizes but no tensor."""

    def __init__(
        self,
        features: Tensor,
        u: Tensor,
        v: Tensor,
        u_bias: Tensor | None,
        v_bias: Tensor | None,
        conv_weight: Tensor | None,
        conv_bias: Tensor | None,
        padding: int,
    ) -> None:
        _check_projection("u", u, features)
        _check_projection("v", v, features)
        expect_shape("v", v.flatten(1), "[M, c/N] like u", *u.shape[:2])
        if not checks.is_size(padding) or padding not in (0, 1):
            raise ValueError(f"conv_padding must be 0 or 1, got {padding!r}")
        if conv_weight is None:
            if conv_bias is not None or padding:
                raise ValueError("conv_bias and conv_padding need a conv_weight")
        else:
            expect_operand("conv_weight", conv_weight, features)
            expect_shape("conv_weight", conv_weight, "[O, M, 3, 3]", "O", u.shape[0], 3, 3)
            if conv_weight.shape[0] == 0:
                raise ValueError("conv_weight needs an output channel, got none")
            _check_bias("conv_bias", conv_bias, "[O]", conv_weight)
            height, width = features.shape[-2:]
            if min(height, width) + 2 * padding < 3:
                raise ValueError(
                    f"a {height}×{width} map is smaller than the 3×3 conv: pass conv_padding=1"
                )
        _check_bias("u_bias", u_bias, "[M]", u)
        _check_bias("v_bias", v_bias, "[M]", v)
        self.dtype, self.padding = checks.operand_type(features), int(padding)
        self.bias_type = torch.promote_types(self.dtype, torch.float32)
        self.lead = tuple(features.shape[:-4])
        self.batch = math.prod(self.lead)
        # As a model's fold leaves them, the weights need no cast and no zeros.
        types = [
            None if t is None else t.dtype for t in (u, v, conv_weight, u_bias, v_bias, conv_bias)
        ]
        wanted = [self.dtype] * 3 + [self.bias_type] * 3
        self.weights_are_ready = types == wanted

    def bilinear(
        self,
        features: Tensor,
        u: Tensor,
        v: Tensor,
        u_bias: Tensor | None,
        v_bias: Tensor | None,
        conv_weight: Tensor | None,
        conv_bias: Tensor | None,
    ) -> Bilinear:
        if not self.weights_are_ready:
            u, v = u.to(self.dtype), v.to(self.dtype)
            u_bias, v_bias = self._bias(u_bias, u), self._bias(v_bias, v)
            if conv_weight is not None:
                conv_weight = conv_weight.to(self.dtype)
                conv_bias = self._bias(conv_bias, conv_weight)
        assert u_bias is not None and v_bias is not None
        features, u, v = self.flatten(features, 4), u.flatten(1), v.flatten(1)
        return Bilinear(features, u, v, u_bias, v_bias, conv_weight, conv_bias, self.padding)

    def flatten(self, maps: Tensor, axes: int) -> Tensor:
        """Moves the channels last, and flattens all but the last `axes` axes into one."""
        return maps.to(self.dtype).reshape(self.batch, *maps.shape[-axes:]).movedim(-3, -1)

    def restore(self, out: Tensor) -> Tensor:
        """A back end's result, with the query's leading axes and its order of channels and rows."""
        return out.contiguous().view(*self.lead, *out.shape[1:]).movedim(-1, -3)

    def _bias(self, bias: Tensor | None, weight: Tensor) -> Tensor:
        """A bias may have any precision: the kernels add it in float32."""
        if bias is None:
            return weight.new_zeros(weight.shape[0], dtype=self.bias_type)
        return bias.to(self.bias_type)


def empty_relation(x: Bilinear, ways: int) -> Tensor:
    """Z [B, P, C, h, w, M], or its conv."""
    batch, queries, height, width, _ = x.features.shape
    if x.conv_weight is None:
        return x.features.new_empty(batch, queries, ways, height, width, x.u.shape[0])
    height, width = height + 2 * x.padding - 2, width + 2 * x.padding - 2
    return x.features.new_empty(batch, queries, ways, height, width, x.conv_weight.shape[0])


def _check_projection(name: str, weight: Tensor, features: Tensor) -> None:
    expect_operand(name, weight, features)
    if weight.dim() < 2 or weight.shape[2:] not in ((), (1, 1)) or weight.numel() == 0:
        raise ValueError(
            f"{name} must have shape [M, c/N] or [M, c/N, 1, 1], got {list(weight.shape)}"
        )
    channels, (outputs, inputs) = features.shape[-3], weight.shape[:2]
    if channels % inputs:
        raise ValueError(
            f"{name} reads {inputs} channels a group, which doesn't divide the maps' {channels}"
        )
    if outputs % (channels // inputs):
        raise ValueError(
            f"{name} has {outputs} rows, which {channels // inputs} groups can't share equally"
        )


def _check_bias(name: str, bias: Tensor | None, layout: str, weight: Tensor) -> None:
    if bias is not None:
        expect_shape(name, floats(name, bias, weight), layout, weight.shape[0])
