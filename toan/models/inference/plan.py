"""A model in eval mode plans its inference once, and later calls only look for changes.

A plan holds every decision: which layers are plain, which kernels run, and in which type. It holds
no copy of a weight and no scratch memory. Each call folds the layers' own tensors anew, so edits in
place are seen, and threads, streams and CUDA graphs can share a plan or outlive it.
"""

from collections.abc import Callable, Hashable
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from toan.models.blocks import can_cut, fits_one_block, logits_in_blocks
from toan.models.encoders import Encoder
from toan.models.inference.head import Head
from toan.models.layout import channels_last
from toan.models.modes import placement
from toan_kernels.backends import BACKENDS
from toan_kernels.nn import at_least_float32, is_plain
from toan_kernels.nn.planning import (
    EncoderStep,
    Planner,
    Snapshot,
    Step,
    Weights,
    is_traced,
    needs_gradient,
    settings,
)


class Plan:
    """An encoder and a head as steps, with one fold for both. Either may be None, and the model
    then calls its own layers."""

    def __init__(self, model: Any, planner: Planner) -> None:
        self.device, self.dtype = planner.device, planner.dtype
        self.shape = tuple(model.feature_shape)
        self.head = _plan_head(model, planner)
        self.encoder: EncoderStep | None = None
        self.pool: Callable[[Tensor], Tensor] | None = None
        if planner.kernels in ("cpu", "triton"):
            self._plan_encoder(model, planner)

        self.steps: list[Step] = [] if self.encoder is None else [self.encoder]
        self.steps += self.head.steps if self.head else ()
        jobs = [job for step in self.steps for job in step.jobs]
        jobs += self.head.jobs if self.head else ()
        self.jobs = list(dict.fromkeys(jobs)) if self.steps else jobs  # steps may share one
        self.fold = planner.fold(self.jobs)
        self.pair_size = 0
        if self.head is not None and not torch.compiler.is_compiling():
            no_queries = torch.empty(0, *self.shape, device=planner.device, dtype=self.dtype)
            self.pair_size = self.head.pair_size or model.pair_size(no_queries)

    def _plan_encoder(self, model: Any, planner: Planner) -> None:
        encoder = model.encoder
        if not (is_plain(encoder, Encoder) and is_plain(encoder.backbone, nn.Sequential)):
            return
        layers, pool = list(encoder.backbone), None
        if layers and is_plain(layers[-1], nn.AdaptiveAvgPool2d) and layers[-1].output_size == 1:
            pool = layers.pop()
        embedding = self.head.embedding if self.head and pool is None else None
        step = planner.encoder(layers, model.image_size, encoder.mean, encoder.std, embedding)
        # The head's kernels count on the model's feature shape, which a changed block may not make.
        if step is not None and self.shape == ((step.shape[0], 1, 1) if pool else step.shape):
            self.encoder, self.pool = step, pool

    def logits(self, support: Tensor, labels: Tensor | None, query: Tensor, ways: int) -> Tensor:
        """From images, with both an encoder and a head."""
        assert self.head is not None
        weights, counts = self.fold(), support.shape[:-3]
        features, embedded = self._encode(weights, support.flatten(0, -4), query)
        support, query = _split(features, counts)
        if embedded is None or not fits_one_block(support, query, self.pair_size):
            return self._compare(weights, support, labels, query, ways)
        logits = self.head.logits(weights, support, labels, query, ways, _split(embedded, counts))
        return at_least_float32(logits)

    def encode(self, images: Tensor) -> Tensor:
        return self._encode(self.fold(), images)[0].movedim(-1, 1)

    def encode_episode(self, support: Tensor, query: Tensor) -> tuple[Tensor, Tensor]:
        features, _ = self._encode(self.fold(), support.flatten(0, -4), query)
        support, query = _split(features, support.shape[:-3])
        return support.movedim(-1, -3), query.movedim(-1, -3)

    def can_compare(self, support: Tensor, query: Tensor) -> bool:
        if self.head is None or tuple(query.shape[-3:]) != self.shape:
            return False
        return self.head.casts or support.dtype == query.dtype == self.dtype

    def compare(self, support: Tensor, labels: Tensor | None, query: Tensor, ways: int) -> Tensor:
        """From features [..., c, h, w]."""
        support, query = support.movedim(-3, -1), query.movedim(-3, -1)
        return self._compare(self.fold(), support, labels, query, ways)

    def _encode(self, weights: Weights, *batches: Tensor) -> tuple[Tensor, Tensor | None]:
        assert self.encoder is not None
        features, embedded = self.encoder(weights, *batches)
        if self.pool is not None:
            features = channels_last(self.pool(features.movedim(-1, 1))).movedim(1, -1)
        return features, embedded

    def _compare(
        self, weights: Weights, support: Tensor, labels: Tensor | None, query: Tensor, ways: int
    ) -> Tensor:
        assert self.head is not None
        logits = partial(self.head.logits, weights)
        if torch.compiler.is_compiling():
            return at_least_float32(logits(support, labels, query, ways))
        episode = support, labels, query, ways
        return at_least_float32(logits_in_blocks(logits, *episode, self.pair_size, lambda: True))


def _plan_head(model: Any, planner: Planner) -> Head | None:
    """None if the user has changed how the model scores, or must see a call of one of its parts."""
    if any(model.customises(method) for method in ("logits", "relations", "pair_size")):
        return None
    parts = [part for part in model.children() if part is not model.encoder]
    return model._plan_head(planner) if all(can_cut(part) for part in parts) else None


def _split(maps: Tensor, counts: torch.Size) -> tuple[Tensor, Tensor]:
    """The maps of the supports, [*counts, ...], and those of the queries."""
    supports = counts.numel()
    return maps[:supports].view(counts + maps.shape[1:]), maps[supports:]


class Plans:
    """A model's plans, by autocast and PyTorch's switches, while the model is unchanged."""

    def __init__(self, model: nn.Module) -> None:
        self.snapshot, self.device = Snapshot(model), placement(model)[0]
        self.by_settings: dict[Hashable, Plan] = {}


def find_plan(model: Any, *inputs: Tensor) -> Plan | None:
    """The plan for a `FewShotModel`'s call on these inputs. None in training or with gradients."""
    if model.training:
        return None
    differentiable = torch.is_grad_enabled()
    if is_traced(inputs):  # a tracer gets the same head, of ops that it can see
        return None if differentiable else Plan(model, Planner("torch", model.device, model.dtype))

    plans = getattr(model, "_plans", None)
    if plans is None or not plans.snapshot.holds(model):
        plans = model._plans = Plans(model)
    if differentiable and (plans.snapshot.requires_grad() or needs_gradient(*inputs)):
        return None
    key = settings(plans.device)
    if key in plans.by_settings:
        return plans.by_settings[key]

    planner = Planner(_backend_of(model), model.device, model.dtype)
    plan = Plan(model, planner)
    trusted = planner.trusts(plan.steps, plan.jobs)
    if not trusted:
        plan = Plan(model, Planner("torch", model.device, model.dtype))
    if trusted is not None:
        plans.by_settings[key] = plan
    return plan


def _backend_of(model: nn.Module) -> str:
    """The back end of all the model's fused layers. If they name several, each keeps its own."""
    named = [getattr(layer, "backend", None) for layer in model.modules()]
    backends = {name for name in named if isinstance(name, str) and name in BACKENDS}
    return backends.pop() if len(backends) == 1 else "torch"
