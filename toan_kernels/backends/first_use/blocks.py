"""Checks the Triton kernels of the conv block and the moments against float64.

They save passes over memory at every size, so they are not timed.
"""

from typing import Any, NamedTuple

import torch
from torch import Tensor

import toan_kernels.backends.triton
from toan_kernels.backends import reference
from toan_kernels.backends.first_use import check
from toan_kernels.backends.triton import launch
from toan_kernels.backends.triton.samples import Results, changed, fields_of, output_gradient
from toan_kernels.inputs import Folding, MomentsGradient, Rows, first_tensor

# The leading axes of a sample: odd, and more than a tile. One compilation serves all such sizes.
SAMPLE_SIZES = {"maps": (3, 13, 10), "images": (3, 13, 10), "rows": (301,)}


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
    dtype = x.dtype if isinstance(x, Folding) else like.dtype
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
        check.wait_for(key.device)
        x = _sample(x)
        try:
            with check.errors_as_tritons(key.device):
                got = _on_triton(key.op, x, key.differentiated)
            truth = _on_reference(key.op, changed(x, check.in_float64), key.differentiated)
            check.compare(got, truth, check.bound_for(key.dtype, key.precision))
        except check.TritonFault as fault:
            return check.Choice("torch", {}, str(fault), fault.lasting)
    return check.Choice("triton", {})


def _sample(x: Any) -> Any:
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
        elif len(shape) == 1:  # so that no gain is 0, and no ReLU's input
            values = values + 1 / 32
        return values.to(like.device, like.dtype)

    return changed(x, draw)


def _on_triton(op: str, x: Any, differentiated: bool) -> Results:
    kernels = toan_kernels.backends.triton
    results = _by_name(op, getattr(kernels, f"{op}_forward")(x))
    if not differentiated:
        return results
    if op == "stem":
        dweight, dbias = kernels.stem_backward(x, output_gradient(results["result"]))
        results |= {"gradient of weight": dweight, "gradient of bias": dbias}
    elif op == "normalise":
        grad = output_gradient(results["result"])
        dmaps, dweight, dbias = kernels.normalise_backward(
            x, results["mean"], results["variance"], grad
        )
        results |= {"gradient of maps": dmaps, "gradient of weight": dweight}
        results |= {"gradient of bias": dbias}
    elif op == "moments":
        results["gradient of rows"] = kernels.moments_backward(_moments_gradient(x, results))
    return results


def _on_reference(op: str, x: Any, differentiated: bool) -> Results:
    formula = reference.conv if op == "stem" else getattr(reference, op)
    if not differentiated or op not in ("stem", "normalise"):
        results = _by_name(op, formula(x))
        if differentiated and op == "moments":
            results["gradient of rows"] = reference.moments_gradient(_moments_gradient(x, results))
        return results
    fields = fields_of(x)
    names = ("weight", "bias") if op == "stem" else ("maps", "weight", "bias")
    leaves = [fields[name].requires_grad_() for name in names]
    results = _by_name(op, formula(x))
    gradients = torch.autograd.grad(results["result"], leaves, output_gradient(results["result"]))
    results |= {f"gradient of {name}": g for name, g in zip(names, gradients, strict=True)}
    return {name: tensor.detach() for name, tensor in results.items()}


def _by_name(op: str, out: Any) -> Results:
    if op == "normalise":
        return dict(zip(("result", "mean", "variance"), out, strict=True))
    if op in ("moments", "stem_moments"):
        return dict(zip(("mean", "covariance"), out, strict=True))
    if op == "fold":
        return dict(zip(("weight", "bias"), out, strict=True))
    return {"result": out}


def _moments_gradient(x: Rows, moments: Results) -> MomentsGradient:
    mean, covariance = moments["mean"], moments["covariance"]
    group = torch.arange(len(mean), device=mean.device) // x.width
    slope = torch.where(group[:, None] == group, output_gradient(covariance), 0)
    return MomentsGradient(x, output_gradient(x.rows), mean, slope, output_gradient(mean))
