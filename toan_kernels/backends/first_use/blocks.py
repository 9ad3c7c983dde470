"""Checks the Triton kernels of the conv block and the moments against float64.

They save passes over memory at every size, so they are not timed.
"""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from toan_kernels.backends.first_use import check, gpu
from toan_kernels.backends.triton import launch
from toan_kernels.backends.triton.samples import changed, fields_of, on_triton, output_gradient
from toan_kernels.inputs import BatchFolding, Folding, MomentsGradient, first_tensor

# The leading axes of a sample: odd, and more than a tile. One compilation serves all such sizes.
SAMPLE_SIZES = {"maps": (3, 13, 10), "images": (3, 13, 10), "rows": (301,), "carried": (301,)}


class BlockKey(NamedTuple):
    """A class of calls that run the same compiled kernels."""

    op: str
    device: torch.device
    dtype: torch.dtype
    precision: str
    tensors: tuple[tuple[str, torch.dtype, tuple[int, ...]], ...]  # less the sample's axes
    pool: bool
    differentiated: bool

    def __str__(self) -> str:
        words = [self.precision if self.dtype == torch.float32 else str(self.dtype).split(".")[1]]
        words += [f"{name} {'×'.join(map(str, size))}" for name, _, size in self.tensors[:2]]
        if self.pool:
            words.append("pooled")
        if self.differentiated:
            words.append("with gradients")
        return f"{self.op} ({', '.join(words)})"


def key_of(op: str, x: Any, differentiated: bool) -> BlockKey:
    fields, like = fields_of(x), first_tensor(x)
    dtype = x.dtype if isinstance(x, Folding | BatchFolding) else like.dtype
    tensors = tuple(
        (name, value.dtype, tuple(value.shape)[len(SAMPLE_SIZES.get(name, ())) :])
        for name, value in fields.items()
        if isinstance(value, Tensor)
    )
    precision, pool = launch.conv_precision(dtype), fields.get("pool", False)
    return BlockKey(op, like.device, dtype, precision, tensors, pool, differentiated)


def check_block(key: BlockKey, x: Any) -> check.Choice:
    """Call it in a new thread, as `check.check_and_time`."""
    with torch.autograd.set_multithreading_enabled(False):
        gpu.wait_for(key.device)
        x, grad = _sample(x, key.device), None
        exact = changed(_sample(x, torch.device("cpu")), check.in_float64)  # `track` changes x
        try:
            with check.errors_as_tritons(key.device):
                got = on_triton(x, None)
                if key.differentiated:
                    grad = output_gradient(got["result"])
                    got = on_triton(x, grad)
            truth = check.on_reference(exact, check.in_float64("grad", grad))
            check.compare(got, truth, check.bound_for(key.dtype, key.precision))
        except check.TritonFault as fault:
            return check.Choice("torch", {}, str(fault), fault.lasting)
    return check.Choice("triton", {})


def _sample(x: Any, device: torch.device) -> Any:
    """Inputs like x, on a grid on which a conv is exact in every type. So no rounding flips a ReLU
    or changes a pool's winner."""
    generator = torch.Generator().manual_seed(0)

    def draw(name: str, like: Any) -> Any:
        if not isinstance(like, Tensor):
            return like
        leading = SAMPLE_SIZES.get(name, ())
        shape = *leading, *like.shape[len(leading) :]
        values = torch.randint(-2, 3, shape, generator=generator, device="cpu") / 4
        if name == "variance":
            values = values + 1
        elif name == "covariance":
            values = values @ values.T / len(values) + torch.eye(len(values), device="cpu")
        elif len(shape) == 1:  # so that no gain is 0, and no ReLU's input
            values = values + 1 / 32
        if name == "slope" and isinstance(x, MomentsGradient):  # it is block-diagonal
            group = torch.arange(len(values)) // x.inputs.width
            values = values * (group[:, None] == group)
        return values.to(device, like.dtype)

    return changed(x, draw)
