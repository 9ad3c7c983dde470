"""What the races do on a GPU, with the CPU in its place. A call's time is planted."""

import json
from dataclasses import dataclass, replace
from functools import partial
from types import SimpleNamespace

import pytest
import torch

from benchmarks.speed import paper, rows, search, tables, timing, winners
from benchmarks.speed.baselines.variant import Variant
from benchmarks.speed.episodes import FLOAT32_INFERENCE, Inference
from benchmarks.speed.judge import Judge
from benchmarks.speed.search import choices
from benchmarks.speed.suite import Suite
from benchmarks.speed.timing import Setup
from benchmarks.speed.work import Work

H100 = "NVIDIA H100 80GB HBM3"
RESULT = torch.arange(6.0)


@dataclass(frozen=True)
class Gpu(Setup):
    cuda = True

    def autocast(self):
        return torch.autocast("cpu", self.dtype, self.dtype != torch.float32)


@pytest.fixture
def clock(monkeypatch):
    """It moves only when a contender moves it. In a graph the host's work takes no time."""
    clock = SimpleNamespace(now=0.0, in_graph=False)

    def perf_counter():
        clock.now += 1e-12
        return clock.now

    def replay(step):
        clock.in_graph = True
        step()
        clock.in_graph = False

    for module in (timing, search):
        monkeypatch.setattr(module, "time", SimpleNamespace(perf_counter=perf_counter))
    monkeypatch.setattr(timing.graphs, "capture", lambda step, *_, **__: partial(replay, step))
    monkeypatch.setattr(torch.cuda, "synchronize", lambda: None)
    monkeypatch.setattr(torch.cuda, "get_device_name", lambda device: H100)
    monkeypatch.setattr(torch.cuda, "is_bf16_supported", lambda **options: True)
    monkeypatch.setattr(torch.backends.cudnn, "version", lambda: 90000)
    return clock


class Planted(Work):
    """Each contender's milliseconds as a graph and as an eager call. Chunks of 9 can't run."""

    def __init__(self, clock, **times):
        self.clock = clock
        self.times = dict(plain=(50, 50), torch=(30, 40), fused=(1, 8), one=(2, 20), two=(5, 4))
        self.times |= times

    def __str__(self):
        return "planted"

    def run(self, name):
        self.clock.now += self.times[name][not self.clock.in_graph] / 1e3
        return [RESULT]

    def plain(self, setup):
        return partial(self.run, "plain")

    def fused(self, setup):
        return partial(self.run, "torch" if setup.backend == "torch" else "fused")

    def best(self, setup, variant):
        if variant.chunk == 9:
            raise RuntimeError("no kernel for this GPU")
        return partial(self.run, {1: "one", 2: "two"}[variant.chunk])

    def stages(self, setup):
        return [choices("chunk", 1, 2)]


def test_an_eager_call_races_the_variant_that_is_fastest_eagerly(clock):
    suite, work = Suite(Gpu(quick=True)), Planted(clock)
    row = suite.race(work)
    assert (row["variant"], row["eager_variant"]) == ("chunk 1", "chunk 2")
    graph, eager = tables.line(work, row).splitlines()
    assert "fused  1.00, best  2.00, plain  50.0 ms: 2.00×" in graph
    assert "fused  8.00, best  4.00 ms: 0.50×" in eager
    assert tables.markdown(suite.results).endswith("faster\n\n- planted, eager: 0.50× (0.50–0.50)")


def test_plain_pytorch_is_the_eager_baseline_where_it_is_fastest(clock):
    work = Planted(clock, plain=(3, 3))
    assert "best  3.00 ms" in tables.line(work, Suite(Gpu(quick=True)).race(work)).splitlines()[1]


def test_a_recorded_winner_that_cannot_run_here_starts_the_search(clock):
    with pytest.warns(UserWarning, match="can't run here"):
        row = Suite(Gpu(quick=True)).race(Planted(clock), [Variant(chunk=9)])
    assert row["variant"] == "chunk 1"


@pytest.mark.filterwarnings("ignore:.*can't run here")
def test_table_ix_has_graphs_eager_calls_and_a_row_in_float32(clock, monkeypatch):
    for module in (timing, search):
        monkeypatch.setattr(module, "seconds", lambda setup, run: 1e-3)
    setup = Gpu(dtype=torch.bfloat16, tiny=True, compile=False, quick=True)
    table_ix = rows.select(setup, ["table-ix"])
    assert table_ix == [*(row.work for row in paper.TABLE_IX), FLOAT32_INFERENCE]
    assert rows.select(setup, ["short"])[: len(table_ix)] == table_ix
    assert FLOAT32_INFERENCE not in rows.works(Setup())

    suite = Suite(setup)
    assert suite.setup_for(FLOAT32_INFERENCE).dtype == torch.float32
    for work in (Inference("protonet"), Inference("toan", 1024), FLOAT32_INFERENCE):
        suite.race(work, [])
    suite.take_turns(paper.TITLE_IX)
    lines = tables.markdown(json.loads(json.dumps(suite.results))).splitlines()
    at = lines.index(
        "| Model | Plain, eager | Best, graph | Fused, graph | vs best, graph "
        "| Best, eager | Fused, eager | vs best, eager |"
    )
    cells = [line.strip("| ").split(" | ") for line in lines[at + 2 : at + 5]]
    assert [row[0] for row in cells] == ["ProtoNet", "TOAN-1024", "TOAN-1024, float32"]
    assert all(len(row) == 8 and all(row) for row in cells)
    assert any(line.startswith("| Work |") and "vs best, eager" in line for line in lines)


def test_float32_is_judged_by_tf32s_own_error_against_results_without_it():
    noise = torch.tensor([1.0, -1, 1, -1, 1, -1]) * RESULT.std(correction=0)

    def plain(setup):
        return lambda: [RESULT + 2e-3 * noise * torch.backends.cudnn.allow_tf32]

    judge = Judge(Gpu(), plain)
    judge.check("as good as plain", [RESULT - 4e-3 * noise])
    with pytest.raises(AssertionError, match="its output"):
        judge.check("planted", [RESULT - 1e-2 * noise])


def test_the_short_run_on_an_h100_starts_from_its_record(clock):
    setup = Gpu(dtype=torch.bfloat16)
    recorded = json.loads((winners.FILE.parent / "h100-0.2.0.json").read_bytes())["races"]
    searched = [w for w in rows.select(setup, ["short"]) if not winners.recorded(setup, w)]
    assert searched == [FLOAT32_INFERENCE]
    for row in paper.TABLE_IX:
        assert str(winners.recorded(setup, row.work)[0]) == recorded[str(row.work)]["variant"]
    assert winners.recorded(replace(setup, compile=False), Inference("protonet")) is None
