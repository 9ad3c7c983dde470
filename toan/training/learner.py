"""An objective with its optimiser and schedule, which are the recipe's or the user's."""

import warnings
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel
from torch.optim.lr_scheduler import LRScheduler, ReduceLROnPlateau

from toan.errors import InputError
from toan.runtime.packing import pack, unpack
from toan.training.objectives import Objective
from toan.training.optimizer import MuonAdam
from toan.training.recipes import Recipe
from toan.training.settings import Functions, Settings

USERS = "users_optimizer"  # in a checkpoint, the state of the user's optimiser and scheduler


class Learner:
    def __init__(
        self, objective: Objective, recipe: Recipe, settings: Settings, functions: Functions
    ) -> None:
        self.objective, self.recipe, self.settings = objective, recipe, settings
        self.loss: nn.Module = objective
        self.parameters = {
            name.removeprefix("model."): p
            for name, p in objective.named_parameters()
            if p.requires_grad
        }
        self.optimizer: torch.optim.Optimizer
        if functions.optimizer:
            self.optimizer = _checked_optimizer(functions.optimizer(list(self.parameters.values())))
        else:
            self.optimizer = recipe.optimizer(objective, settings.lr)
        self.full_rates = self.rates()
        self.description = _describe(self.optimizer)
        self.scheduler = None
        if functions.scheduler:
            self.scheduler = _checked_scheduler(functions.scheduler(self.optimizer))
        self.has_users_state = bool(functions.optimizer or functions.scheduler)

    def distribute(self, find_unused_parameters: bool) -> None:
        """From now on, average the gradients of all processes."""
        self.loss = DistributedDataParallel(
            self.objective, find_unused_parameters=find_unused_parameters
        )

    def rates(self) -> list[float]:
        return [float(group["lr"]) for group in self.optimizer.param_groups]

    def before_update(self, episode: int) -> None:
        if self.scheduler is None:
            share = self.recipe.share_of_rate(self.settings, episode)
            for group, rate in zip(self.optimizer.param_groups, self.full_rates, strict=True):
                group["lr"] = rate * share
        if isinstance(self.optimizer, MuonAdam):
            self.optimizer.send_rates()

    def after_update(self) -> None:
        if self.scheduler is not None:
            self.scheduler.step()

    def live_state(self) -> dict[str, Tensor]:
        """Tensors that updates change in place, and that a checkpoint can be copied into."""
        tensors = self.objective.own_state()
        if isinstance(self.optimizer, MuonAdam):
            tensors |= self.optimizer.named_state(self.parameters)
        return {self.objective.checkpoint_prefix + name: t for name, t in tensors.items()}

    def users_state(self) -> dict[str, Tensor]:
        """The state of the user's optimiser, and enough to recognise it and the scheduler."""
        if not self.has_users_state:
            return {}
        state: dict[str, Any] = {"description": self.description, "rates": self.rates()}
        if not isinstance(self.optimizer, MuonAdam):
            state["optimizer"] = self.optimizer.state_dict()
        return pack(self.objective.checkpoint_prefix + USERS, state)

    def load_users_state(self, checkpoint: Mapping[str, Tensor], updates: int) -> None:
        """Bring the user's optimiser and scheduler to where they were after `updates` updates."""
        if not self.has_users_state:
            return
        state = unpack(self.objective.checkpoint_prefix + USERS, checkpoint)
        for key, now in self.description.items():
            if now != (before := state["description"].get(key, now)):
                raise InputError(
                    f"can't resume with another optimizer: its {key} is {now}, "
                    f"but the run's is {before}"
                )
        if self.scheduler is not None:
            # A scheduler's own state_dict may hold any object, so its steps are taken again.
            with warnings.catch_warnings():
                warnings.filterwarnings("ignore", "Detected call of `lr_scheduler.step")
                for _ in range(updates):
                    self.scheduler.step()
            if self.rates() != state["rates"]:
                raise InputError(
                    f"can't resume with another scheduler: after {updates} updates its rates are "
                    f"{self.rates()}, but the run's are {state['rates']}"
                )
        if "optimizer" in state:
            self.optimizer.load_state_dict(state["optimizer"])


def _describe(optimizer: torch.optim.Optimizer) -> dict[str, str]:
    """Its class, and those options of each group that are numbers."""
    description = {"class": type(optimizer).__name__}
    for key, default in optimizer.defaults.items():
        if isinstance(default, int | float | tuple):
            description[key] = ", ".join(str(group[key]) for group in optimizer.param_groups)
    return description


def _checked_optimizer(optimizer: object) -> torch.optim.Optimizer:
    if not isinstance(optimizer, torch.optim.Optimizer):
        raise InputError(
            f"optimizer must return a torch.optim.Optimizer, got {type(optimizer).__name__}"
        )
    if any(group.get("lr") is None for group in optimizer.param_groups):
        raise InputError(
            f"optimizer must return one with an lr; {type(optimizer).__name__} has none"
        )
    return optimizer


def _checked_scheduler(scheduler: object) -> LRScheduler:
    if not isinstance(scheduler, LRScheduler) or isinstance(scheduler, ReduceLROnPlateau):
        raise InputError(
            "scheduler must return a torch.optim.lr_scheduler.LRScheduler whose step() takes no "
            f"metric, got {type(scheduler).__name__}"
        )
    return scheduler
