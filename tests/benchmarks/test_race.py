"""The search, the turns and the records of a race. Times here are planted, or not looked at."""

import json
import math
from dataclasses import dataclass, replace
from pathlib import Path

import pytest
import torch

from benchmarks.speed import cells, chart, memory, paper, search, tables, timing, watch
from benchmarks.speed.episodes import Inference
from benchmarks.speed.ops import OPS, Op, sweep
from benchmarks.speed.race import race
from benchmarks.speed.search import Ladder, Search, choices, chunks_of
from benchmarks.speed.suite import Suite, merged
from benchmarks.speed.timing import Effort, Setup, interleave
from toan_kernels.backends import cpu
from toan_kernels.backends.plan import forget_plans

SETUP = Setup(tiny=True, compile=False, quick=True)
ROOT = Path(__file__).resolve().parents[2]


@dataclass(frozen=True)
class Miswired(Inference):
    def best(self, setup, variant):
        run = super().best(setup, variant)
        return lambda: [run()[0].flip(1)]


def test_a_race_refuses_a_contender_that_disagrees():
    with pytest.raises(AssertionError, match="disagrees with plain PyTorch"):
        race(SETUP, Miswired("toan", 64), Effort())


class Chunked:
    def stages(self, setup):
        return [choices("chunk", 5, 3), Ladder("chunk", chunks_of(75))]

    def baseline(self, setup, variant):
        return list


@pytest.mark.parametrize(
    "fastest, tried", [(25, {3, 5, 15, 25, None}), (5, {3, 5, 15}), (1, {1, 3, 5})]
)
def test_the_search_goes_on_past_its_first_sizes(monkeypatch, fastest, tried):
    def time(self, variant):
        return 1 + abs(math.log((variant.chunk or 75) / fastest))

    monkeypatch.setattr(search.Search, "_time", time)
    searched = Search(SETUP, Chunked(), judge=None)
    searched.explore()
    times = searched.times
    winner = next(iter(times))
    assert {variant.chunk for variant in times} == tried
    assert (winner.chunk, winner.at_edge) == (fastest, fastest == 1)


@pytest.mark.parametrize(
    "times, effort, calls",
    [
        ((9.0, 2.1, 2.0, 8.0), Effort(), [1, 5, 5, 5]),
        ((9.0, 2.5, 2.0, 1.0), Effort(rounds=7, rounds_if_beaten=3), [3, 3, 7, 7]),
        ((0.04, 0.02, 0.01, 0.01), Effort(seconds=0.49), [25, 25, 25, 25]),
    ],
)
def test_only_a_slow_and_beaten_baseline_leaves_early(monkeypatch, times, effort, calls):
    monkeypatch.setattr(timing, "seconds", lambda setup, run: run)
    runs = dict(zip(["plain", "second", "best", "fused"], times, strict=True))
    samples = interleave(Setup(), runs, effort, baselines=["plain", "second", "best"])
    assert [len(each) for each in samples.values()] == calls


@pytest.mark.parametrize("slower, backend", [(False, "cpu"), (True, "torch")])
def test_the_back_end_that_auto_took_is_seen(monkeypatch, request, slower, backend):
    forget_plans()
    request.addfinalizer(forget_plans)
    monkeypatch.setattr(cpu, "torch_is_faster", lambda *call: slower)
    assert watch.back_ends(SETUP, Op("tomm", backward=True).fused(SETUP)) == {"tomm": backend}


def test_a_profile_counts_what_the_table_of_ops_counts():
    setup = replace(SETUP, backend="cpu")
    for op in OPS:
        kernels = watch.profile(setup, op.fused(setup))
        assert sum(kernel["flops"] for kernel in kernels.values()) == pytest.approx(op.flops(setup))


def test_results_are_saved_as_they_come_and_print(tmp_path):
    suite = Suite(SETUP, tmp_path / "results.json")
    for work in (OPS[0], sweep(SETUP)[4], Inference("protonet")):
        suite.race(work)
        assert str(work) in json.loads(suite.record.read_bytes())["races"]
    text = tables.markdown(json.loads(suite.record.read_bytes()))
    assert text == tables.markdown(suite.results)
    assert "| tomm, 1-shot, forward |" in text
    assert "| 19×19×64, 1 |" in text
    assert "| ProtoNet | 113,088 | 0.69 (1.00) |" in text
    assert "These figures mean nothing" in text

    again = Suite(SETUP, suite.record)
    again.resume()
    assert again.results == suite.results
    with pytest.raises(ValueError, match="made with compile False"):
        Suite(replace(SETUP, compile=True), suite.record).resume()


def test_a_tables_rows_compare_though_the_machine_drifted(monkeypatch):
    """TOAN-64's own race meets a machine at half speed, and so do some of the later turns."""
    narrow, wide, suite = Inference("toan", 64), Inference("toan", 128), Suite(Setup())
    for work, fused in [(narrow, 0.30), (wide, 0.18)]:
        times = dict(fused=fused, best=2 * fused, plain=10 * fused)
        suite.results["races"][str(work)] = {
            **dict(samples={name: [time] * 3 for name, time in times.items()}, **times),
            **dict(variant="best", ran_on={}, at_edge=False, queries=75, parameters=1),
            **dict(searched=True, may_compile=True),
        }
    assert "fused: TOAN-128, TOAN-64." in (text := tables.markdown(suite.results))
    assert paper.APART in text

    slowdowns = iter([2] * 7 + [1] * 11)
    monkeypatch.setattr(Inference, "fused", lambda work, setup: lambda: work)
    true_times = {narrow: 0.15, wide: 0.18}
    monkeypatch.setattr(timing, "seconds", lambda setup, run: true_times[run()] * next(slowdowns))
    assert suite.take_turns(paper.TITLE_IX) and not suite.take_turns(paper.TITLE_IX)
    assert "fused: TOAN-64, TOAN-128." in (text := tables.markdown(suite.results))
    assert "| TOAN-64 | 1 (paper: 198,417) | 0.66 | 20.0 | 4.00 | 2.00 | 2.00×" in text
    assert [bar.fused for bar in chart.bars(suite.results)] == pytest.approx([2.0, 2.4])

    again = suite.results | {"races": {str(wide): suite.results["races"][str(wide)]}, "in_turn": {}}
    assert paper.IN_TURN in tables.markdown(merged([again, suite.results]))
    assert paper.APART in tables.markdown(merged([suite.results, again]))


def test_the_sweep_names_its_mean_its_worst_cell_and_its_losses():
    results = Suite(SETUP).results
    for shape, best, ran_on in [("a, 1", 8.0, "cpu"), ("b, 5", 0.5, "torch")]:
        results["races"][shape] = {
            "cell": dict(op="tomm", shape=shape, dtype="float32", backward=False),
            "samples": {"sdpa": [best] * 5, "fused": [1.0] * 5},
            **dict(best=best, fused=1.0, variant="sdpa", ran_on={"tomm": ran_on}),
            **dict(at_edge=False, searched=True, may_compile=False),
        }
    text = tables.markdown(results)
    assert "mean is **2.00×**, and the worst is **0.50×** (b, 5-shot, float32, forward)" in text
    assert text.endswith(f"is faster\n\n- b, 5: 0.50× (0.50–0.50) {cells.ON_TORCH}")


def test_a_ratio_shows_its_spread_or_drops_a_digit():
    assert cells.ratio([2, 4, 6, 8, 20], [2] * 5) == "3.00× (2.00–4.00)"
    assert cells.ratio([2, 9, 8], [1, 1, 4]).startswith("2.00×"), "a slow spell hits both"
    assert cells.ratio([7], [3] * 5) == "about 2.3×"


def test_differences_of_order_are_named():
    published = dict(a=1.0, b=2.0, c=3.0)
    assert paper.order_differences(published, dict(a=1.02, b=1.0, c=9.0)) == []
    assert paper.order_differences(published, dict(a=3.0, b=2.0, c=2.5)) == [
        "a is slower here than b, c; in the paper, faster."
    ]


@pytest.mark.skipif(not memory.can_measure(SETUP), reason="needs glibc")
def test_added_peak_sees_memory_that_is_freed_again():
    torch.ones(2**26)  # an earlier, higher peak must not count
    assert 60 < memory.added_peak(lambda: torch.ones(2**24)) < 80
