"""Runs a test on every back end that this machine has. Select with `-k cpu` or `-k triton`.

`target` is every back end, instruction set and type. `fast` is one float32 target for each fast
back end, for tests of the code above the kernels, and `each` adds the torch back end to those.
`simd` and `gpu` are the C++ and CUDA parts of `target`.
"""

import importlib.util
import sys

import numpy as np
import pytest
import torch

from toan_kernels.backends.plan import forget_plans
from toan_kernels.backends.torch import chunks, nearest

from ..triton_kernels.interpreter import speed_up
from ..triton_kernels.launches import expect_alike_launches
from .accuracy import Target


def _simd_targets():
    try:
        cpu = importlib.import_module("toan_kernels.backends.cpu")
    except ImportError:
        return [Target("cpu")]  # these tests then fail with the reason; the Triton ones still run
    bfloat16 = cpu.instruction_sets(torch.bfloat16)  # their float32 kernels are avx512's
    targets = [
        Target("cpu", instruction_set=n) for n in cpu.instruction_sets() if n not in bfloat16
    ]
    return targets + [Target("cpu", dtype=torch.bfloat16, instruction_set=n) for n in bfloat16]


def _triton_targets():
    if importlib.util.find_spec("triton") is None:
        return []
    if not torch.cuda.is_available():
        speed_up()
        # The interpreter's bfloat16 is wrong, and its TF32 is float32.
        return [Target("triton", "cpu", dtype) for dtype in (torch.float32, torch.float16)]
    dtypes = (torch.float32, torch.float16, torch.bfloat16)
    return [Target("triton", "cuda", d) for d in dtypes] + [Target("triton", "cuda", tf32=True)]


SIMD, TRITON = _simd_targets(), _triton_targets()
DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
TORCH = [Target("torch", DEVICE, large=large) for large in (False, True)]
NO_GPU = pytest.param(Target("triton", "cuda"), marks=pytest.mark.skip(reason="needs a GPU"))


def _fixture(targets):
    @pytest.fixture(params=targets, ids=str)
    def fixture(request, monkeypatch):
        target = request.param
        if target.instruction_set:
            monkeypatch.setenv("TOAN_CPU_ISA", target.instruction_set)
        if target.large:
            monkeypatch.setattr(sys.modules["toan_kernels.backends.torch.tomm"], "FEW_KEYS", 0)
            monkeypatch.setattr(chunks, "CPU_ELEMENTS", 1)
            monkeypatch.setattr(chunks, "GPU_ELEMENTS", 1)
            monkeypatch.setattr(nearest, "CPU_ELEMENTS", 2**11)
            monkeypatch.setattr(nearest, "GPU_ELEMENTS", 2**11)
            monkeypatch.setattr(nearest, "SMALLEST_GROUP", 2)
        matmul, cudnn = torch.backends.cuda.matmul, torch.backends.cudnn
        before = matmul.allow_tf32, cudnn.allow_tf32
        matmul.allow_tf32 = cudnn.allow_tf32 = target.tf32
        yield target
        matmul.allow_tf32, cudnn.allow_tf32 = before

    return fixture


target = _fixture(SIMD + TRITON + TORCH)
fast = _fixture(SIMD[:1] + TRITON[:1])
each = _fixture(SIMD[:1] + TRITON[:1] + TORCH)
simd = _fixture([target for target in SIMD if target.full_precision])
gpu = _fixture(TRITON if torch.cuda.is_available() else [NO_GPU])


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    """Large cases take seconds in the interpreter, so there their float16 is in the slow tier."""
    for item in items:
        parameters = item.callspec.params if hasattr(item, "callspec") else {}
        target, case = parameters.get("target"), parameters.get("case")
        if not (isinstance(target, Target) and target.interpreted and case):
            continue
        large = max(case.size + (case.key_size or ())) > 19 or case.channels > 64
        if large and not target.full_precision:
            item.add_marker(pytest.mark.slow)


@pytest.fixture(autouse=True)
def poisoned_memory():
    """torch.empty returns NaN, so an element that no kernel wrote shows in the results."""
    before = torch.are_deterministic_algorithms_enabled()
    torch.use_deterministic_algorithms(True, warn_only=True)
    torch.manual_seed(0)
    with np.errstate(all="ignore"):  # in the interpreter, padding overflows as it does on a GPU
        yield
    torch.use_deterministic_algorithms(before)


def forget():
    """All that was settled for earlier calls, which a test's patches may have had a part in."""
    forget_plans()
    if runtime := sys.modules.get("toan_kernels.backends.cpu.runtime"):
        runtime.instruction_set.cache_clear()


@pytest.fixture(autouse=True)
def new_plans(monkeypatch):
    """Also holds each Triton launch to its promise, that one binary serves all of its calls."""
    if TRITON:
        expect_alike_launches(monkeypatch)
    forget()
    yield
    forget()
