"""Each op's checked inputs as one value, a *record*, which every back end takes.

Tensors have channels as their last axis, and one device and type unless a comment says otherwise.
B is a call's leading axes flattened, and n and m are the positions of a query and a support.
"""

from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from typing import Any, NamedTuple, TypeVar

import torch
from torch import Tensor

X = TypeVar("X", bound=tuple[Any, ...])  # any of these records


class Attention(NamedTuple):
    """`tomm` → [B, P, C, n, c].

    The supports are sorted by class. Each class has `shots` of them, or with labels class t owns
    offsets[t] to offsets[t + 1]. Unchecked labels can leave a class empty or a support without a
    class; neither may index out of bounds.
    """

    query: Tensor  # [B, P, n, d]
    key: Tensor  # [B, S, m, d]
    value: Tensor  # [B, S, m, c]
    offsets: Tensor | None  # int32 [C + 1], with labels
    key_mask: Tensor | None  # bool [B, S, m]
    seed: Tensor | None  # int64 [2], with dropout: see `reference.kept`
    shots: int  # K; 0 with labels
    joint: bool
    scale: float
    dropout_p: float

    @property
    def ways(self) -> int:
        return _ways(self)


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
    offsets: Tensor | None
    key_mask: Tensor | None
    shots: int
    k: int
    euclidean: bool  # a score is minus the squared distance, or else the dot product

    @property
    def ways(self) -> int:
        return _ways(self)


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
    slope: float = 1.0  # of a LeakyReLU after the conv and its pool


class Conv(NamedTuple):
    """A 3×3 conv, LeakyReLU and an optional 2×2 max-pool. The weights may be of any precision."""

    maps: Tensor  # [N, h, w, c]
    weight: Tensor  # [O, c, 3, 3]
    bias: Tensor  # float32 [O]
    padding: int
    slope: float = 1.0
    pool: bool = False


class Stem(NamedTuple):
    """An encoder's first block: an unpadded `Conv` of RGB images, with the pool."""

    images: Tensor  # [N, h, w, 3]; the kernels give no gradient for them
    weight: Tensor
    bias: Tensor
    slope: float


class Activation(NamedTuple):
    """LeakyReLU and an optional 2×2 max-pool."""

    maps: Tensor
    slope: float
    pool: bool


class Normalisation(NamedTuple):
    """Batch norm with the batch's statistics, then the activation → also the mean and variance.

    `left_out` is a bias that the layer before did not add, as the norm would take it away again.
    It changes no result, and its gradient is zeros.
    """

    activation: Activation
    weight: Tensor  # float32 [c]
    bias: Tensor
    eps: float
    left_out: Tensor | None = None


class Folding(NamedTuple):
    """`fold` → the weight and bias of one conv that equals a conv and then a batch norm."""

    weight: Tensor  # [O, c, k, k]
    bias: Tensor | None  # [O], as are the batch norm's four
    gain: Tensor | None  # without this and the variance, the weight is only cast
    shift: Tensor | None  # None is 0, here and in the bias and the mean
    mean: Tensor | None
    variance: Tensor | None
    eps: float
    dtype: torch.dtype  # of the resulting weight


class BatchFolding(NamedTuple):
    """`batch_fold` → a grouped linear layer and a batch norm in training as one such layer: its
    weight and then its bias in one vector [M · width + M]. Also the batch's mean and variance [M].

    All three are float32 or wider. The layer's inputs are given by their moments, as in `Rows`.
    """

    weight: Tensor  # [M, width], of any precision, as are the batch norm's two
    gain: Tensor
    shift: Tensor
    mean: Tensor  # [c], float32 or wider
    covariance: Tensor
    eps: float
    dtype: torch.dtype  # in which the folded layer will multiply
    left_out: Tensor | None  # the layer's bias, as in `Normalisation`


class Tracking(NamedTuple):
    """`track` updates a batch norm's three buffers in place → the first two."""

    running_mean: Tensor
    running_variance: Tensor
    batches: Tensor
    mean: Tensor  # the batch's, float32 or wider
    variance: Tensor
    left_out: Tensor | None  # as in `Normalisation`; the running mean includes it
    values: int  # in a channel of the batch
    momentum: float | None  # None: the plain mean of all batches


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


OPS: dict[type, str] = {
    Attention: "tomm",
    Distance: "tomm_distance",
    Search: "nearest",
    Relation: "gpbp",
    AlignedRelation: "tomm_gpbp",
    Conv: "conv",
    Stem: "stem",
    Activation: "activate",
    Normalisation: "normalise",
    Folding: "fold",
    BatchFolding: "batch_fold",
    Tracking: "track",
    Images: "stem_moments",
    Rows: "moments",
    MomentsGradient: "moments_gradient",
}


def _ways(x: Attention | Search) -> int:
    return x.key.shape[1] // x.shots if x.offsets is None else x.offsets.shape[0] - 1


def values_of(x: tuple[Any, ...]) -> list[Any]:
    """A record's fields in order, with the fields of a record in its place."""
    values = []
    for value in x:
        values += values_of(value) if isinstance(value, tuple) else [value]
    return values


def tensors_of(x: tuple[Any, ...]) -> list[Tensor]:
    return [value for value in values_of(x) if isinstance(value, Tensor)]


def map_tensors(x: X, change: Callable[[Tensor], Tensor]) -> X:
    """The record with `change(tensor)` in place of each of `tensors_of`."""
    values = []
    for value in x:
        if isinstance(value, Tensor):
            value = change(value)
        elif isinstance(value, tuple):
            value = map_tensors(value, change)
        values.append(value)
    return type(x)(*values)


def copy_tensors(x: X, copy: Callable[[Tensor], Tensor]) -> X:
    """As `map_tensors`, but a tensor that is two of the fields, as key and value often are, is
    copied once."""
    copies: list[tuple[Tensor, Tensor]] = []

    def copy_once(tensor: Tensor) -> Tensor:
        for original, copied in copies:
            if original is tensor:
                return copied
        copies.append((tensor, copy(tensor)))
        return copies[-1][1]

    return map_tensors(x, copy_once)


def first_tensor(x: Any) -> Tensor:
    """A record's first tensor, which sets the device and the type of its call."""
    while not isinstance(x, Tensor):
        x = x[0]
    return x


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
