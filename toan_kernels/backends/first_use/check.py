"""Checks an op's Triton kernels against float64, and times them against the `torch` back end."""

import math
import threading
import traceback
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor
from triton.compiler.errors import CompilationError
from triton.runtime.errors import OutOfResources

import toan_kernels.backends.torch as torch_backend
from toan_kernels.backends import reference
from toan_kernels.backends.first_use import gpu
from toan_kernels.backends.first_use.key import CacheKey
from toan_kernels.backends.formula import Formula
from toan_kernels.backends.triton.samples import (
    Counts,
    Results,
    changed,
    counts_of,
    fields_of,
    on_torch,
    on_triton,
    output_gradient,
    relative_error,
    results_of,
    sample,
    triton_plan,
)
from toan_kernels.backends.triton.timing import device_seconds
from toan_kernels.inputs import tensors_of

ROUNDS = 3  # a time is the least of so many
FLOAT32_BOUND = 1e-4
ROUNDINGS = 4  # the error that a type of fewer bits is allowed, in its epsilons
LEAST_MEMORY = 64 << 20  # bytes that the check may take, however small the call
FEWEST_ROWS = 2**14  # query positions times supports. With fewer, a time is that of the launches
MOST_ROWS = 2**19  # enough to fill any GPU
MOST_LOGITS = 2**21  # of one query and one support, in the reference
SMALL_POSITIONS = 200  # of `nearest` in the small check: a few tiles


class Choice(NamedTuple):
    backend: str  # "cuda", "triton" or "torch"
    microseconds: dict[str, float]  # of a call on each, if they were timed
    fault: str = ""  # what is wrong with the kernels. Its first line completes "because …"
    lasting: bool = True  # whether another process would find the same

    @property
    def reason(self) -> str:
        times = ", ".join(f"{name} {time:,.0f} µs" for name, time in self.microseconds.items())
        return self.fault or (f"right and timed: {times}" if times else "right, and not timed")


class DeviceFault(RuntimeError):
    """A Triton kernel has spoiled the CUDA context, so nothing more can run in this process."""


class TritonFault(Exception):
    """A wrong result or an error of Triton's, after which the `torch` back end can still run."""

    def __init__(self, message: str, lasting: bool) -> None:
        super().__init__(message)
        self.lasting = lasting


class _Cancelled(Exception):
    pass


def check_and_time(key: CacheKey, x: Any, cancelled: threading.Event) -> Choice:
    """Call it in a new thread. An error that isn't Triton's own, such as a full GPU, is raised."""
    # The device's autograd thread may be the one that is waiting for this choice.
    with torch.autograd.set_multithreading_enabled(False):
        gpu.wait_for(key.device)  # an earlier fault of the caller's is raised here, as theirs
        check = _Check(key, x, cancelled)
        try:
            check.against_float64()
            return check.against_torch()
        except TritonFault as fault:
            return Choice("torch", {}, str(fault), fault.lasting)


class _Check:
    def __init__(self, key: CacheKey, x: Any, cancelled: threading.Event) -> None:
        self.key, self.x, self.cancelled = key, x, cancelled
        self.counts = counts_of(x)
        # The same compiled kernels as the call's, which differ between one shot and several.
        self.small = Counts(B=1, P=2, C=2, S=2 if self.counts.S == self.counts.C else 4)
        self.result_bytes = 0.0  # of the call itself, once the small check has shown them
        self.bound = bound_for(key.dtype, key.precision)

    def against_float64(self) -> None:
        """A small call. The truth is made on the CPU, where it takes none of the GPU's memory."""
        x = changed(self.x, _few_positions) if self.key.op == "nearest" else self.x
        x = sample(self.key.op, x, self.small, self.key.device)
        got, grad = self.run_triton(x)
        # The reference needs no SDPA, which the caller may have restricted, but writes all logits.
        sizes = dict(self.key.sizes)
        huge = "key" in sizes and sizes["query"][0] * sizes["key"][0] > MOST_LOGITS
        inputs = changed(x, in_float64), in_float64("grad", grad)
        truth = on_torch(*inputs) if huge or self.key.op == "nearest" else on_reference(*inputs)
        compare(got, truth, self.bound)
        self.result_bytes = got["result"].nbytes * _rows(self.x) / _rows(x)

    def against_torch(self) -> Choice:
        """A call of the real size, where a program walks over several tiles, or as near as fits."""
        try:
            counts = self.largest_that_fits()
            if counts is None:
                return Choice("triton", {})
            x = sample(self.key.op, self.x, counts, self.key.device)
            got, grad = self.run_triton(x)
            compare(got, on_torch(x, grad), 2 * self.bound)  # both have an error
            del got
            if not self.key.timed:
                return Choice("triton", {})
            times = self.time(x, grad)
        except (TritonFault, DeviceFault, _Cancelled):
            raise
        except Exception:  # a full GPU, or the caller's `sdpa_kernel`: the kernels are still right
            gpu.wait_for(self.key.device)
            return Choice("triton", {}, lasting=False)
        return Choice(min(times, key=times.__getitem__), times)

    def largest_that_fits(self) -> Counts | None:
        """The call's counts, or fewer queries, so that the check takes at most twice its memory.

        None if too few are left to time, because `torch` needs far more memory than the kernels.
        """
        fields = fields_of(self.x)
        inputs = sum(t.nbytes for t in fields.values() if isinstance(t, Tensor))
        call_bytes = (inputs + self.result_bytes) * (2 if self.key.differentiated else 1)
        room = max(2 * call_bytes, LEAST_MEMORY)
        batch, queries, ways, supports = self.counts
        rows_a_query = _rows(self.x) // (batch * queries) * supports // ways

        # Memory grows in line with the queries, so measure it at one and at two.
        one = self.allocated(Counts(1, 1, ways, supports))
        if one > room:
            return None
        each = max(1, self.allocated(Counts(1, 2, ways, supports)) - one)
        fitting = min(int((room - one) // each) + 1, max(1, MOST_ROWS // rows_a_query))
        episodes = max(1, min(batch, fitting // queries, int(room // (one + each * (queries - 1)))))
        counts = Counts(episodes, min(queries, fitting), ways, supports)
        if counts != self.counts and counts.B * counts.P * rows_a_query < FEWEST_ROWS:
            return None
        return counts

    def allocated(self, counts: Counts) -> int:
        """The bytes of a sample, of the kernels' results, and of all that `torch` allocates."""
        x = sample(self.key.op, self.x, counts, self.key.device)
        got, grad = self.run_triton(x)
        kept = sum(t.nbytes for t in [*tensors_of(x), *got.values(), grad] if t is not None)
        del got
        with gpu.Allocations() as allocations:
            on_torch(x, grad)
        return kept + allocations.bytes

    def run_triton(self, x: Any) -> tuple[Results, Tensor | None]:
        """The results, and the gradient of the output that they were made with."""
        if self.cancelled.is_set():
            raise _Cancelled
        with errors_as_tritons(self.key.device):
            results, grad = on_triton(x, None), None
            if self.key.differentiated:
                grad = output_gradient(results.pop("result"))
                results = on_triton(x, grad)
        return results, grad

    def time(self, x: Any, grad: Tensor | None) -> dict[str, float]:
        differentiated = grad is not None
        plans = triton_plan(x, differentiated), torch_backend.plan(x, differentiated)
        microseconds = {plan.backend: math.inf for plan in plans}
        for _ in range(ROUNDS):
            for plan in plans:
                if self.cancelled.is_set():
                    raise _Cancelled
                seconds = device_seconds(partial(results_of, plan, x, grad), self.key.device)
                microseconds[plan.backend] = min(microseconds[plan.backend], 1e6 * seconds)
        return microseconds


def on_reference(x: Any, grad: Tensor | None) -> Results:
    return results_of(Formula("reference", reference.FORMULAS[type(x)]), x, grad)


def bound_for(dtype: torch.dtype, precision: str) -> float:
    if "tf32" in precision:  # it has float16's digits
        return ROUNDINGS * torch.finfo(torch.float16).eps
    return max(FLOAT32_BOUND, ROUNDINGS * torch.finfo(dtype).eps)


@contextmanager
def errors_as_tritons(device: torch.device, who: str = "Triton") -> Iterator[None]:
    """Around launches of our kernels, for which it waits. A full GPU stays the caller's error."""
    try:
        yield
        gpu.wait_for(device)
    except torch.OutOfMemoryError:
        raise
    except Exception as error:
        summary = traceback.format_exception_only(error)[-1].strip().splitlines()[0]
        message = f"{who} raised {summary}\n{traceback.format_exc()}"
        try:
            gpu.wait_for(device)
        except RuntimeError:
            raise DeviceFault(message) from error
        # Any other error, such as an interrupted ptxas or a full disk, may not come again.
        lasting = isinstance(error, CompilationError | OutOfResources)
        raise TritonFault(message, lasting) from error


def compare(got: Results, truth: Results, bound: float, who: str = "Triton") -> None:
    for name, result in got.items():
        if not (error := relative_error(result, truth[name])) <= bound:  # also true of NaN
            raise TritonFault(
                f"{who} disagrees with PyTorch: the {name} is off by {error:.1e}, "
                f"where {bound:.1e} is allowed",
                lasting=True,
            )


def _rows(x: Any) -> int:
    """Query positions times classes, which a result's size goes by."""
    fields = fields_of(x)
    positions = fields["features" if "features" in fields else "query"].shape[:-1].numel()
    return int(positions * counts_of(x).C)


def _few_positions(name: str, value: Any) -> Any:
    counted = name in ("query", "key", "key_mask") and value is not None
    return value[:, :, :SMALL_POSITIONS] if counted else value


def in_float64(name: str, value: Any) -> Any:
    if not isinstance(value, Tensor):
        return value
    return value.cpu().double() if value.is_floating_point() else value.cpu()
