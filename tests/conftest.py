import gc
import os
from pathlib import Path

import pytest
import torch

if torch.cuda.is_available():
    # Both read CUDA_VISIBLE_DEVICES once, and must do so before any test empties it.
    torch.cuda.init()
    torch.cuda.device_count()
else:
    os.environ.setdefault("TRITON_INTERPRET", "1")

TESTS_OF_TOAN = {"data", "models", "predict", "training", "test_readme.py"}

# A forked child must not collect what earlier tests left: the destructor of a process group, for
# one, waits for threads that only the parent has.
if hasattr(os, "fork"):
    os.register_at_fork(after_in_child=gc.freeze)


def pytest_addoption(parser):
    parser.addoption("--slow", action="store_true", help="also run the tests marked slow")


def pytest_collection_modifyitems(config, items):
    if not config.getoption("--slow"):
        for item in items:
            if item.get_closest_marker("slow"):
                item.add_marker(pytest.mark.skip(reason="slow: run with --slow"))


@pytest.hookimpl(wrapper=True)
def pytest_runtest_protocol(item):
    """The tests of `toan` and their fixtures run on the CPU, unless they ask for "cuda" by name.

    The processes that they start see no GPU.
    """
    with pytest.MonkeyPatch.context() as patch:
        if any(item.path.is_relative_to(Path(__file__).parent / name) for name in TESTS_OF_TOAN):
            patch.setattr("toan.runtime.compute.default_device", lambda: "cpu")
            patch.setenv("CUDA_VISIBLE_DEVICES", "")
        return (yield)


@pytest.fixture(scope="session")
def shared():
    """The folder of real data sets' files, which is not part of the repository."""
    folder = Path(__file__).resolve().parents[2] / "shared" / "data"
    if not folder.is_dir():
        pytest.skip(f"needs the real data sets' files in {folder}")
    return folder


@pytest.fixture(scope="session", autouse=True)
def _private_image_cache(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("TOAN_CACHE", str(tmp_path_factory.mktemp("image-cache")))
        yield
