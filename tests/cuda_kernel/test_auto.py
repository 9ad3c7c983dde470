"""When `auto` takes the CUDA kernel. The CPU is the GPU, and the verdict on Triton is planted."""

from dataclasses import replace

import pytest
import torch
from cuda.bindings.driver import CUresult

from benchmarks.speed.watch import back_ends
from toan_kernels import __main__ as command
from toan_kernels.backends import first_use, select
from toan_kernels.backends.cuda import compiler
from toan_kernels.backends.first_use.check import Choice
from toan_kernels.backends.plan import forget_plans

from ..kernels.accuracy import Target, differentiate, relative_error
from ..kernels.test_cuda import GPBP, SMALL
from . import stand_in
from .emulator import Emulator

pytestmark = pytest.mark.filterwarnings("error:toan_kernels")
ONE_QUERY = replace(SMALL, queries=1, key_size=(2, 2))


class Machine:
    def __init__(self, monkeypatch, fake):
        self.patch, self.launched = monkeypatch, fake.launched
        self.triton_checks, self.triton_choice = [], Choice("triton", {})
        monkeypatch.setitem(select.FAST, "cpu", "triton")
        monkeypatch.setattr(first_use, "check_and_time", self.check_triton)
        self.restart()

    def check_triton(self, key, *rest):
        self.triton_checks.append(key.op)
        return self.triton_choice

    def restart(self):
        self.patch.setattr(first_use, "_backends", {})
        self.patch.setattr(first_use, "_warned", set())
        select._why_not_of.cache_clear()
        forget_plans()
        self.launched.clear()

    def took(self, case=ONE_QUERY, dtype=torch.float16, wanted=()):
        """The back end of the case's op, whose result is checked as well."""
        tensors, results = Target("auto", dtype=dtype).place(case.tensors()), {}
        ran = back_ends(None, lambda: results.update(differentiate(case, "auto", tensors, wanted)))
        assert relative_error(results["out"], case("reference", **case.tensors())) < 5e-3
        return ran[case.op]

    @property
    def passes(self):
        return [launch.variant for launch in self.launched if launch.kernel == "one_pass"]


@pytest.fixture
def gpu(monkeypatch, tmp_path):
    monkeypatch.setenv("TRITON_CACHE_DIR", str(tmp_path))
    with stand_in.standing_in() as fake:
        yield Machine(monkeypatch, fake)


@pytest.mark.parametrize(
    "case", [ONE_QUERY, replace(ONE_QUERY, lead=(3,), labels=(1, 0, 1)), GPBP], ids=lambda c: c.op
)
def test_the_very_kernel_of_a_call_is_checked_once_and_then_taken(gpu, case):
    assert gpu.took(case) == "cuda"
    checked, called = gpu.passes
    assert checked == called and gpu.triton_checks == []
    gpu.restart()
    assert gpu.took(replace(case, queries=3)) == "cuda" and len(gpu.passes) == 1


def test_another_source_is_checked_again(gpu, monkeypatch):
    gpu.took()
    gpu.restart()
    monkeypatch.setitem(compiler.sources(), "layout.cuh", "// edited")
    assert gpu.took() == "cuda" and len(gpu.passes) == 2


def test_float32_takes_it_only_with_tf32(gpu):
    assert gpu.took(dtype=torch.float32) == "cuda"
    assert {(variant.dtype, variant.keys) for variant in gpu.passes} == {(torch.float32, 0)}
    with torch.backends.cudnn.flags(enabled=True, allow_tf32=False):
        assert gpu.took(dtype=torch.float32) == "triton"


def test_a_call_that_it_does_not_cover_stays_on_triton(gpu):
    assert gpu.took(replace(ONE_QUERY, conv=16)) == "triton" and gpu.passes == []


def test_without_nvrtc_triton_runs_and_nothing_is_said(gpu, monkeypatch):
    def missing():
        raise RuntimeError("libnvrtc.so was not found")

    monkeypatch.setattr(compiler.nvrtc, "nvrtcVersion", missing)
    assert gpu.took() == "triton" and gpu.passes == []


@pytest.mark.parametrize("verdict, backend", [("triton", "cuda"), ("torch", "torch")])
def test_with_gradients_tritons_backward_pass_must_pass_too(gpu, verdict, backend):
    gpu.triton_choice = Choice(verdict, {})
    assert gpu.took(replace(GPBP, queries=1, ways=1), wanted=["u"]) == backend
    assert gpu.triton_checks == ["gpbp"]


def test_a_kernel_that_is_wrong_only_in_its_last_pair_is_never_taken(gpu, monkeypatch):
    def one_pass(emulator, x, *launch):
        right(emulator, x, *launch)
        emulator.at(x.out, torch.float16, x.pairs, 4 * 4 * 64)[-1] *= 1.1

    right = Emulator.one_pass
    monkeypatch.setattr(Emulator, "one_pass", one_pass)
    for _ in range(2):
        with pytest.warns(RuntimeWarning, match="its triton back end .* CUDA kernel disagrees"):
            assert gpu.took() == "triton"
        gpu.restart()
        monkeypatch.setattr(Emulator, "one_pass", right)  # the verdict is on the disk


def test_a_driver_that_refuses_the_cubin_means_triton_this_time(gpu, monkeypatch):
    with monkeypatch.context() as patch:
        refused = CUresult.CUDA_ERROR_INVALID_IMAGE, None
        patch.setattr(stand_in.Driver, "cuModuleLoadData", lambda self, image: refused)
        with pytest.warns(RuntimeWarning, match="CUDA_ERROR_INVALID_IMAGE"):
            assert gpu.took() == "triton"
    gpu.restart()
    assert gpu.took() == "cuda"


def test_a_capture_postpones_the_check(gpu, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(first_use.gpu, "is_capturing", lambda device: True)
        assert gpu.took() == "torch" and gpu.passes == []
    assert gpu.took() == "cuda"
    gpu.restart()
    monkeypatch.setattr(first_use.gpu, "is_capturing", lambda device: True)
    assert gpu.took() == "cuda"


@pytest.mark.parametrize("factor, verdict", [(1, "ok"), (1.1, "WRONG")])
def test_the_command_checks_it(gpu, monkeypatch, capsys, factor, verdict):
    attend = Emulator.attend
    monkeypatch.setattr(Emulator, "attend", lambda *args: factor * attend(*args))
    assert command._check_cuda(torch.device("cpu")) == (verdict == "ok")
    assert capsys.readouterr().out.split()[:2] == ["cuda", verdict]


@pytest.mark.parametrize("changes", [{}, dict(key_channels=16), dict(groups=2)], ids=str)
@pytest.mark.parametrize("dtype", [torch.float16, torch.float32], ids=str)
def test_a_model_can_tell_beforehand(gpu, changes, dtype):
    case, device = replace(ONE_QUERY, ways=1, **changes), torch.device("cpu")
    names = "channels", "key_channels", "groups", "bilinear_dim", "padding"
    sizes = {name: getattr(case, name) for name in names} | dict(side=10, outputs=case.conv)
    assert select.has_cuda_kernel("auto", device, dtype, **sizes) == (
        gpu.took(case, dtype) == "cuda"
    )
    assert not select.has_cuda_kernel("triton", device, dtype, **sizes)
