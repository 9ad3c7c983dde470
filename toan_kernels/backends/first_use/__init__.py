"""What `auto` runs on a GPU: Triton, once it has been found right and faster than `torch` here,
and before it the CUDA kernel, once that has been found right."""

import functools
import sys
import threading
import warnings
from collections.abc import Sequence
from concurrent.futures import Future
from typing import Any

import torch

from toan_kernels.backends.first_use import blocks, cuda_kernel, gpu, inference, store
from toan_kernels.backends.first_use.check import Choice, DeviceFault, check_and_time
from toan_kernels.backends.first_use.cuda_kernel import CudaKey
from toan_kernels.backends.first_use.key import RACED, key_of
from toan_kernels.backends.first_use.store import Key
from toan_kernels.backends.steps import CheckedStep, Job
from toan_kernels.inputs import OPS, map_tensors

PLEASE_REPORT = "Please send us this message and the output of `python -m toan_kernels`."

_backends: dict[Key, str] = {}
_warned: set[str] = set()  # ops
_one_at_a_time = threading.Lock()


def winner(x: Any, differentiated: bool) -> str | None:
    """The back end for a record of `inputs.py`: from memory, from disk, or from a check made now.

    None while a graph is being captured, if it would take a check: that waits for the GPU.
    """
    op = OPS[type(x)]
    key = key_of(op, x, differentiated) if op in RACED else blocks.key_of(op, x, differentiated)
    return _backend_for(key, x)


def cuda_or_triton(x: Any) -> str | None:
    """As `winner`, for a forward pass that the cuda back end covers."""
    return _backend_for(cuda_kernel.key_of(OPS[type(x)], x), x)


def winner_of_steps(
    steps: Sequence[CheckedStep], jobs: Sequence[Job], device: torch.device, dtype: torch.dtype
) -> str | None:
    """As `winner`, for the steps and the fold of a model's inference."""
    return _backend_for(inference.key_of(steps, jobs, device, dtype), (steps, jobs))


def _backend_for(key: Key, x: Any) -> str | None:
    if key not in _backends:
        choice = store.read(key)
        if choice is None and gpu.is_capturing(key.device):
            return None
        with _one_at_a_time:
            if key not in _backends:
                _remember(key, choice or _check_in_a_thread(key, x))
    return _backends[key]


def _remember(key: Key, choice: Choice) -> None:
    _backends[key] = choice.backend
    if choice.fault and key.op not in _warned:
        _warned.add(key.op)
        because = choice.fault.splitlines()[0]
        warnings.warn(
            f"toan_kernels is using its {choice.backend} back end for {key}, because {because}. "
            + PLEASE_REPORT,
            RuntimeWarning,
            stacklevel=1,
        )


def _check_in_a_thread(key: Key, x: Any) -> Choice:
    """A new thread has none of the caller's autocast, inference mode, dispatch modes, saved tensor
    hooks or memory pool, and may use autograd even from within a custom op."""
    _announce("the conv blocks" if isinstance(key, blocks.BlockKey) else key.op)
    # A library's stored traceback may keep the check's frames alive. A tensor of the caller's in
    # one of them would stay in the pool of a compiled graph, which PyTorch takes for a leak.
    if not isinstance(key, inference.StepsKey):  # steps hold only a model's own weights
        x = map_tensors(x, _without_values)
    on_the_callers_stream = gpu.beside_the_caller(key.device)
    outcome: Future[Choice] = Future()
    cancelled = threading.Event()

    def work() -> None:
        try:
            with on_the_callers_stream:
                if isinstance(key, blocks.BlockKey):
                    outcome.set_result(blocks.check_block(key, x))
                elif isinstance(key, inference.StepsKey):
                    outcome.set_result(inference.check_steps(key, *x))
                elif isinstance(key, CudaKey):
                    outcome.set_result(cuda_kernel.check_kernel(key, x))
                else:
                    outcome.set_result(check_and_time(key, x, cancelled))
        except BaseException as error:
            outcome.set_exception(error)

    try:
        threading.Thread(target=work).start()
        choice = outcome.result()
    except DeviceFault as fault:
        whose, other = ("Our CUDA", "triton") if isinstance(key, CudaKey) else ("Triton's", "torch")
        store.write(key, Choice(other, {}, str(fault)))
        raise RuntimeError(
            f"{whose} kernels for {key} have spoiled this process's CUDA context. Start the "
            f"program again, and it will use the {other} back end for them. {PLEASE_REPORT}"
        ) from fault
    finally:
        cancelled.set()  # after Ctrl-C the caller goes on at once, and the thread soon stops
    if choice.lasting:
        store.write(key, choice)
    return choice


@functools.cache
def _announce(what: str) -> None:
    print(
        f"toan_kernels: compiling and checking {what} for this GPU, once for each class of shapes",
        file=sys.stderr,
    )


def _without_values(tensor: torch.Tensor) -> torch.Tensor:
    return torch.empty_strided(tensor.shape, tensor.stride(), dtype=tensor.dtype, device="meta")
