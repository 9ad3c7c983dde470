"""How the check shares a GPU with the caller, and with a thread that may be capturing a graph."""

import ctypes
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any

import torch
from torch import Tensor

from toan_kernels.private import TorchDispatchMode, tree_leaves

RELAXED = 2  # CU_STREAM_CAPTURE_MODE_RELAXED


def is_capturing(device: torch.device) -> bool:
    if device.type != "cuda":
        return False
    with torch.cuda.device(device):
        return torch.cuda.is_current_stream_capturing()


def beside_the_caller(device: torch.device) -> AbstractContextManager[Any]:
    """For the caller to make, and the check's thread to enter.

    The caller's stream is the one stream that is known not to be in a capture.
    """
    return _on(torch.cuda.current_stream(device)) if device.type == "cuda" else nullcontext()


@contextmanager
def _on(stream: torch.cuda.Stream) -> Iterator[None]:
    with torch.cuda.device(stream.device), torch.cuda.stream(stream):
        # By default CUDA ends another thread's capture if this one allocates or waits.
        mode = ctypes.c_int(RELAXED)
        ctypes.CDLL("libcuda.so.1").cuThreadExchangeStreamCaptureMode(ctypes.byref(mode))
        yield


def wait_for(device: torch.device) -> None:
    """For this thread's stream alone: waiting for the device would end any capture on it."""
    if device.type == "cuda":
        torch.cuda.current_stream(device).synchronize()


class Allocations(TorchDispatchMode):
    """Adds up the bytes of this thread's new tensors, freed or not, whatever the allocator."""

    bytes = 0

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        results = op(*args, **(kwargs or {}))
        given = _storages((args, kwargs))
        self.bytes += sum(size for key, size in _storages(results).items() if key not in given)
        return results


def _storages(values: Any) -> dict[int, int]:
    storages = [t.untyped_storage() for t in tree_leaves(values) if isinstance(t, Tensor)]
    return {storage.data_ptr(): storage.nbytes() for storage in storages}
