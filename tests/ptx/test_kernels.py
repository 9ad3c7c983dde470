"""The Triton kernels as compiled PTX, on the simulator. No GPU is needed."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

from toan_kernels.backends.triton.tune import FLOAT32_PRODUCTS

from .cases import QUICK, SLOW

TYPES = ("bfloat16", "float16", "float32", "tf32")


def run(*arguments, module="tests.ptx.check"):
    # In a process of its own, because this one's kernels are the interpreter's.
    done = subprocess.run(
        [sys.executable, "-m", module, *arguments],
        cwd=Path(__file__).resolve().parents[2],
        env=os.environ | {"TRITON_INTERPRET": "0", "CUDA_VISIBLE_DEVICES": ""},
        capture_output=True,
        text=True,
    )
    assert "Traceback" not in done.stderr, done.stderr
    return done.returncode, done.stdout.splitlines()


def assert_right(arch, kinds, cases, *options):
    status, lines = run("--arch", arch, "--type", *kinds, "--case", *cases, *options)
    results = [line.rpartition(": ")[2] for line in lines]
    assert results == ["ok"] * len(kinds) * len(cases), "\n".join(lines)
    assert status == 0


def test_every_kernel_is_right():
    assert_right("90", ["bfloat16", "float32", "tf32"], QUICK, "--every-kernel")


def test_the_kernels_are_right_without_wgmma():
    assert_right("80", ["bfloat16", "float32", "tf32"], QUICK)


@pytest.mark.slow
@pytest.mark.parametrize("products", FLOAT32_PRODUCTS)
def test_every_way_to_multiply_that_tuning_may_choose_is_right(products):
    assert_right("90", ["float32"], QUICK, "--products", products)


@pytest.mark.slow
@pytest.mark.parametrize("kind", TYPES)
@pytest.mark.parametrize("arch", ["80", "86", "90"])
def test_other_sizes_types_and_gpus(arch, kind):
    assert_right(arch, [kind], QUICK | SLOW)


def test_planted_faults_are_caught():
    faults = {
        r"bar\.sync\s+0;": "by two warps with no barrier between",
        r"cp\.async\.wait_group\s+\d+;": "an asynchronous copy is still writing",
        r"wgmma\.wait_group\S*\s+\d+;": "a wgmma is still reading",
        r"@%p\d+ (?=ld\.global)": "out of bounds in global memory",  # a load's mask
        r"ex2\.approx.*;": "AssertionError: out: error",
    }
    status, lines = run("--case", "tomm", "--delete", *faults)
    assert status == 1
    for line, expected in zip(lines, faults.values(), strict=True):
        assert expected in line


def test_a_kernel_that_no_case_launches_is_named():
    status, lines = run("--case", "tomm", "--every-kernel")
    missed = lines[-1].partition("no case launches ")[2].split(", ")
    assert status == 1
    assert "gpbp_fwd_kernel" in missed and "tomm_fwd_kernel" not in missed
