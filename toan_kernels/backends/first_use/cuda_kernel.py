"""Checks the cuda back end's kernel against float64. It isn't timed, as nothing else comes near."""

from typing import Any, NamedTuple

import torch

from toan_kernels.backends.first_use import check, gpu
from toan_kernels.backends.first_use.key import key_of as class_of_calls
from toan_kernels.backends.triton.launch import describe
from toan_kernels.backends.triton.samples import (
    COUNTED_AXES,
    Counts,
    changed,
    counts_of,
    results_of,
    sample,
)

PAIRS_PER_SM = 1.25  # so that some programs go on to a second pair


class CudaKey(NamedTuple):
    """The calls that share one compiled kernel."""

    op: str
    device: torch.device
    words: tuple[str, ...]  # their sizes and options
    precision: str
    source: str  # and the compiler's version

    def __str__(self) -> str:
        return f"{self.op}'s forward pass ({', '.join(self.words)})"


def key_of(op: str, x: Any) -> CudaKey:
    from toan_kernels.backends.cuda.compiler import fingerprint  # it needs NVRTC

    calls = class_of_calls(op, x, differentiated=False)
    episodes = ["several episodes"] if op == "tomm_gpbp" and counts_of(x).B > 1 else []
    return CudaKey(op, calls.device, (*calls.words(), *episodes), calls.precision, fingerprint())


def check_kernel(key: CudaKey, x: Any) -> check.Choice:
    """Two queries are repeated, in no order, so that the CPU has only their results to make."""
    from toan_kernels.backends import cuda

    gpu.wait_for(key.device)  # an earlier fault of the caller's is raised here, as theirs
    given = counts_of(x)
    counts = Counts(B=min(given.B, 2), P=2, C=2, S=2 if given.S == given.C else 4)
    x = sample(key.op, x, counts, key.device)
    truth = check.on_reference(changed(x, check.in_float64), None)["result"]

    queries = int(PAIRS_PER_SM * describe(key.device).sms) // (counts.B * counts.C) + 2
    chosen = torch.randperm(queries, generator=torch.Generator().manual_seed(0), device="cpu") % 2
    x = changed(x, lambda name, t: t[:, chosen] if "P" in COUNTED_AXES.get(name, "") else t)
    bound = check.bound_for(x.bilinear.features.dtype, key.precision)
    try:
        with check.errors_as_tritons(key.device, "the CUDA kernel"):
            plan = cuda.plan(x, differentiated=False)
            assert plan is not None
            got = results_of(plan, x, None)
        check.compare(got, {"result": truth[:, chosen]}, bound, "the CUDA kernel")
    except check.TritonFault as fault:
        return check.Choice("triton", {}, str(fault), fault.lasting)
    return check.Choice("cuda", {})
