"""What a command does to PyTorch's global switches, with a stand-in for the GPU."""

import random
import threading
from contextlib import nullcontext

import numpy as np
import pytest
import torch

from toan.runtime.compute import Compute, default_device, without_autocast

matmul = torch.backends.cuda.matmul


@pytest.fixture
def pretend_cuda(monkeypatch):
    stand_ins = {
        "is_available": lambda: True,
        "device_count": lambda: 1,
        "current_device": lambda: 0,
        "device": lambda _: nullcontext(),
        "set_device": lambda _: None,
        "get_rng_state": lambda _: None,
        "set_rng_state": lambda *_: None,
    }
    for name, function in stand_ins.items():
        monkeypatch.setattr(torch.cuda, name, function)
    monkeypatch.setattr("toan.runtime.compute.default_device", default_device)
    matmul.allow_tf32 = False
    matmul.fp32_precision = "none"  # as when PyTorch starts
    yield
    torch.backends.mkldnn.matmul.fp32_precision = "none"  # set_float32_matmul_precision sets it


def test_tf32_is_on_for_the_length_of_a_command(pretend_cuda):
    with Compute().isolated():
        assert matmul.fp32_precision == "tf32"
        assert matmul.allow_tf32  # which raises if the old switch disagrees with the new
        assert torch.get_float32_matmul_precision() == "high"
    assert matmul.fp32_precision == "none"
    assert torch.get_float32_matmul_precision() == "highest"


@pytest.mark.parametrize(
    ("choose", "precision"),
    [
        (lambda: setattr(matmul, "fp32_precision", "tf32"), "tf32"),
        (lambda: setattr(matmul, "fp32_precision", "ieee"), "ieee"),
        (lambda: setattr(matmul, "allow_tf32", False), "ieee"),
        (lambda: torch.set_float32_matmul_precision("highest"), "ieee"),
    ],
)
def test_the_users_choice_of_precision_stands(pretend_cuda, choose, precision):
    choose()
    with Compute().isolated():
        assert matmul.fp32_precision == precision
    assert matmul.fp32_precision == precision


def test_all_three_generators_are_put_back():
    def seed():
        torch.manual_seed(1), random.seed(1), np.random.seed(1)

    def draw():
        return torch.rand(()).item(), random.random(), np.random.rand()

    seed()
    expected = draw()
    seed()
    with Compute(device="cpu").isolated():
        draw()
    assert draw() == expected


def test_threads_keep_their_own_autocast():
    """The first thread enters under autocast, and leaves while the second is still inside."""
    first_in, second_in, first_out = (threading.Event() for _ in range(3))

    @without_autocast()
    def wait(entered, until):
        entered.set()
        until.wait(timeout=10)

    def first():
        with torch.autocast("cpu"):
            wait(first_in, second_in)
            after.append(torch.is_autocast_enabled("cpu"))
        first_out.set()

    after = []
    thread = threading.Thread(target=first)
    thread.start()
    first_in.wait()
    wait(second_in, first_out)
    thread.join()
    assert after == [True]
    assert not torch.is_autocast_enabled("cpu")
