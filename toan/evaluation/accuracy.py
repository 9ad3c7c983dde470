"""Accuracy over seeded episodes, with its 95% interval."""

import math
from collections.abc import Callable, Iterator
from typing import NamedTuple

import torch
from torch import Tensor

from toan.data import EpisodeSampler
from toan.errors import InputError
from toan.models import FewShotModel, methods_of
from toan.models.blocks import is_intercepted
from toan.models.modes import evaluating
from toan.runtime import graphs
from toan.runtime.console import progress_bar

STATISTICS = ("running", "batch", "batch-apart")
FEATURE_BYTES = 2**30  # holds CUB's test classes four times over, at the papers' sizes
ENCODER_PIXELS = 64 * 84 * 84  # in one batch of the encoder
GRAPH_EPISODES = 8  # in one replay
DRAWN_EPISODES = 256  # in one call of the sampler

# Supports [E, C, K] and queries [E, P], as positions among some images -> logits [E, P, C].
Scorer = Callable[[Tensor, Tensor], Tensor]


class Accuracy(NamedTuple):
    """In percent. Both are NaN if any logit was not finite."""

    mean: float
    ci95: float

    @classmethod
    def of(cls, shares: Tensor) -> "Accuracy":
        """From each episode's share of right answers."""
        percent = 100 * shares.double()
        return cls(percent.mean().item(), 1.96 * percent.std().item() / math.sqrt(len(percent)))


def episode_accuracies(
    model: FewShotModel,
    sampler: EpisodeSampler,
    episodes: int,
    *,
    statistics: str = "running",
    use_graphs: bool = True,
) -> Tensor:
    """The share of right answers in each of the sampler's first episodes. `model` is not changed.

    With running statistics an image's features don't depend on its episode, so each image is
    encoded once, unless that would skip something that a call of the model does.
    """
    numbers = torch.arange(episodes, device=sampler.device)
    drawn = [sampler.draw(some) for some in numbers.split(DRAWN_EPISODES)]
    support, query, labels = (torch.cat(parts) for parts in zip(*drawn, strict=True))
    graphed = use_graphs and model.capturable and graphs.available(sampler.device)
    # A replay runs no Python, and so no hook.
    graphed = graphed and not any(map(is_intercepted, model.modules()))

    def whole(support: Tensor, query: Tensor) -> Tensor:
        episodes = zip(support, query, strict=True)
        return torch.stack([model(fetch(s), None, fetch(q)) for s, q in episodes])

    def apart(support: Tensor, query: Tensor) -> Tensor:
        episodes = zip(support, query, strict=True)
        return torch.stack([model.compare(encode(s), None, encode(q)) for s, q in episodes])

    def fetch(rows: Tensor) -> Tensor:
        return sampler.fetch(rows, 0)

    def encode(rows: Tensor) -> Tensor:
        return model.encode(fetch(rows.flatten())).unflatten(0, rows.shape)

    with (
        evaluating(model, batch_statistics=statistics != "running"),
        progress_bar("evaluating", episodes, leave=False, disable=None) as bar,
    ):
        if statistics == "batch-apart" and not methods_of(model).two_steps:
            raise InputError(
                "--statistics batch-apart calls encode and compare, so it needs a model that has "
                "both, and no hook or forward of its own that they would skip"
            )
        two_steps = statistics == "running" and methods_of(model).two_steps
        if two_steps and _steps_agree(model, fetch(support[0]), fetch(query[0])):
            shares = _from_features(model, encode, support, query, labels, graphed)
        else:
            scorer = apart if statistics == "batch-apart" else whole
            graphed = graphed and sampler.resident
            shares = _Grader(scorer, support, query, graphed).grade(support, query, labels)
        results = []
        for some in shares:
            results.append(some)
            bar.update(len(some))
    rounded = torch.cat(results).cpu()  # the host waits for no episode before this
    # The device's shares are float32. Counting the right answers again makes each one exact.
    return (rounded.double() * query.shape[1]).round() / query.shape[1]


class _Grader:
    """Grades a few episodes a call, in tensors that keep their addresses for a CUDA graph."""

    def __init__(self, scorer: Scorer, support: Tensor, query: Tensor, graphed: bool) -> None:
        count = GRAPH_EPISODES if graphed else 1
        self.scorer = scorer
        self.support = torch.zeros_like(support[:count])
        self.query = torch.zeros_like(query[:count])
        self.labels = torch.zeros_like(query[:count])
        self.shares = torch.zeros(len(self.query), device=query.device)
        self.run = graphs.capture(self._step, query.device, warmup=2) if graphed else self._step

    def _step(self) -> None:
        logits = self.scorer(self.support, self.query)
        shares = (logits.argmax(-1) == self.labels).float().mean(-1)
        self.shares.copy_(shares.where(logits.isfinite().flatten(1).all(1), math.nan))

    def grade(self, support: Tensor, query: Tensor, labels: Tensor) -> Iterator[Tensor]:
        """Yields the episodes' shares of right answers, a few at a time."""
        for start in range(0, len(query), len(self.query)):
            count = min(len(self.query), len(query) - start)
            self.support[:count] = support[start : start + count]
            self.query[:count] = query[start : start + count]
            self.labels[:count] = labels[start : start + count]
            self.run()
            yield self.shares[:count].clone()


def _from_features(
    model: FewShotModel,
    encode: Callable[[Tensor], Tensor],
    support: Tensor,
    query: Tensor,
    labels: Tensor,
    graphed: bool,
) -> Iterator[Tensor]:
    """As `_Grader.grade`, encoding an image once for each block of episodes that fits in memory."""
    device, shots = query.device, support[0].numel()
    rows = torch.cat([support.flatten(1), query], 1)  # [E, C·K + P]
    channels, *positions = model.feature_shape
    budget = torch.cuda.mem_get_info(device)[0] // 4 if device.type == "cuda" else FEATURE_BYTES
    capacity = budget // (math.prod(model.feature_shape) * model.dtype.itemsize)
    capacity = min(max(capacity, rows.shape[1]), len(rows.unique()))
    # Channels last, as the kernels read them.
    store = torch.zeros(capacity, *positions, channels, dtype=model.dtype, device=device)

    def compare(support: Tensor, query: Tensor) -> Tensor:
        return model.compare(store[support].movedim(-1, 3), None, store[query].movedim(-1, 2))

    grader, batch = None, max(1, ENCODER_PIXELS // model.image_size**2)
    for block in _blocks(rows, capacity):
        used, places = rows[block].unique(return_inverse=True)
        for some, target in zip(used.split(batch), store[: len(used)].split(batch), strict=True):
            target.copy_(encode(some).movedim(1, -1))
        grader = grader or _Grader(compare, support, query, graphed)
        support_places = places[:, :shots].unflatten(1, support.shape[1:])
        yield from grader.grade(support_places, places[:, shots:], labels[block])


def _blocks(rows: Tensor, capacity: int) -> Iterator[slice]:
    """Cut episodes into the longest runs that use at most `capacity` different images."""
    start, used = 0, set[int]()
    for index, episode in enumerate(rows.tolist()):
        used.update(episode)
        if len(used) > capacity:
            yield slice(start, index)
            start, used = index, set(episode)
    yield slice(start, None)


def _steps_agree(model: FewShotModel, support: Tensor, query: Tensor) -> bool:
    """Whether `compare` on stored features gives an episode the logits that a call gives it."""
    # Other batches than a call would make, to expose an encoder that looks across its batch.
    images = torch.cat([support.flatten(0, 1), query])
    even, odd = model.encode(images[0::2]), model.encode(images[1::2])
    features = torch.empty_like(torch.cat([even, odd]))
    features[0::2], features[1::2] = even, odd
    support_features = features[: -len(query)].unflatten(0, support.shape[:2])
    in_steps = model.compare(support_features, None, features[-len(query) :])

    logits = model(support, None, query)
    rounding = 1e-3 if logits.is_cpu else 2e-2  # a GPU multiplies in TF32
    scale = logits.max() - logits.min() + logits.abs().max() / 10
    return bool((logits - in_steps).abs().max() <= rounding * scale)
