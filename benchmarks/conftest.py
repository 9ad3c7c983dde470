"""Options of `pytest benchmarks/ --benchmark-only`, and the tables that it ends with."""

import os
from pathlib import Path

import pytest
import torch

from benchmarks.speed import tables
from benchmarks.speed.suite import Suite
from benchmarks.speed.timing import Setup

SUITE = pytest.StashKey[Suite]()


def pytest_addoption(parser: pytest.Parser) -> None:
    add = parser.getgroup("toan benchmarks").addoption
    add("--record", type=Path, metavar="FILE", help="write results as JSON, after every row")
    add("--resume", action="store_true", help="keep the rows that --record's file already has")
    add("--full", action="store_true", help="add the sweep, training, memory, scaling and drop-in")
    add("--exhaustive", action="store_true", help="try every variant for best PyTorch: takes hours")
    add("--no-compile", action="store_true", help="leave torch.compile out of best PyTorch")
    add("--tiny", action="store_true", help="rehearse at tiny sizes")
    add("--interpreter", action="store_true", help="as --tiny, on Triton; set TRITON_INTERPRET=1")


def pytest_configure(config: pytest.Config) -> None:
    config.addinivalue_line("markers", "full: a benchmark that runs with --full")
    # Our kernels ask for huge pages. PyTorch does only when told to, and without them the page
    # faults of its large tensors take half of its time. It reads this at its first allocation.
    os.environ.setdefault("THP_MEM_ALLOC_ENABLE", "1")


def pytest_runtest_setup(item: pytest.Item) -> None:
    if item.get_closest_marker("full") and not item.config.option.full:
        pytest.skip("needs --full")


def setup_of(config: pytest.Config) -> Setup:
    option = config.option
    options = dict(
        exhaustive=option.exhaustive, compile=not option.no_compile, quick=not option.full
    )
    if option.interpreter:
        return Setup("cpu", torch.float32, "triton", tiny=True, **options)
    return Setup.best_device(tiny=option.tiny, **options)


@pytest.fixture(scope="session")
def suite(pytestconfig: pytest.Config) -> Suite:
    option = pytestconfig.option
    suite = Suite(setup_of(pytestconfig), option.record)
    if option.resume and not (option.record and option.record.is_file()):
        pytest.exit("--resume needs --record with a file that an earlier run wrote")
    if option.resume:
        try:
            suite.resume()
        except ValueError as error:
            pytest.exit(f"can't resume: {error}")
    return pytestconfig.stash.setdefault(SUITE, suite)


@pytest.hookimpl(trylast=True)
def pytest_terminal_summary(
    terminalreporter: pytest.TerminalReporter, config: pytest.Config
) -> None:
    if suite := config.stash.get(SUITE, None):
        terminalreporter.section("fused against plain and best PyTorch")
        terminalreporter.write_line(tables.markdown(suite.results))
