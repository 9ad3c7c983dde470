"""No large attention matrix, no per-shot map and no Z reaches memory, forward or backward.

Plain PyTorch does allocate each of them, which shows that the measurement can see one.
"""

import itertools
from dataclasses import replace

import pytest
import torch
from torch.profiler import ProfilerActivity, profile

from benchmarks.speed.baselines import plain
from toan_kernels.backends.torch import chunks

from .accuracy import Target, differentiate
from .cases import Case

# A GPU's scratch tensors, which tests/triton_kernels bounds, would hold these small cases whole.
on_the_cpu = pytest.mark.skipif(torch.cuda.is_available(), reason="too small for a GPU")


def peak_elements(function, backend, tensors, wanted):
    """The most that PyTorch's allocator held at once, in float32 elements."""
    with profile(activities=[ProfilerActivity.CPU], profile_memory=True) as profiler:
        differentiate(function, backend, tensors, wanted, loss=lambda out: out.sum())
    events = [e for e in profiler.profiler.kineto_results.events() if e.name() == "[memory]"]
    events.sort(key=lambda event: event.start_ns())
    return max(itertools.accumulate(event.nbytes() for event in events)) // 4


def assert_never_holds(elements, target, case, wanted=None, control=None):
    tensors = target.place(case.tensors())
    assert peak_elements(control or case, "reference", tensors, wanted) >= elements
    assert peak_elements(case, target.backend, tensors, wanted) < elements


@pytest.mark.parametrize(("op", "wanted"), [("tomm", None), ("tomm_gpbp", ())])
def test_no_attention_matrix(fast, op, wanted):
    case = Case(op, queries=1, ways=1, shots=1, size=(24, 24), bilinear_dim=16)
    assert_never_holds(576 * 576, fast, case, wanted)


def test_no_map_for_each_shot(fast):
    case = Case("tomm", queries=1, ways=1, shots=24, size=(8, 16), key_size=(1, 2), channels=64)
    assert_never_holds(24 * 128 * 64, fast, case, control=lambda _, **t: plain.tomm(**t))


@on_the_cpu
def test_no_prototypes_in_the_fused_forward(fast):
    sizes = dict(size=(8, 16), key_size=(1, 2), channels=64, bilinear_dim=8)
    case = Case("tomm_gpbp", queries=1, ways=16, shots=1, **sizes)
    if fast.backend == "triton":  # in float32 its two ops run in turn
        fast = replace(fast, dtype=torch.float16)
    assert_never_holds(16 * 128 * 64 * fast.dtype.itemsize // 4, fast, case, wanted=())


@pytest.mark.parametrize(("op", "wanted"), [("gpbp", None), ("tomm_gpbp", ())])
def test_no_relation_tensor_under_the_conv(fast, op, wanted):
    sizes = dict(size=(18, 18), key_size=(1, 2), channels=4, groups=1, bilinear_dim=128, conv=2)
    case = Case(op, queries=1, ways=8, shots=1, key_channels=4, **sizes)
    assert_never_holds(8 * 324 * 128, fast, case, wanted)


@on_the_cpu
def test_no_prototypes_for_a_distance(fast):
    case = Case(
        "tomm_distance", queries=4, ways=12, shots=1, size=(8, 16), key_size=(1, 2), channels=64
    )
    assert_never_holds(4 * 12 * 128 * 64, fast, case)


@pytest.mark.parametrize(
    ("case", "elements"),
    [
        (Case("tomm", size=(8, 8), key_channels=2, channels=1), 4 * 64 * 64),
        (Case("tomm_distance", ways=16, shots=1, key_size=(1, 2), channels=64), 16 * 25 * 64),
        (Case("gpbp", size=(9, 9), channels=2, bilinear_dim=128, conv=2), 2 * 81 * 128),
    ],
    ids=["attention", "prototypes", "relation"],
)
def test_the_torch_back_end_holds_one_chunk(monkeypatch, case, elements):
    monkeypatch.setattr(chunks, "CPU_ELEMENTS", elements)
    assert_never_holds(32 * elements, Target("torch"), replace(case, queries=32))


@on_the_cpu
@pytest.mark.parametrize("metric", ["dot", "euclidean"])
def test_no_similarity_matrix(each, metric):
    case = Case("nearest", queries=1, ways=1, shots=1, size=(24, 24), key_channels=4, metric=metric)
    if each.interpreted and metric == "euclidean":
        pytest.skip("slow in the interpreter, and it has the same tiles as dot")
    if each.backend == "torch" and not each.large:
        pytest.skip("one of its tiles holds this case whole")
    assert_never_holds(576 * 576, each, case)


@on_the_cpu
@pytest.mark.parametrize("backend", ["cpu", "torch"])
@pytest.mark.parametrize(
    "sizes",
    [
        dict(queries=1, size=(16, 16), ways=1, shots=1, key_size=(1, 100_000), metric="euclidean"),
        dict(queries=4, size=(8, 8), ways=500, labels=(*range(500),) * 2, key_size=(8, 16), k=1),
    ],
    ids=["bank", "classes"],
)
def test_nearest_adds_under_64_mib(backend, sizes):
    """The similarities alone would be 100 MB or more."""
    case = Case("nearest", key_channels=8, **sizes)
    tensors = Target(backend).place(case.tensors())
    assert 4 * peak_elements(case, backend, tensors, None) < 64 * 2**20


@pytest.mark.parametrize("backend", ["cpu", "torch"])
@pytest.mark.parametrize("op", ["tomm", "tomm_distance", "nearest"])
def test_memory_grows_in_step_with_the_labelled_classes(backend, op):
    def peak(ways):
        case = Case(op, size=(1, 1), ways=ways, labels=(0, *range(ways)), softmax="joint")
        return peak_elements(case, backend, Target(backend).place(case.tensors()), None)

    assert peak(2000) < 5 * peak(500)
