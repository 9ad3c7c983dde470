"""Chooses a kernel's precision and configuration for a device, and launches it there.

Nothing here times anything, so graph capture meets no host sync.
"""

import functools
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor
from triton.compiler import CompiledKernel

from toan_kernels import private
from toan_kernels.backends.plan import Plan, forget_plans
from toan_kernels.inputs import X

from .tables import TUNED, Config, cache_folder, read_table, shipped

ALIGNMENT = 16  # bytes. Triton compiles a kernel for addresses that are multiples of it
REGISTERS = 65_536  # in an SM
MIN_BLOCK = 16  # the smallest side of a tl.dot
MIN_WARPS = 4  # wgmma takes them in fours

_entries: ContextVar[Mapping[str, Config] | None] = ContextVar("entries", default=None)


@contextmanager
def using(entries: Mapping[str, Config]) -> Iterator[None]:
    """Plans that this thread makes take these configurations, by kernel, not the table's."""
    token = _entries.set(entries)
    forget_plans()
    try:
        yield
    finally:
        _entries.reset(token)
        forget_plans()


class Gpu(NamedTuple):
    table: Path
    sms: int
    interpreted: bool = False
    arch: int = 90  # compute capability, times ten


@functools.cache
def describe(device: torch.device) -> Gpu:
    if device.type != "cuda":
        return Gpu(shipped(90), sms=3, interpreted=True)  # several, so that rows are shared out
    gpu = torch.cuda.get_device_properties(device)
    tuned = cache_folder(device) / TUNED
    arch = 10 * gpu.major + gpu.minor
    return Gpu(tuned if tuned.exists() else shipped(arch), gpu.multi_processor_count, arch=arch)


def matmul_precision(dtype: torch.dtype) -> str:
    """What attention is computed in. `fp32_precision` also shows what `allow_tf32` has set."""
    if dtype != torch.float32:
        return "half"
    return "tf32" if torch.backends.cuda.matmul.fp32_precision == "tf32" else "float32"


def conv_precision(dtype: torch.dtype) -> str:
    """What convs are computed in. That is all of GPBP: in PyTorch its projections are convs too."""
    cudnn: Any = torch.backends.cudnn
    if dtype != torch.float32 or not cudnn.enabled:  # without cuDNN a conv is a matmul
        return matmul_precision(dtype)
    return "tf32" if cudnn.conv.fp32_precision == "tf32" else "float32"


@contextmanager
def float32_as(matmul: str, conv: str) -> Iterator[None]:
    """Sets PyTorch's two switches for the whole process, each to "tf32" or "ieee"."""
    backends: Any = torch.backends
    switches = backends.cuda.matmul, backends.cudnn.conv
    before = [switch.fp32_precision for switch in switches]
    switches[0].fp32_precision, switches[1].fp32_precision = matmul, conv
    try:
        yield
    finally:
        switches[0].fp32_precision, switches[1].fp32_precision = before


@dataclass(frozen=True, eq=False)  # made once and hashed by identity, which is quick
class Tiling:
    """A configuration on a device."""

    config: Config
    products: tl.constexpr  # tl.dot's input_precision. Triton 3.6 can't pass on a bare string
    sms: int

    @property
    def programs(self) -> int:
        """As many as fill the device."""
        return self.sms * self.config.per_sm

    def splits(self, owners: int, tiles: int) -> int:
        """Among how many programs each of `owners` outputs shares its `tiles` tiles of rows."""
        return max(1, min(tiles, self.programs // owners))

    def launch(self, kernel: Any, programs: int, like: Tensor) -> "Launch":
        """For inputs with the type and device of `like`."""
        options = {"num_warps": self.config.warps, "num_stages": self.config.stages}
        if like.dtype == torch.float32:
            # Left to choose, ptxas spills these kernels to fit one more program on an SM.
            options["maxnreg"] = min(255, REGISTERS // (32 * self.config.warps))
        return Launch(kernel, programs, like.device, **options)


def configs_for(device: torch.device, precision: str) -> Mapping[str, Config]:
    """The configurations in force, by kernel."""
    if (entries := _entries.get()) is not None:
        return entries
    gpu = describe(device)
    # The interpreter's time goes by the number of tiles, so it takes the largest in every type.
    return read_table(gpu.table)["half" if gpu.interpreted else precision]


def tiling_for(kernel: str, device: torch.device, precision: str, channels: int) -> Tiling:
    configs = configs_for(device, precision)
    config = configs[kernel]
    if channels > config.width:
        config = configs.get(f"{kernel}_wide", config)
    return tiling_with(config, device, precision)


def tiling_with(config: Config, device: torch.device, precision: str) -> Tiling:
    return _tiling(config, describe(device), precision)


@functools.cache
def _tiling(config: Config, gpu: Gpu, precision: str) -> Tiling:
    if gpu.interpreted or precision == "half":  # PyTorch takes no TF32 on the CPU
        products = "ieee"
    else:
        products = "tf32" if precision == "tf32" else config.products
    return Tiling(config, tl.constexpr(products), gpu.sms)


def cdiv(size: int, by: int) -> int:
    """As triton.cdiv, which takes microseconds."""
    return -(-size // by)


def block(size: int, limit: int) -> int:
    """The smallest tile side that covers `size`, or else `limit`."""
    return min(limit, max(MIN_BLOCK, triton.next_power_of_2(size)))


class Launch:
    """One launch of a plan. The first call goes through Triton, and later ones straight to the
    binary that Triton chose.

    So all calls must be alike: the same types, integers and constants, None in the same places,
    and every tensor on a 16-byte boundary. The grid has one axis, as the other two end at 65,535.
    """

    def __init__(self, kernel: Any, programs: int, device: torch.device, **options: Any) -> None:
        self.kernel, self.grid, self.options = kernel, (programs, 1, 1), options
        self.gpu = device.index if device.type == "cuda" else None
        self.binary: Callable[..., None] | None = None

    def __call__(self, *args: Any) -> None:
        stream = None
        if self.gpu is not None and (stream := private.current_stream(self.gpu)) is None:
            with torch.cuda.device(self.gpu):  # Triton launches on the current device
                return self(*args)
        if self.binary is not None:
            return self.binary(*args, stream=stream)
        compiled = self.kernel[self.grid](*args, **self.options)
        if isinstance(compiled, CompiledKernel):  # the interpreter has none
            self.binary = compiled[self.grid]
        return None


def aligned(tensor: Tensor) -> Tensor:
    """The tensor, or a copy of it, on the boundary that a `Launch` counts on."""
    return tensor.clone() if tensor.data_ptr() % ALIGNMENT else tensor


class TritonPlan(Plan[X]):
    backend = "triton"

    def dense(self, tensor: Tensor) -> Tensor:
        return aligned(tensor.contiguous())
