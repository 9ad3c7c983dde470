"""Tune the Triton kernels for this GPU, and write its table of configurations.

    python -m benchmarks.gpu.tune [--minutes 8] [--precision half tf32 float32]

Each kernel climbs from its present configuration, one change at a time, timed at the paper's sizes.
A faster candidate is taken only if it passes the compiler checks and gives the right results.
"""

import argparse
import json
import os
import sys
import time
from collections.abc import Callable, Iterator
from dataclasses import asdict, dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

import torch
import triton
from triton.errors import TritonError

from tests.kernels.accuracy import Target, check
from tests.kernels.cases import Case
from toan_kernels.triton import launch
from toan_kernels.triton.launch import Config

from . import compiler
from .workloads import DTYPES, KERNELS, SIZES, configured, workload

GAIN = 1.02  # a smaller one is noise
CHOICES = {
    "rows": (16, 32, 64, 128, 256),
    "keys": (16, 32, 64, 128),
    "relations": (16, 32, 64, 128, 256),
    "warps": (4, 8, 16),
    "stages": (1, 2, 3, 4, 5),
    "per_sm": (1, 2, 3, 4),
}
# A tile often pays only with the warps that it needs, so those also move together.
MOVES = [
    *([name] for name in CHOICES),
    *([name, "warps"] for name in ("rows", "keys", "relations")),
]
SHARE_ROWS = ("tomm_bwd_key", "gpbp_bwd", "gpbp_bwd_conv", "tomm_gpbp_fwd")


def neighbours(kernel: str, config: Config) -> Iterator[Config]:
    for names in MOVES:
        if not all(getattr(config, n) for n in names) or (
            names == ["per_sm"] and kernel not in SHARE_ROWS
        ):
            continue
        for direction in (1, -1):
            places = {n: CHOICES[n].index(getattr(config, n)) + direction for n in names}
            if all(0 <= place < len(CHOICES[n]) for n, place in places.items()):
                yield replace(config, **{n: CHOICES[n][place] for n, place in places.items()})


def climb(
    kernel: str,
    best: Config,
    seconds: Callable[[Config], float],
    objections: Callable[[Config], list[str]],
    deadline: float,
) -> Config:
    """The fastest configuration without objections that is found by the deadline."""
    # A start that is wrong on this GPU loses to any neighbour that is right.
    fastest = float("inf") if (found := objections(best)) else seconds(best)
    print(f"{kernel}: {best}: {'; '.join(found) or f'{1e6 * fastest:.1f} µs'}", file=sys.stderr)
    seen = {best}
    while time.monotonic() < deadline:
        candidate = next((c for c in neighbours(kernel, best) if c not in seen), None)
        if candidate is None:
            break
        seen.add(candidate)
        try:
            taken = seconds(candidate)
            verdict = objections(candidate) if taken * GAIN < fastest else ["no faster"]
        except (TritonError, RuntimeError) as error:  # too large for the GPU, or for the compiler
            taken, verdict = float("nan"), [type(error).__name__]
        print(
            f"  {candidate}: {1e6 * taken:.1f} µs, {'; '.join(verdict) or 'taken'}", file=sys.stderr
        )
        if not verdict:
            best, fastest = candidate, taken
    if fastest == float("inf"):
        raise SystemExit(f"no configuration of {kernel} was acceptable, so none is written")
    return best


@dataclass(frozen=True)
class Bench:
    """Times and checks candidates for one kernel, with the others' configurations fixed."""

    kernel: str
    precision: str
    configs: dict[str, Config]
    device: str

    def with_candidate(self, config: Config) -> dict[str, Config]:
        return self.configs | {self.kernel: config}

    def seconds(self, config: Config) -> float:
        with configured(self.precision, self.with_candidate(config)):
            if self.device == "cpu":
                run = workload(self.kernel, SIZES["odd"], torch.float32, "cpu")
                start = time.perf_counter()
                run()
                return time.perf_counter() - start
            names = ("paper", "5-shot") if self.kernel.startswith("tomm") else ("paper",)
            runs = [workload(self.kernel, SIZES[n], DTYPES[self.precision], "cuda") for n in names]
            timer = partial(triton.testing.do_bench_cudagraph, rep=10, return_mode="median")
            return sum(map(timer, runs)) / 1e3

    def wrong_results(self, config: Config) -> list[str]:
        op = self.kernel.partition("_fwd")[0].partition("_bwd")[0]
        conv = None if op == "tomm" else 64
        cases = [
            Case(
                op, size=(7, 9), channels=15, groups=3, bilinear_dim=21, conv=conv and 5, padding=1
            )
        ]
        target = Target("triton")
        if self.device == "cuda":
            paper = Case(op, queries=3, size=(19, 19), key_channels=64, channels=64, groups=4)
            paper = replace(paper, bilinear_dim=1024, conv=conv)
            # On small odd shapes PyTorch may not take TF32, and its error then bounds nothing.
            cases = [paper, replace(paper, shots=1), *(cases if self.precision != "tf32" else [])]
            target = Target("triton", "cuda", DTYPES[self.precision], tf32=self.precision == "tf32")
        try:
            with configured(self.precision, self.with_candidate(config)):
                for case in cases:
                    check(target, case, wanted=() if self.kernel.endswith("_fwd") else None)
        except AssertionError as error:
            return [f"wrong results ({error})"]
        return []

    def compiler_faults(self, config: Config) -> list[str]:
        if self.device == "cpu":
            return []  # nothing is compiled under the interpreter
        gpu: Any = torch.cuda.get_device_properties(self.device)
        for name in (*compiler.TUNED_SIZES, "full", "resnet", "wide"):
            arch, configs = 10 * gpu.major + gpu.minor, self.with_candidate(config)
            figures = compiler.figures_of(
                *compiler.compile_kernel(self.kernel, arch, self.precision, SIZES[name], configs)
            )
            if found := compiler.faults(
                figures, self.precision, name, gpu.shared_memory_per_block_optin
            ):
                return [f"{fault} at the sizes {name!r}" for fault in found]
        return []

    def objections(self, config: Config) -> list[str]:
        # Only candidates are held to the compiler checks: a borrowed table may spill and be right.
        faults = self.compiler_faults(config) if config != self.configs[self.kernel] else []
        return faults or self.wrong_results(config)


def write_table(path: Path, table: dict[str, dict[str, Config]]) -> None:
    """JSON with one line for each kernel."""

    def lines(configs: dict[str, Config]) -> Iterator[str]:
        for kernel, config in configs.items():
            fields = {name: value for name, value in asdict(config).items() if value}
            if kernel not in SHARE_ROWS:
                del fields["per_sm"]
            yield f'    "{kernel}": {json.dumps(fields)}'

    blocks = (f'  "{name}": {{\n' + ",\n".join(lines(c)) + "\n  }" for name, c in table.items())
    path.write_text("{\n" + ",\n".join(blocks) + "\n}\n")


def main() -> None:
    parser = argparse.ArgumentParser(description="Tune the Triton kernels for this GPU.")
    parser.add_argument("--minutes", type=float, default=8, help="the time budget (8)")
    parser.add_argument("--precision", nargs="+", choices=DTYPES, default=["half"])
    parser.add_argument("--kernel", nargs="+", choices=KERNELS, default=KERNELS)
    parser.add_argument("--out", type=Path, help="default: this GPU's table in the package")
    args = parser.parse_args()

    if triton.knobs.runtime.interpret:
        if args.out is None:
            parser.error("the interpreter's times are only a rehearsal: give --out for its table")
        device = "cpu"
    elif torch.cuda.is_available():
        device = "cuda"
    else:
        parser.error("there is no GPU; to rehearse, set TRITON_INTERPRET=1 and give --out")
    out = args.out or launch.CONFIGS / "sm_{}{}.json".format(*torch.cuda.get_device_capability())
    if not os.access(out.parent, os.W_OK):
        parser.error(f"can't write to the folder {out.parent}")

    start = launch.read_table(launch.describe(torch.device(device)).table)
    table = {precision: dict(configs) for precision, configs in start.items()}
    jobs = [(precision, kernel) for precision in args.precision for kernel in args.kernel]
    end = time.monotonic() + 60 * args.minutes
    for done, (precision, kernel) in enumerate(jobs):
        # The error bound in TF32 comes from PyTorch's own error in TF32.
        torch.backends.cuda.matmul.allow_tf32 = torch.backends.cudnn.allow_tf32 = (
            precision == "tf32"
        )
        deadline = time.monotonic() + (end - time.monotonic()) / (len(jobs) - done)
        bench = Bench(kernel, precision, dict(table[precision]), device)
        table[precision][kernel] = climb(
            kernel, bench.configs[kernel], bench.seconds, bench.objections, deadline
        )
        write_table(out, table)
    print(out)


if __name__ == "__main__":
    main()
