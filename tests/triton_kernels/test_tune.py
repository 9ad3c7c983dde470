"""The search for faster tiles, with planted times. Only a GPU can run the kernels' side of it."""

import math
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import pytest
import torch

from toan_kernels.backends.triton import launch, tables, tune, workloads

CPU = torch.device("cpu")
TABLE = tables.read_table(tables.shipped(90))
START = replace(TABLE["half"]["tomm_fwd"], rows=32, keys=32, stages=2, warps=4, registers=0)


def tuned(monkeypatch, seconds, fits=lambda config, sizes: True, rounds=3):
    monkeypatch.setattr(tune, "ProcessPoolExecutor", lambda *_: ThreadPoolExecutor(1))
    monkeypatch.setattr(tune, "fits", lambda run: fits(run.configs["tomm_fwd"], run.sizes))
    monkeypatch.setattr(tune, "seconds", lambda run, _: seconds(run.configs["tomm_fwd"]))
    table = {"half": TABLE["half"] | {"tomm_fwd": START}}
    *_, last = tune.tune(CPU, table, [("half", "tomm_fwd")], rounds, workers=1)
    assert last["half"] | {"tomm_fwd": START} == table["half"], "other entries have changed"
    return last["half"]["tomm_fwd"]


def test_each_round_takes_one_step_towards_the_fastest(monkeypatch):
    assert tuned(monkeypatch, lambda c: 1 / c.keys, rounds=1) == replace(START, keys=64)
    assert tuned(monkeypatch, lambda c: 1 / c.keys) == replace(START, keys=128)


def test_a_gain_within_the_noise_changes_nothing(monkeypatch):
    assert tuned(monkeypatch, lambda c: 1 if c == START else 0.99) == START


@pytest.mark.parametrize("where", ["paper", "full"])
def test_tiles_that_do_not_fit_at_some_size_are_left(monkeypatch, where):
    found = tuned(monkeypatch, lambda c: 1 / c.keys, lambda c, s: c.keys < 128 or s != where)
    assert found == replace(START, keys=64)


@pytest.mark.skipif(torch.cuda.is_available(), reason="plants a fault in the interpreter")
def test_tiles_that_give_other_results_get_no_time(monkeypatch):
    monkeypatch.setitem(workloads.SIZES, "tiny", workloads.Sizes(1, 1, 1, 3, 4, 4))
    baseline = tune.Run(CPU, "float32", TABLE["half"], "tomm", "tiny", backward=False)
    other = baseline._replace(configs=TABLE["half"] | {"tomm_fwd": replace(START, rows=16)})
    assert tune.seconds(other, baseline) < math.inf

    def wrong_in_small_tiles(x, grad, right=tune.on_triton):
        small = launch.configs_for(CPU, "float32")["tomm_fwd"].rows == 16
        return {name: -t if small else t for name, t in right(x, grad).items()}

    monkeypatch.setattr(tune, "on_triton", wrong_in_small_tiles)
    assert tune.seconds(other, baseline) == math.inf
