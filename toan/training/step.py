"""One optimiser step, sampling included: the same function on every device."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager, nullcontext
from functools import partial
from pathlib import Path

import torch
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

from toan import runs
from toan.data import EpisodeSampler
from toan.models import FewShotModel, module_of
from toan.runs.weights import fit, uncompiled
from toan.runtime import graphs
from toan.runtime.generators import seed_generators
from toan.runtime.packing import packed_state
from toan.training.batches import Batches
from toan.training.learner import USERS, Learner
from toan.training.processes import Processes
from toan.training.recipes import RECIPES, Stage
from toan.training.settings import Functions, Settings
from toan.training.writer import section

WARMUP_STEPS = 3
# DistributedDataParallel times its first ten steps on the host, which a graph can't hold.
DISTRIBUTED_WARMUP_STEPS = 11
NO_FUNCTIONS = Functions()


class TrainStep:
    """`step(n)` trains on episodes n to n + episodes_per_step - 1, shared among the processes.

    With the recipe's optimiser, a step changes only tensors that are made once and then written in
    place, and it never waits for the device. So it can be replayed as a CUDA graph.
    """

    def __init__(
        self,
        model: FewShotModel,
        sampler: EpisodeSampler,
        settings: Settings,
        processes: Processes,
        functions: Functions = NO_FUNCTIONS,
    ) -> None:
        self.model, self.settings, self.processes = model, settings, processes
        self.device = device = sampler.device
        self.episode = torch.zeros((), dtype=torch.int64, device=device)
        # The loss and the accuracy, summed over episodes.
        self.totals = torch.zeros(2, dtype=torch.float32, device=device)
        self.rate = settings.lr  # the largest learning rate of the last step

        recipe = RECIPES[settings.recipe]
        augment = recipe.augments if settings.augment is None else settings.augment
        batches = Batches(sampler, settings.seed, model.image_size, functions.augment or augment)
        self.stages = recipe.stages(model, batches, settings)
        self.learners = {}
        for objective in dict.fromkeys(stage.objective for stage in self.stages):
            self.learners[objective] = Learner(objective, recipe, settings, functions)
            if processes.count > 1:
                # Other people's code may leave parameters out of a step.
                self.learners[objective].distribute(find_unused_parameters=not model.capturable)
        self.replays: dict[Stage, Callable[[], None]] = {}
        self._current: Stage | None = None

    def __call__(self, episode: int) -> None:
        stage = self.stage_of(episode)
        learner = self.learners[stage.objective]
        self._enter(stage)
        self.episode.fill_(episode)
        learner.before_update(episode)
        self.rate = max(learner.rates())
        self._seed_generators(episode)
        if stage in self.replays:
            self.replays[stage]()
        else:
            self._update(stage)
        learner.after_update()

    def stage_of(self, episode: int) -> Stage:
        return next((stage for stage in self.stages if episode in stage.episodes), self.stages[-1])

    def state(self) -> dict[str, Tensor]:
        """All that a checkpoint needs. The weights are the model's own tensors, not copies."""
        state = {f"model/{name}": t for name, t in packed_state(module_of(self.model)).items()}
        for learner in self.learners.values():
            state |= learner.live_state() | learner.users_state()
        return state

    def load(self, checkpoint: Mapping[str, Tensor], episode: int, path: Path) -> None:
        """Take up the `state()` that was saved in `path` after `episode` episodes."""
        stride = self.settings.episodes_per_step
        for objective, learner in self.learners.items():
            own = [stage.episodes for stage in self.stages if stage.objective is objective]
            done = range(own[0].start, min(own[-1].stop, episode), stride)
            learner.load_users_state(checkpoint, updates=len(done))
        module = module_of(self.model)
        weights = fit(module, section(checkpoint, "model/"), path)
        others = {
            name: tensor
            for name, tensor in checkpoint.items()
            if not name.startswith("model/") and USERS not in name.split("/")
        }
        runs.restore(uncompiled(self._learners_state()), uncompiled(others), path)
        module.load_state_dict(weights)  # in place too

    def is_finite(self) -> bool:
        """A buffer may hold infinities, as an attention mask does, but no NaN."""
        checks = [p.isfinite().all() for p in self.model.parameters()]
        checks += [~buffer.isnan().any() for buffer in self.model.buffers()]
        checks += [tensor.isfinite().all() for tensor in self._learners_state().values()]
        return bool(torch.stack(checks).all())

    def capture(self, first_episode: int = 0) -> None:
        """From now on replay a CUDA graph for each stage. The steps that this takes are undone."""
        warmup = DISTRIBUTED_WARMUP_STEPS if self.processes.count > 1 else WARMUP_STEPS
        live = [p.detach() for p in self.model.parameters()]
        live += [*self.model.buffers(), *self._learners_state().values(), self.totals]
        before = [tensor.clone() for tensor in live]
        try:
            for stage in self.stages:
                if stage.episodes and stage.episodes.stop > first_episode:
                    self._enter(stage)
                    update = partial(self._update, stage)
                    self.replays[stage] = graphs.capture(update, self.device, warmup)
        finally:
            for tensor, value in zip(live, before, strict=True):
                tensor.copy_(value)

    def release(self) -> None:
        """Drop the graphs: NCCL can't shut down while one holds its collectives."""
        self.replays.clear()

    def _learners_state(self) -> dict[str, Tensor]:
        state: dict[str, Tensor] = {}
        for learner in self.learners.values():
            state |= learner.live_state()
        return state

    def _enter(self, stage: Stage) -> None:
        """Put the layers into the modes that this stage trains them in."""
        if stage is not self._current:
            self._current = stage
            stage.objective.train()
            for layer in frozen_layers(self.model):
                layer.eval()

    def _seed_generators(self, episode: int) -> None:
        """Dropout, or the user's augmentation, then needs no saved state to resume exactly."""
        seed = (self.settings.seed * 1_000_003 + episode + self.processes.rank) % 2**63
        if self.device.type in ("cuda", "mps"):
            torch.get_device_module(self.device).manual_seed(seed)
        if not self.replays:  # a graph runs no code on the host
            seed_generators(seed)

    def _update(self, stage: Stage) -> None:
        learner = self.learners[stage.objective]
        stage.objective.zero_grad()
        mine = range(self.processes.rank, self.settings.episodes_per_step, self.processes.count)
        self._backward(stage, mine[0], len(mine), last=len(mine) == 1)
        if len(mine) > 1:
            # Running statistics follow a step's first episode alone. DistributedDataParallel keeps
            # the leader's, so the result is the same for any number of processes.
            kept = [(buffer, buffer.clone()) for buffer in stage.objective.buffers()]
            for offset in mine[1:]:
                self._backward(stage, offset, len(mine), last=offset == mine[-1])
            for buffer, value in kept:
                buffer.copy_(value)
        if self.settings.clip:
            nn.utils.clip_grad_norm_(learner.parameters.values(), self.settings.clip)
        learner.optimizer.step()

    def _backward(self, stage: Stage, offset: int, episodes: int, last: bool) -> None:
        """Add the gradient of one of this process's `episodes` episodes in the step."""
        objective = self.learners[stage.objective].loss
        batch = stage.batch(self.episode + offset)
        averaging: AbstractContextManager[None] = nullcontext()
        if isinstance(objective, DistributedDataParallel) and not last:
            averaging = objective.no_sync()
        with averaging:
            with self._precision():
                loss, accuracy = objective(*batch)
            (loss / episodes).backward()
        self.totals += torch.stack([loss.detach().float().reshape(()), accuracy])

    def _precision(self) -> AbstractContextManager[object]:
        if self.settings.precision == "float32":
            return nullcontext()
        # Graphs can't be captured with autocast's cache of cast weights.
        return torch.autocast(self.device.type, torch.bfloat16, cache_enabled=False)


def frozen_layers(module: nn.Module) -> Iterator[nn.Module]:
    """The largest parts of `module` that have parameters, of which none requires a gradient."""
    parameters = list(module.parameters())
    if parameters and not any(p.requires_grad for p in parameters):
        yield module
    else:
        for child in module.children():
            yield from frozen_layers(child)
