"""One update of the pairs recipe for BiTOMM, as a row of a race.

Every contender runs the recipe's own batch, loss and optimiser. They differ in the model's encoder
and `all_pairs`, which the baselines replace.
"""

import copy
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial

import torch
from torch import Tensor

from benchmarks.speed.baselines import best_bitomm, best_training, plain
from benchmarks.speed.baselines.variant import Variant, maybe_compiled
from benchmarks.speed.episodes import images, shared_model
from benchmarks.speed.search import COMPILED, SDPA_BACKENDS, Ladder, choices, chunks_of
from benchmarks.speed.timing import Run, Setup
from benchmarks.speed.work import Stage, Work
from toan.data import EpisodeSampler, ImageSet
from toan.models import FewShotModel
from toan.training.processes import Processes
from toan.training.settings import Settings
from toan.training.step import TrainStep

WAYS, IMAGES_A_CLASS = 16, 4
SIZES = ("small", "medium", "full")  # of the images in the recipe's stages: 48, 64 and 84 pixels

Encode = Callable[[Tensor], Tensor]
AllPairs = Callable[[Tensor], tuple[Tensor, Tensor]]


def _sampler(setup: Setup) -> EpisodeSampler:
    ways = 3 if setup.tiny else WAYS
    pixels = (255 * images(setup, ways * IMAGES_A_CLASS, 2)).byte().movedim(1, -1).contiguous()
    classes = tuple(f"class {index}" for index in range(ways))
    image_set = ImageSet(pixels.cpu().numpy(), classes, (IMAGES_A_CLASS,) * ways, "generated")
    return EpisodeSampler(image_set, ways, 1, IMAGES_A_CLASS - 1, seed=0, device=setup.device)


@dataclass(frozen=True)
class PairsStep(Work):
    """The optimiser's rates stay at 0, so every call does the same work."""

    size: str = "medium"

    def __str__(self) -> str:
        return f"Pairs step, bitomm, {WAYS * IMAGES_A_CLASS} {self.size} images"

    def _step(self, setup: Setup, model: FewShotModel, encode: Encode, all_pairs: AllPairs) -> Run:
        seen = {}

        def watched(maps: Tensor) -> tuple[Tensor, Tensor]:
            logits, summaries = all_pairs(maps)
            seen["logits"] = logits.detach()
            return logits, summaries

        model.encoder.forward, model.all_pairs = encode, watched  # before the step binds them
        sampler = _sampler(setup)
        settings = Settings(recipe="pairs", ways=sampler.ways, queries=sampler.queries, clip=0)
        torch.manual_seed(0)  # for the objective's classifier
        step = TrainStep(model, sampler, settings, Processes())
        stage = step.stages[SIZES.index(self.size)]
        objective = stage.objective.train()
        optimizer = step.learners[objective].optimizer

        def run() -> list[Tensor]:
            objective.zero_grad()
            batch = stage.batch(step.episode)
            with setup.autocast():
                loss, _ = objective(*batch)
            loss.backward()
            optimizer.step()
            return [seen["logits"], *(parameter.grad for parameter in objective.parameters())]

        return run

    def _copy(self, setup: Setup) -> FewShotModel:
        return copy.deepcopy(shared_model(setup, "bitomm"))

    def plain(self, setup: Setup) -> Run:
        model = self._copy(setup)
        encode = partial(plain.encode, model)
        return self._step(
            setup, model, lambda x: encode(x.contiguous()), partial(plain.all_pairs, model)
        )

    def fused(self, setup: Setup) -> Run:
        model = self._copy(setup)
        return self._step(setup, model, model.encoder.forward, model.all_pairs)

    def best(self, setup: Setup, variant: Variant) -> Run:
        model = self._copy(setup).to(memory_format=torch.channels_last)
        encode = maybe_compiled(partial(best_training.encode, model), variant.encoder_compiled)
        return self._step(setup, model, encode, best_bitomm.all_pairs(model, variant))

    def stages(self, setup: Setup) -> list[Stage]:
        compiled = [choices("encoder_compiled", False, True), COMPILED]
        if setup.cuda:
            forms = choices("attention", "sdpa-rows", "sdpa-pairs", "gemm")
            return [forms, SDPA_BACKENDS, *compiled]
        forms = choices("attention", "sdpa-rows", "sdpa-pairs", "gemm", "convs")
        ladder = Ladder("chunk", chunks_of(WAYS * IMAGES_A_CLASS))
        return [choices("chunk", 8), forms, ladder, *compiled]

    def compiled(self, variant: Variant) -> list[Variant]:
        return [replace(variant, compiled=True, encoder_compiled=True)]
