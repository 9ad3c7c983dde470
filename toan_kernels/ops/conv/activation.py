"""What follows the conv in `nn.ConvBlock`, on maps [N, h, w, channels]."""

from torch import Tensor

from toan_kernels.inputs import Activation, Normalisation
from toan_kernels.ops.common import eager
from toan_kernels.ops.common.traced import CustomOp

ACTIVATION_FIELDS = "Tensor maps, float slope, bool pool"


def activate(x: Activation, backend: str) -> Tensor:
    """LeakyReLU and an optional max-pool, for inference."""
    return eager.run(ACTIVATE, x, backend)


def normalise(x: Normalisation, backend: str) -> tuple[Tensor, Tensor, Tensor]:
    """Batch norm with the batch's statistics, then `activate` → also the mean and the variance.

    Those two are for the running statistics, and the kernels give them no gradient.
    """
    return eager.run(NORMALISE, x, backend)


def _fake_activated(x: Activation) -> Tensor:
    count, height, width, channels = x.maps.shape
    if x.pool:
        height, width = height // 2, width // 2
    return x.maps.new_empty(count, height, width, channels)


def _fake_normalised(x: Normalisation) -> tuple[Tensor, Tensor, Tensor]:
    mean, variance = x.weight.new_empty(x.weight.shape), x.weight.new_empty(x.weight.shape)
    return _fake_activated(x.activation), mean, variance


ACTIVATE = CustomOp(Activation, ACTIVATION_FIELDS, _fake_activated)
NORMALISE = CustomOp(
    Normalisation,
    f"{ACTIVATION_FIELDS}, Tensor weight, Tensor bias, float eps, Tensor? left_out",
    _fake_normalised,
    results=3,
    gradients=4,
    join=lambda *values: Normalisation(Activation(*values[:3]), *values[3:]),
)
