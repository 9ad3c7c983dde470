"""No contender is timed until it agrees with plain PyTorch."""

import time
from collections.abc import Callable, Sequence
from dataclasses import replace

import torch
from torch import Tensor

from benchmarks.speed.timing import Run, Setup

# These catch a wrong formula; tests/kernels holds the kernels to tight bounds. In a whole episode
# some inputs of a ReLU or a max-pool lie within rounding of a tie, and each flips a gradient: two
# right training steps in float32 differ by up to a few percent.
OUTPUT_TOLERANCE = 1e-3
GRADIENT_TOLERANCE = 0.1
SHIFT_TOLERANCE = 0.05
ROUNDING_SLACK = 4  # times plain PyTorch's own error, in a half type or with TF32
# A constant output or a gradient of zeros has an error of 1, so no bound may come near that. In
# bfloat16, plain PyTorch's own gradients of a whole episode have errors of up to 0.3.
LARGEST_OUTPUT_BOUND = 0.4
LARGEST_GRADIENT_BOUND = 0.7


def output_error(got: Tensor, truth: Tensor) -> float:
    """The L2 error, relative to the output's spread."""
    assert got.shape == truth.shape
    return float((got.float() - truth).square().mean().sqrt() / truth.float().std(correction=0))


def gradient_errors(got: Sequence[Tensor], truth: Sequence[Tensor], half: bool) -> list[float]:
    """Each gradient's L2 error, relative to its norm."""
    assert [x.shape for x in got] == [x.shape for x in truth]
    norms = [float(x.norm()) for x in truth]
    largest, found = max(norms, default=0), []
    for a, b, norm in zip(got, truth, norms, strict=True):
        if norm < 1e-4 * largest:
            # Batch norm cancels the bias before it, whose gradient is then nothing but rounding.
            norm = largest * (0.1 if half else 0.01)
        elif half:  # a small gradient carries the rounding of the large terms that it sums
            norm = max(norm, 0.01 * largest)
        found.append(float((a.float() - b).norm()) / norm)
    return found


class Judge:
    """Holds contenders to the results of plain PyTorch in float32, with no TF32."""

    def __init__(self, setup: Setup, plain: Callable[[Setup], Run]) -> None:
        self.half = setup.dtype != torch.float32
        self.slack: dict[str, float] = {}
        run = plain(setup)
        start = time.perf_counter()
        results = run()
        self.plain_seconds = time.perf_counter() - start  # on a GPU, the launches alone
        self.truth = results
        if self.half or setup.cuda:  # by default a GPU's float32 convs run in TF32
            exact = plain(replace(setup, dtype=torch.float32))
            with torch.backends.cudnn.flags(enabled=True, allow_tf32=False):
                self.truth = exact()
            own = self.errors(results)
            self.slack = {what: ROUNDING_SLACK * error for what, error in own.items()}

    def errors(self, results: Sequence[Tensor]) -> dict[str, float]:
        return self.compare(results, self.truth)

    def compare(self, results: Sequence[Tensor], truth: Sequence[Tensor]) -> dict[str, float]:
        out, *gradients = results
        found = {}
        if self.half:
            # Rounded weights shift all logits alike, which changes no prediction. So the shift is
            # judged apart, against the output's size and not its spread.
            shift = out.float().mean() - truth[0].mean()
            found["mean"] = float(shift.abs() / truth[0].square().mean().sqrt())
            out = out.float() - shift
        found["output"] = output_error(out, truth[0])
        for index, error in enumerate(gradient_errors(gradients, truth[1:], self.half)):
            found[f"gradient {index + 1}"] = error
        return found

    def check(self, name: str, results: Sequence[Tensor]) -> None:
        for what, error in self.errors(results).items():
            self.require(name, what, error)

    def require(self, name: str, what: str, error: float) -> None:
        slack = self.slack.get(what, 0)
        if what.startswith("gradient"):
            bound = min(GRADIENT_TOLERANCE + slack, LARGEST_GRADIENT_BOUND)
        else:
            tolerance = SHIFT_TOLERANCE if what == "mean" else OUTPUT_TOLERANCE
            bound = min(tolerance + slack, LARGEST_OUTPUT_BOUND)
        if not error <= bound:
            raise AssertionError(
                f"{name} disagrees with plain PyTorch: its {what} has error {error:.2e}, "
                f"above {bound:.2e}"
            )
