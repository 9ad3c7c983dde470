"""What a model needs to plan its inference. `backends/steps.py` says what a step is."""

from toan_kernels.backends.select import has_cuda_kernel
from toan_kernels.backends.steps import (
    EncoderStep,
    Job,
    Step,
    TokenLayers,
    Weights,
    copied,
    without_norm,
)
from toan_kernels.inputs import needs_gradient
from toan_kernels.nn.plain import foldable
from toan_kernels.nn.tomm import SLOPE as EMBEDDING_SLOPE
from toan_kernels.nn.tomm import embed
from toan_kernels.ops.common.traced import is_traced

from .planner import Planner, run_block, settings
from .snapshot import Snapshot

__all__ = [
    "EMBEDDING_SLOPE",
    "EncoderStep",
    "Job",
    "Planner",
    "Snapshot",
    "Step",
    "TokenLayers",
    "Weights",
    "copied",
    "embed",
    "foldable",
    "has_cuda_kernel",
    "is_traced",
    "needs_gradient",
    "run_block",
    "settings",
    "without_norm",
]
