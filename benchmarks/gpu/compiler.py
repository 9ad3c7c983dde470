"""Compile the Triton kernels for a GPU that needn't be there, and print what they would use.

    python -m benchmarks.gpu.compiler --arch 90 --precision half --sizes paper

The back end's own launch code runs on meta tensors, and Triton's own argument binder derives the
alignment hints, so the binary is the one that a real launch would load.
"""

import argparse
import itertools
import json
import re
import subprocess
import tempfile
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from dataclasses import asdict, dataclass
from pathlib import Path
from types import SimpleNamespace
from typing import Any, NamedTuple
from unittest.mock import patch

import torch
import triton
from triton.backends.compiler import GPUTarget

from toan_kernels.backends.plan import forget_plans
from toan_kernels.backends.triton import launch, tables
from toan_kernels.backends.triton.samples import on_triton
from toan_kernels.backends.triton.workloads import DTYPES, KERNELS, SIZES, Sizes, inputs

H100_SMS = 132
# The most shared memory that one program may have, in bytes.
SHARED_MEMORY = {80: 166_912, 86: 101_376, 89: 101_376, 90: 232_448, 100: 232_448}
TENSOR_MEMORY = 512
# Nothing may spill at the first two, nor a backward kernel at the wide ones. All have to fit.
TUNED_SIZES = ("paper", "5-shot")
WIDE_SIZES = ("384", "640")


@dataclass(frozen=True)
class Figures:
    programs: int  # on 132 SMs
    registers: int  # for each thread
    spilled: int  # bytes of stack for each thread
    shared: int  # bytes
    tensor_memory: int  # columns, on sm_100
    serialized: bool  # whether ptxas had to wait after every wgmma
    mma: str  # the newest kind of tensor-core instruction in the PTX, if any


class Launch(NamedTuple):
    function: Any
    programs: int
    args: tuple[Any, ...]
    options: dict[str, int]

    @property
    def kernel(self) -> str:
        return str(self.function.__name__).removesuffix("_kernel")

    def compiled(self) -> Any:
        return self.function.run(*self.args, grid=(self.programs,), warmup=True, **self.options)


@contextmanager
def stand_in(arch: int, tf32: bool, sms: int = H100_SMS) -> Iterator[None]:
    """The back end takes any device for that GPU, with both of PyTorch's switches at `tf32`."""
    gpu, products = launch.Gpu(tables.shipped(arch), sms, arch=arch), "tf32" if tf32 else "ieee"
    with launch.float32_as(products, products), patch.object(launch, "describe", lambda _: gpu):
        forget_plans()
        try:
            yield
        finally:
            forget_plans()


def compiling_for(arch: int) -> AbstractContextManager[Any]:
    """Triton gets a driver that can do no more than name its target."""
    driver = SimpleNamespace(
        get_current_device=lambda: f"sm_{arch}",  # the key of Triton's cache of binders
        get_current_stream=lambda device: None,
        get_current_target=lambda: GPUTarget("cuda", arch, 32),
    )
    return patch.object(triton.runtime.driver, "_active", driver)


def launches(op: str, sizes: Sizes, dtype: torch.dtype) -> list[Launch]:
    """What a call would launch."""
    found = []

    def record(
        function: Any, *args: Any, grid: tuple[int, ...], warmup: bool, **options: int
    ) -> None:
        found.append(Launch(function, grid[0], args, options))

    with patch.object(triton.JITFunction, "run", record):
        x = inputs(op, sizes, dtype)
        out = on_triton(x, None)["result"]
        if op != "tomm_gpbp":  # it has no backward pass
            on_triton(x, torch.empty_like(out))
    return found


def kernel_figures(kernel: str, arch: int, precision: str, sizes: Sizes) -> list[Figures]:
    """For each form in which its op launches the kernel at these sizes: there may be none."""
    if KERNELS[kernel].op in ("nearest", "tomm") and precision == "tf32":  # they never take TF32
        return []
    with stand_in(arch, precision == "tf32"), compiling_for(arch):
        found = launches(KERNELS[kernel].op, sizes, DTYPES[precision])
        forms = {x.compiled(): x.programs for x in found if x.kernel == kernel}
    return [figures_of(*form) for form in forms.items()]


def is_serialized(ptx: str) -> bool:
    """Only ptxas's log tells, and Triton doesn't keep it."""
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "kernel.ptx").write_text(ptx)
        command = [triton.knobs.nvidia.ptxas.path, "-v", "--gpu-name=sm_90a", "kernel.ptx"]
        log = subprocess.check_output(command, cwd=folder, stderr=subprocess.STDOUT, text=True)
    return "instructions are serialized" in log


def figures_of(compiled: Any, programs: int) -> Figures:
    with tempfile.NamedTemporaryFile(suffix=".cubin") as cubin:
        cubin.write(compiled.asm["cubin"])
        cubin.flush()
        command = [triton.knobs.nvidia.cuobjdump.path, "-res-usage", cubin.name]
        usage = dict(re.findall(r"(\w+):(\d+)", subprocess.check_output(command, text=True)))
    kinds = [k for k in ("tcgen05.mma", "wgmma", "mma.sync") if k in compiled.asm["ptx"]]
    return Figures(
        programs=programs,
        registers=int(usage["REG"]),
        spilled=int(usage["STACK"]),
        shared=compiled.metadata.shared,
        tensor_memory=compiled.metadata.tmem_size or 0,
        serialized="wgmma" in kinds and is_serialized(compiled.asm["ptx"]),
        mma=kinds[0] if kinds else "",
    )


def faults(figures: Figures, kernel: str, arch: int, precision: str, sizes: str) -> list[str]:
    """Why a configuration with these figures may not be shipped."""
    tuned, multiplies = sizes in TUNED_SIZES, not kernel.startswith("nearest_bwd")
    rules = {
        "needs too much shared memory": figures.shared > SHARED_MEMORY[arch],
        "needs too much tensor memory": figures.tensor_memory > TENSOR_MEMORY,
        "uses no tensor cores": multiplies and precision != "float32" and not figures.mma,
        "spills": figures.spilled > KERNELS[kernel].spills
        and (tuned or (sizes in WIDE_SIZES and "fwd" not in kernel)),
        "waits after every wgmma": tuned and figures.serialized,
        "leaves SMs idle": tuned and figures.programs < H100_SMS - KERNELS[kernel].idle_sms,
    }
    return [fault for fault, broken in rules.items() if broken]


def main() -> None:
    parser = argparse.ArgumentParser(description="Print one JSON line of figures for each kernel.")
    parser.add_argument("--arch", nargs="+", type=int, choices=SHARED_MEMORY, default=[90])
    parser.add_argument("--precision", nargs="+", choices=DTYPES, default=["half"])
    parser.add_argument("--sizes", nargs="+", choices=SIZES, default=["paper"])
    parser.add_argument("--kernel", nargs="+", choices=KERNELS, default=KERNELS)
    args = parser.parse_args()
    if triton.knobs.runtime.interpret:
        parser.error("TRITON_INTERPRET is set, so nothing would be compiled: unset it")
    for arch, precision, name, kernel in itertools.product(
        args.arch, args.precision, args.sizes, args.kernel
    ):
        for figures in kernel_figures(kernel, arch, precision, SIZES[name]):
            row = {"arch": arch, "precision": precision, "sizes": name, "kernel": kernel}
            print(json.dumps(row | asdict(figures)), flush=True)


if __name__ == "__main__":
    main()
