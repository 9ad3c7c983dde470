"""The C++ kernels share PyTorch's thread pool."""

from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import pytest
import torch

from .accuracy import assert_same_bits, assert_within_bounds, check, differentiate
from .cases import PATHS

# Enough pairs and tiles that every thread gets several.
CASES = {name: replace(case, queries=7, ways=3, size=(11, 13)) for name, case in PATHS.items()}


@pytest.fixture
def set_threads():
    before = torch.get_num_threads()
    yield torch.set_num_threads
    torch.set_num_threads(before)


@pytest.mark.parametrize("threads", [1, 4])
@pytest.mark.parametrize("case", CASES.values(), ids=CASES)
def test_thread_counts(simd, set_threads, case, threads):
    set_threads(threads)
    first = check(simd, case)
    tensors = simd.place(case.tensors())
    for _ in range(3):
        assert_same_bits(differentiate(case, "cpu", tensors), first)


def test_more_threads_than_work(simd, set_threads):
    set_threads(4)
    for case in PATHS.values():
        check(simd, replace(case, queries=1, ways=1, shots=1, size=(3, 3)))


def test_calls_from_two_python_threads(simd, set_threads):
    set_threads(2)
    work = [(case, simd.place(case.tensors())) for case in CASES.values()]

    def run(job):
        torch.set_num_threads(2)  # OpenMP keeps this count for each calling thread
        return differentiate(job[0], "cpu", job[1])

    expected = [run(job) for job in work]
    with ThreadPoolExecutor(2) as pool:
        for got, alone in zip(pool.map(run, work * 3), expected * 3, strict=True):
            assert_same_bits(got, alone)


@pytest.mark.filterwarnings("ignore:.*fork")
def test_forked_loader_worker(simd, set_threads):
    set_threads(2)
    case = CASES["tomm_gpbp+conv"]
    tensors = simd.place(case.tensors())
    expected = case("cpu", **tensors)  # starts the pool, whose threads the child doesn't inherit
    loader = torch.utils.data.DataLoader(
        [0],
        collate_fn=lambda _: case("cpu", **tensors).tolist(),
        num_workers=1,
        multiprocessing_context="fork",
        timeout=120,
    )
    (got,) = loader
    assert_within_bounds({"out": torch.tensor(got)}, {"out": expected})
