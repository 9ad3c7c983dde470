"""The choices that the launch code makes on a GPU, which the interpreter never reaches."""

import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from types import SimpleNamespace

import pytest
import torch
import triton

from benchmarks.gpu.compiler import H100_SMS, stand_in
from toan_kernels.backends import triton as backend
from toan_kernels.backends.triton import launch, tables
from toan_kernels.backends.triton.gpbp_bwd_tiled import fitted
from toan_kernels.backends.triton.workloads import PAPER, inputs

CUDA = torch.device("cuda:1")


@pytest.mark.parametrize(
    ("major", "minor", "table"),
    [(8, 0, "sm_80"), (9, 0, "sm_90"), (10, 0, "sm_100"), (8, 9, "sm_86")],
)
def test_a_gpu_gets_its_own_table_or_the_smallest_until_it_is_tuned(
    monkeypatch, tmp_path, major, minor, table
):
    monkeypatch.setattr(launch, "cache_folder", lambda device: tmp_path)
    gpu = SimpleNamespace(major=major, minor=minor, multi_processor_count=7)
    monkeypatch.setattr(torch.cuda, "get_device_properties", lambda device: gpu)
    expected = launch.Gpu(tables.CONFIGS / f"{table}.json", sms=7, arch=10 * major + minor)
    assert launch.describe.__wrapped__(CUDA) == expected
    (tmp_path / tables.TUNED).touch()
    assert launch.describe.__wrapped__(CUDA).table == tmp_path / tables.TUNED


# Each setting is made on top of those before it. Then: attention's precision, and GPBP's.
SWITCHES = [
    ("pass", "float32+tf32"),
    ("fp32_precision = 'ieee'", "float32+float32"),
    ("fp32_precision = 'tf32'", "tf32+tf32"),
    ("cudnn.conv.fp32_precision = 'ieee'", "tf32+float32"),
    ("cuda.matmul.fp32_precision = 'ieee'", "float32+float32"),
    ("fp32_precision = 'none'; torch.backends.cudnn.allow_tf32 = True", "float32+tf32"),
    ("cudnn.enabled = False", "float32+float32"),
    ("cuda.matmul.allow_tf32 = True", "tf32+tf32"),
    ("cudnn.enabled = True; torch.set_float32_matmul_precision('highest')", "float32+tf32"),
    ("cudnn.allow_tf32 = False; torch.set_float32_matmul_precision('high')", "tf32+float32"),
]


def test_tf32_follows_both_of_pytorchs_switches():
    # In a process of its own, because PyTorch has no way back to its defaults.
    script = [
        "import torch",
        "from toan_kernels.backends.first_use.key import precision_of",
        "ops = 'tomm_gpbp', 'tomm', 'tomm_distance', 'gpbp'",
        "calls = [(op, t) for t in (torch.float32, torch.half) for op in ops]",
    ]
    for setting, _ in SWITCHES:
        script += [setting if setting == "pass" else f"torch.backends.{setting}"]
        script += ["print(*[precision_of(*call) for call in calls])"]
    lines = subprocess.check_output([sys.executable, "-c", "\n".join(script)], text=True)
    for line, (setting, both) in zip(lines.splitlines(), SWITCHES, strict=True):
        attention, conv = both.split("+")
        assert line.split() == [both, attention, attention, conv, "half+half", *["half"] * 3], (
            setting
        )


def test_other_configurations_hold_for_one_block_of_one_thread():
    def config():
        return launch.tiling_for("tomm_fwd", torch.device("cpu"), "half", 64).config

    shipped = config()
    changed = replace(shipped, rows=16)
    with launch.using({"tomm_fwd": changed}), ThreadPoolExecutor(1) as other:
        assert config() == changed
        assert other.submit(config).result() == shipped
    assert config() == shipped


@pytest.mark.parametrize("kernel", ["gpbp_bwd", "gpbp_bwd_conv"])
@pytest.mark.parametrize("bilinear_dim", [64, 1024])
@pytest.mark.parametrize("arch", [80, 86, 89, 90])
def test_fewer_warps_get_more_programs(arch, bilinear_dim, kernel):
    x = inputs("gpbp", replace(PAPER, bilinear_dim=bilinear_dim), torch.bfloat16)
    with stand_in(arch, tf32=False):
        tiling, _ = fitted(kernel, x)
    assert tiling.programs * tiling.config.warps >= 8 * H100_SMS


def test_a_gpu_that_cant_run_the_kernels_is_named(monkeypatch):
    def reason():
        return backend._why_not_gpu.__wrapped__(CUDA)

    def no_compiler(self):
        raise RuntimeError("Failed to find C compiler")

    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda device: (9, 0))
    monkeypatch.setattr(type(triton.runtime.driver), "active", "a driver")
    assert reason() is None
    monkeypatch.setattr(type(triton.runtime.driver), "active", property(no_compiler))
    assert "can't build its launcher" in reason() and "Failed to find C compiler" in reason()
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda device: (7, 5))
    assert "Ampere" in reason()
    monkeypatch.setattr(torch.version, "hip", "7.0")
    assert "AMD" in reason()
