"""The global random generators of PyTorch, Python and NumPy, which a Dataset's transforms use."""

import random
from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np
import torch


@contextmanager
def seeded(seed: int) -> Iterator[None]:
    """Seed all three for the block, with a value below 2**32, and then put their states back."""
    torch_state, python_state = torch.get_rng_state(), random.getstate()
    numpy_state = np.random.get_state()
    torch.default_generator.manual_seed(seed)
    random.seed(seed)
    # All three are Mersenne Twisters. With a bare seed, NumPy's would repeat PyTorch's numbers.
    np.random.seed([seed, 1])
    try:
        yield
    finally:
        torch.set_rng_state(torch_state)
        random.setstate(python_state)
        np.random.set_state(numpy_state)


def next_numbers() -> tuple[float, float, float]:
    """Draw from each generator. After one seed, other numbers show that something drew first."""
    return (
        torch.rand((), dtype=torch.float64, device="cpu").item(),
        random.random(),
        np.random.rand(),
    )
