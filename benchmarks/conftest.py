"""Options of `pytest benchmarks/ --benchmark-only`, and what it prints."""

from pathlib import Path

import pytest
import torch

from benchmarks.speed import chart, tables
from benchmarks.speed.suite import Suite
from benchmarks.speed.timing import Setup, use_huge_pages

SUITE = pytest.StashKey[Suite]()
CHART = Path(".benchmarks", "table-ix.png")


def pytest_addoption(parser: pytest.Parser) -> None:
    add = parser.getgroup("toan benchmarks").addoption
    add("--record", type=Path, metavar="FILE", help="write results as JSON, after every row")
    add("--resume", action="store_true", help="keep the rows that --record's file already has")
    add("--full", action="store_true", help="every row, memory, and the search for best PyTorch")
    add("--exhaustive", action="store_true", help="try every variant of best PyTorch: takes hours")
    add("--no-compile", action="store_true", help="leave torch.compile out of best PyTorch")
    add("--tiny", action="store_true", help="rehearse at tiny sizes")
    add("--interpreter", action="store_true", help="as --tiny, on Triton; set TRITON_INTERPRET=1")


class RowPrinter:
    """Prints each finished row's line in place of pytest's dot."""

    def pytest_sessionstart(self, session: pytest.Session) -> None:
        self.terminal = session.config.pluginmanager.get_plugin("terminalreporter")
        self.terminal.showfspath = False  # or the file's name would come before every line

    @pytest.hookimpl(tryfirst=True)
    def pytest_report_teststatus(self, report: pytest.TestReport) -> tuple[str, str, str] | None:
        if report.when == "call" and report.passed and "line" in dict(report.user_properties):
            return "passed", "", ""
        return None

    def pytest_runtest_logreport(self, report: pytest.TestReport) -> None:
        line = dict(report.user_properties).get("line")
        if report.when == "call" and line:
            self.terminal.write_line(line)
            self.terminal.flush()


def pytest_configure(config: pytest.Config) -> None:
    config.addinivalue_line("markers", "full: a benchmark that runs with --full")
    config.pluginmanager.register(RowPrinter())
    use_huge_pages()
    # pytest-benchmark's own table repeats the fused times, so it is left for comparing commits.
    option = config.option
    if not (option.benchmark_compare or option.benchmark_histogram or option.benchmark_cprofile):
        option.benchmark_quiet = True


def pytest_collection_modifyitems(config: pytest.Config, items: list[pytest.Item]) -> None:
    if not config.option.full:
        config.hook.pytest_deselected(items=[i for i in items if i.get_closest_marker("full")])
        items[:] = [item for item in items if not item.get_closest_marker("full")]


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
    suite = Suite(setup_of(pytestconfig), pytestconfig.option.record)
    if pytestconfig.option.resume:
        try:
            suite.resume()
        except ValueError as error:
            pytest.exit(f"can't resume: {error}")
    return pytestconfig.stash.setdefault(SUITE, suite)


@pytest.hookimpl(wrapper=True, tryfirst=True)
def pytest_terminal_summary(terminalreporter: pytest.TerminalReporter, config: pytest.Config):
    """After the warnings and everything else, so that the run ends with the chart."""
    yield
    if suite := config.stash.get(SUITE, None):
        terminalreporter.section("fused against plain and best PyTorch")
        terminalreporter.write_line(tables.markdown(suite.results))
        if chart.bars(suite.results):
            path = config.invocation_params.dir / CHART
            chart.draw(suite.results, path)
            terminalreporter.section(chart.TITLE)
            terminalreporter.write_line(chart.text(suite.results))
            terminalreporter.write_line(f"\nAs a picture: {path}")
