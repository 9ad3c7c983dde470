"""The settings that decide a run's result. Their defaults are the papers' protocol."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from toan.errors import InputError

PRECISIONS = ("float32", "bfloat16")


@dataclass(frozen=True)
class Settings:
    """Stored under "training" in a run's configuration. Intervals are counted in episodes."""

    ways: int = 5
    shots: int = 1
    queries: int = 15
    episodes: int = 300_000
    episodes_per_step: int = 1
    lr: float = 1e-3
    halve_every: int = 100_000
    clip: float = 0.5
    precision: str = "float32"
    val_every: int = 2_000
    val_episodes: int = 500
    seed: int = 0

    @classmethod
    def with_defaults(cls, given: Mapping[str, Any], processes: int) -> "Settings":
        """By default a process trains one episode a step, and a short run validates on few."""
        between = min(given.get("episodes", cls.episodes), given.get("val_every", cls.val_every))
        val_episodes = min(max(between // 4, 10), cls.val_episodes)
        return cls(**{"episodes_per_step": processes, "val_episodes": val_episodes, **given})

    def check(self, processes: int) -> None:
        step = self.episodes_per_step
        if step % processes:
            raise InputError(
                f"--episodes-per-step is {step}, which {processes} processes can't share equally"
            )
        if self.episodes % step:
            raise InputError(
                f"--episodes must be a multiple of the {step} episodes in a step, such as "
                f"{self.episodes + -self.episodes % step}; got {self.episodes}"
            )
        if self.val_episodes == 1:
            raise InputError("--val-episodes must be 0, or at least 2 to give an interval; got 1")

    def learning_rate(self, episode: int) -> float:
        return self.lr * 0.5 ** (episode // self.halve_every)

    def due(self, done: int, every: int) -> bool:
        """Whether the step that ended at episode `done` was the last, or passed a multiple."""
        return done == self.episodes or done % every < self.episodes_per_step
