"""Where and how a model computes."""

import os
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass

import torch

from toan.errors import InputError
from toan.runtime.generators import restoring_generators
from toan.runtime.options import Option
from toan_kernels.backends import BACKENDS, why_not

BACKEND = Option("auto", "of the ops", BACKENDS)


def default_device() -> str:
    return "cuda" if torch.cuda.is_available() else "cpu"


@dataclass(frozen=True)
class Compute:
    """How to compute. Unlike a run's settings, all of it may change when the run is resumed."""

    backend: str = "auto"
    device: str = "auto"
    graphs: bool = True

    @contextmanager
    def isolated(self) -> Iterator[None]:
        """Afterwards the caller's random numbers and PyTorch's settings are as they were."""
        with ExitStack() as stack:
            if self.device.startswith(("auto", "cuda")) and torch.cuda.is_available():
                stack.enter_context(torch.cuda.device(torch.cuda.current_device()))
            if not _matmul_precision_is_chosen():
                stack.callback(_forget_matmul_precision)
            stack.enter_context(restoring_generators(self.select_device()))
            yield

    def select_device(self) -> torch.device:
        """The device, made current, and checked against the back end."""
        BACKEND.check("backend", self.backend)
        name = default_device() if self.device == "auto" else self.device
        if name == "cuda":
            name = f"cuda:{os.environ.get('LOCAL_RANK', 0)}"
        present = ["cpu", *(f"cuda:{i}" for i in range(torch.cuda.device_count()))]
        if torch.backends.mps.is_available():
            present.append("mps")
        if name not in present:
            raise InputError(f"there is no device {name!r}; --device may be {', '.join(present)}")
        device = torch.device(name)
        if device.type == "cuda":
            torch.cuda.set_device(device)
            # cuDNN's convs use TF32 by default. This gives the ops the tensor cores too.
            if not _matmul_precision_is_chosen():
                torch.backends.cuda.matmul.allow_tf32 = True
        has_kernels = self.backend in ("cuda", "triton", "cpu")
        if has_kernels and (reason := why_not(self.backend, device, torch.float32)):
            raise InputError(f"the {self.backend} back end can't run: {reason}")
        return device


@contextmanager
def without_autocast() -> Iterator[None]:
    """Turns the CPU's autocast off. As a decorator, `torch.autocast` itself is one object for all
    calls, in which each thread would overwrite the state that another has to put back."""
    with torch.autocast("cpu", enabled=False):
        yield


# PyTorch has an old switch for TF32 and a new one, and the old one's getters raise when the two
# disagree. So we read only `fp32_precision`, and write through `allow_tf32`, which sets both.
def _matmul_precision_is_chosen() -> bool:
    return torch.backends.cuda.matmul.fp32_precision != "none"


def _forget_matmul_precision() -> None:
    torch.backends.cuda.matmul.allow_tf32 = False
    torch.backends.cuda.matmul.fp32_precision = "none"
