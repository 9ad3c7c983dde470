"""The places where a kernel can run, and the error bounds that it must meet there."""

from dataclasses import dataclass

import torch

from .tf32 import ProductsInTf32, to_tf32

OUTPUT_BOUND = 1e-5
GRADIENT_BOUND = 1e-4


@dataclass(frozen=True)
class Target:
    backend: str
    device: str = "cpu"
    dtype: torch.dtype = torch.float32
    instruction_set: str | None = None
    tf32: bool = False
    large: bool = False  # the torch back end treats every call as a large one: SDPA, and chunks

    def __str__(self):
        kind = "tf32" if self.tf32 else str(self.dtype).removeprefix("torch.")
        return f"{self.backend}-{self.instruction_set or kind}" + "-large" * self.large

    @property
    def interpreted(self):
        return self.backend == "triton" and self.device == "cpu"

    @property
    def full_precision(self):
        return self.dtype == torch.float32 and not self.tf32

    def place(self, tensors):
        return {name: tensor.to(self.device, self.dtype) for name, tensor in tensors.items()}


def random_loss(out):
    """A loss whose gradient is dense, the same for a given shape, and exact in every type."""
    weights = torch.randn(out.shape, generator=torch.Generator().manual_seed(1))
    return (out * weights.bfloat16().half().to(out)).sum()


def differentiate(function, backend, tensors, wanted=None, loss=random_loss):
    """The output of `function(backend, **tensors)`, and the gradients of those `wanted`."""
    wanted = list(tensors if wanted is None else wanted)
    leaves = {name: t.detach().requires_grad_(name in wanted) for name, t in tensors.items()}
    out = function(backend, **leaves)
    gradients = torch.autograd.grad(loss(out), [leaves[n] for n in wanted]) if wanted else ()
    return {"out": out.detach(), **{f"d{n}": g for n, g in zip(wanted, gradients, strict=True)}}


def relative_error(got, truth):
    """Relative L2 error; where the true value is 0, the root mean square of `got`."""
    got, truth = got.detach().cpu().double(), truth.detach().cpu().double()
    floor = max(truth.numel(), 1) ** 0.5
    norm = truth.norm().item()
    return (got - truth).norm().item() / (norm if norm > 1e-12 * floor else floor)


def assert_within_bounds(got, truth, plain=None, *, full_precision=True):
    """Compare results by name. `plain` holds PyTorch's own, where twice its error is allowed."""
    assert got.keys() == truth.keys()
    misses = []
    for name, true in truth.items():
        assert got[name].shape == true.shape, name
        bound = GRADIENT_BOUND if name.startswith("d") else OUTPUT_BOUND
        if plain is not None:
            bound = max(bound, 2 * relative_error(plain[name], true))
            assert bound < float("inf"), f"PyTorch overflows on {name}, so nothing is checked"
        if not full_precision and not true.abs().gt(1e-12).any():
            bound = max(bound, torch.finfo(torch.float16).eps)
        error = relative_error(got[name], true)
        if not error <= bound:  # also true of NaN
            misses.append(f"{name}: error {error:.2e}, bound {bound:.2e}")
    assert not misses, "; ".join(misses)


def check(target, function, tensors=None, *, extreme=False, **how):
    """Hold the output and gradients of `function` on `target` to the reference in float64.

    `function` is a Case, or takes a back end's name and `tensors`. `how` goes to differentiate().
    """
    tensors = target.place(function.tensors() if tensors is None else tensors)
    wide = {name: tensor.double() for name, tensor in tensors.items()}
    truth = differentiate(function, "reference", wide, **how)
    plain = None
    if target.tf32:
        with ProductsInTf32():
            rounded = {name: to_tf32(tensor) for name, tensor in tensors.items()}
            plain = differentiate(function, "reference", rounded, **how)
    elif extreme or not target.full_precision:
        plain = differentiate(function, "reference", tensors, **how)
    got = differentiate(function, target.backend, tensors, **how)
    assert_within_bounds(got, truth, plain, full_precision=target.full_precision)
    if getattr(function, "op", None) == "tomm_gpbp" and len(got) > 1:
        # It takes one pass only where no gradient is wanted.
        alone = differentiate(function, target.backend, tensors, wanted=())
        assert_within_bounds(
            alone, {"out": truth["out"]}, plain, full_precision=target.full_precision
        )
    if got["out"].dim() < tensors["query"].dim():  # distances
        assert got["out"].dtype == torch.float32
    else:
        is_nearest = getattr(function, "op", None) == "nearest"
        assert got["out"].dtype == (torch.float32 if is_nearest else target.dtype)
        assert got["out"].movedim(-3, -1).is_contiguous(), "channels must be innermost"
    return got


def assert_same_bits(first, second):
    assert first.keys() == second.keys()
    assert [name for name in first if not torch.equal(first[name], second[name])] == []
