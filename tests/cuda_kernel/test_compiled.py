"""The kernel as NVRTC's PTX, in the simulator, through the back end's own host code."""

import itertools
import os
import subprocess
import sys
from dataclasses import replace
from pathlib import Path
from unittest.mock import patch

import pytest
import torch

from toan_kernels.backends import cuda, reference
from toan_kernels.backends.cuda import compiler
from toan_kernels.inputs import AlignedRelation, Attention, Bilinear, map_tensors

from ..kernels.accuracy import Target, check, relative_error
from ..kernels.test_cuda import CASES, GPBP
from ..ptx.simulator import Hazard
from . import stand_in
from .stand_in import standing_in

BFLOAT16, FLOAT16 = (Target("cuda", "cpu", dtype) for dtype in (torch.bfloat16, torch.float16))
TF32 = Target("cuda", "cpu", tf32=True)
CONV_FIRST, CONV_LAST = (0, 1, 2), (2, 1, 0)
slow = pytest.mark.slow


@pytest.mark.parametrize(
    "target, case",
    [
        (BFLOAT16, replace(CASES["paper"], bilinear_dim=128, ways=2)),
        (FLOAT16, replace(CASES["episodes-with-labels"], lead=(2,), queries=1)),
        (TF32, replace(GPBP, size=(19, 19), queries=1, ways=1)),
        *(pytest.param(BFLOAT16, case, marks=slow) for case in CASES.values()),
        *(
            pytest.param(TF32, replace(GPBP, size=(side, side), queries=1), marks=slow)
            for side in cuda.limits.SIDES
        ),
    ],
    ids=lambda value: str(value) if isinstance(value, Target) else f"{value.op}-{value.size[0]}",
)
def test_the_compiled_kernel_is_right(target, case):
    with standing_in(CONV_FIRST, sms=1):  # one program walks over all the pairs
        check(target, case, wanted=())


def record(offsets, supports=3):
    """Two episodes in float16, whose variant the test above has compiled."""
    generator = torch.Generator().manual_seed(0)

    def draw(*shape, scale=1.0, dtype=torch.float16):
        return (scale * torch.randn(shape, generator=generator)).to(dtype)

    rows = draw(2, 1, 100, 64), draw(2, supports, 100, 64), draw(2, supports, 100, 64)
    offsets = torch.tensor(offsets, dtype=torch.int32)
    attention = Attention(*rows, offsets, None, None, 0, False, 1 / 8, 0.0)
    biases = [draw(64, scale=0.1, dtype=torch.float32) for _ in range(3)]
    u, v, conv = draw(64, 16, scale=0.25), draw(64, 16, scale=0.25), draw(64, 64, 3, 3, scale=0.04)
    bilinear = Bilinear(draw(2, 1, 10, 10, 64), u, v, *biases[:2], conv, biases[2], 0)
    return AlignedRelation(attention, bilinear, pool=True)


def run(x, order=CONV_LAST):
    with standing_in(order, sms=1):
        return cuda.plan(x, differentiated=False).forward(x)[0]


def in_float64(x):
    return map_tensors(x, lambda t: t.double() if t.is_floating_point() else t)


@pytest.mark.parametrize("offsets", [[1, 1, 2], [2**31 - 1, -(2**31), 2], [-5, 1000, 1]], ids=str)
def test_no_offsets_hang_it_or_send_it_out_of_bounds(offsets):
    x = record(offsets)
    assert relative_error(run(x), run(x, order=None)) < 2e-3


@slow
@pytest.mark.parametrize("order", list(itertools.permutations(range(3))), ids=str)
def test_the_warpgroups_may_run_in_any_order(order):
    x = record([0, 1, 3])
    assert relative_error(run(x, order), reference.tomm_gpbp(in_float64(x))) < 2e-3


def test_logits_of_any_size_give_the_right_result():
    """Rounding the top logit must not take its weight past float16's range, at either end."""
    x = record([0, 1, 3])
    query, key = x.attention.query, x.attention.key
    query *= 2.0 ** torch.linspace(0, 13, 100)[:, None].half()
    key *= 2.0**13
    x = x._replace(attention=x.attention._replace(scale=5.0))
    tops = 5 * (query.double() @ key.double().mT).amax(-1)
    assert tops.min() < 2**22 and tops.max() > 2**32
    assert relative_error(run(x), reference.tomm_gpbp(in_float64(x))) < 2e-3


@slow
@pytest.mark.parametrize(
    "fault, planted, hazard",
    [
        ("min(max(given, offset), x.episode_supports)", "given", "hangs"),
        ("inputs.await_full();\n      const", "const", "still writing"),
        ("relations.await_empty();", "", "hangs|still reading|too many"),
    ],
)
def test_the_simulator_sees_planted_faults(fault, planted, hazard):
    edited = {name: text.replace(fault, planted) for name, text in compiler.sources().items()}
    with (
        patch.dict(compiler.sources(), edited),
        patch.object(stand_in, "compiled", compiler.compile_variant),
        pytest.raises(Hazard, match=hazard),
    ):
        run(record([0, 3, 1]))


@slow
def test_the_triton_kernel_that_measures_float32_is_right_when_compiled():
    command, root = [sys.executable, "-m", "tests.cuda_kernel.measured"], Path(__file__).parents[2]
    options = dict(cwd=root, env=os.environ | {"TRITON_INTERPRET": "0"}, text=True)
    done = subprocess.run(command, capture_output=True, **options)
    assert done.returncode == 0, done.stderr
