"""What NVRTC makes of the kernel. A serialised product or a few more spills cost it 20 to 50%."""

import re

import pytest
import torch

from benchmarks.speed.paper import TABLE_IX, TABLE_X
from toan_kernels.backends.cuda import compiler
from toan_kernels.backends.cuda.limits import MOST_KEYS, MOST_M, SIDES
from toan_kernels.backends.cuda.variant import Variant, can_pool

from .stand_in import compiled

WIDTHS = sorted({row.work.bilinear_dim for row in TABLE_IX + TABLE_X} - {None})
SERIALISED = r"C75\d\d|serializ"  # ptxas's notes on wgmma
# A use of the kernel on the tables' 19×19 maps, and the bytes that it may spill with NVRTC 13.0.
# The kernel that an H100 timed spilled 44, 288, 0, 0 and 4.
USES = {
    "one shot": (dict(dtype=torch.bfloat16, pool=True, keys=361), 12),
    "five shots": (dict(dtype=torch.bfloat16, pool=True, keys=361, one_shot=False), 224),
    "float32": (dict(dtype=torch.float32, pool=True), 0),
    "training": (dict(dtype=torch.bfloat16, pool=False), 0),
    "training in float32": (dict(dtype=torch.float32, pool=False), 4),
}


def cases():
    for use in USES:
        for m in WIDTHS:
            marks = [pytest.mark.slow] if "training" in use and m != WIDTHS[-1] else []
            yield pytest.param(use, m, marks=marks)


def spilled(log):
    return max(map(int, re.findall(r"(\d+) bytes spill stores", log)))


@pytest.mark.parametrize("use, m", list(cases()))
def test_no_product_is_serialised_and_nothing_new_spills(use, m):
    options, allowed = USES[use]
    log = compiled(Variant(side=19, m=m, **options)).log
    assert not re.search(SERIALISED, log), log
    if compiler.nvrtc_version() != (13, 0):  # another ptxas spills a few registers more or fewer
        allowed += 64
    assert spilled(log) <= allowed, log


def test_a_serialised_product_and_a_spill_would_be_seen(monkeypatch):
    main = compiler.sources()[compiler.MAIN]
    edited = main.replace("      if (tap == 0) {", "      sums[0][0] += 1;\n      if (tap == 0) {")
    edited = edited.replace("__launch_bounds__(384, 1)", "__launch_bounds__(384, 2)")
    monkeypatch.setitem(compiler.sources(), compiler.MAIN, edited)
    log = compiler.compile_variant(Variant(torch.bfloat16, 10, 64, pool=True)).log
    assert re.search(SERIALISED, log) and spilled(log) > 0


@pytest.mark.slow
@pytest.mark.parametrize("side", SIDES)
def test_every_size_within_the_limits_compiles(side):
    for variant in [
        Variant(torch.float16, side, MOST_M, can_pool(side), MOST_KEYS, False, episodes=True),
        Variant(torch.bfloat16, side, 384, False, keys=1),
        Variant(torch.float32, side, 64, False),
    ]:
        assert not re.search(SERIALISED, compiler.compile_variant(variant).log), variant
