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
from dataclasses import asdict, dataclass
from pathlib import Path
from types import SimpleNamespace
from typing import Any
from unittest.mock import patch

import triton
from triton.backends.compiler import GPUTarget

from toan_kernels.triton import launch

from .workloads import DTYPES, KERNELS, SIZES, Sizes, configured, workload

H100_SMS = 132
# The most shared memory that one program may have, in bytes.
SHARED_MEMORY = {80: 166_912, 86: 101_376, 89: 101_376, 90: 232_448, 100: 232_448}
TENSOR_MEMORY = 512
TUNED_SIZES = ("paper", "5-shot")  # others have to fit, but may spill


@dataclass(frozen=True)
class Figures:
    programs: int  # on 132 SMs
    registers: int  # for each thread
    spilled: int  # bytes of stack for each thread
    shared: int  # bytes
    tensor_memory: int  # columns, on sm_100
    serialized: bool  # whether ptxas had to wait after every wgmma
    mma: str  # the newest kind of tensor-core instruction in the PTX, if any


def compile_kernel(
    kernel: str, arch: int, precision: str, sizes: Sizes, configs: dict[str, launch.Config]
) -> tuple[Any, int]:
    """The compiled kernel and its number of programs."""
    launched = []
    real_run = triton.JITFunction.run

    def run(function: Any, *args: Any, grid: tuple[int], warmup: bool, **options: Any) -> None:
        if function.__name__ == f"{kernel}_kernel":
            launched.append((real_run(function, *args, grid=grid, warmup=True, **options), *grid))

    driver = SimpleNamespace(
        get_current_device=lambda: f"sm_{arch}",  # the key of Triton's cache of binders
        get_current_stream=lambda device: None,
        get_current_target=lambda: GPUTarget("cuda", arch, 32),
    )
    with (
        patch.object(triton.runtime.driver, "_active", driver),
        patch.object(triton.JITFunction, "run", run),
        patch.object(launch, "describe", lambda device: launch.Gpu(f"sm_{arch}", H100_SMS)),
        configured(precision, configs),
    ):
        workload(kernel, sizes, DTYPES[precision], "meta")()
    (result,) = launched
    return result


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


def faults(figures: Figures, precision: str, sizes: str, shared_memory: int) -> list[str]:
    """Why a configuration with these figures may not be shipped."""
    tuned = sizes in TUNED_SIZES
    rules = {
        "needs too much shared memory": figures.shared > shared_memory,
        "needs too much tensor memory": figures.tensor_memory > TENSOR_MEMORY,
        "uses no tensor cores": precision != "float32" and not figures.mma,
        "rounds float32 on tensor cores": precision == "float32" and bool(figures.mma),
        "spills": tuned and figures.spilled > 0,
        "waits after every wgmma": tuned and figures.serialized,
        "leaves SMs idle": tuned and figures.programs < H100_SMS,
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
        if kernel == "gpbp_bwd_conv" and not SIZES[name].conv:
            continue
        configs = launch.read_table(f"sm_{arch}")[precision]
        figures = figures_of(*compile_kernel(kernel, arch, precision, SIZES[name], configs))
        row = {"arch": arch, "precision": precision, "sizes": name, "kernel": kernel}
        print(json.dumps(row | asdict(figures)), flush=True)


if __name__ == "__main__":
    main()
