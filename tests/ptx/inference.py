"""Run the steps of the models' inference as compiled PTX, through their first-use check.

    python -m tests.ptx.inference --arch 80 90 --type bfloat16 tf32

It prints a line for each run, and ends with status 1 if one failed.
"""

import argparse
import itertools
import sys
from unittest.mock import patch

import torch

from benchmarks.gpu.compiler import SHARED_MEMORY, TENSOR_MEMORY, compiling_for, figures_of
from toan.models import create_model
from toan.models.inference.plan import Plan
from toan_kernels.backends.first_use import inference
from toan_kernels.backends.triton.launch import Launch
from toan_kernels.nn.planning import Planner

from .check import TARGETS, simulated, unreached
from .simulator import Driver

# Between them, these heads launch every kernel. Their maps are 11×11, and BiTOMM's 6×6.
MODELS = {
    "toan": dict(bilinear_dim=16),
    "matchingnet": {},
    "relationnet": {},
    "dn4": {},
    "pabn": {},
    "lrpabn": dict(bilinear_dim=80),
    "bitomm": {},
}
SIZE = 50
ENCODERS = ("toan", "dn4", "bitomm")


def steps_and_jobs(dtype, encoders, models):
    """One of each kind of head's step, and these models' encoders, for a single fold."""
    steps, jobs = {}, []
    for name, options in models.items():
        model = create_model(name, backend="triton", **options).eval()
        plan = Plan(model, Planner("triton", model.device, dtype))
        steps |= {type(step): step for step in plan.head.steps}
        if name in encoders:
            steps[name] = plan.encoder
            jobs += plan.head.jobs
    jobs += [job for step in steps.values() for job in step.jobs]
    return list(steps.values()), list(dict.fromkeys(jobs))


def simulate(arch, target, encoders):
    """The faults of small models' kernels."""
    driver = Driver(arch, SHARED_MEMORY[arch])
    small = {name: {"image_size": SIZE, **options} for name, options in MODELS.items()}
    with simulated(driver, target):
        steps, jobs = steps_and_jobs(target.dtype, encoders, small)
        key = inference.key_of(steps, jobs, torch.device("cpu"), target.dtype)
        fault = inference.check_steps(key, steps, jobs).fault
    missed = unreached(driver.launched, of_inference=True)
    return [fault] if fault else [f"no step launches {name}" for name in missed]


def compile_only(arch, target, encoders):
    """What the compiler's figures show at the papers' sizes. The tiles are tuned for sm_90."""
    faults = []

    def judge(launch, *arguments):
        compiled = launch.kernel.run(*arguments, grid=launch.grid, warmup=True, **launch.options)
        figures = figures_of(compiled, launch.grid[0])
        rules = {
            "needs too much shared memory": figures.shared > SHARED_MEMORY[arch],
            "needs too much tensor memory": figures.tensor_memory > TENSOR_MEMORY,
            "spills": arch == 90 and figures.spilled > 0,
            "waits after every wgmma": figures.serialized,
        }
        if arch == 90 and compiled.name in ("stem_kernel", "conv_kernel"):
            rules["leaves no room for a second program"] = figures.shared > SHARED_MEMORY[90] // 2
        faults.extend(f"{compiled.name} {rule}" for rule, broken in rules.items() if broken)

    with (
        simulated(Driver(arch, SHARED_MEMORY[arch]), target),
        compiling_for(arch),
        patch.object(Launch, "__call__", judge),
    ):
        steps, jobs = steps_and_jobs(target.dtype, encoders, {name: {} for name in MODELS})
        inference.results_of(steps, jobs, torch.device("cpu"), target.dtype)
    return faults


def main():
    parser = argparse.ArgumentParser(description="Run the steps of inference as compiled PTX.")
    parser.add_argument("--arch", nargs="+", type=int, choices=SHARED_MEMORY, default=[90])
    types = [kind for kind in TARGETS if kind != "float32"]
    parser.add_argument("--type", nargs="+", choices=types, default=["bfloat16"])
    parser.add_argument("--encoder", nargs="+", choices=ENCODERS, default=ENCODERS[:1])
    parser.add_argument("--compile-only", action="store_true", help="as sm_100 needs")
    args = parser.parse_args()
    torch.use_deterministic_algorithms(True, warn_only=True)  # torch.empty then gives NaN
    failed = False
    for arch, kind in itertools.product(args.arch, args.type):
        run = compile_only if args.compile_only else simulate
        faults = run(arch, TARGETS[kind], args.encoder)
        failed |= bool(faults)
        print(f"sm_{arch} {kind}: {'; '.join(faults) or 'ok'}", flush=True)
    sys.exit(failed)


if __name__ == "__main__":
    main()
