"""The global random generators of PyTorch, Python and NumPy, which a Dataset's transforms use."""

import random
from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np
import torch

from toan.runtime.generators import restoring_generators


@contextmanager
def seeded(seed: int) -> Iterator[None]:
    """Seed all three for the block, with a value below 2**32, and then put their states back."""
    with restoring_generators():
        torch.default_generator.manual_seed(seed)
        random.seed(seed)
        # All three are Mersenne Twisters. With a bare seed, NumPy's would repeat PyTorch's numbers.
        np.random.seed([seed, 1])
        yield


def next_numbers() -> tuple[float, float, float]:
    """Draw from each generator. After one seed, other numbers show that something drew first."""
    return (
        torch.rand((), dtype=torch.float64, device="cpu").item(),
        random.random(),
        np.random.rand(),
    )
