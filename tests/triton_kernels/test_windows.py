"""Attention in windows of rows and groups of keys: results, and how much scratch they take."""

from dataclasses import replace

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

from benchmarks.gpu.compiler import H100_SMS, stand_in
from tests.kernels.accuracy import Target, check
from tests.kernels.cases import Case
from toan_kernels.backends.triton import launch
from toan_kernels.backends.triton.attention import episode, wide
from toan_kernels.backends.triton.samples import on_triton
from toan_kernels.backends.triton.workloads import SIZES, inputs

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
# 135 rows make two windows or three, which part inside a query.
LONG = dict(queries=3, size=(3, 15), key_size=(1, 5), mask=True, dropout=0.3)
WIDE = dict(key_channels=8, channels=130)
CASES = {
    "narrow": Case("tomm", **LONG, labels=(1, 0, 1)),
    "narrow-distance": Case("tomm_distance", **LONG, lead=(2,), ways=1, softmax="joint"),
    "wide": Case("tomm", **LONG, **WIDE, labels=(1, 0, 1), softmax="joint"),
    "wide-distance": Case("tomm_distance", **LONG, **WIDE, lead=(2,), ways=1),
}


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16], ids=str)
@pytest.mark.parametrize("case", CASES.values(), ids=CASES)
def test_results_in_several_windows(monkeypatch, case, dtype):
    monkeypatch.setattr(episode, "WINDOW_BYTES", 1)
    check(Target("triton", DEVICE, dtype), case)


@pytest.mark.parametrize(
    "sizes",
    [dict(key_size=(1, 300), ways=1), dict(key_size=(1, 20), shots=3, lead=(2,))],
    ids=["long-supports", "many-shots"],
)
def test_wide_float32_products_in_several_groups_of_keys(monkeypatch, sizes):
    """Tensor cores truncate their sums, so long ones are cut into groups."""
    for name, limit in {"MOST_TERMS": 32, "MOST_GRADIENT_TERMS": 96, "LONG_GROUP": 256}.items():
        monkeypatch.setattr(wide, name, limit)
    check(Target("triton", DEVICE), Case("tomm", queries=1, mask=True, **WIDE, **sizes))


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
    budget = episode.WINDOW_BYTES * H100_SMS if sizes == "384" else prototypes / 10
    assert x.target.nbytes <= largest.bytes <= 1.1 * budget < prototypes / 2


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_wide_maps_never_hold_a_large_episodes_logits(monkeypatch, dtype):
    monkeypatch.setattr(launch.Launch, "__call__", lambda *args: None)
    x = inputs("tomm", replace(SIZES["384"], side=64, ways=1, queries=10), dtype)
    with stand_in(90, tf32=False), LargestTensor() as largest:
        on_triton(x, on_triton(x, None)["result"])
    logits = 10 * 5 * 64**4 * dtype.itemsize
    assert largest.bytes <= episode.WINDOW_BYTES * H100_SMS < logits / 5
