"""The settings of a test."""

from dataclasses import dataclass

from toan.evaluation.accuracy import STATISTICS
from toan.runtime.options import Checked, Option

WAYS = Option(5, "classes in an episode", least=2)
SHOTS = Option(1, "support images a class")
QUERIES = Option(15, "query images a class")
SPLIT_SEED = Option(None, "draws a split that isn't a list", least=0)
PART = Option("test", "which part of the split", ("test", "val", "train", "all"))
RESIZE = Option(None, "read images at this side, and test on their centre")


@dataclass(frozen=True)
class Protocol(Checked):
    """How to test. The papers test ten times on 1,000 episodes."""

    ways: int = WAYS.field()
    shots: int = SHOTS.field()
    queries: int = QUERIES.field()
    episodes: int = Option(10_000, "how many to test on", least=2).field()
    statistics: str = Option(
        "running", "of batch norm; only with running does no query affect another", STATISTICS
    ).field()
    seed: int = Option(0, "of the episodes", least=0).field()
