"""`--recipe pairs`: every image of a batch against every other, on images that grow."""

import math
from collections.abc import Mapping
from functools import partial
from typing import Any

from torch import nn

from toan.models import FewShotModel
from toan.models.transformer import PreNormLayer
from toan.training.batches import Batches, Crops
from toan.training.objectives import AllPairs, Objective
from toan.training.optimizer import MuonAdam
from toan.training.recipes import short
from toan.training.recipes.base import SMALLEST_EPISODE_CROP, Stage, Start
from toan.training.settings import Settings

# The side of the images as a share of the model's, and the share of the run at which each ends.
SMALL_SCALE, SMALL_UNTIL = 4 / 7, 0.6  # 48 of 84 pixels
MEDIUM_SCALE, MEDIUM_UNTIL = 16 / 21, 0.88  # 64 of 84 pixels


class Pairs(short.ShortRecipe):
    own_settings = ("multi_shot_weight",)
    ways, queries = 16, 3
    episodes_per_image = 2  # an episode has 64 images, so about 130 epochs

    def defaults(self, given: Mapping[str, Any], start: Start) -> dict[str, Any]:
        return super().defaults(given, start) | {"multi_shot_weight": 1.0}

    def stages(self, model: FewShotModel, batches: Batches, settings: Settings) -> list[Stage]:
        objective = AllPairs(model, batches.sampler, settings.multi_shot_weight)
        small = medium = model.image_size
        # `all_pairs` takes maps of any side. A model's `logits` may take only those of its own.
        if objective.in_one_pass and objective.on_features:
            small = short.shrunk_size(model, SMALL_SCALE)
            medium = short.shrunk_size(model, MEDIUM_SCALE)
        small_end = math.ceil(SMALL_UNTIL * settings.episodes)
        medium_end = math.ceil(MEDIUM_UNTIL * settings.episodes)
        parts = [
            (range(small_end), Crops(small, short.SMALLEST_CROP)),
            (range(small_end, medium_end), Crops(medium, short.SMALLEST_CROP)),
            # Only these are roughened: shrinking resamples the others more than any tool does.
            (
                range(medium_end, settings.episodes),
                Crops(model.image_size, SMALLEST_EPISODE_CROP, rough=True),
            ),
        ]
        return [
            Stage(episodes, partial(batches.grid, crops=crops), objective)
            for episodes, crops in parts
        ]

    def optimizer(self, objective: Objective, lr: float) -> MuonAdam:
        for_muon = short.conv_block_weights(objective)
        for layer in objective.modules():
            if isinstance(layer, PreNormLayer | nn.TransformerEncoderLayer):
                for_muon |= {p for p in layer.parameters() if p.ndim == 2}
        slow = short.fragile_weights(objective.model) if isinstance(objective, AllPairs) else set()
        return MuonAdam(short.parameter_groups(objective.parameters(), lr, for_muon, slow), lr)

    def share_of_rate(self, settings: Settings, episode: int) -> float:
        return short.warm_cosine(episode, range(settings.episodes))
