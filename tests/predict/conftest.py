import pytest

from tests.training.conftest import data, matmul_precision, toan  # noqa: F401
from tests.training.helpers import EPISODE, MODEL, write_classes
from toan.cli import main


@pytest.fixture(scope="session")
def trained(data, tmp_path_factory):  # noqa: F811
    """Trained for long enough that different images get clearly different scores."""
    run = tmp_path_factory.mktemp("runs") / "trained"
    schedule = ["--episodes", "60", "--val-every", "60", "--log-every", "10"]
    assert main(["train", str(data), "--out", str(run), *EPISODE, *MODEL, *schedule]) == 0
    return run


@pytest.fixture(scope="session")
def support(tmp_path_factory):
    """Classes a, b and c, with 1, 2 and 3 shots. Tests that change it work on a copy."""
    folder = tmp_path_factory.mktemp("support")
    for shots, name in enumerate("abc", start=1):
        write_classes(folder, name, images=shots, seed=shots)
    return folder


@pytest.fixture(scope="session")
def queries(tmp_path_factory):
    """More images than one batch holds, and larger than the model's."""
    folder = write_classes(tmp_path_factory.mktemp("queries"), "wxyz", images=3, size=40, seed=9)
    return sorted(folder.glob("*/*.png"))
