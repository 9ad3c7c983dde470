"""`--recipe paper`: plain episodes and Adam, with RelationNet's halving rate."""

from functools import partial

from toan.models import FewShotModel
from toan.training.batches import Batches, Crops
from toan.training.objectives import Episodes, Objective
from toan.training.optimizer import MuonAdam
from toan.training.recipes.base import SMALLEST_EPISODE_CROP, Recipe, Stage
from toan.training.settings import Settings


class Paper(Recipe):
    own_settings = ("halve_every",)
    augments = False
    extendable = True

    def stages(self, model: FewShotModel, batches: Batches, settings: Settings) -> list[Stage]:
        batch = partial(batches.episode, crops=Crops(model.image_size, SMALLEST_EPISODE_CROP))
        return [Stage(range(settings.episodes), batch, Episodes(model, batches.sampler))]

    def optimizer(self, objective: Objective, lr: float) -> MuonAdam:
        return MuonAdam([{"params": [p for p in objective.parameters() if p.requires_grad]}], lr)

    def share_of_rate(self, settings: Settings, episode: int) -> float:
        return 0.5 ** (episode // settings.halve_every)
