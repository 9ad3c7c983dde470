"""Direct calls of the Triton back end, for the tuner and the compiler's figures."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from unittest.mock import patch

import torch
from torch import Tensor

from toan_kernels import triton as kernels
from toan_kernels.triton import launch

KERNELS = (
    "tomm_fwd",
    "tomm_bwd_query",
    "tomm_bwd_key",
    "gpbp_fwd",
    "gpbp_bwd",
    "gpbp_bwd_conv",
    "tomm_gpbp_fwd",
)
DTYPES = {"half": torch.bfloat16, "tf32": torch.float32, "float32": torch.float32}


@dataclass(frozen=True)
class Sizes:
    """The defaults are the paper's 1-shot episode."""

    queries: int = 75
    ways: int = 5
    shots: int = 1
    side: int = 19
    key_channels: int = 64
    channels: int = 64
    bilinear_dim: int = 1024
    groups: int = 4
    conv: int = 64  # output channels; 0 for no conv
    padding: int = 0
    joint: bool = False


PAPER = Sizes()
SIZES = {
    "paper": PAPER,
    "5-shot": replace(PAPER, queries=50, shots=5),
    "narrow": replace(PAPER, bilinear_dim=64),
    "no-conv": replace(PAPER, conv=0, joint=True),
    "resnet": replace(PAPER, side=21, channels=256),
    # The widest that one tile covers. Loads then run furthest ahead, in the most shared memory.
    "full": replace(PAPER, shots=2, key_channels=128, channels=128, groups=2, padding=1),
    "wide": replace(PAPER, side=7, key_channels=1152, channels=1152, conv=128, padding=1),
    "odd": Sizes(3, 2, 2, 7, 3, 15, 21, 3, 5, 1, True),
}


def workload(
    kernel: str, sizes: Sizes, dtype: torch.dtype, device: str
) -> Callable[[], Sequence[Tensor]]:
    """A call, on seeded inputs, of the back end's function that launches `kernel`."""
    torch.manual_seed(0)

    def normal(*shape: int, std: float = 1.0) -> Tensor:
        return (torch.randn(shape, device=device) * std).to(dtype)

    P, C, c, M = sizes.queries, sizes.ways, sizes.channels, sizes.bilinear_dim
    S, d, g, size = C * sizes.shots, sizes.key_channels, c // sizes.groups, (sizes.side,) * 2
    offsets = torch.arange(C + 1, dtype=torch.int32, device=device) * sizes.shots
    attention = (
        normal(1, P, *size, d),
        normal(1, S, sizes.side**2, d),
        normal(1, S, sizes.side**2, c),
        offsets,
    )
    softmax = sizes.joint, d**-0.5
    prototypes, features = normal(1, P, C, *size, c), normal(1, P, *size, c)
    projections = (
        normal(M, g, std=g**-0.5),
        normal(M, g, std=g**-0.5),
        normal(M).float(),
        normal(M).float(),
    )
    weight = normal(sizes.conv, M, 3, 3, std=(9 * M) ** -0.5) if sizes.conv else None
    bias = normal(sizes.conv).float() if sizes.conv else None
    padding = sizes.padding

    if kernel == "tomm_fwd":
        return lambda: kernels.tomm_forward(*attention, *softmax)[:1]
    if kernel == "gpbp_fwd":
        return lambda: [
            kernels.gpbp_forward(prototypes, features, *projections, weight, bias, padding)
        ]
    if kernel == "tomm_gpbp_fwd":
        return lambda: [
            kernels.tomm_gpbp_forward(
                *attention, features, *projections, weight, bias, *softmax, padding
            )
        ]
    if kernel.startswith("tomm_bwd"):
        saved = kernels.tomm_forward(*attention, *softmax)
        grad = normal(*prototypes.shape)
        return lambda: kernels.tomm_backward(grad, *attention, *saved, *softmax)
    side = sizes.side + 2 * padding - 2 if sizes.conv else sizes.side
    grad = normal(1, P, C, side, side, sizes.conv or M)
    return lambda: kernels.gpbp_backward(grad, prototypes, features, *projections, weight, padding)


@contextmanager
def configured(precision: str, configs: dict[str, launch.Config]) -> Iterator[None]:
    """Make the back end use `configs`, by kernel, on any device."""
    with (
        patch.object(launch, "precision_of", lambda tensor: precision),
        patch.object(launch, "read_table", lambda name: {precision: configs}),
    ):
        yield
