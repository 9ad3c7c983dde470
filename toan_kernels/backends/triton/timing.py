"""The time that a call keeps a GPU busy."""

import time
from collections.abc import Callable

import torch

from toan_kernels import private

CALLS = 3  # queued together
CYCLES_A_SECOND = 3e9  # more than any GPU's clock


def device_seconds(call: Callable[[], object], device: torch.device) -> float:
    """A call's time without the host's share, which is what the replay of a graph takes.

    The GPU is held still while the host queues the calls. That needs no capture, so it takes no
    memory pool of its own and can't disturb a capture elsewhere.
    """
    start = time.perf_counter()
    call()
    on_host = time.perf_counter() - start
    if device.type != "cuda":
        return on_host
    began, ended = torch.cuda.Event(enable_timing=True), torch.cuda.Event(enable_timing=True)
    private.stall_gpu(int(CALLS * on_host * CYCLES_A_SECOND))
    began.record()
    for _ in range(CALLS):
        call()
    ended.record()
    ended.synchronize()
    return began.elapsed_time(ended) / 1000 / CALLS
