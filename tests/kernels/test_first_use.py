"""How `auto` chooses on a GPU, with the interpreter as the GPU, planted kernels and clocks."""

import json
import multiprocessing
import signal
import threading
import traceback
import weakref
from dataclasses import replace
from unittest import mock

import pytest
import torch
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils.checkpoint import checkpoint

import toan_kernels as tk
import toan_kernels.backends.torch as torch_backend
from toan_kernels import __main__ as command
from toan_kernels.backends import reference
from toan_kernels.backends import select as backends
from toan_kernels.backends.formula import Formula
from toan_kernels.backends.plan import forget_plans
from toan_kernels.inputs import Attention
from toan_kernels.nn import ConvBlock

from .accuracy import Target, assert_within_bounds, check, differentiate
from .cases import PATHS, Case
from .test_autograd import CustomCalls

triton = pytest.importorskip("triton")
first_use = pytest.importorskip("toan_kernels.backends.first_use")
kernels = pytest.importorskip("toan_kernels.backends.triton")
checking, tables = first_use.check, kernels.tables

pytestmark = [
    pytest.mark.skipif(torch.cuda.is_available(), reason="plants faults in the interpreter"),
    pytest.mark.filterwarnings("error:toan_kernels"),
]
CASE, AUTO = Case("tomm", size=(2, 3), key_channels=4, channels=4), Target("auto")
CPU = torch.device("cpu")


class Machine:
    """A GPU on which a back end takes the planted time. `ran` lists the user's own kernels."""

    def __init__(self, monkeypatch):
        self.patch, self.timings, self.checks, self.ran = monkeypatch, [], [], []
        self.times = {"triton": 1, "torch": 2}
        check_and_time = first_use.check_and_time

        def counted(key, *rest):
            self.checks.append(key)
            return check_and_time(key, *rest)

        def clock(call, device):
            self.timings.append(call.args[1])
            return self.times[call.args[0].backend]

        monkeypatch.setitem(backends.FAST, "cpu", "triton")
        monkeypatch.setattr(first_use, "check_and_time", counted)
        monkeypatch.setattr(checking, "device_seconds", clock)
        self.restart()

    def restart(self):
        self.patch.setattr(first_use, "_backends", {})
        self.patch.setattr(first_use, "_warned", set())
        first_use._announce.cache_clear()
        forget_plans()
        self.ran.clear()

    def note(self, name):
        if threading.current_thread() is threading.main_thread():
            self.ran.append(name)

    def plant(self, output=lambda out: out, gradient=lambda grad: grad):
        """A `tomm` that is the reference but for these faults, and far quicker to run."""

        def forward(plan, x):
            self.note("forward")
            return output(reference.tomm(x).contiguous()), (torch.ones(1),)

        def backward(plan, x, saved, grad):
            self.note("backward")
            assert saved[0].all(), "these statistics are not this kernel's"
            dquery, dkey, dvalue = Formula("reference", reference.tomm).backward(x, (), grad)
            return dquery, gradient(dkey), dvalue

        self.patch.setattr(kernels.TommPlan, "forward", forward)
        self.patch.setattr(kernels.TommPlan, "backward", backward)


@pytest.fixture
def gpu(monkeypatch, tmp_path):
    torch.use_deterministic_algorithms(False)
    monkeypatch.setenv("TRITON_CACHE_DIR", str(tmp_path / "cache"))
    return Machine(monkeypatch)


@pytest.fixture
def planted(gpu):
    gpu.plant()
    return gpu


def call(case=CASE, backend="auto"):
    return case(backend, **AUTO.place(case.tensors()))


def stored():
    return sorted(tables.cache_folder(CPU).glob("*.json"))


def raising(error):
    def fail(*_, **__):
        raise error

    return fail


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16], ids=str)
@pytest.mark.parametrize(
    "case",
    [
        replace(PATHS["tomm"], mask=True, dropout=0.2, labels=(1, 0, 1), softmax="joint"),
        replace(PATHS["tomm_distance"], key_size=(1, 1), scale=-1.0),
        replace(PATHS["tomm_gpbp+conv"], shots=1, padding=1),
        Case("nearest", k=3, metric="euclidean", mask=True, key_size=(1, 2)),
    ],
    ids=lambda case: case.op,
)
def test_the_real_kernels_pass_their_check(gpu, case, dtype):
    check(replace(AUTO, dtype=dtype), replace(case, size=(3, 3), queries=1), extreme=True)
    assert set(first_use._backends.values()) == {"triton"}


@pytest.mark.parametrize("winner", ["torch", "triton"])
def test_the_faster_runs_and_is_remembered(planted, winner):
    planted.times[winner] = 0.5
    for _ in range(2):
        check(AUTO, CASE)
        check(AUTO, CASE)
        assert bool(planted.ran) == (winner == "triton")
        planted.restart()
    assert len(planted.checks) == 1


def test_one_line_says_what_the_wait_is_for(planted, capsys):
    call()
    call(replace(CASE, channels=5))
    (line,) = capsys.readouterr().err.splitlines()
    assert "compiling and checking tomm" in line
    planted.restart()
    call()
    assert capsys.readouterr().err == ""


def test_what_gets_a_check_of_its_own(planted, monkeypatch):
    for same in (CASE, replace(CASE, queries=4), replace(CASE, scale=0.1, seed=1)):
        call(same)
    assert len(planted.checks) == 1
    changes = [
        dict(queries=5),
        dict(ways=3),
        dict(shots=1, ways=4),
        dict(size=(9, 9)),
        dict(channels=5),
        dict(softmax="joint"),
        dict(mask=True),
        dict(dropout=0.1),
        dict(labels=(0, 1, 1)),
    ]
    for change in changes:
        call(replace(CASE, **change))
    CASE("auto", **replace(AUTO, dtype=torch.float16).place(CASE.tensors()))
    monkeypatch.setattr(kernels.launch, "matmul_precision", lambda dtype: "tf32")
    forget_plans()
    call()
    assert len(planted.checks) == len(stored()) == 1 + len(changes) + 2


@pytest.mark.parametrize("changed", ["torch", "triton", "source"])
def test_a_choice_holds_for_one_release_of_everything(planted, monkeypatch, tmp_path, changed):
    call()
    planted.restart()
    if changed == "source":
        (tmp_path / "kernel.py").write_text("changed")
        monkeypatch.setattr(tables, "PACKAGE", tmp_path)
    else:
        monkeypatch.setattr({"torch": torch, "triton": triton}[changed], "__version__", "9.9")
    monkeypatch.setattr(tables, "setting", tables.setting.__wrapped__)
    call()
    assert len(planted.checks) == 2


TRITONS_OWN = {
    "result is off": lambda out: out * 1.001,
    "off by nan": lambda out: out.flatten().index_fill(0, torch.tensor(5), torch.nan).view_as(out),
    "disagrees": lambda out: out if out.shape[1] <= 3 else out.roll(1, 1),  # only at full size
    "CompilationError": raising(triton.CompilationError(None, None, "no such layout")),
    "shared memory": raising(triton.OutOfResources(300_000, 101_376, "shared memory")),
}


@pytest.mark.parametrize("fault", TRITONS_OWN)
def test_a_faulty_kernel_gives_one_warning_and_torch_runs(gpu, fault):
    gpu.plant(output=TRITONS_OWN[fault])
    for _ in range(2):  # the second process reads the choice
        with pytest.warns(RuntimeWarning, match=f"{fault}.*send us.*-m toan_kernels") as caught:
            for case in [replace(CASE, queries=queries) for queries in (6, 6, 20)]:
                check(AUTO, case)
        assert (len(caught), gpu.ran, len(gpu.checks)) == (1, [], 2)
        gpu.restart()


def test_gradients_are_checked_once_they_are_asked_for(gpu):
    gpu.plant(gradient=lambda grad: grad * 1.001)
    call()
    with pytest.warns(RuntimeWarning, match="gradient of key is off"):
        check(AUTO, CASE)
    assert gpu.ran == ["forward"]


@pytest.mark.parametrize(
    "error",
    [
        triton.runtime.errors.PTXASError("`ptxas` failed with error code -2"),
        OSError("No space left on device"),
        RuntimeError("CUDA error: CUBLAS_STATUS_ALLOC_FAILED"),
    ],
    ids=repr,
)
def test_an_error_that_may_pass_is_not_stored(gpu, error):
    gpu.plant(raising(error))
    with pytest.warns(RuntimeWarning, match=type(error).__name__):
        check(AUTO, CASE)
    gpu.restart()
    gpu.plant()
    check(AUTO, CASE)
    assert gpu.ran == ["forward", "backward"]


def test_a_full_gpu_is_the_callers_error_and_is_not_remembered(gpu):
    gpu.plant(raising(torch.OutOfMemoryError("CUDA out of memory")))
    with pytest.raises(torch.OutOfMemoryError):
        call()
    assert (stored(), first_use._backends) == ([], {})


@pytest.mark.parametrize("error", [torch.OutOfMemoryError(), RuntimeError("No available kernel")])
def test_where_torch_cannot_run_the_checked_kernels_do(planted, monkeypatch, error):
    monkeypatch.setitem(torch_backend.FORMULAS, Attention, raising(error))
    call()
    assert (planted.ran, stored()) == (["forward"], [])


def test_the_callers_choice_of_sdpa_kernels_does_not_stop_the_check(planted):
    with sdpa_kernel(SDPBackend.CUDNN_ATTENTION):
        call(replace(CASE, size=(9, 9)))
    assert planted.ran == ["forward"]


def test_an_earlier_device_assert_is_raised_as_the_callers(planted, monkeypatch):
    monkeypatch.setattr(first_use.gpu, "wait_for", raising(RuntimeError("device-side assert")))
    with pytest.raises(RuntimeError, match=r"^device-side assert"):
        call()
    assert stored() == []


def test_a_kernel_that_spoils_the_context_stops_this_process_and_not_the_next(gpu, monkeypatch):
    with monkeypatch.context() as patch:

        def spoil(out):
            patch.setattr(first_use.gpu, "wait_for", raising(RuntimeError("illegal memory access")))
            return out

        gpu.plant(spoil)
        with pytest.raises(RuntimeError, match="spoiled this process's CUDA context"):
            call()
    gpu.restart()
    with pytest.warns(RuntimeWarning, match="illegal memory access"):
        check(AUTO, CASE, wanted=())


def test_ctrl_c_comes_through_at_once_and_the_check_then_stops(gpu, request):
    # A shell's background job starts with Ctrl-C ignored.
    before = signal.signal(signal.SIGINT, signal.default_int_handler)
    request.addfinalizer(lambda: signal.signal(signal.SIGINT, before))
    interrupted, threads = threading.Event(), []

    def compile_slowly(out):
        threads.append(threading.current_thread())
        signal.pthread_kill(threading.main_thread().ident, signal.SIGINT)
        assert interrupted.wait(60), "the caller waited for the check"
        return out

    gpu.plant(compile_slowly)
    with pytest.raises(KeyboardInterrupt):
        call()
    assert threads[0].is_alive()
    interrupted.set()
    threads[0].join()
    assert (len(threads), stored(), first_use._backends) == (1, [], {})


@pytest.mark.parametrize(("hunger", "queries"), [(1, 64), (4, 16), (100, None)])
def test_a_hungry_torch_is_timed_on_fewer_queries_or_not_at_all(
    planted, monkeypatch, hunger, queries
):
    """`hunger` is what the check would take at full size, in units of twice the call's memory."""
    case = replace(CASE, queries=64)
    call_bytes = 4 * (call(case, "torch").numel() + sum(t.numel() for t in case.tensors().values()))
    each = hunger * 2 * call_bytes // 64 - 1
    monkeypatch.setattr(checking._Check, "allocated", lambda self, counts: each * counts.P)
    monkeypatch.setattr(checking, "LEAST_MEMORY", 0)
    monkeypatch.setattr(checking, "FEWEST_ROWS", 4 * 6 * case.ways * case.shots)
    planted.times["torch"] = 0
    call(case)
    assert {x.query.shape[1] for x in planted.timings} == ({queries} if queries else set())
    assert planted.ran == ([] if queries else ["forward"])


@pytest.mark.parametrize(
    "damage",
    [b"", b"\xff\x00{", b"[]", json.dumps({"backend": "torch"}).encode(), "an unknown back end"],
)
def test_a_corrupt_cache_costs_only_time(planted, damage):
    call()
    (path,) = stored()
    good = path.read_bytes()
    path.write_bytes(damage if isinstance(damage, bytes) else good.replace(b'"triton",', b'"x",'))
    planted.restart()
    call()
    assert (len(planted.checks), planted.ran, path.read_bytes()) == (2, ["forward"], good)


def test_a_cache_that_cannot_be_written_costs_only_time(planted, tmp_path):
    (tmp_path / "cache").write_text("a file, which stops root too")
    call()
    call()
    assert (planted.ran, len(planted.checks)) == (["forward"] * 2, 1)


@pytest.mark.filterwarnings("ignore:.*fork")
def test_several_processes_at_once(planted):
    context = multiprocessing.get_context("fork")
    start = context.Barrier(4)

    def work():
        torch.set_num_threads(1)
        start.wait()
        call()
        assert planted.ran == ["forward"]

    processes = [context.Process(target=work) for _ in range(start.parties)]
    for process in processes:
        process.start()
    assert [process.join() or process.exitcode for process in processes] == [0] * start.parties
    call()
    assert (len(stored()), planted.checks) == (1, [])


def test_deterministic_mode_checks_but_uses_no_timing(planted):
    planted.times["torch"] = 0
    call()
    torch.use_deterministic_algorithms(True)
    planted.timings.clear()
    call()
    assert (planted.ran, planted.timings) == (["forward"], [])
    planted.plant(lambda out: -out)
    with pytest.warns(RuntimeWarning, match="disagrees"):
        call(replace(CASE, channels=5))


def test_a_named_back_end_is_never_replaced(gpu):
    gpu.plant(lambda out: -out)
    with pytest.warns(RuntimeWarning, match="disagrees"):
        right = call()
    torch.testing.assert_close(call(backend="triton"), -right)
    assert len(gpu.checks) == 1


def test_a_check_leaves_the_callers_state_and_tensors_alone(planted):
    tensors = {name: x.requires_grad_() for name, x in AUTO.place(CASE.tensors()).items()}
    before = {name: (x.detach().clone(), x._version) for name, x in tensors.items()}
    state = torch.get_rng_state()
    # A checkpoint counts the tensors that are saved under it, so it would notice a check's.
    out = checkpoint(lambda: CASE("auto", **tensors), use_reentrant=False)
    assert all(x.grad is None for x in tensors.values())
    out.sum().backward()
    with torch.inference_mode(), torch.autocast("cpu", torch.float16):
        CASE("auto", **tensors)
    assert set(first_use._backends.values()) == {"triton"}
    assert torch.equal(torch.get_rng_state(), state)
    for name, x in tensors.items():
        assert torch.equal(x, before[name][0]) and x._version == before[name][1]


def test_nothing_that_the_check_leaves_behind_holds_a_tensor_of_the_callers(gpu):
    """Under `torch.compile(mode="reduce-overhead")` it would be a leak in the graph's pool."""
    frames = []

    def keep_the_frames(out):  # as a library's stored traceback does
        if threading.current_thread() is not threading.main_thread():
            frames.extend(frame for frame, _ in traceback.walk_stack(None))
        return out

    gpu.plant(keep_the_frames)
    query, key = torch.randn(2, 6, 4), torch.randn(2, 1, 6, 4)
    storages = [weakref.ref(x.untyped_storage()) for x in (query, key)]
    tk.tomm(query, key, layout="tokens")
    del query, key
    assert frames and [storage() for storage in storages] == [None, None]


def test_the_check_counts_its_memory_without_the_allocators_statistics():
    x = torch.ones(1000)
    with first_use.gpu.Allocations() as allocations:
        (x * 2).view(10, 100).add_(1).sum(0)
    assert allocations.bytes == 4 * (1000 + 100)


def test_the_check_waits_for_its_stream_alone_and_relaxes_the_capture_mode(monkeypatch):
    cuda, driver = mock.MagicMock(), mock.Mock()
    monkeypatch.setattr(torch, "cuda", cuda)
    monkeypatch.setattr(first_use.gpu.ctypes, "CDLL", lambda name: driver)
    with first_use.gpu.beside_the_caller(torch.device("cuda:1")):
        first_use.gpu.wait_for(torch.device("cuda:1"))
    cuda.stream.assert_called_once_with(cuda.current_stream())
    assert cuda.current_stream().synchronize.called and not cuda.synchronize.called
    (mode,) = driver.cuThreadExchangeStreamCaptureMode.call_args.args
    assert mode._obj.value == 2


def test_a_capture_makes_no_check_but_takes_an_earlier_choice(planted, monkeypatch):
    def captured():
        with monkeypatch.context() as patch:
            patch.setattr(first_use.gpu, "is_capturing", lambda device: True)
            check(AUTO, CASE)

    captured()
    assert (planted.checks, planted.ran) == ([], [])
    check(AUTO, CASE)
    planted.restart()
    captured()
    assert (len(planted.checks), planted.ran) == (1, ["forward", "backward"])


@pytest.mark.parametrize("winner", ["torch", "triton"])
def test_compiled_code_makes_the_check_when_it_runs(planted, winner):
    planted.times[winner] = 0.5
    tensors = AUTO.place(CASE.tensors())

    class Align(torch.nn.Module):
        def forward(self, backend, **tensors):
            return tk.tomm(**tensors)

    torch.export.export(Align(), ("auto",), tensors)
    assert planted.checks == []
    torch.compiler.reset()
    got = differentiate(
        torch.compile(Align(), backend="aot_eager", fullgraph=True), "auto", tensors
    )
    assert_within_bounds(got, differentiate(CASE, "reference", tensors))
    assert len(planted.checks) == 1
    # The backward op makes again what the plan saves.
    assert planted.ran == (["forward", "forward", "backward"] if winner == "triton" else [])


def test_a_choice_that_changes_between_the_passes_mixes_nothing_up(planted):
    planted.times["torch"] = 0
    tensors = AUTO.place(CASE.tensors())

    def switch_before_backward(out):
        torch.use_deterministic_algorithms(True)  # whose choice is the kernel
        return out.square().sum()

    with CustomCalls():  # under a dispatch mode, as in a trace, the choice is made inside the op
        got = differentiate(CASE, "auto", tensors, loss=switch_before_backward)
    truth = differentiate(CASE, "reference", tensors, loss=switch_before_backward)
    assert_within_bounds(got, truth)


def test_the_command_shows_what_was_chosen_and_why(gpu, capsys):
    gpu.plant(gradient=lambda grad: -grad)
    gpu.times["triton"] = 25e-6
    call()
    with pytest.warns(RuntimeWarning):
        check(AUTO, CASE)
    command._show_choices(CPU)
    shown = capsys.readouterr().out
    assert "triton for tomm (float32, query ≤64×4" in shown and "triton 25 µs" in shown
    assert "torch for tomm (float32" in shown and "with gradients" in shown
    assert "gradient of key" in shown


def test_tuning_without_a_gpu_says_so():
    with pytest.raises(SystemExit, match="PyTorch sees no GPU"):
        command.main(["tune"])


def run_blocks(backend, dtype=torch.float32):
    """Every kernel of the conv block and of the moments: a training step, and then inference."""
    torch.manual_seed(0)
    blocks = torch.nn.Sequential(
        ConvBlock(3, 8, padding=0, pool=True, backend=backend),
        ConvBlock(8, 8, padding=1, pool=True, slope=0.2, backend=backend),
    )
    relate, images = tk.GPBP(8, 8, 2, backend=backend), torch.rand(4, 3, 12, 12)
    with torch.autocast("cpu", dtype, enabled=dtype != torch.float32):
        maps = blocks(images)
        with torch.no_grad():
            inferred = blocks.eval()(images), blocks[1].finish(maps)
        z = relate(maps.expand(4, -1, -1, -1, -1), maps)
    z.float().square().mean().backward()
    return *inferred, z, blocks[0].conv.weight.grad


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16], ids=str)
def test_the_block_kernels_pass_their_check(gpu, capsys, dtype):
    run_blocks("auto", dtype)
    checked = {key.op for key in first_use._backends}
    assert checked >= {"stem", "stem_moments", "normalise", "activate", "conv", "fold", "moments"}
    assert checked >= {"batch_fold", "track"}
    assert set(first_use._backends.values()) == {"triton"}
    assert capsys.readouterr().err.count("the conv blocks") == 1
    gpu.restart()
    run_blocks("auto", dtype)
    assert capsys.readouterr().err == ""


@pytest.mark.parametrize(
    ("op", "plan", "step"),
    [
        ("activate", "ActivatePlan", "forward"),
        ("batch_fold", "BatchFoldPlan", "backward"),
        ("batch_fold", "BatchFoldPlan", "forward"),
        ("conv", "ConvPlan", "forward"),
        ("fold", "FoldPlan", "forward"),
        ("moments", "MomentsPlan", "forward"),
        ("moments_gradient", "MomentsGradientPlan", "forward"),
        ("normalise", "NormalisePlan", "backward"),
        ("normalise", "NormalisePlan", "forward"),
        ("stem", "StemPlan", "backward"),
        ("stem", "StemPlan", "forward"),
        ("stem_moments", "StemMomentsPlan", "forward"),
        ("track", "TrackPlan", "forward"),
    ],
)
def test_a_wrong_block_kernel_gives_one_warning_and_pytorch_runs(gpu, monkeypatch, op, plan, step):
    right = getattr(getattr(kernels, plan), step)

    def spoiled(out):
        if torch.is_tensor(out):
            return 1.1 * out
        last = max(i for i, tensor in enumerate(out) if tensor is not None and tensor.any())
        return *out[:last], 1.1 * out[last], *out[last + 1 :]

    def wrong(*args):
        out = right(*args)
        return (spoiled(out[0]), out[1]) if step == "forward" else spoiled(out)

    monkeypatch.setattr(getattr(kernels, plan), step, wrong)
    gpu.times["torch"] = 0.5
    with pytest.warns(RuntimeWarning, match="Triton disagrees") as caught:
        got = run_blocks("auto")
    (warning,) = caught
    assert f"for {op} (" in str(warning.message)
    torch.testing.assert_close(got, run_blocks("reference"), rtol=1e-3, atol=1e-4)
