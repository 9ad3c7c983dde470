import pytest
import torch

from tests.training.helpers import TINY, Result, write_classes
from toan.cli import main


@pytest.fixture(scope="session")
def data(tmp_path_factory):
    """16 classes, which the default split makes 6 / 5 / 5."""
    return write_classes(tmp_path_factory.mktemp("data") / "spots", [f"c{i:02}" for i in range(16)])


@pytest.fixture(scope="session")
def trained(data, tmp_path_factory):
    """A finished run that was never stopped. Tests that change it work on a copy."""
    run = tmp_path_factory.mktemp("runs") / "trained"
    assert main(["train", str(data), "--out", str(run), *TINY]) == 0
    return run


@pytest.fixture(autouse=True)
def matmul_precision():
    """On CUDA a command turns TF32 on, which must not outlast its test."""
    matmul = torch.backends.cuda.matmul
    before = matmul.fp32_precision
    yield
    if matmul.fp32_precision != before:
        matmul.allow_tf32 = before == "tf32"
        matmul.fp32_precision = before


@pytest.fixture
def toan(capsys):
    """Runs the command line in this process."""

    def call(*args):
        capsys.readouterr()
        try:
            status = main([str(arg) for arg in args])
        except SystemExit as exit:
            status = exit.code
        return Result(status, *capsys.readouterr())

    return call


@pytest.fixture
def train(toan, data, tmp_path):
    """Trains as `trained` was, into tmp_path / "run". A flag given here wins."""
    return lambda *args: toan("train", data, "--out", tmp_path / "run", *TINY, *args)
