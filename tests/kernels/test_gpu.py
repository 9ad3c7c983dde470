"""What only a GPU can show: races, graph capture, streams, a second device."""

from dataclasses import replace

import pytest
import torch

import toan_kernels as tk

from .accuracy import assert_same_bits, check, differentiate, relative_error
from .cases import PATHS, Case

PAPER = dict(size=(19, 19), key_channels=64, channels=64, groups=4, bilinear_dim=256, ways=5)

every_path = pytest.mark.parametrize("case", PATHS.values(), ids=PATHS)


def _square_sum(out):
    return out.float().square().sum() / 64  # made on the device, as capture requires


@every_path
def test_repeats_give_the_same_bits(gpu, case):
    case = replace(case, queries=25, conv=case.conv and 64, biases=(), **PAPER)
    tensors = gpu.place({name: torch.randn(shape) / 4 for name, shape in case.shapes().items()})
    first = differentiate(case, "triton", tensors, loss=_square_sum)
    for _ in range(30):
        assert_same_bits(differentiate(case, "triton", tensors, loss=_square_sum), first)


def capture(step):
    stream = torch.cuda.Stream()
    stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream):
        step()
    torch.cuda.current_stream().wait_stream(stream)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        results = step()
    return graph, results


@every_path
def test_graph_replay_follows_new_inputs(gpu, case):
    static = gpu.place(case.tensors())
    graph, results = capture(lambda: differentiate(case, "triton", static, loss=_square_sum))
    for name, tensor in replace(case, seed=1).tensors().items():
        static[name].copy_(tensor)
    graph.replay()
    assert_same_bits(results, differentiate(case, "triton", static, loss=_square_sum))


def test_graph_replay_follows_new_labels_and_survives_bad_ones(gpu):
    tensors = gpu.place(Case("tomm", labels=(0, 1, 1, 0)).tensors())
    labels = torch.tensor([0, 1, 1, 0], device="cuda")

    def step():
        def tomm(backend, **tensors):
            return tk.tomm(**tensors, labels=labels, ways=2, backend=backend)

        return differentiate(tomm, "triton", tensors, loss=_square_sum)

    graph, results = capture(step)
    for values in ([2**40, -(2**40), 2, -1], [0, 0, 0, 0], [1, 1, 0, 1]):
        labels.copy_(torch.tensor(values))
        graph.replay()
        torch.cuda.synchronize()  # an access out of bounds would raise here
    assert_same_bits(results, step())


@every_path
def test_tensors_on_another_device_than_the_current_one(gpu, case):
    if torch.cuda.device_count() < 2:
        pytest.skip("needs two GPUs")
    with torch.cuda.device(0):
        got = check(replace(gpu, device="cuda:1"), case)
        assert torch.cuda.current_device() == 0
    assert {result.device.index for result in got.values()} == {1}


@pytest.mark.filterwarnings("error:toan_kernels")
def test_auto_makes_its_check_in_the_warm_up_and_is_then_captured(gpu):
    torch.use_deterministic_algorithms(False)
    case = replace(PATHS["tomm_distance"], queries=3)
    static = gpu.place(case.tensors())
    graph, results = capture(lambda: differentiate(case, "auto", static, loss=_square_sum))
    graph.replay()
    exact = {name: tensor.double() for name, tensor in static.items()}
    truth = differentiate(case, "reference", exact, loss=_square_sum)
    bound = 1e-4 if gpu.full_precision else 4 * torch.finfo(torch.bfloat16).eps
    assert max(relative_error(results[name], truth[name]) for name in truth) < bound


@pytest.mark.filterwarnings("error:toan_kernels")
@pytest.mark.parametrize("op", ["tomm", "tomm_distance", "gpbp", "nearest"])
def test_the_first_call_takes_at_most_twice_the_memory_more(gpu, op, monkeypatch, tmp_path):
    from toan_kernels.backends import first_use
    from toan_kernels.backends.triton import samples, workloads

    torch.use_deterministic_algorithms(False)
    monkeypatch.setattr(first_use, "_backends", {})
    monkeypatch.setattr(first_use.store, "cache_folder", lambda device: tmp_path)
    shapes = workloads.inputs(op, replace(workloads.PAPER, queries=300), gpu.dtype)

    def peak(function):
        torch.cuda.reset_peak_memory_stats()
        before = torch.cuda.memory_allocated()
        function()
        return torch.cuda.max_memory_allocated() - before

    def inputs():
        return samples.sample(op, shapes, samples.counts_of(shapes), torch.device("cuda", 0))

    def call():
        x = inputs()
        samples.on_triton(x, torch.ones_like(samples.on_triton(x, None)["result"]))

    x = inputs()
    workspaces = 2 * (33 << 20)  # cuBLAS takes them once for each thread, and keeps them
    allowed = max(2 * peak(call), first_use.check.LEAST_MEMORY) + workspaces
    assert peak(lambda: first_use.winner(x, True)) <= allowed


@pytest.mark.filterwarnings("error:toan_kernels")
def test_graph_replay_by_the_compiler_may_make_the_first_call(gpu, monkeypatch, tmp_path):
    """Its warm-up raises if the first-use check leaves a tensor in the graph's pool."""
    from toan_kernels.backends import first_use

    torch.use_deterministic_algorithms(False)
    monkeypatch.setattr(first_use, "_backends", {})
    monkeypatch.setenv("TRITON_CACHE_DIR", str(tmp_path))

    def loss(backend, query, key):
        best = tk.nearest(query, key, k=3, backend=backend).values
        return tk.tomm_distance(query, key, backend=backend).mean() + best.sum()

    torch.compiler.reset()
    compiled = torch.compile(loss, mode="reduce-overhead", fullgraph=True)
    for seed in range(3):  # the warm-up, the capture and a replay
        tensors = gpu.place(Case("nearest", size=(9, 9), key_channels=64, seed=seed).tensors())
        torch.compiler.cudagraph_mark_step_begin()
        got = differentiate(compiled, "auto", tensors, loss=torch.clone)
        exact = {name: tensor.double() for name, tensor in tensors.items()}
        truth = differentiate(loss, "reference", exact, loss=torch.clone)
        bound = 1e-4 if gpu.full_precision else 4 * torch.finfo(torch.bfloat16).eps
        assert max(relative_error(got[name], truth[name]) for name in truth) < bound
