"""What the fast and the pairs recipe share. Both are for runs of minutes or hours."""

import math
from collections.abc import Collection, Iterable, Mapping
from typing import Any

from torch import nn

from toan.models import MODELS, FewShotModel, model_options
from toan.models.backbones import BACKBONES
from toan.models.baselines.relationnet import RelationNet
from toan.models.comparator import COMPARATOR_WIDTH, Comparator
from toan.training.recipes.base import Recipe, Start
from toan.training.recipes.start import start_as_a_metric
from toan.training.settings import Settings
from toan_kernels.nn import ConvBlock

SCRATCH_LR = 0.0075
TUNING_LR = 0.0015  # for weights that have been trained before
TUNING_LENGTH = 0.4  # of the episodes of a run from scratch
FEWEST_EPISODES = 300
VALIDATIONS = 5
SLOW_SHARE = 0.1  # of the learning rate, for weights that the full rate would spoil
WARMUP = 0.02  # of the episodes of a cosine
PAPER_BILINEAR_DIM = 1024
BILINEAR_DIM = 128  # the cost of a pair grows with M, and a short run needs many pairs
SMALLEST_CROP = 0.55  # for shrunk images, so that on average a crop keeps the image's own scale
SMALLEST_SIZE = 32  # smaller images have no pixels to spare


class ShortRecipe(Recipe):
    augments = True
    extendable = False  # the cosine is stretched over the run

    # Defaults. The ways and queries are lowered if the training classes are too few or small.
    ways: int
    queries: int
    episodes_per_image: int

    def defaults(self, given: Mapping[str, Any], start: Start) -> dict[str, Any]:
        length: float = max(self.episodes_per_image * sum(start.class_sizes), FEWEST_EPISODES)
        if start.trained:
            length *= TUNING_LENGTH
        episodes = given.get("episodes", whole_steps(length, given["episodes_per_step"]))
        spare_images = min(start.class_sizes, default=0) - given.get("shots", Settings.shots)
        return {
            "lr": TUNING_LR if start.trained else SCRATCH_LR,
            "clip": 0.0,
            "ways": max(2, min(self.ways, len(start.class_sizes))),
            "queries": max(1, min(self.queries, spare_images)),
            "episodes": episodes,
            "val_every": max(1, episodes // VALIDATIONS),
        }

    def model_defaults(self, model_class: type) -> dict[str, Any]:
        has_gpbp = issubclass(model_class, (MODELS["toan"], MODELS["relationnet+gpbp"]))
        width = model_options(model_class).get("bilinear_dim")
        # A subclass that has chosen a width of its own keeps it.
        if has_gpbp and width and width.default == PAPER_BILINEAR_DIM:
            return {"bilinear_dim": BILINEAR_DIM}
        return {}

    def initialise(self, model: FewShotModel) -> None:
        if model.has_encoder:
            start_as_a_metric(model)


def whole_steps(episodes: float, episodes_per_step: int) -> int:
    return max(1, round(episodes / episodes_per_step)) * episodes_per_step


def warm_cosine(episode: int, episodes: range) -> float:
    """A linear warm-up, and a cosine from 1 to 0 over `episodes`."""
    done = episode - episodes.start
    warmup = min(1, (done + 1) / (WARMUP * len(episodes)))
    return warmup * (1 + math.cos(math.pi * done / len(episodes))) / 2


def shrunk_size(model: FewShotModel, scale: float) -> int:
    """`scale` times the model's image size, if its backbone is known to take other sizes."""
    if model.config.get("backbone") not in BACKBONES:
        return model.image_size
    return max(round(scale * model.image_size), min(model.image_size, SMALLEST_SIZE))


def conv_block_weights(module: nn.Module) -> set[Any]:
    blocks = (layer for layer in module.modules() if isinstance(layer, ConvBlock))
    return {getattr(block.conv, "weight", None) for block in blocks}


def fragile_weights(model: nn.Module) -> set[Any]:
    """Those of RelationNet's 8 hidden units, if they read more than one position.

    Their inputs are all positive, so an Adam step moves a unit by the rate times their sum. A new
    comparator sees no likeness in a concatenation, and before it does, such steps can silence
    every unit's ReLU for good.
    """
    if not (isinstance(model, RelationNet) and isinstance(model.score, Comparator)):
        return set()
    matrices = (p for p in model.score.hidden.parameters() if p.ndim == 2)
    return {p for p in matrices if p.shape[1] > COMPARATOR_WIDTH}


def parameter_groups(
    parameters: Iterable[nn.Parameter], lr: float, for_muon: Collection[Any], slow: Collection[Any]
) -> list[dict[str, Any]]:
    """`MuonAdam`'s groups for those of `parameters` that require gradients."""
    trained = [p for p in parameters if p.requires_grad]
    at_full_rate = [p for p in trained if p not in slow]
    slowed = [p for p in trained if p in slow]
    groups: list[dict[str, Any]] = []
    for members, rate in (at_full_rate, lr), (slowed, SLOW_SHARE * lr):
        groups.append({"params": [p for p in members if p not in for_muon], "lr": rate})
        groups.append({"params": [p for p in members if p in for_muon], "lr": rate, "muon": True})
    return [group for group in groups if group["params"]]
