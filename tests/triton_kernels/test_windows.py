"""Stored products and the distance's residuals: results, and how much scratch they take."""

from dataclasses import replace

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

from benchmarks.gpu.compiler import H100_SMS, stand_in
from tests.kernels.accuracy import Target, check
from tests.kernels.cases import Case
from toan_kernels.backends.triton import launch, tomm, tomm_call
from toan_kernels.backends.triton.samples import on_triton
from toan_kernels.backends.triton.tables import Config
from toan_kernels.backends.triton.workloads import KERNELS, SIZES, inputs

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
NARROW = Config(rows=128, width=16, warps=4, stages=2, keys=16, per_sm=4)
# 261 rows make two windows, which part inside a query.
LONG = dict(queries=3, size=(3, 29), key_size=(1, 5), mask=True, dropout=0.3)
CASES = {
    "stored": Case("tomm", **LONG, labels=(1, 0, 1), key_channels=8, channels=20),
    "residuals": Case("tomm_distance", **LONG, lead=(2,), ways=1, softmax="joint"),
    "both": Case("tomm_distance", **LONG, lead=(2,), ways=1, shots=1, channels=20),
}


@pytest.mark.parametrize("case", CASES.values(), ids=CASES)
def test_results_in_several_windows(monkeypatch, case):
    monkeypatch.setattr(tomm_call, "STORED_BYTES", 1)
    monkeypatch.setattr(tomm, "RESIDUAL_BYTES", 1)
    with launch.using(dict.fromkeys(KERNELS, NARROW)):
        check(Target("triton", DEVICE), case)


class LargestTensor(TorchDispatchMode):
    bytes = 0

    def __torch_dispatch__(self, function, types, args, kwargs=None):
        result = function(*args, **kwargs or {})
        self.bytes = max(self.bytes, result.nbytes)
        return result


@pytest.mark.parametrize("sizes", ["paper", "384"])
def test_the_distance_never_holds_an_episodes_prototypes_or_logits(monkeypatch, sizes):
    monkeypatch.setattr(launch.Launch, "__call__", lambda *args: None)
    x = inputs("tomm_distance", replace(SIZES[sizes], ways=50, shots=1), torch.bfloat16)
    with stand_in(90, tf32=False), LargestTensor() as largest:
        on_triton(x, on_triton(x, None)["result"])
    prototypes = 50 * x.target.nbytes
    budget = tomm_call.STORED_BYTES * H100_SMS if sizes == "384" else prototypes / 10
    assert x.target.nbytes <= largest.bytes <= 1.1 * budget < prototypes / 2
