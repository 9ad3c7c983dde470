"""One optimiser step, sampling included: the same function on every device."""

from collections.abc import Callable
from contextlib import nullcontext

import torch
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

from toan.data import EpisodeSampler
from toan.models import FewShotModel
from toan.training import graphs
from toan.training.processes import Processes
from toan.training.settings import Settings

# DistributedDataParallel times its first ten steps on the host, which a graph can't hold.
WARMUP_STEPS = 11


class _Objective(nn.Module):
    """The loss as a `forward`, which is the only method that DistributedDataParallel wraps."""

    def __init__(self, model: FewShotModel) -> None:
        super().__init__()
        self.model = model

    def forward(self, support: Tensor, query: Tensor, labels: Tensor) -> tuple[Tensor, Tensor]:
        loss, logits = self.model.loss_and_logits(support, None, query, labels)
        return loss, (logits.argmax(-1) == labels).float().mean()


class TrainStep:
    """`step(n)` trains on episodes n to n + episodes_per_step - 1, shared among the processes.

    All that a step changes is in `state()` and `totals`, tensors that are made once and then only
    written in place. It never waits for the device, so it can be replayed as a CUDA graph.
    """

    def __init__(
        self, model: FewShotModel, sampler: EpisodeSampler, settings: Settings, processes: Processes
    ) -> None:
        self.model, self.sampler, self.settings, self.processes = (
            model,
            sampler,
            settings,
            processes,
        )
        self.parameters = {name: p for name, p in model.named_parameters() if p.requires_grad}
        self.device = device = next(model.parameters()).device
        self.episode = torch.zeros((), dtype=torch.int64, device=device)
        self.lr = torch.tensor(settings.lr, device=device)
        self.totals = torch.zeros(2, device=device)  # loss and accuracy, summed over episodes

        self.optimizer = torch.optim.Adam(self.parameters.values(), fused=True)
        self.optimizer.param_groups[0]["lr"] = self.lr  # a float would be frozen into the graph
        # Made now, not at the first step, so that a checkpoint can be copied into it.
        for p in self.parameters.values():
            self.optimizer.state[p] = {
                "step": torch.zeros((), device=device),
                "exp_avg": torch.zeros_like(p),
                "exp_avg_sq": torch.zeros_like(p),
            }
        self.objective: nn.Module = _Objective(model.train())
        if processes.count > 1:
            self.objective = DistributedDataParallel(self.objective)
        self._run: Callable[[], None] = self._step

    def state(self) -> dict[str, Tensor]:
        state = {f"model/{name}": tensor for name, tensor in self.model.state_dict().items()}
        for name, p in self.parameters.items():
            state |= {f"adam/{name}/{key}": t for key, t in self.optimizer.state[p].items()}
        return state

    def is_finite(self) -> bool:
        return bool(torch.stack([t.isfinite().all() for t in self.state().values()]).all())

    def capture(self) -> None:
        """From now on replay a CUDA graph. The steps that this takes are undone."""
        live = [*self.state().values(), self.totals]
        before = [tensor.clone() for tensor in live]
        self.optimizer.param_groups[0]["capturable"] = True
        self._run = graphs.capture(self._step, self.device, WARMUP_STEPS)
        for tensor, value in zip(live, before, strict=True):
            tensor.copy_(value)

    def release(self) -> None:
        """Drop the graph: NCCL can't shut down while one holds its collectives."""
        self._run = self._step

    def __call__(self, episode: int) -> None:
        self.episode.fill_(episode)
        self.lr.fill_(self.settings.learning_rate(episode))
        # Some timm backbones drop paths at random. Seeded by episode, that needs no saved state.
        cuda = self.device.type == "cuda"
        random = (
            torch.cuda.default_generators[self.device.index] if cuda else torch.default_generator
        )
        random.manual_seed((self.settings.seed * 1_000_003 + episode + self.processes.rank) % 2**63)
        self._run()

    def _step(self) -> None:
        self.optimizer.zero_grad()
        mine = range(self.processes.rank, self.settings.episodes_per_step, self.processes.count)
        self._backward(mine[0], len(mine), last=len(mine) == 1)
        if len(mine) > 1:
            # Running statistics follow a step's first episode alone. DistributedDataParallel keeps
            # the leader's, so the result is the same for any number of processes.
            kept = [(buffer, buffer.clone()) for buffer in self.model.buffers()]
            for offset in mine[1:]:
                self._backward(offset, len(mine), last=offset == mine[-1])
            for buffer, value in kept:
                buffer.copy_(value)
        if self.settings.clip:
            nn.utils.clip_grad_norm_(self.parameters.values(), self.settings.clip)
        self.optimizer.step()

    def _backward(self, offset: int, episodes: int, last: bool) -> None:
        objective, mixed = self.objective, self.settings.precision == "bfloat16"
        support, query, labels = self.sampler.episode(self.episode + offset)
        defer = isinstance(objective, DistributedDataParallel) and not last
        with objective.no_sync() if defer else nullcontext():  # type: ignore[operator]
            with _mixed_precision(self.device) if mixed else nullcontext():
                loss, accuracy = objective(support, query, labels)
            (loss / episodes).backward()
        self.totals += torch.stack([loss.detach().float(), accuracy])


def _mixed_precision(device: torch.device) -> torch.autocast:
    # Graphs can't be captured with autocast's cache of cast weights.
    return torch.autocast(device.type, torch.bfloat16, cache_enabled=False)
