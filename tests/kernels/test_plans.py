"""A signature is settled once, and nothing that it leaves out can make its plan wrong."""

import cProfile
import gc
import pstats
import weakref
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from unittest import mock

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

import toan_kernels as tk
from toan_kernels import private
from toan_kernels.backends import plan, select

from .accuracy import assert_same_bits, assert_within_bounds, differentiate
from .cases import PATHS, Case
from .test_autograd import TINY

every_path = pytest.mark.parametrize(
    "case", [replace(c, **TINY) for c in PATHS.values()], ids=PATHS
)


@pytest.fixture
def chosen(monkeypatch):
    """Each plan that is made."""
    plans = []

    def spy(*arguments):
        plans.append(select.choose_plan(*arguments))
        return plans[-1]

    for module in ("eager", "traced"):
        monkeypatch.setattr(f"toan_kernels.ops.common.{module}.choose_plan", spy)
    return plans


@pytest.fixture
def no_launches(monkeypatch):
    """Each Triton launch finds a binary, which does nothing and so needs no stream."""
    launch = pytest.importorskip("toan_kernels.backends.triton.launch")
    monkeypatch.undo()  # the other tests' check of each launch
    construct = launch.Launch.__init__

    def with_a_binary(self, *arguments, **options):
        construct(self, *arguments, **options)
        self.gpu, self.binary = None, lambda *arguments, stream: None

    monkeypatch.setattr(launch.Launch, "__init__", with_a_binary)


def count_calls(function):
    """Python's and built-in ones, in a repeated call."""
    function()
    with cProfile.Profile() as profile:
        function()
    return pstats.Stats(profile).total_calls - 3  # `function`, and two that end the profile


def test_a_repeated_tomm_makes_at_most_50_calls(no_launches, fast):
    query, key, value = fast.place(Case("tomm", key_channels=64, channels=64).tensors()).values()
    assert count_calls(lambda: tk.tomm(query, key, value, backend=fast.backend)) <= 50


@every_path
def test_a_second_call_makes_no_plan_and_may_lie_at_any_address(fast, case, chosen):
    def shifted(x):
        """With the strides that kernels read in place, but off the 16-byte boundary."""
        moved = x.movedim(-3, -1) if x.dim() > 3 else x
        copy = x.new_empty(x.numel() + offset)[offset:].view(moved.shape).copy_(moved)
        return copy.movedim(-1, -3) if x.dim() > 3 else copy

    results, counts = [], []
    for offset in (0, 1):  # noqa: B007
        tensors = {name: shifted(x) for name, x in fast.place(case.tensors()).items()}
        results.append([differentiate(case, fast.backend, tensors, w) for w in (None, ())])
        counts.append(len(chosen))
    assert counts[0] == counts[1] > 0
    for first, second in zip(*results, strict=True):
        assert_same_bits(first, second)


@every_path
def test_a_plan_holds_no_tensor_of_the_callers(each, case):
    tensors = each.place(case.tensors())
    storages = [weakref.ref(x.untyped_storage()) for x in tensors.values()]
    differentiate(case, each.backend, tensors)
    differentiate(case, each.backend, tensors, wanted=())
    del tensors
    if each.interpreted or each.large:  # the interpreter and `checkpoint` leave cycles
        gc.collect()
    assert plan.known and not any(storage() for storage in storages)


def test_what_gets_a_plan_of_its_own(simd, chosen):
    query, key = torch.randn(2, 16, 3, 3), torch.randn(2, 1, 16, 3, 3)
    tk.tomm(query, key)
    tk.tomm(query.clone(), key + 1)
    assert len(chosen) == 1
    tk.tomm(query[:1], key)
    tk.tomm(query.mT, key)
    tk.tomm(query.half(), key.half())
    tk.tomm(query, key, scale=2.0)
    tk.tomm(query, key, backend="torch")
    tk.tomm(query, key.clone().requires_grad_())
    with torch.autocast("cpu"):
        assert tk.tomm(query, key).dtype == torch.bfloat16
    for switch in (torch.backends.cuda.matmul, torch.backends.cudnn):
        switch.allow_tf32 = True  # the fixture sets it back
        tk.tomm(query, key)
    torch.use_deterministic_algorithms(False)
    tk.tomm(query, key)
    assert len(chosen) == 11


def test_a_known_signature_lets_no_bad_argument_through():
    query, key = torch.randn(2, 4, 3, 3), torch.randn(2, 4, 3, 3)
    tk.nearest(query, key, labels=torch.tensor([0, 1]), ways=2, k=1)
    with pytest.raises(ValueError, match="class 1 has no shots"):
        tk.nearest(query, key, labels=torch.tensor([0, 0]), ways=2, k=1)
    for k in (True, 1.0, [1]):
        with pytest.raises(ValueError, match="k must be a positive integer"):
            tk.nearest(query, key, labels=torch.tensor([0, 1]), ways=2, k=k)
    with pytest.raises(ValueError, match="backend must be one of"):
        tk.tomm(query, key[None], backend=["cpu"])
    with pytest.raises(TypeError, match=r"query must be a torch\.Tensor, got NoneType"):
        tk.tomm(None, key[None])
    for labels, ways in (([0, 1], 2), ([0, 0], 1)):
        assert tk.tomm(query, key, labels=torch.tensor(labels)).shape[1] == ways


def test_the_first_call_draws_the_same_dropout_as_later_ones(each):
    case = Case("tomm", dropout=0.5, **TINY)
    tensors = each.place(case.tensors())
    assert torch.equal(case(each.backend, **tensors), case(each.backend, **tensors))


def test_threads_share_a_bounded_number_of_plans(monkeypatch):
    monkeypatch.setattr(plan, "MOST_PLANS", 3)
    key = torch.randn(2, 1, 16, 2, 2)

    def call(count):
        query = torch.randn(1 + count % 7, 16, 2, 2)
        got, truth = (tk.tomm(query, key, backend=name) for name in ("cpu", "reference"))
        assert_within_bounds({"out": got}, {"out": truth})
        return len(plan.known)

    with ThreadPoolExecutor(4) as threads:
        assert max(threads.map(call, range(200))) == 3


def test_even_shots_need_no_offsets(fast):
    ops = []

    class Record(TorchDispatchMode):
        def __torch_dispatch__(self, op, types, args=(), kwargs=None):
            ops.append(op.name())
            return op(*args, **(kwargs or {}))

    tensors = fast.place(Case("tomm", **TINY).tensors())
    with Record():
        tk.tomm(**tensors, backend=fast.backend)
    assert "toan::tomm" in ops and not any("arange" in op for op in ops)


@every_path
def test_the_profiler_names_each_pass(fast, case):
    tensors, one_pass = fast.place(case.tensors()), case.op == "tomm_gpbp"
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
        differentiate(case, fast.backend, tensors, () if one_pass else None)
    names = {event.name for event in profile.events() if event.name.startswith("toan::")}
    assert names == {f"toan::{case.op}{end}" for end in ["", "_backward"][: 2 - one_pass]}


def test_a_launch_takes_its_own_device_and_the_current_stream(monkeypatch):
    launch = pytest.importorskip("toan_kernels.backends.triton.launch")
    current, streams, ran = [0], {0: 10, 1: 11}, []
    switch = mock.MagicMock()
    switch.__enter__ = lambda _: current.append(1)
    switch.__exit__ = lambda *_: current.pop() and None
    monkeypatch.setattr(torch.cuda, "device", lambda index: {1: switch}[index])
    monkeypatch.setattr(
        private, "current_stream", lambda d: streams[d] if d == current[-1] else None
    )
    compiled = mock.MagicMock(launch.CompiledKernel)
    compiled.__getitem__.return_value = lambda x, stream: ran.append((x, current[-1], stream))
    kernel = {(5, 1, 1): lambda x, num_warps: ran.append((x, current[-1])) or compiled}

    step = launch.Launch(kernel, 5, torch.device("cuda:1"), num_warps=4)
    step(0.5)
    streams[1] = 12
    step(1.5)
    assert (ran, current) == ([(0.5, 1), (1.5, 1, 12)], [0])
