"""What GPBP's backward pass multiplies under TF32, and the units of its sums.

The weights' gradients are sums over all maps, so here each tensor has just one scale. The bounds
hold for any finite input:

    |features| < 2^15   |gradient| < 2^4    |u|, |v| < 1    Σ|taps| < 2^4 for each channel of Z
    factors < 2^7       Z < 2^14            |dZ| < 2^8      |dZ · factor| < 2^15
"""

# mypy: allow-untyped-defs, disable-error-code="assignment,misc"

import triton
import triton.language as tl
from torch import Tensor

from toan_kernels.inputs import Bilinear, Relation

from .gpbp_operands import (
    BIAS,
    FACTOR,
    FEATURES,
    GRADIENT,
    PROJECTION,
    WARPS,
    Operands,
    Packing,
    copy_scaled,
    given_of,
    maximum,
    pack_weights,
    tap_strides,
    taps_exponent,
    unit_of,
)
from .gpbp_tiles import GpbpSizes
from .launch import Launch
from .scales import exponent_for, power

# Entries of the units, with the query's after the prototypes'. The first is the gradient's scale.
SCALE, DFEATURES, DPROJECTION, DBIAS, DTAPS = (tl.constexpr(i) for i in (0, 1, 3, 5, 7))


@triton.jit
def gains_of(x):
    if x.gains is None:
        return 1.0, 1.0
    else:
        return tl.load(x.gains), tl.load(x.gains + 1)


@triton.jit
def times(tile, units, WHICH):
    """The tile times one of the units, if there are any."""
    if units is not None:
        tile *= tl.load(units + WHICH)
    return tile


@triton.jit
def gpbp_bwd_operands_kernel(
    given, strides, sizes, maxima, x, units,
    SHARES: tl.constexpr, BLOCK: tl.constexpr, G: tl.constexpr,
):  # fmt: skip
    """Fills `x` and `units`. The other arguments are those of `gpbp_maxima_kernel`."""
    share = tl.program_id(0).to(tl.int64)
    of_features, of_rows, of_factors = (), (), ()
    for side in tl.static_range(2):
        features = maximum(maxima, FEATURES + side, SHARES)
        bound = features * maximum(maxima, FACTOR + side, SHARES)
        of_factors += (exponent_for(bound + maximum(maxima, BIAS + side, SHARES), 7),)
        of_features += (exponent_for(features),)
        of_rows += (exponent_for(maximum(maxima, PROJECTION + side, SHARES), 0),)
        copy_scaled(given[side], x[side], sizes[side], power(of_features[side]), share, SHARES)
    of_taps = taps_exponent(maxima, SHARES, G)
    pack_weights(given, strides, x, of_rows, of_factors, of_taps, SHARES, BLOCK, G)

    if share == 0:
        of_grad = exponent_for(maximum(maxima, GRADIENT, SHARES), 4)
        tl.store(units + SCALE, power(of_grad))
        tl.store(units + DTAPS, unit_of(of_grad + of_factors[0] + of_factors[1]))
        for i in tl.static_range(2):
            tl.store(x.gains + i, power(of_factors[i] - of_features[i] - of_rows[i]))
            # A factor's gradient is dZ times the other factor.
            of_dfactor = of_grad + of_taps + of_factors[1 - i]
            tl.store(units + DFEATURES + i, unit_of(of_dfactor + of_rows[i]))
            tl.store(units + DPROJECTION + i, unit_of(of_dfactor + of_features[i]))
            tl.store(units + DBIAS + i, unit_of(of_dfactor))


class BackwardPacking(Packing):
    """Without scales the backward pass has the forward pass's operands, and no units."""

    def __init__(self, x: Bilinear, G: GpbpSizes) -> None:
        super().__init__(x, G)
        self.scale = Launch(gpbp_bwd_operands_kernel, self.shares, x.u.device, num_warps=WARPS)

    def operands_and_units(self, x: Relation, grad: Tensor) -> tuple[Operands, Tensor | None]:
        if not self.scaled:
            return self.operands(*x), None
        given, strides, new = given_of(*x), tap_strides(x.bilinear.conv_weight), grad.new_empty
        sizes = x.prototypes.numel(), x.bilinear.features.numel(), grad.numel()
        maxima, units = new((GRADIENT.value + 1, self.shares)), new(DTAPS.value + 1)
        operands = self.empty(*x)._replace(affine=None, gains=new(2))
        self.find_maxima(given, strides, grad, sizes, maxima, *self.constants)
        self.scale(given, strides, sizes, maxima, operands, units, *self.constants)
        return operands, units
