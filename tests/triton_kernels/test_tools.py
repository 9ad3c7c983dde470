"""The tuner and the GPU report, as far as they go without a GPU."""

import json
import os
import subprocess
import sys
import time
from dataclasses import replace
from pathlib import Path

import pytest

from benchmarks.gpu import jobs, report, steps, tune
from toan_kernels import triton as kernels
from toan_kernels.triton import launch

START = launch.Config(rows=64, width=64, warps=4, stages=2, keys=64)
NEVER = float("inf")


def seconds(config):
    """Larger tiles of rows are faster, three stages are best, and 16 warps don't launch."""
    if config.warps == 16:
        raise RuntimeError("out of resources")
    return (1 + abs(config.stages - 3)) / config.rows


def test_the_tuner_takes_the_fastest_that_is_right():
    def objections(config):
        return ["wrong results"] * (config.rows == 256)

    start = replace(START, warps=8)
    best = tune.climb("tomm_fwd", start, seconds, objections, NEVER)
    assert best == replace(start, rows=128, stages=3)


def test_the_tuner_keeps_its_start_when_out_of_time():
    assert tune.climb("tomm_fwd", START, seconds, lambda config: [], time.monotonic()) == START


def test_the_tuner_stops_where_nothing_is_right():
    with pytest.raises(SystemExit, match="no configuration of tomm_fwd"):
        tune.climb("tomm_fwd", START, seconds, lambda config: ["wrong results"], NEVER)


def test_the_tuner_sees_wrong_results(monkeypatch):
    device = "cpu" if os.environ.get("TRITON_INTERPRET") == "1" else "cuda"
    configs = launch.read_table("sm_86")["float32"]
    bench = tune.Bench("gpbp_fwd", "float32", configs, device)
    assert not bench.wrong_results(configs["gpbp_fwd"])
    right = kernels.gpbp_forward
    monkeypatch.setattr(kernels, "gpbp_forward", lambda *args: right(*args) * 1.001)
    assert bench.wrong_results(configs["gpbp_fwd"])


def test_the_tuner_writes_tables_as_they_are_shipped(tmp_path):
    tune.write_table(tmp_path / "table.json", launch.read_table("sm_90"))
    assert (tmp_path / "table.json").read_text() == (launch.CONFIGS / "sm_90.json").read_text()


def test_a_failed_race_costs_only_its_own_row(monkeypatch, tmp_path):
    def run(work, deadline):
        _, skip, _ = work[0].args
        yield "planned", ["a", "b", "c", "d"]
        for row in sorted(set("abc") - set(skip)):
            yield "started", row
            if row == "b":
                yield "error", "an illegal memory access"
                return
            yield "raced", {"races": {row: {}}}

    monkeypatch.setattr(jobs, "run", run)
    report.Report(tmp_path / "report.json", rehearse=True).race(False, NEVER)
    results, title = (
        json.loads((tmp_path / "report.json").read_text()),
        "races without torch.compile",
    )
    assert list(results[title]["races"]) == ["a", "c"]
    assert results["failures"] == {f"{title}: b": "an illegal memory access"}
    assert results["not_run"] == [f"{title}: d"]


def test_shards_take_each_test_once():
    class Item(str):
        nodeid = property(str)

    names, taken = [f"test_{i}" for i in range(10)] + ["test_gpu.py::test_repeats"], []
    for index in range(3):
        session = type("Session", (), {"items": [Item(name) for name in names]})
        steps.Shard(index, 3, lambda message: taken.extend(message[1])).pytest_collection_finish(
            session
        )
    assert sorted(taken) == sorted(names)
    assert taken[0] == names[-1]


@pytest.mark.slow
@pytest.mark.parametrize("tool", ["report", "tune"])
def test_rehearsal(tool, tmp_path):
    out = tmp_path / "out.json"
    options = {"report": ["--rehearse", "--minutes", "30"], "tune": ["--minutes", "0.5"]}[tool]
    subprocess.run(
        [sys.executable, "-m", f"benchmarks.gpu.{tool}", "--out", out, *options],
        cwd=Path(__file__).resolve().parents[2],
        env=os.environ | {"TRITON_INTERPRET": "1"},
        check=True,
    )
    results = json.loads(out.read_text())
    if tool == "report":
        assert "passed" in results["checks"].values()
        assert not results["not_run"]
    else:
        assert results.keys() == launch.read_table("sm_90").keys()
