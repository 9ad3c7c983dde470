"""The choices that the launch code makes on a GPU, which the interpreter never reaches."""

from types import SimpleNamespace

import pytest
import torch

from toan_kernels.triton import launch


@pytest.mark.parametrize(
    ("major", "minor", "table"),
    [(8, 0, "sm_80"), (9, 0, "sm_90"), (10, 0, "sm_100"), (8, 7, "sm_86")],
)
def test_a_gpu_gets_its_own_table_or_the_smallest(monkeypatch, major, minor, table):
    gpu = SimpleNamespace(major=major, minor=minor, multi_processor_count=7)
    monkeypatch.setattr(torch.cuda, "get_device_properties", lambda device: gpu)
    assert launch.describe.__wrapped__(torch.device("cuda:1")) == launch.Gpu(table, sms=7)


@pytest.mark.parametrize(
    "allow",
    [
        lambda: setattr(torch.backends.cuda.matmul, "allow_tf32", True),
        lambda: setattr(torch.backends.cuda.matmul, "fp32_precision", "tf32"),
        lambda: torch.set_float32_matmul_precision("high"),
    ],
    ids=["allow_tf32", "fp32_precision", "set_float32_matmul_precision"],
)
def test_tf32_follows_pytorchs_switches(allow):
    single = SimpleNamespace(dtype=torch.float32, is_cuda=True)
    half = SimpleNamespace(dtype=torch.bfloat16, is_cuda=True)
    assert launch.precision_of(single) == "float32"
    try:
        allow()
        assert (launch.precision_of(single), launch.precision_of(half)) == ("tf32", "half")
    finally:
        torch.set_float32_matmul_precision("highest")
