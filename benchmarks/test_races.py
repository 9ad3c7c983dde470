"""One benchmark for each row of the tables.

pytest-benchmark times one function at a time, so it gets the fused contender alone, for comparing
commits. The ratios come from the interleaved race, and are in each benchmark's `extra_info`.
"""

import math
import re

import pytest

from benchmarks.conftest import setup_of
from benchmarks.speed import tables, winners
from benchmarks.speed.episodes import SCALING
from benchmarks.speed.examples import EXAMPLES, execute
from benchmarks.speed.paper import TABLES
from benchmarks.speed.rows import groups, works
from benchmarks.speed.timing import graphed, wait_for

QUICK_SECONDS = 0.1  # a call that is longer than this gets one round from pytest-benchmark


def pytest_generate_tests(metafunc):
    if "work" in metafunc.fixturenames:
        setup = setup_of(metafunc.config)
        short = groups(setup)["short"]
        rows = [
            pytest.param(work, marks=[] if work in short else [pytest.mark.full])
            for work in works(setup)
        ]
        metafunc.parametrize(
            "work", rows, ids=lambda w: re.sub(r"\W+", "-", str(w).replace("×", "x"))
        )


def time_alone(benchmark, setup, run, seconds):
    def call():
        run()
        wait_for(setup)

    benchmark.pedantic(call, rounds=1 if setup.tiny or seconds > QUICK_SECONDS else 3)


def test_race(benchmark, request, suite, work):
    if str(work) in suite.results["races"]:
        pytest.skip("already recorded")
    setup = suite.setup_for(work)
    search = request.config.option.full or setup.exhaustive
    row = suite.race(work, None if search else winners.recorded(setup, work))
    request.node.user_properties.append(("line", tables.line(work, row)))
    benchmark.group = type(work).__name__
    benchmark.extra_info.update(row)
    time_alone(benchmark, setup, graphed(setup, work.fused(setup)), row["fused"])


def test_tables_in_turn(benchmark, suite):
    """The fused models of each of the paper's tables once more, so that its rows compare."""
    runs = [run for title in TABLES for run in suite.take_turns(title).values()]
    if not runs:
        pytest.skip("no table has several rows that await this")
    benchmark.group = "Tables"
    benchmark.extra_info.update(suite.results["in_turn"])
    time_alone(benchmark, suite.setup, lambda: [run() for run in runs], math.inf)


@pytest.mark.full
def test_scaling(benchmark, suite):
    if suite.results["scaling"]:
        pytest.skip("already recorded")
    setup, rows = suite.setup, suite.scaling()
    benchmark.group = "Scaling"
    benchmark.extra_info.update(rows)
    run = graphed(setup, SCALING[0].fused(setup))
    time_alone(benchmark, setup, run, rows[str(SCALING[0])]["fused"])


@pytest.mark.full
@pytest.mark.parametrize("title", EXAMPLES)
def test_drop_in(benchmark, pytestconfig, suite, title):
    """An example of docs/drop-in.md against the code that it replaces."""
    if pytestconfig.option.interpreter:
        pytest.skip("the page's sizes are too large for Triton's interpreter")
    if title in suite.results["drop_in"]:
        pytest.skip("already recorded")
    names = execute(title, suite.setup.device, suite.setup.backend)
    row = suite.drop_in(title, names["before"], names["after"])
    benchmark.group = "Drop-in"
    benchmark.extra_info.update(row)
    time_alone(benchmark, suite.setup, names["after"], row["after"])
