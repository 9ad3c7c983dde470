"""Run the Triton back end as compiled PTX, and hold its outputs and gradients to float64.

    python -m tests.ptx.check --arch 80 90 --type bfloat16 tf32 --case tomm fused

It prints a line for each run, and ends with status 1 if one failed.
"""

import argparse
import importlib
import itertools
import pkgutil
import re
import sys
import time
from contextlib import contextmanager, nullcontext
from dataclasses import replace
from functools import partial
from unittest.mock import patch

import torch
import triton

import toan_kernels.backends.triton
from benchmarks.gpu.compiler import SHARED_MEMORY, stand_in
from toan_kernels.backends import select as backends
from toan_kernels.backends.triton import launch

from ..kernels.accuracy import Target, check
from ..kernels.cases import Case
from ..triton_kernels.blocks import check_block
from ..triton_kernels.outliers import Outliers
from .cases import CASES, QUICK
from .simulator import Driver, Hazard

ARCHS = (80, 86, 89, 90)  # sm_100 multiplies with tcgen05, which the simulator lacks
TARGETS = {
    "bfloat16": Target("triton", dtype=torch.bfloat16),
    "float16": Target("triton", dtype=torch.float16),
    "float32": Target("triton"),
    "tf32": Target("triton", tf32=True),
}
PRODUCTS = ("ieee", "tf32x3", "bf16x3", "bf16x6")
SMS = 2  # so that programs both share out the rows and loop over them


@contextmanager
def simulated(driver, target):
    """Make the Triton back end take CPU tensors for tensors on `driver`'s GPU."""
    with (
        driver.active(),
        stand_in(driver.arch, target.tf32, SMS),
        patch.object(backends, "why_not", lambda *arguments: None),
    ):
        yield


def unreached(launched, of_inference=False):
    """The back end's `triton.jit` functions that weren't launched, and that none of those calls.

    Those of the models' inference have cases of their own, in `inference.py`.
    """
    package = toan_kernels.backends.triton
    modules = pkgutil.walk_packages(package.__path__, f"{package.__name__}.")
    functions = {
        value.fn
        for module in modules
        if (".inference." in module.name) == of_inference
        for value in vars(importlib.import_module(module.name)).values()
        if isinstance(value, triton.JITFunction) and value.__module__ == module.name
    }
    reached = [kernel.fn for kernel in launched]
    for caller in reached:
        called = {f for f in functions if f.__name__ in caller.__code__.co_names}
        reached += called - set(reached)
    return sorted(function.__name__ for function in functions - set(reached))


def configured(products):
    """The table's entries, for float32 with these `products` if given."""
    if products is None:
        return nullcontext()
    configs = launch.configs_for(torch.device("cpu"), "float32")
    return launch.using({name: replace(c, products=products) for name, c in configs.items()})


def outcome(driver, target, case, products):
    try:
        with simulated(driver, target), configured(products):
            if isinstance(case, Case):
                check(target, case)
            elif isinstance(case, Outliers):
                case.check(target)
            else:
                check_block(target, case, training=True)
                check_block(target, case, training=False)
    except (AssertionError, Hazard, NotImplementedError) as error:
        return f"{type(error).__name__}: {error}"
    return "ok"


def main():
    parser = argparse.ArgumentParser(description="Run the Triton kernels as compiled PTX.")
    parser.add_argument("--arch", nargs="+", type=int, choices=ARCHS, default=[90])
    parser.add_argument("--type", nargs="+", choices=TARGETS, default=["bfloat16"])
    parser.add_argument("--case", nargs="+", choices=CASES, default=list(QUICK))
    parser.add_argument("--products", choices=PRODUCTS, help="for float32, in place of the table's")
    parser.add_argument("--every-kernel", action="store_true", help="fail if one isn't launched")
    parser.add_argument(
        "--delete",
        nargs="+",
        default=[""],
        metavar="REGEX",
        help="plant faults: for each of these, run with its matches cut from the PTX",
    )
    args = parser.parse_args()
    torch.use_deterministic_algorithms(True, warn_only=True)  # torch.empty then gives NaN
    failed = False
    for arch, deleted in itertools.product(args.arch, args.delete):
        driver = Driver(arch, SHARED_MEMORY[arch], partial(re.sub, deleted, ""))
        for kind, name in itertools.product(args.type, args.case):
            start = time.process_time()
            result = outcome(driver, TARGETS[kind], CASES[name], args.products)
            failed |= result != "ok"
            seconds = time.process_time() - start
            print(f"sm_{arch} {kind} {name} ({seconds:.0f} s): {result}", flush=True)
        if args.every_kernel and (missed := unreached(driver.launched)):
            failed = True
            print(f"sm_{arch}: no case launches {', '.join(missed)}")
    sys.exit(failed)


if __name__ == "__main__":
    main()
