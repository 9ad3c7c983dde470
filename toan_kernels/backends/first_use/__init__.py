"""What `auto` runs on a GPU: Triton, once it has been found right and faster than `torch` here."""

import functools
import sys
import threading
from concurrent.futures import Future
from contextlib import nullcontext
from typing import Any

import torch

from toan_kernels.backends.first_use import blocks, store
from toan_kernels.backends.first_use.check import Choice, DeviceFault, check_and_time
from toan_kernels.backends.first_use.key import key_of
from toan_kernels.backends.first_use.store import Key
from toan_kernels.backends.select import warn_once
from toan_kernels.backends.triton.samples import GRADIENTS

PLEASE_REPORT = "Please send us this message and the output of `python -m toan_kernels`."

_backends: dict[Key, str] = {}
_warned: set[str] = set()  # ops
_one_at_a_time = threading.Lock()


def prefers_triton(op: str, x: Any, differentiated: bool) -> bool:
    """From memory, from disk, or from a check made now. `x` is the op's record of `inputs.py`."""
    key = key_of(op, x, differentiated) if op in GRADIENTS else blocks.key_of(op, x, differentiated)
    if key not in _backends:
        with _one_at_a_time:
            if key not in _backends:
                choice = store.read(key)
                if choice is None and _capturing(key.device):
                    return False  # a check would wait for the GPU, which a capture forbids
                _remember(key, choice or _check_in_a_thread(key, x))
    return _backends[key] == "triton"


def _remember(key: Key, choice: Choice) -> None:
    _backends[key] = choice.backend
    if choice.fault and key.op not in _warned:
        _warned.add(key.op)
        because = choice.fault.splitlines()[0]
        warn_once(
            f"toan_kernels is using its torch back end for {key}, because {because}. "
            + PLEASE_REPORT
        )


def _check_in_a_thread(key: Key, x: Any) -> Choice:
    """A new thread has none of the caller's autocast, inference mode, dispatch modes, saved tensor
    hooks or memory pool, and may use autograd even from within a custom op."""
    _announce("the conv blocks" if isinstance(key, blocks.BlockKey) else key.op)
    outcome: Future[Choice] = Future()
    cancelled = threading.Event()

    def work() -> None:
        try:
            with torch.cuda.device(key.device) if key.device.type == "cuda" else nullcontext():
                if isinstance(key, blocks.BlockKey):
                    outcome.set_result(blocks.check_block(key, x))
                else:
                    outcome.set_result(check_and_time(key, x, cancelled))
        except BaseException as error:
            outcome.set_exception(error)

    try:
        threading.Thread(target=work).start()
        choice = outcome.result()
    except DeviceFault as fault:
        store.write(key, Choice("torch", {}, str(fault)))
        raise RuntimeError(
            f"Triton's kernels for {key} have spoiled this process's CUDA context. Start the "
            f"program again, and it will use the torch back end for them. {PLEASE_REPORT}"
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


def _capturing(device: torch.device) -> bool:
    return device.type == "cuda" and torch.cuda.is_current_stream_capturing()
