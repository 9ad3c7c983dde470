"""What a recipe is."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from torch import Tensor

from toan.models import FewShotModel
from toan.training.batches import Batches
from toan.training.objectives import Objective
from toan.training.optimizer import MuonAdam
from toan.training.settings import Settings

SMALLEST_EPISODE_CROP = 0.75  # of the image's side, where crops have the size that testing uses
FEWEST_VAL_EPISODES = 10


@dataclass(frozen=True)
class Start:
    """What a new run starts from, which its defaults follow."""

    class_sizes: Sequence[int] = ()  # the images of each training class
    processes: int = 1
    trained: bool = False  # whether the model, or its backbone, has been trained before
    has_encoder: bool = True  # a plain module has none that could be pre-trained


@dataclass(frozen=True, eq=False)
class Stage:
    """A part of a run. Stages that have one objective also share its optimiser."""

    episodes: range
    batch: Callable[[Tensor], tuple[Tensor, ...]]  # the episode's number -> the objective's inputs
    objective: Objective


class Recipe(ABC):
    """A way to train: defaults, stages with their objectives, an optimiser and a schedule."""

    own_settings: tuple[str, ...]  # those that mean nothing in the other recipes
    augments: bool  # unless --augment or --no-augment is given
    extendable: bool  # whether a run's episodes so far would be the same in a longer run

    def settings(self, given: Mapping[str, Any], start: Start) -> Settings:
        """A new run's settings: those given, or else the recipe's defaults, or else the papers'."""
        chosen = {"episodes_per_step": start.processes, "augment": self.augments, **given}
        chosen = self.defaults(chosen, start) | chosen
        episodes = chosen.get("episodes", Settings.episodes)
        between = min(episodes, chosen.get("val_every", Settings.val_every))
        # A short run must not spend most of its time on validation.
        val_episodes = min(max(between // 4, FEWEST_VAL_EPISODES), Settings.val_episodes)
        return Settings(**{"val_episodes": val_episodes, **chosen})

    def defaults(self, given: Mapping[str, Any], start: Start) -> dict[str, Any]:
        """The settings in which it differs from the papers. `given` has `episodes_per_step`."""
        return {}

    def model_defaults(self, model_class: type) -> dict[str, Any]:
        """The constructor's options in which it differs, for a model that is given by name."""
        return {}

    def initialise(self, model: FewShotModel) -> None:  # noqa: B027
        """Change the first weights of a model that has not been trained."""

    @abstractmethod
    def stages(self, model: FewShotModel, batches: Batches, settings: Settings) -> list[Stage]:
        """The stages in order, which together have all the run's episodes."""

    @abstractmethod
    def optimizer(self, objective: Objective, lr: float) -> MuonAdam:
        """An optimiser of the objective's parameters that require gradients."""

    @abstractmethod
    def share_of_rate(self, settings: Settings, episode: int) -> float:
        """The schedule: the share of the optimiser's full rate that this episode trains at."""
