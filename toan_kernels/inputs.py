"""Each op's checked inputs as one value, which every back end takes.

Tensors have channels last, and one device and type unless a comment says otherwise. B is a call's
leading axes flattened, and n and m are the positions of a query and a support. A field's name is
also that of its argument in the custom op.
"""

from contextlib import AbstractContextManager, nullcontext
from typing import Any, NamedTuple

import torch
from torch import Tensor


class Attention(NamedTuple):
    """`tomm` → [B, P, C, n, c].

    The supports are sorted by class, and class t owns offsets[t] to offsets[t + 1]. Unchecked
    labels can leave a class empty or a support without a class; neither may index out of bounds.
    """

    query: Tensor  # [B, P, n, d]
    key: Tensor  # [B, S, m, d]
    value: Tensor  # [B, S, m, c]
    offsets: Tensor  # int32 [C + 1]
    key_mask: Tensor | None  # bool [B, S, m]
    seed: Tensor | None  # int64 [2], with dropout: see `reference.kept`
    shots: int  # K; 0 where only `offsets` tells
    joint: bool
    scale: float
    dropout_p: float
    keep: bool = False  # the cpu back end saves the attention weights for its backward pass

    @property
    def ways(self) -> int:
        return self.offsets.shape[0] - 1


class Distance(NamedTuple):
    """`tomm_distance` → [B, P, C], in float32 or wider."""

    attention: Attention
    target: Tensor  # [B, P, n, c]
    weights: Tensor | None  # [B, P, n], in the result's type


class Search(NamedTuple):
    """`nearest` → values in float32 or wider and int64 indices, both [B, P, C, n, k], best first.

    An index is shot · m + position, with shots counted within the class. Ties go to the lowest
    index. With fewer than k keys left, the rest are −inf with index −1.
    """

    query: Tensor  # these five are as in `Attention`
    key: Tensor
    offsets: Tensor
    key_mask: Tensor | None
    shots: int
    k: int
    euclidean: bool  # a score is minus the squared distance, or else the dot product

    @property
    def ways(self) -> int:
        return self.offsets.shape[0] - 1


class Bilinear(NamedTuple):
    """All that GPBP takes besides the prototypes. Biases are float32 or wider."""

    features: Tensor  # the query's: [B, P, h, w, c]
    u: Tensor  # [M, c/N]
    v: Tensor
    u_bias: Tensor  # [M]
    v_bias: Tensor
    conv_weight: Tensor | None  # [O, M, 3, 3]
    conv_bias: Tensor | None  # [O], whenever there is a conv
    padding: int


class Relation(NamedTuple):
    """`gpbp` → Z [B, P, C, h, w, M], or its conv."""

    prototypes: Tensor  # [B, P, C, h, w, c]
    bilinear: Bilinear


class AlignedRelation(NamedTuple):
    """`tomm_gpbp` → as `gpbp`. The attention has no mask and no dropout."""

    attention: Attention
    bilinear: Bilinear
    pool: bool = False  # a 2×2 max-pool of the conv's output


class Conv(NamedTuple):
    """A 3×3 conv, LeakyReLU and an optional 2×2 max-pool. The weights may be of any precision."""

    maps: Tensor  # [N, h, w, c]
    weight: Tensor  # [O, c, 3, 3]
    bias: Tensor  # float32 [O]
    padding: int
    slope: float = 1.0
    pool: bool = False


class Activation(NamedTuple):
    maps: Tensor
    slope: float
    pool: bool


class Normalisation(NamedTuple):
    """Batch norm with the batch's statistics, then the activation → also the mean and variance."""

    activation: Activation
    weight: Tensor  # float32 [c]
    bias: Tensor
    eps: float


class Folding(NamedTuple):
    """`fold` → the weight and bias of one conv that equals a conv and then a batch norm."""

    weight: Tensor  # [O, c, k, k]
    bias: Tensor | None  # [O], as are the batch norm's four
    gain: Tensor
    shift: Tensor
    mean: Tensor
    variance: Tensor
    eps: float
    dtype: torch.dtype  # of the resulting weight


class Images(NamedTuple):
    """`stem_moments` → the float64 mean [27] and covariance [27, 27] of 3×3 neighbourhoods."""

    images: Tensor  # [N, h, w, 3]


class Rows(NamedTuple):
    """`moments` → the mean [c] and biased covariance [c, c], in float32 or wider. Only the
    covariance's diagonal blocks of `width` channels are meaningful."""

    rows: Tensor  # [n, c]
    width: int


class MomentsGradient(NamedTuple):
    """`moments_gradient` → carried + (rows − mean) @ slope + offset; `slope` is block-diagonal."""

    inputs: Rows
    carried: Tensor
    mean: Tensor
    slope: Tensor
    offset: Tensor


def first_tensor(x: Any) -> Tensor:
    """A record's first tensor, which sets the device and the type of its call."""
    while not isinstance(x, Tensor):
        x = x[0]
    return x


def contiguous(*tensors: Tensor | None) -> list[Any]:
    """The kernels need this, and autograd and compilers may hand over tensors of any strides."""
    return [None if tensor is None else tensor.contiguous() for tensor in tensors]


def at_least_float32(tensor: Tensor) -> Tensor:
    """The tensor in the precision of all sums and statistics."""
    return tensor.to(torch.promote_types(tensor.dtype, torch.float32))


def full_precision(like: Tensor) -> AbstractContextManager[Any]:
    """A context in which autocast leaves the matrix products on this tensor's device alone."""
    device = like.device.type
    if device != "meta" and torch.is_autocast_enabled(device):
        return torch.autocast(device, enabled=False)
    return nullcontext()


def needs_gradient(*tensors: Any) -> bool:
    return torch.is_grad_enabled() and any(
        isinstance(tensor, Tensor) and tensor.requires_grad for tensor in tensors
    )
