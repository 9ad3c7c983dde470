"""GPBP's conv in bfloat16 on AMX, and which convs `auto` leaves to PyTorch there."""

import pytest
import torch

from toan_kernels.backends import cpu
from toan_kernels.nn import ConvBlock

from ..kernels.accuracy import Target, assert_same_bits, check, differentiate
from ..kernels.cases import Case

AMX = Target("cpu", dtype=torch.bfloat16, instruction_set="amx")
pytestmark = pytest.mark.skipif("amx" not in cpu.instruction_sets(), reason="needs AMX")


@pytest.fixture(autouse=True)
def on_tiles(monkeypatch):
    monkeypatch.setenv("TOAN_CPU_ISA", "amx")


@pytest.mark.parametrize("size", [(3, 3), (4, 17), (9, 6), (19, 19), (33, 32)], ids=str)
def test_odd_and_even_widths_and_ragged_blocks(set_threads, size):
    set_threads(2)
    case = Case("gpbp", queries=3, ways=3, size=size, bilinear_dim=80, conv=40)
    first = check(AMX, case)
    assert_same_bits(differentiate(case, "cpu", AMX.place(case.tensors())), first)


def test_tomm_gpbp_takes_its_queries_in_chunks(monkeypatch, set_threads):
    set_threads(2)
    monkeypatch.setattr(cpu.tomm_gpbp, "CHUNK", 1)
    check(AMX, Case("tomm_gpbp", lead=(2,), queries=5, conv=16))


@pytest.mark.parametrize(("padding", "backend"), [(0, "cpu"), (1, "torch")])
def test_auto_keeps_only_the_direct_conv(padding, backend):
    case = Case("gpbp", conv=16, padding=padding)
    tensors = AMX.place(case.tensors())
    assert_same_bits(*(differentiate(case, name, tensors) for name in ("auto", backend)))


def test_auto_leaves_a_blocks_conv_to_pytorch(monkeypatch):
    launched, run = [], cpu.winograd.run
    monkeypatch.setattr(cpu.winograd, "run", lambda *args: (launched.append(args[0]), run(*args)))
    block, maps = ConvBlock(16, 16, padding=1, pool=True), torch.randn(2, 16, 6, 6)
    with torch.autocast("cpu"):
        block(maps)
    assert launched == []
    block(maps)
    assert "conv_forward" in launched
