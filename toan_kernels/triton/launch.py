"""Looks up a kernel's configuration for a device, and launches it there.

`configs/sm_XX.json` holds one configuration for each precision and kernel. Nothing is tuned at run
time, so a first call only compiles, and graph capture meets no timing and no host sync.
"""

import functools
import json
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
import triton

CONFIGS = Path(__file__).with_name("configs")
REGISTERS = 65_536  # in an SM
MIN_BLOCK = 16  # the smallest side of a tl.dot


@dataclass(frozen=True)
class Config:
    """Tile sizes are upper limits: a kernel takes smaller ones for narrow tensors."""

    rows: int  # query positions in a tile
    width: int  # feature channels, or the conv's output channels, in a tile
    warps: int
    stages: int
    keys: int = 0  # support positions in a tile
    relations: int = 0  # channels of Z in a tile
    per_sm: int = 1  # programs to launch for each SM, where programs share out the rows


@dataclass(frozen=True)
class Gpu:
    table: str  # a file's stem in CONFIGS
    sms: int


@dataclass(frozen=True)
class Plan:
    config: Config
    tf32: bool
    programs: int  # as many as fill the device

    def splits(self, owners: int, tiles: int) -> int:
        """Among how many programs each of `owners` outputs shares its `tiles` tiles of rows."""
        return max(1, min(tiles, self.programs // owners))


@functools.cache
def describe(device: torch.device) -> Gpu:
    if device.type != "cuda":
        return Gpu("sm_90", sms=3)  # the interpreter; more than one, so that rows are shared out
    properties = torch.cuda.get_device_properties(device)
    name = f"sm_{properties.major}{properties.minor}"
    # sm_86 has the least shared memory of all supported GPUs, so its table runs on any of them.
    table = name if (CONFIGS / f"{name}.json").exists() else "sm_86"
    return Gpu(table, properties.multi_processor_count)


@functools.cache
def read_table(name: str) -> dict[str, dict[str, Config]]:
    """Configurations by precision, then by kernel."""
    table = json.loads((CONFIGS / f"{name}.json").read_text())
    return {
        precision: {kernel: Config(**fields) for kernel, fields in kernels.items()}
        for precision, kernels in table.items()
    }


def precision_of(tensor: torch.Tensor) -> str:
    # The interpreter's time goes by the number of tiles, so it takes the largest in every type.
    if tensor.dtype != torch.float32 or not tensor.is_cuda:
        return "half"
    return "tf32" if torch.backends.cuda.matmul.fp32_precision == "tf32" else "float32"


def plan_for(kernel: str, like: torch.Tensor) -> Plan:
    gpu, precision = describe(like.device), precision_of(like)
    config = read_table(gpu.table)[precision][kernel]
    return Plan(config, precision == "tf32", gpu.sms * config.per_sm)


def block(size: int, limit: int) -> int:
    """The smallest tile side that covers `size`, or else `limit`."""
    return min(limit, max(MIN_BLOCK, triton.next_power_of_2(size)))


def launch(kernel: Any, programs: int, config: Config, first: torch.Tensor, *rest: Any) -> None:
    """Run on the device of the first argument: Triton itself would use the current one.

    The grid has one axis, because the other two end at 65,535.
    """
    options = {"num_warps": config.warps, "num_stages": config.stages}
    if first.dtype == torch.float32:
        # Left to choose, ptxas spills these kernels to fit one more program on an SM.
        options["maxnreg"] = min(255, REGISTERS // (32 * config.warps))
    with torch.cuda.device_of(first):
        kernel[(programs,)](first, *rest, **options)
