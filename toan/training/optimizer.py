"""The recipes' optimiser: Adam, and Muon for some matrices, such that a CUDA graph can hold it."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim.adam import adam

MUON_RATE = 4.0  # Muon's learning rate, as a multiple of its group's
MUON_MOMENTUM = 0.9
MUON_DECAY = 0.02
NEWTON_SCHULZ = (3.4445, -4.775, 2.0315)  # the polynomial's coefficients, from Muon's authors
NEWTON_SCHULZ_STEPS = 5


class MuonAdam(torch.optim.Optimizer):
    """Updates the groups that have `muon=True` by Muon, and the others by Adam.

    A graph freezes Python's numbers and its tensors' addresses. So all state is made at the start
    and changed in place, and `step` reads the rates from tensors: call `send_rates` before it.
    torch.optim.Muon takes no conv weights, and reads its rate on the host.
    """

    def __init__(self, groups: list[dict[str, Any]], lr: float) -> None:
        self.rates: list[Tensor] = []
        super().__init__(groups, {"lr": lr, "muon": False})

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        # The base class's method is not called, because it imports PyTorch's compiler: seconds.
        group = self.defaults | param_group
        self.param_groups.append(group)
        self.rates.append(torch.zeros((), dtype=torch.float32, device=group["params"][0].device))
        for p in group["params"]:
            self.state[p] = _muon_state(p) if group["muon"] else _adam_state(p)

    def named_state(self, parameters: Mapping[str, nn.Parameter]) -> dict[str, Tensor]:
        """The state of these parameters, under its names in a checkpoint. Nothing is copied."""
        tensors = {}
        for name, p in parameters.items():
            if "momentum" in self.state[p]:
                tensors[f"muon/{name}"] = self.state[p]["momentum"]
            else:
                tensors |= {f"adam/{name}/{key}": t for key, t in self.state[p].items()}
        return tensors

    def send_rates(self) -> None:
        for group, rate in zip(self.param_groups, self.rates, strict=True):
            rate.fill_(group["lr"])

    @torch.no_grad()
    def step(self, closure: None = None) -> None:  # type: ignore[override]
        for group, rate in zip(self.param_groups, self.rates, strict=True):
            parameters = [p for p in group["params"] if p.grad is not None]
            if group["muon"]:
                self._muon_step(parameters, MUON_RATE * rate)
            else:
                self._adam_step(parameters, rate)

    def _adam_step(self, parameters: list[Any], rate: Tensor) -> None:
        states = [self.state[p] for p in parameters]
        adam(
            parameters,
            [p.grad for p in parameters],
            [state["exp_avg"] for state in states],
            [state["exp_avg_sq"] for state in states],
            [],
            [state["step"] for state in states],
            fused=True,
            amsgrad=False,
            beta1=0.9,
            beta2=0.999,
            lr=rate,
            weight_decay=0.0,
            eps=1e-8,
            maximize=False,
        )

    def _muon_step(self, parameters: list[Any], rate: Tensor) -> None:
        for p in parameters:
            momentum = self.state[p]["momentum"].lerp_(p.grad, 1 - MUON_MOMENTUM)
            nesterov = p.grad.lerp(momentum, MUON_MOMENTUM)
            update = orthogonalise(nesterov.flatten(1)).view_as(p)
            p.sub_(rate * update.add(p, alpha=MUON_DECAY))


def _muon_state(p: Tensor) -> dict[str, Tensor]:
    return {"momentum": torch.zeros_like(p)}


def _adam_state(p: Tensor) -> dict[str, Tensor]:
    return {
        "step": torch.zeros((), dtype=torch.float32, device=p.device),
        "exp_avg": torch.zeros_like(p),
        "exp_avg_sq": torch.zeros_like(p),
    }


def orthogonalise(matrix: Tensor) -> Tensor:
    """The matrix with its singular values brought near 1, by Muon's Newton-Schulz iteration."""
    if matrix.shape[0] > matrix.shape[1]:
        return orthogonalise(matrix.T).T
    a, b, c = NEWTON_SCHULZ
    x = matrix / (matrix.norm() + 1e-7)
    for _ in range(NEWTON_SCHULZ_STEPS):
        gram = x @ x.T
        x = x.addmm(gram.addmm(gram, gram, beta=b, alpha=c), x, beta=a)  # ax + (bG + cG²)x
    return x
