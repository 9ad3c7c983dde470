"""A batch norm in training: folding it into the layer before it, and its running statistics.

Only Triton has kernels for these, to save launches. Elsewhere autograd or a compiler follows the
formulas.
"""

import torch
from torch import Tensor

from toan_kernels.backends import reference
from toan_kernels.backends.select import Backend, choose
from toan_kernels.inputs import BatchFolding, Tracking, tensors_of
from toan_kernels.ops.common import eager
from toan_kernels.ops.common.traced import CustomOp, is_traced, plan_for


def batch_fold(x: BatchFolding, backend: Backend) -> tuple[Tensor, Tensor, Tensor]:
    if _on_triton(x.weight, backend):
        return eager.run(BATCH_FOLD, x, backend)
    return reference.batch_fold(x)


def track(x: Tracking, backend: Backend) -> None:
    """It is no custom op: a tracer should see which buffers change."""
    with torch.no_grad():
        tensors = tensors_of(x)
        together = all(tensor.device == x.mean.device for tensor in tensors)
        if not is_traced(tensors) and together and _on_triton(x.running_mean, backend):
            plan_for(x, backend, False).forward(x)
        else:
            reference.track(x)


def _on_triton(like: Tensor, backend: Backend) -> bool:
    return choose(backend, like.device, like.dtype) == "triton"


def _fake(x: BatchFolding) -> tuple[Tensor, Tensor, Tensor]:
    outputs, width = x.weight.shape
    folded = x.weight.new_empty(outputs * (width + 1), dtype=torch.float32)
    return folded, folded.new_empty(outputs), folded.new_empty(outputs)


BATCH_FOLD = CustomOp(
    BatchFolding,
    "Tensor weight, Tensor gain, Tensor shift, Tensor mean, Tensor covariance, float eps, "
    "ScalarType dtype, Tensor? left_out",
    _fake,
    results=3,
    gradients=6,
)
