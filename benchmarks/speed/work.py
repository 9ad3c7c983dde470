"""What a race needs to know about its row."""

from abc import ABC, abstractmethod
from dataclasses import replace
from typing import Any

import torch

from benchmarks.speed.baselines.variant import TORCH_BACKEND, Variant
from benchmarks.speed.judge import Judge
from benchmarks.speed.timing import Run, Setup

# Alternatives for some fields of a variant, each as the changes that it makes.
Stage = list[dict[str, Any]]


class Work(ABC):
    """One row of a table: a hashable description that can build each contender. Its `str` is the
    row's key in a results file."""

    dtype: torch.dtype | None = None  # None: the setup's

    @abstractmethod
    def plain(self, setup: Setup) -> Run: ...

    @abstractmethod
    def best(self, setup: Setup, variant: Variant) -> Run: ...

    @abstractmethod
    def fused(self, setup: Setup) -> Run: ...

    @abstractmethod
    def stages(self, setup: Setup) -> list[Stage]:
        """The choices that make a variant, in the order of the search, likeliest first."""

    def baseline(self, setup: Setup, variant: Variant) -> Run:
        if variant == TORCH_BACKEND:
            return self.fused(replace(setup, backend="torch"))
        return self.best(setup, variant)

    def compiled(self, variant: Variant) -> list[Variant]:
        """What torch.compile may make of the fastest eager variant."""
        return [replace(variant, compiled=True)]

    def lean(self, ranked: list[Variant]) -> list[Variant]:
        """Variants that trade time for memory, given the search's variants, fastest first."""
        return []

    def judge(self, setup: Setup) -> Judge:
        return Judge(setup, self.plain)

    def libraries(self, setup: Setup, judge: Judge) -> dict[str, Run]:
        """Other libraries that can do this work and are installed, each checked by the judge."""
        return {}

    def describe(self, setup: Setup) -> dict[str, Any]:
        """What the tables need besides the times."""
        return {}
