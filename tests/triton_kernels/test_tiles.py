"""Any configuration gives the right results, so that tuning can change only the speed.

The smallest tiles put a boundary inside every loop, and make the one-pass kernel's ring wrap.
"""

import itertools
from dataclasses import replace

import pytest
import torch

from tests.kernels.accuracy import Target, check, differentiate, relative_error
from tests.kernels.cases import Case
from toan_kernels.backends.triton import launch
from toan_kernels.backends.triton.gpbp_tiles import gpbp_sizes
from toan_kernels.backends.triton.samples import on_triton
from toan_kernels.backends.triton.tables import Config, shipped
from toan_kernels.backends.triton.tomm_gpbp_fwd import ring_rows
from toan_kernels.backends.triton.workloads import KERNELS
from toan_kernels.inputs import Attention, Bilinear

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
SMALLEST = Config(rows=16, width=16, warps=4, stages=2, keys=16, relations=16, per_sm=3)

ATTENTION = dict(key_size=(3, 6), key_channels=20, channels=18, labels=(1, 0, 1), queries=1)
CASES = {
    "per-shot": Case("tomm", **ATTENTION),
    "joint": Case("tomm", softmax="joint", **ATTENTION | dict(key_channels=8, channels=36)),
    "narrow": Case("tomm", **ATTENTION | dict(key_channels=8, channels=12)),
    "wide-span": Case("gpbp", size=(3, 4), channels=20, groups=1, bilinear_dim=20),
    "merged-groups": Case("gpbp", size=(3, 4), channels=12, groups=4, bilinear_dim=28),
    "conv": Case("gpbp", size=(3, 4), bilinear_dim=36, conv=18, ways=1),
    "padded-conv": Case("gpbp", size=(2, 5), groups=1, bilinear_dim=20, conv=3, padding=1),
}
FUSED = Case("tomm_gpbp", shots=1, key_size=(2, 2), channels=12, groups=1, bilinear_dim=8)


@pytest.fixture(autouse=True)
def smallest_tiles(monkeypatch):
    monkeypatch.setattr(torch.backends.cudnn, "allow_tf32", False)
    with launch.using(dict.fromkeys([*KERNELS, "tomm_fwd_wide"], SMALLEST)):
        yield


@pytest.mark.parametrize("case", CASES.values(), ids=CASES)
def test_smallest_tiles(case):
    check(Target("triton", DEVICE), case)


@pytest.mark.parametrize(
    "changes",
    [
        dict(lead=(2,), queries=2),
        dict(channels=20, conv=2),  # too wide for one pass
        dict(conv=2, size=(3, 3), queries=16),
        dict(conv=2, size=(6, 7), queries=3),
        dict(conv=2, size=(2, 19), queries=2, padding=1),
    ],
    ids=str,
)
def test_runs_of_tiles_cross_queries_and_classes(monkeypatch, changes):
    gpu = launch.Gpu(shipped(90), sms=1, interpreted=True)  # few programs, with long runs
    monkeypatch.setattr(launch, "describe", lambda device: gpu)
    check(Target("triton", DEVICE, torch.float16), replace(FUSED, **changes), wanted=())


@pytest.mark.parametrize("rows", [16, 64, 128])
def test_the_ring_holds_all_that_a_tile_reads(rows):
    plan = launch.Tiling(replace(SMALLEST, rows=rows), "ieee", sms=1)
    for h, w, padding in itertools.product((1, 2, 3, 4, 18, 19), (1, 3, 5, 18, 19, 150), (0, 1)):
        if min(h, w) + 2 * padding < 3:
            continue
        one = torch.empty(1, 1)
        features, weight = one.expand(1, 1, h, w, 1), one.expand(1, 1, 3, 3)
        G = gpbp_sizes(plan, Bilinear(features, one, one, one[0], one[0], weight, one[0], padding))
        # A tile may start at any row of a query.
        lines = (torch.arange(G.out_h * G.line)[:, None] + torch.tensor([0, rows - 1])) // G.line
        y = (lines % G.out_h - padding + torch.tensor([0, 2])).clamp(0, h - 1)
        first, last = (lines // G.out_h * h + y).unbind(1)
        assert (last + 1 - first).max() * w + rows <= ring_rows(G), (h, w, padding)


def test_tf32_rounds_to_nearest(monkeypatch):
    """Truncation, which tensor cores do unasked, would leave the results too small on average."""
    case = Case("gpbp", biases=())
    tensors = Target("triton", DEVICE).place({n: x.abs() for n, x in case.tensors().items()})
    truth = differentiate(case, "reference", {n: x.double() for n, x in tensors.items()}, ())["out"]
    monkeypatch.setattr(launch, "describe", lambda device: launch.Gpu(shipped(90), sms=3))
    monkeypatch.setattr(torch.backends.cudnn, "allow_tf32", True)
    got = case("triton", **tensors)
    assert 1e-5 < relative_error(got, truth) < 5e-4
    assert abs((got / truth).mean() - 1) < 1e-4

    tensors["query"].view(torch.int32)[0, 0, 0, 0] = 0x7FFFFFFF  # the NaN that GPUs make
    assert case("triton", **tensors)[0].isnan().any()


@pytest.mark.parametrize(("joint", "channels"), [(False, 8), (True, 8), (False, 20), (True, 20)])
def test_empty_classes_and_supports_without_one(joint, channels):
    """What bad labels leave in `offsets` during graph capture, where nothing can check them."""
    torch.manual_seed(0)
    query = torch.randn(1, 2, 7, channels, device=DEVICE)
    key, value = torch.randn(2, 1, 5, 4, channels, device=DEVICE)
    grad = torch.randn(1, 2, 3, 7, channels, device=DEVICE)

    def run(grad, key, value, offsets):
        tensors = query, key.contiguous(), value.contiguous(), query.new_tensor(offsets).int()
        x = Attention(*tensors, None, None, shots=0, joint=joint, scale=0.5, dropout_p=0.0)
        return tuple(on_triton(x, grad).values())

    out, dquery, *dsupports = run(grad, key, value, [1, 1, 3, 3])
    alone = run(grad[:, :, 1:2], key[:, 1:3], value[:, 1:3], [0, 2])
    assert not out[:, :, [0, 2]].any()
    assert not any(d[:, [0, 3, 4]].any() for d in dsupports)
    torch.testing.assert_close((out[:, :, 1:2], dquery, *(d[:, 1:3] for d in dsupports)), alone)
