"""`--recipe fast`: pre-train the encoder as a classifier, then train the model on episodes."""

from collections.abc import Mapping
from functools import partial
from typing import Any

import torch

from toan.errors import InputError
from toan.models import FewShotModel
from toan.training.batches import Batches, Crops
from toan.training.objectives import AfterPretraining, Objective, Pretraining
from toan.training.optimizer import MuonAdam
from toan.training.recipes import short
from toan.training.recipes.base import SMALLEST_EPISODE_CROP, Stage, Start
from toan.training.settings import Settings

PRETRAIN_SHARE = 0.6  # of the run's episodes
PRETRAIN_IMAGES = 64  # in one "episode" of pre-training
PRETRAIN_SCALE = 0.74  # 84 -> 62 pixels, which halves the cost of an image


class Fast(short.ShortRecipe):
    own_settings = ("pretrain",)
    ways, queries = 5, 2
    episodes_per_image = 3  # about 115 epochs of pre-training

    def defaults(self, given: Mapping[str, Any], start: Start) -> dict[str, Any]:
        defaults = super().defaults(given, start)
        episodes, pretrain = defaults["episodes"], given.get("pretrain")
        needs_pretraining = start.has_encoder and not start.trained
        if needs_pretraining and pretrain == 0:
            raise InputError(
                "--recipe fast needs a trained encoder: a --pretrain above 0, or --init"
            )
        if pretrain is None:
            pretrain = 0
            if needs_pretraining:
                pretrain = short.whole_steps(PRETRAIN_SHARE * episodes, given["episodes_per_step"])
        val_every = max(1, (episodes - pretrain) // short.VALIDATIONS)
        return defaults | {"pretrain": pretrain, "val_every": val_every}

    def stages(self, model: FewShotModel, batches: Batches, settings: Settings) -> list[Stage]:
        first, second = _episodes_of_stages(settings)
        stages = []
        if settings.pretrain:
            crops = Crops(short.shrunk_size(model, PRETRAIN_SCALE), short.SMALLEST_CROP)
            batch = partial(batches.mixed, crops=crops, count=PRETRAIN_IMAGES)
            # Else the classifier's first weights would depend on how many the head has drawn, and
            # two heads couldn't be compared on one pre-trained encoder.
            torch.manual_seed(settings.seed)
            stages.append(Stage(first, batch, Pretraining(_pretrainable(model), batches.sampler)))
        episode = partial(batches.episode, crops=Crops(model.image_size, SMALLEST_EPISODE_CROP))
        return [*stages, Stage(second, episode, AfterPretraining(model, batches.sampler))]

    def optimizer(self, objective: Objective, lr: float) -> MuonAdam:
        for_muon, slow = short.conv_block_weights(objective), set()
        if isinstance(objective, AfterPretraining) and objective.model.has_encoder:
            slow = {*objective.model.encoder.parameters(), *short.fragile_weights(objective.model)}
        return MuonAdam(short.parameter_groups(objective.parameters(), lr, for_muon, slow), lr)

    def share_of_rate(self, settings: Settings, episode: int) -> float:
        first, second = _episodes_of_stages(settings)
        return short.warm_cosine(episode, first if episode in first else second)


def _episodes_of_stages(settings: Settings) -> tuple[range, range]:
    return range(settings.pretrain), range(settings.pretrain, settings.episodes)


def _pretrainable(model: FewShotModel) -> FewShotModel:
    if not model.has_encoder:
        raise InputError(
            "only a toan.FewShotModel has an encoder to pre-train, so leave out --pretrain"
        )
    if not any(p.requires_grad for p in model.encoder.parameters()):
        raise InputError("the backbone is frozen, so leave out --pretrain")
    return model
