"""The report's checks: a share of tests/kernels, whose time goes nearly all into compiling."""

import os
import re
import zlib
from pathlib import Path
from typing import Any

from .jobs import Send

TESTS = Path(__file__).resolve().parents[2] / "tests" / "kernels"

EVERY_TYPE = ("bfloat16", "float32", "tf32", "float16")
BFLOAT16 = EVERY_TYPE[:1]
# Each shape and type compiles its own variant of a kernel, so by default Triton runs only these
# tests, in these types and in this order: about 120 variants, which one core compiles in time.
# `*` stands for the target in a test's name.
ESSENTIAL = {
    "test_options[*-tomm-three-shots]": EVERY_TYPE,
    "test_options[*-tomm_distance-three-shots]": EVERY_TYPE,
    "test_options[*-gpbp+conv-padded]": EVERY_TYPE,
    "test_fused_forward[*-tomm_gpbp+conv-padded]": EVERY_TYPE,
    "test_one_pass": EVERY_TYPE,  # the CUDA kernel, which is skipped on any GPU but Hopper
    "test_gpbp_has_tritons_gradients": ("bfloat16", "tf32"),
    "test_scores_that_round[*": ("bfloat16", "float32"),
    "test_copies_of_a_key_are_found_in_order[*": ("bfloat16", "float32"),
    "test_block_kernels[*-stem-": EVERY_TYPE,
    "test_block_kernels[*-block-": EVERY_TYPE,
    "test_block_kernels[*-statistics-": EVERY_TYPE,
    "test_full_sizes[*-tomm-1-shot]": ("bfloat16", "float32"),
    "test_full_sizes[*-gpbp+conv-1024]": ("bfloat16", "tf32"),
    "test_full_sizes[*-tomm_gpbp+conv-inference]": ("bfloat16", "tf32"),
    "test_repeats_give_the_same_bits[*": BFLOAT16,
    "test_graph_replay": BFLOAT16,
    "test_tensors_on_another_device": BFLOAT16,
    "test_mask_and_dropout[*-per-shot": BFLOAT16,
    "test_mask_and_dropout[*-one-shot": BFLOAT16,
    "test_mask_and_dropout[*-wide": BFLOAT16,
    "test_tile_remainders[*-tomm-640-channels]": BFLOAT16,
    "test_full_sizes[*-tomm_distance-5-shot]": BFLOAT16,
    "test_extreme_logits[*-tomm-per_shot": BFLOAT16,
    "test_nan_stays_in_its_query[*": BFLOAT16,
    "test_more_pairs_than_a_grid_axis_holds[*-tomm]": ("float32",),
}
REHEARSED = "test_options[*-tomm-three-shots]", "test_graph_replay"


def matches(pattern: str, test: str) -> bool:
    return re.match(re.escape(pattern).replace(r"\*", r"\w+-\w+(-large)?"), test) is not None


def choose(tests: list[str], backend: str, scope: str) -> list[str]:
    """Those of `tests` to run on `backend`, the most telling first. `scope` is "essential", "all"
    or "rehearsal"."""
    names = "(triton|cuda)" if backend == "triton" else backend
    tests = [test for test in tests if re.search(rf"[\[-]{names}-", test)]
    if scope == "rehearsal":
        return [test for test in tests if any(matches(pattern, test) for pattern in REHEARSED)]
    essential = [
        test
        for pattern, types in ESSENTIAL.items()
        for kind in types
        for test in tests
        if matches(pattern, test) and re.search(f"{names}-{kind}", test)
    ]
    if scope == "essential" and backend == "triton":
        return list(dict.fromkeys(essential))
    # In no order, so that no type waits for all of another.
    others = sorted(tests, key=lambda test: zlib.crc32(test.encode()))
    return list(dict.fromkeys(essential + others))


class Shard:
    """A pytest plugin that keeps a share of the chosen tests, and sends each one's outcome."""

    def __init__(self, backend: str, scope: str, share: slice, send: Send) -> None:
        self.backend, self.scope, self.share, self.send = backend, scope, share, send

    def pytest_collection_finish(self, session: Any) -> None:
        chosen = choose([item.name for item in session.items], self.backend, self.scope)
        items = [item for name in chosen for item in session.items if item.name == name]
        session.items[:] = items[self.share]
        self.send(("collected", [item.nodeid for item in session.items]))

    def pytest_collectreport(self, report: Any) -> None:
        if report.failed:
            self.send(("error", report.longreprtext))

    def pytest_runtest_logreport(self, report: Any) -> None:
        if report.when == "call" or not report.passed:
            self.send(("test", (report.nodeid, report.outcome, report.longreprtext)))


def run(backend: str, scope: str, share: slice, send: Send) -> None:
    import pytest
    import torch

    torch.set_num_threads(1)
    os.environ["PYTEST_DISABLE_PLUGIN_AUTOLOAD"] = "1"  # whatever else is installed stays out
    options = ["--tb=short", "--no-header", "--no-summary", "-qqq", "-p", "no:cacheprovider"]
    # A file that can't be imported is reported, and costs only its own tests.
    options += ["--continue-on-collection-errors"]
    status = pytest.main([str(TESTS), *options], [Shard(backend, scope, share, send)])
    if status not in (pytest.ExitCode.OK, pytest.ExitCode.TESTS_FAILED):
        raise RuntimeError(f"pytest ended with {status!r}")
