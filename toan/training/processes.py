"""The processes of a run: one, or under torchrun one for each device."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass

import torch
import torch.distributed as dist


@dataclass(frozen=True)
class Processes:
    """The processes of one run. The first, the leader, validates and writes the run folder."""

    rank: int = 0
    count: int = 1

    @property
    def leader(self) -> bool:
        return self.rank == 0

    def sum(self, values: torch.Tensor) -> torch.Tensor:
        """The sum of a CPU tensor over all processes. It goes through gloo, so no GPU waits."""
        if self.count > 1:
            dist.all_reduce(values)
        return values

    def any(self, flag: bool) -> bool:
        return bool(self.sum(torch.tensor(int(flag))))

    def all(self, flag: bool) -> bool:
        return not self.any(not flag)

    def agree(self, number: int) -> bool:
        """Whether all processes have the same number: then each one's equals their mean."""
        total = int(self.sum(torch.tensor(number)))
        return self.all(total == number * self.count)


def launched_processes() -> int:
    return int(os.environ["WORLD_SIZE"]) if "LOCAL_RANK" in os.environ else 1


@contextmanager
def join(device: torch.device, graphs: bool) -> Iterator[Processes]:
    if launched_processes() == 1:
        yield Processes()
        return
    if device.type == "cuda" and graphs:
        # PyTorch's CUDA notes require this of a graph that holds DistributedDataParallel.
        os.environ["TORCH_NCCL_ASYNC_ERROR_HANDLING"] = "0"
    dist.init_process_group("cpu:gloo,cuda:nccl" if device.type == "cuda" else "gloo")
    yield Processes(dist.get_rank(), dist.get_world_size())
    # Only after success: it can wait for peers, and a failed process must exit to free them.
    dist.destroy_process_group()
