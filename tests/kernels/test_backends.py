"""Which back end runs, what is said when one can't, and what the package imports."""

import os
import subprocess
import sys
from contextlib import nullcontext
from dataclasses import replace
from pathlib import Path

import pytest
import torch

import toan_kernels as tk
from toan_kernels.backends import select
from toan_kernels.backends.torch import chunks

from .accuracy import Target, assert_same_bits, check, differentiate
from .cases import PATHS, Case
from .test_autograd import CustomCalls

CASE = Case("tomm")


def python(*arguments, **environment):
    done = subprocess.run(
        [sys.executable, *arguments],
        cwd=Path(tk.__file__).parents[1],
        env=os.environ | environment,
        capture_output=True,
        text=True,
    )
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


@pytest.fixture
def launches(monkeypatch):
    """The fast back end of each plan that is made."""
    names = []

    def spy(*arguments):
        plan = select.choose_plan(*arguments)
        names.extend({plan.backend} - set(select.PLAIN))
        return plan

    for module in ("eager", "traced"):
        monkeypatch.setattr(f"toan_kernels.ops.common.{module}.choose_plan", spy)
    return names


@pytest.mark.filterwarnings("error:toan_kernels")
@pytest.mark.parametrize("case", PATHS.values(), ids=PATHS)
def test_the_fast_back_end_runs_in_one_call(fast, case, launches):
    backend = "auto" if fast.backend == "cpu" else "triton"  # auto may find torch faster on a GPU
    case(backend, **fast.place(case.tensors()))
    assert launches == [fast.backend]


@pytest.mark.filterwarnings("error:toan_kernels")
@pytest.mark.parametrize("where", [torch.float64, "meta"], ids=str)
def test_auto_takes_torch_quietly_where_no_fast_path_exists(where, launches):
    tensors = {name: x.float().to(where) for name, x in CASE.tensors().items()}
    assert CASE("auto", **tensors).shape == (2, 2, 16, 5, 5)
    assert launches == []


@pytest.mark.parametrize("traced", [False, True], ids=["eager", "traced"])
def test_auto_leaves_a_kernel_that_declares_itself_slower(monkeypatch, launches, traced):
    tensors = Target("cpu").place(CASE.tensors())
    monkeypatch.setattr("toan_kernels.backends.cpu.torch_is_faster", lambda *_: True)
    with CustomCalls() if traced else nullcontext():
        got = differentiate(CASE, "auto", tensors)
        CASE("cpu", **tensors)
    assert_same_bits(got, differentiate(CASE, "torch", tensors))
    assert launches == ["cpu"]


@pytest.mark.parametrize(("where", "reason"), [(torch.float64, "float64"), ("meta", "on meta")])
def test_a_named_back_end_says_why_it_cannot_run(fast, where, reason):
    tensors = {name: x.to(where) for name, x in fast.place(CASE.tensors()).items()}
    with pytest.raises(RuntimeError, match=f"{fast.backend} back end can't run.*{reason}"):
        CASE(fast.backend, **tensors)


def test_unknown_back_end():
    with pytest.raises(ValueError, match=r"backend must be one of.*'reference'.*got 'gpu'"):
        CASE("gpu", **CASE.tensors())


def test_unknown_instruction_set(simd, monkeypatch):
    monkeypatch.setenv("TOAN_CPU_ISA", "mmx")
    with pytest.raises((ValueError, RuntimeError), match="mmx") as error:
        CASE("cpu", **simd.place(CASE.tensors()))
    assert simd.instruction_set in str(error.value)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
@pytest.mark.parametrize("case", PATHS.values(), ids=PATHS)
def test_half_precision(simd, case, dtype):
    check(replace(simd, dtype=dtype), case)


@pytest.mark.parametrize("case", PATHS.values(), ids=PATHS)
def test_torch_sums_many_chunks_gradients_widely(monkeypatch, case):
    monkeypatch.setattr(chunks, "CPU_ELEMENTS", 1)
    check(Target("torch", dtype=torch.bfloat16), replace(case, queries=60))


WITHOUT_THE_EXTENSION = """
import importlib.abc, sys, warnings

class Unbuilt(importlib.abc.MetaPathFinder):
    def find_spec(self, name, path, target=None):
        if name.startswith("toan_kernels."):
            spec = importlib.machinery.PathFinder.find_spec(name, path)
            if spec and isinstance(spec.loader, importlib.machinery.ExtensionFileLoader):
                raise ModuleNotFoundError(name)

sys.meta_path.insert(0, Unbuilt())
import torch, toan_kernels as tk

query, key = torch.randn(1, 4, 2, 2), torch.randn(1, 1, 4, 2, 2)
with warnings.catch_warnings(record=True) as caught:
    warnings.simplefilter("always")
    for _ in range(3):
        assert torch.equal(tk.tomm(query, key), tk.tomm(query, key, backend="torch"))
print(*(f"warning: {warning.message}" for warning in caught), sep="\\n")
try:
    tk.tomm(query, key, backend="cpu")
except RuntimeError as error:
    print("error:", error)
"""


def test_without_the_extension_auto_warns_once_and_cpu_raises():
    warning, error = python("-c", WITHOUT_THE_EXTENSION).splitlines()
    assert warning.startswith("warning:") and "torch" in warning and "not built" in warning
    assert error.startswith("error:") and "not built" in error


def test_import_loads_nothing_beyond_pytorch():
    code = """
import sys, numpy, torch, torch.utils.flop_counter
before = set(sys.modules)
import toan_kernels
print(*{name.split(".")[0] for name in sys.modules.keys() - before})
"""
    loaded = set(python("-c", code).split())
    assert "toan_kernels" in loaded
    assert not loaded & {"toan", "PIL", "safetensors", "scipy", "matplotlib", "tqdm", "triton"}
    assert "sympy" not in loaded, "it comes with Dynamo, which takes seconds to import"


def test_self_check_lists_cpu_and_says_why_triton_is_missing():
    output = python("-m", "toan_kernels", TRITON_INTERPRET="0", CUDA_VISIBLE_DEVICES="")
    assert "reference" in output
    assert any("cpu" in line and "ok" in line.lower() for line in output.splitlines())
    assert any("triton" in line and "CUDA" in line for line in output.splitlines())


@pytest.mark.filterwarnings("ignore:.*forward-mode")
def test_forward_mode_derivatives_are_right_or_refused_and_never_zero():
    query, key = torch.randn(2, 8, 3, 3), torch.randn(2, 1, 8, 3, 3)

    def tangent(backend):
        return torch.func.jvp(lambda x: tk.tomm(x, key, backend=backend), (query,), (query,))[1]

    assert tangent("reference").abs().sum() > 0
    torch.testing.assert_close(tangent("auto"), tangent("reference"))
    with pytest.raises(RuntimeError, match="forward-mode"):
        tangent("cpu")
