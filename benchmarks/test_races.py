"""One benchmark for each row of the tables.

pytest-benchmark times one function at a time, so it gets the fused contender alone, for comparing
commits. The ratios come from the interleaved race, and are in each benchmark's `extra_info`.
"""

import re

import pytest
import torch

from benchmarks.conftest import setup_of
from benchmarks.speed.episodes import SCALING
from benchmarks.speed.rows import SHORT, works
from benchmarks.speed.timing import SLOW_SECONDS, graphed


def pytest_generate_tests(metafunc):
    if "work" in metafunc.fixturenames:
        rows = [
            pytest.param(work, marks=[] if work in SHORT else [pytest.mark.full])
            for work in works(setup_of(metafunc.config))
        ]
        metafunc.parametrize(
            "work", rows, ids=lambda w: re.sub(r"\W+", "-", str(w).replace("×", "x"))
        )


def time_fused(benchmark, setup, work, seconds):
    run = graphed(setup, work.fused(setup))

    def call():
        run()
        if setup.cuda:
            torch.cuda.synchronize()

    benchmark.group = type(work).__name__
    benchmark.pedantic(call, rounds=1 if setup.tiny or seconds > SLOW_SECONDS else 3)


def test_race(benchmark, suite, work):
    if str(work) in suite.results["races"]:
        pytest.skip("already recorded")
    benchmark.extra_info.update(suite.race(work))
    time_fused(benchmark, suite.setup_for(work), work, benchmark.extra_info["fused"])


@pytest.mark.full
def test_scaling(benchmark, suite):
    if suite.results["scaling"]:
        pytest.skip("already recorded")
    benchmark.extra_info.update(suite.scaling())
    time_fused(benchmark, suite.setup, SCALING[0], benchmark.extra_info[str(SCALING[0])]["fused"])
