"""The GPU report, as far as it goes without a GPU."""

import json
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch

from benchmarks.gpu import checks, jobs, report, steps

ROOT = Path(__file__).resolve().parents[2]
NEVER = float("inf")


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
    report.Report(tmp_path / "report.json", "torch").race(steps.EAGER, NEVER)
    results, title = json.loads((tmp_path / "report.json").read_text()), steps.EAGER
    assert list(results[title]["races"]) == ["a", "c"]
    assert results["failures"] == {f"{title}: b": "an illegal memory access"}
    assert results["not_run"] == [f"{title}: d"]


def test_shards_take_each_test_once_and_the_essential_ones_first():
    names = [f"test_{i}[{backend}-float32]" for i in range(10) for backend in ("triton", "torch")]
    essential = "test_graph_replay_of_something[triton-bfloat16]"

    def taken(backend, scope):
        found = []
        for index in range(3):
            items = [SimpleNamespace(name=name, nodeid=name) for name in [*names, essential]]
            shard = checks.Shard(backend, scope, slice(index, None, 3), found.append)
            shard.pytest_collection_finish(SimpleNamespace(items=items))
        return [name for _, share in found for name in share]

    assert taken("triton", "essential") == [essential]
    assert taken("triton", "all")[0] == essential
    assert sorted(taken("triton", "all")) == [*names[::2], essential]
    assert sorted(taken("torch", "essential")) == names[1::2], "it compiles nothing, so all fit"


def test_each_essential_check_names_a_test():
    pytest.importorskip("triton")
    command = [sys.executable, "-m", "pytest", "--collect-only", "-q", checks.TESTS]
    listed = subprocess.run(command, cwd=ROOT, capture_output=True, text=True, check=True).stdout
    tests = [line.partition("::")[2] for line in listed.splitlines()]
    patterns = [*checks.ESSENTIAL, *checks.REHEARSED]
    assert [p for p in patterns if not any(checks.matches(p, test) for test in tests)] == []


@pytest.mark.parametrize("capability, backend", [((7, 5), "torch"), ((9, 0), "triton")])
def test_a_gpu_without_triton_gets_the_torch_back_end(monkeypatch, tmp_path, capability, backend):
    triton = pytest.importorskip("triton")
    gpu = SimpleNamespace(name="a GPU", multi_processor_count=40, total_memory=2**34)
    gpu.major, gpu.minor = capability
    monkeypatch.setattr(torch.cuda, "get_device_properties", lambda device: gpu)
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda device: capability)
    monkeypatch.setattr(torch.backends.cudnn, "version", lambda: 9)
    monkeypatch.setattr(triton.runtime.driver, "_active", object())
    kernels = pytest.importorskip("toan_kernels.backends.triton")
    monkeypatch.setattr(kernels, "_why_not_gpu", kernels._why_not_gpu.__wrapped__)
    made = report.Report(tmp_path / "report.json", rehearse=None)
    assert made.data["machine"]["backend"] == backend
    assert ("compute capability 8.0" in made.summary()) == (backend == "torch")


def test_two_training_runs_may_drift_apart_but_must_start_and_end_alike():
    reference = dict(losses=[0.16, 0.085, 0.010], accuracy=99.2, ci95=0.3)
    sound = dict(losses=[0.161, 0.0916, 0.014], accuracy=98.8, ci95=0.4)
    steps.compare_runs("triton", sound, reference)
    faults = {
        "first loss": dict(losses=[0.165, 0.085, 0.010]),
        "not finite": dict(losses=[0.16, float("nan"), 0.010]),
        "accuracy": dict(accuracy=95.0),
    }
    for message, change in faults.items():
        with pytest.raises(AssertionError, match=message):
            steps.compare_runs("triton", sound | change, reference)


@pytest.mark.slow
@pytest.mark.parametrize("backend", ["triton", "torch"])
def test_rehearsal(tmp_path, backend):
    out = tmp_path / "out.json"
    options = "--out", out, "--rehearse", backend, "--minutes", "30"
    subprocess.run([sys.executable, "-m", "benchmarks.gpu.report", *options], cwd=ROOT, check=True)
    results = json.loads(out.read_text())
    assert "passed" in results["checks"].values()
    assert results["training"].keys() == {backend, "reference"}
    assert all(results[title]["races"] for title in steps.RACES)
    assert not results["not_run"]
