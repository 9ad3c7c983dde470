import pytest
import torch

from ..kernels.accuracy import Target
from ..kernels.conftest import SIMD, new_plans, poisoned_memory  # noqa: F401


@pytest.fixture(params=SIMD, ids=str)
def target(request, monkeypatch) -> Target:
    """Each instruction set, in the type that it multiplies in."""
    monkeypatch.setenv("TOAN_CPU_ISA", request.param.instruction_set or "")
    return request.param


@pytest.fixture
def set_threads():
    before = torch.get_num_threads()
    yield torch.set_num_threads
    torch.set_num_threads(before)


@pytest.fixture(params=[target for target in SIMD if target.full_precision], ids=str)
def float32_set(request, monkeypatch):
    """Each instruction set that has float32 kernels of its own."""
    monkeypatch.setenv("TOAN_CPU_ISA", request.param.instruction_set or "")
