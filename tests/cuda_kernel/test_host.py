"""The host's side: what it launches, in which context and on which stream, and at what cost."""

import cProfile
import ctypes
import pstats
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from types import SimpleNamespace

import pytest
import torch
from cuda.bindings.driver import CUresult

from benchmarks.speed.episodes import TINY_IMAGE_SIZE, images, shared_model
from benchmarks.speed.timing import Setup
from toan.models import create_model
from toan_kernels.backends import cuda
from toan_kernels.backends.cuda import compiler, driver, limits
from toan_kernels.backends.triton.launch import Launch
from toan_kernels.inputs import map_tensors

from ..kernels.accuracy import Target, assert_same_bits
from ..kernels.test_cuda import SMALL, forward
from . import stand_in
from .test_compiled import record

BFLOAT16 = Target("cuda", "cpu", torch.bfloat16)


@pytest.fixture
def fake():
    with stand_in.standing_in() as fake:
        yield fake


def call(case=SMALL):
    return forward(case, BFLOAT16.place(case.tensors()))


@pytest.mark.parametrize("struct", [driver.Packing, driver.Arguments])
def test_a_parameter_has_the_fields_of_the_source(struct):
    assert list(struct._fields_) == stand_in.struct_in_source(struct.__name__)._fields_
    assert ctypes.sizeof(struct) > 100


@pytest.mark.parametrize("queries, programs", [(1, 1), (3, 2)])
def test_a_call_is_two_launches_with_at_most_a_program_for_each_sm(fake, queries, programs):
    call(replace(SMALL, queries=queries, ways=1))
    assert [launch.kernel for launch in fake.launched] == ["pack_inputs", "one_pass"]
    assert fake.launched[1].programs == programs


def test_each_gpu_gets_its_own_module_and_the_callers_context_stays(fake):
    x, fake.contexts = record([0, 1, 3]), [("context", 0)]
    plans = []
    for fake.gpu in (0, 1):
        plans.append(cuda.plan(x, differentiated=False))
    results = [plan.forward(x)[0] for plan in plans]
    assert [launch.gpu for launch in fake.launched] == [0, 0, 1, 1] and torch.equal(*results)
    assert fake.contexts.pop() == ("context", 0)


def test_threads_share_a_plan_and_each_keeps_its_stream(fake):
    inputs = [BFLOAT16.place(replace(SMALL, seed=seed).tensors()) for seed in range(4)]
    alone = [forward(SMALL, tensors) for tensors in inputs]
    assert {launch.stream for launch in fake.launched} == {driver.LEGACY_STREAM}
    fake.launched.clear()

    def work(index):
        fake.stream = 100 + index
        for _ in range(3):
            assert_same_bits(forward(SMALL, inputs[index]), alone[index])

    with ThreadPoolExecutor(4) as pool:
        list(pool.map(work, range(4)))
    assert sorted(launch.stream for launch in fake.launched) == sorted([100, 101, 102, 103] * 6)


def test_a_failed_launch_is_raised_and_leaves_no_context_behind(fake, monkeypatch):
    refused = (CUresult.CUDA_ERROR_LAUNCH_OUT_OF_RESOURCES,)
    monkeypatch.setattr(stand_in.Driver, "cuLaunchKernel", lambda *args: refused)
    with pytest.raises(RuntimeError, match="CUDA_ERROR_LAUNCH_OUT_OF_RESOURCES"):
        call()
    assert fake.contexts == []


def test_a_repeated_call_makes_few_python_calls(monkeypatch):
    x, ok = record([0, 1, 3]), (0, None)
    with stand_in.standing_in():
        plan = cuda.plan(x, differentiated=False)
    names = "cuCtxPushCurrent", "cuCtxPopCurrent", "cuLaunchKernel"
    monkeypatch.setattr(driver, "driver", SimpleNamespace(**dict.fromkeys(names, lambda *args: ok)))
    monkeypatch.setattr(driver, "current_stream", lambda index: 0)
    with cProfile.Profile() as profile:
        plan.forward(plan.lay_out(x))
    assert pstats.Stats(profile).total_calls <= 45


@pytest.mark.parametrize(
    "name, shape, limit",
    [
        ("features", (2, 2**29, 10, 10, 64), "pairs"),
        ("key", (2, 2**19, 100, 64), "supports, got 1,048,576"),
        ("u", (2**16 + 128, 16), "M of 64 or a multiple of 128 up to 65,536"),
    ],
)
def test_counts_that_would_overflow_are_refused(name, shape, limit):
    x = map_tensors(record([0, 1, 3]), lambda tensor: tensor.to("meta"))
    assert limits.broken_limit(x) is None
    part = "attention" if name == "key" else "bilinear"
    large = getattr(x, part)._replace(**{name: x.attention.key.new_empty(shape)})
    assert limit in limits.broken_limit(x._replace(**{part: large}))


@pytest.mark.parametrize(
    "capability, has_nvrtc, reason",
    [
        ((9, 0), True, None),
        ((10, 0), True, "Hopper"),
        ((8, 9), True, "Hopper"),
        ((9, 0), False, "NVRTC"),
    ],
)
def test_it_needs_hopper_and_nvrtc(monkeypatch, capability, has_nvrtc, reason):
    def missing():
        raise RuntimeError("libnvrtc.so was not found")

    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda device: capability)
    monkeypatch.setattr(torch.cuda, "get_device_name", lambda device: "some GPU")
    monkeypatch.setattr(cuda.triton_backend, "why_not", lambda device, dtype: None)
    if not has_nvrtc:
        monkeypatch.setattr(compiler.nvrtc, "nvrtcVersion", missing)
    found = cuda.why_not(torch.device("cuda", 0), torch.bfloat16)
    assert found is None if reason is None else reason in found


def test_by_name_it_refuses_tensors_that_are_not_on_a_gpu():
    with pytest.raises(RuntimeError, match="cuda back end can't run: the inputs are on cpu"):
        call()


@torch.no_grad()
def test_toan_on_it_is_eight_launches(fake, monkeypatch):
    setup, on_triton, launch = Setup(tiny=True), [], Launch.__call__
    monkeypatch.setattr(Launch, "__call__", lambda *args: on_triton.append(launch(*args)))
    fitted = shared_model(setup, "toan", 1024)  # whose logits depend on the images
    model = create_model("toan", bilinear_dim=64, image_size=TINY_IMAGE_SIZE, backend="cuda")
    model.load_state_dict(fitted.state_dict())
    episode = images(setup, 2, 0)[:, None], None, images(setup, 1, 1)
    with torch.autocast("cpu", torch.float16):
        logits = model.eval()(*episode)
    assert (len(on_triton), len(fake.launched)) == (6, 2)
    expected = fitted(*episode)
    assert (logits - expected).abs().max() < 0.1 * expected.diff().abs()
