"""From encoded photos to scores, with every setting chosen on examples that are left out."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from toan.prediction import confidence
from toan.prediction.confidence import Confidence, Scores, was_tested
from toan.prediction.encoded import Encoded
from toan.prediction.near_copies import group_near_copies
from toan.prediction.prototypes import SHARPNESS, Prototypes
from toan.prediction.votes import Tally, Votes
from toan_kernels.backends import Backend

Logits = Callable[[Tensor], Tensor]  # the queries' features -> logits [P, C] on the CPU
Fit = Callable[[Tensor, Tensor, int], Logits]  # from the support's features, its labels and C
Progress = Callable[[Iterable[int], str], Iterable[int]]  # wraps the folds' numbers in a named bar

FOLDS = 20
SELF_MATCHES = 8  # examples that are scored against themselves, to find the likeness of a copy
MOST_CALIBRATED = 2000  # examples that calibration leaves out
MOST_VOTING = 256  # the same, where their tokens vote
# With fewer tested examples than this, or than there are classes, the prior decides the
# probabilities. On cars it was then 7 to 25 points too sure.
FEWEST_TESTS = 8

VOTE_WEIGHTS = (2.0, 4.0, 8.0, 16.0)  # of the votes' evidence, beside pooled logits of weight 1
VOTE_PENALTY = 2.0  # the prior for pooling: votes must add this much to the log-likelihood
MATCH_SCALE = 100.0  # of the tokens' mean best cosine, in a likeness
# A pretrained backbone's best sharpness is this, divided by the cosine distance that it puts
# between a photo and an altered copy of it. Measured for DINOv2 alone.
SHARPNESS_BY_SPREAD = 0.062
LEAST_SPREAD = 0.12  # no subject that was measured has less, so nothing is known of a sharper one


@dataclass(frozen=True)
class Method:
    """How a model scores the features of `encode`."""

    fit: Fit = Prototypes
    sharpness: float = SHARPNESS  # the factor for its logits that tends to give true probabilities
    most_calibrated: int = MOST_CALIBRATED


class LeftOut(NamedTuple):
    """N examples, scored without themselves and their near copies."""

    numbers: Tensor  # [N]
    pooled: Tensor  # [N, C], with NaN for the example's own class if that had nothing else
    tally: Tally | None


def blend(pooled: Tensor, tally: Tally | None, weight: float) -> Scores:
    if tally is None or weight == 0:
        return Scores(pooled, pooled)
    # The divisor keeps the logits at about the pooled ones' scale, so that one prior suits both.
    logits = (pooled + weight * tally.evidence) / (1 + weight / 4)
    return Scores(logits, pooled + MATCH_SCALE * tally.match)


class Scorer:
    """Scores queries against fixed examples. Each setting is fitted when it is first needed.

    Args:
        order: the examples' numbers, class by class, in which they are dealt out and sampled.
        batch: the queries whose tokens vote at a time.
    """

    def __init__(
        self,
        method: Method,
        support: Encoded,
        labels: Tensor,
        *,
        order: Tensor | None = None,
        batch: int = 8,
        backend: Backend = "auto",
        progress: Progress = lambda folds, name: folds,
    ) -> None:
        self.support = support
        # The result of `encoding.spread`. Once set, it stands in where too few can be left out.
        self.spread: float | None = None
        self._method, self._labels, self._classes = method, labels, labels.cpu()
        self._batch, self._backend, self._progress = batch, backend, progress
        self._order = self._classes.argsort(stable=True) if order is None else order
        self._ways = int(self._classes.max()) + 1
        self.pooled = method.fit(support.features, labels, self._ways)

    def __call__(self, query: Encoded) -> Scores:
        pooled = self.pooled(query.features)
        tally = self._tally(self.votes, query, pooled) if self.votes else None
        return blend(pooled, tally, self.vote_weight)

    def in_batches(self, query: Encoded, name: str) -> Scores:
        """As a call, for any number of queries."""
        parts = torch.arange(len(query.features)).split(self._batch)
        scores = [self(query.rows(parts[n])) for n in self._progress(range(len(parts)), name)]
        return Scores(*map(torch.cat, zip(*scores, strict=True)))

    @cached_property
    def groups(self) -> Tensor:
        """For each example, the number of the first of its near copies: [S]."""
        return group_near_copies(self.support, self._classes, self._order)

    @cached_property
    def has_enough_tests(self) -> bool:
        """Whether enough examples can be left out to calibrate the probabilities."""
        tests = int(self._testable[self._firsts].sum())
        return tests >= min(FEWEST_TESTS, self._ways)

    @property
    def has_probabilities(self) -> bool:
        """False with one class, where nothing shows what a photo of another thing is like."""
        return self._ways > 1 and (self.has_enough_tests or bool(self.spread))

    @cached_property
    def vote_weight(self) -> float:
        """The weight that labels the left-out examples best."""
        weight = 0.0
        if self.support.tokens is not None and self._ways > 1 and self._testable.any():
            trial = self._voting_trial
            tested, truth = was_tested(trial.pooled), self._classes[trial.numbers]

            def merit(weight: float) -> float:
                logits = blend(trial.pooled, trial.tally, weight).logits[tested]
                fit = confidence.fit_sharpness(logits, truth[tested], self._method.sharpness)
                return fit.log_likelihood - (VOTE_PENALTY if weight else 0)

            weight = max((0.0, *VOTE_WEIGHTS), key=merit)
        return weight

    @cached_property
    def votes(self) -> Votes | None:
        """None unless the blend uses them."""
        return self._new_votes() if self.vote_weight else None

    @cached_property
    def confidence(self) -> Confidence | None:
        """None where nothing tells how often the labels are right."""
        if not self.has_probabilities:
            return None
        sharpness = self._method.sharpness
        if self.spread and not self.has_enough_tests:
            sharpness = SHARPNESS_BY_SPREAD / max(self.spread, LEAST_SPREAD)
        if self.votes:
            trial = self._voting_trial
        else:
            numbers = self._sample(self._method.most_calibrated)
            trial = _joined(self.left_out(numbers, None, "calibrating"))
        scores = blend(trial.pooled, trial.tally, self.vote_weight)
        return confidence.calibrate(scores, self._classes[trial.numbers], self._perfect, sharpness)

    def confidence_from(self, photos: Encoded, truth: Tensor) -> Confidence:
        """Fitted to labelled photos that are no examples."""
        scores = self.in_batches(photos, "calibrating")
        fitted = confidence.calibrate(scores, truth.cpu(), self._perfect, self._method.sharpness)
        return fitted.sparing(scores)

    def labels_when_left_out(self) -> dict[int, int]:
        """The class that each example gets without its near copies, if its own has any others."""
        answers: dict[int, int] = {}
        for numbers, pooled, tally in self.left_out(self._order, self.votes, "checking"):
            logits, tested = blend(pooled, tally, self.vote_weight).logits, was_tested(pooled)
            labels = logits[tested].argmax(1)
            answers.update(zip(numbers[tested].tolist(), labels.tolist(), strict=True))
        return answers

    def left_out(self, numbers: Tensor, votes: Votes | None, name: str) -> Iterator[LeftOut]:
        """Score these examples, which are sorted by class, in FOLDS parts.

        Groups of near copies are dealt to the parts in turn, so no part empties a class. A class's
        only group stays in every fit, and the logit of its own class is hidden from it.
        """
        features, groups = self.support.features, self.groups
        dealt = groups[numbers][groups[numbers] == numbers]  # each group's first example
        for fold in self._progress(range(min(FOLDS, len(dealt))), name):
            absent = torch.isin(groups, dealt[fold::FOLDS])
            kept = ~(absent & self._testable)
            asked = numbers[absent[numbers]]
            logits = self._method.fit(features[kept], self._labels[kept], self._ways)
            pooled = logits(features[asked])
            own = F.one_hot(self._classes[asked], self._ways).bool()
            pooled = pooled.masked_fill(own & ~self._testable[asked, None], torch.nan)
            if votes is None:
                yield LeftOut(asked, pooled, None)
            else:
                query = self.support.rows(asked)
                yield LeftOut(asked, pooled, self._tally(votes, query, pooled, groups[asked]))

    @cached_property
    def _voting_trial(self) -> LeftOut:
        return _joined(self.left_out(self._sample(MOST_VOTING), self._new_votes(), "voting"))

    @cached_property
    def _firsts(self) -> Tensor:
        """The first example of each group, sorted by class."""
        return self._order[self.groups[self._order] == self._order]

    @cached_property
    def _testable(self) -> Tensor:
        """Whether each example's class has another group of near copies: [S]."""
        return self._classes[self._firsts].bincount()[self._classes] > 1

    def _sample(self, most: int) -> Tensor:
        """At most `most` of the groups' first examples, spread evenly over the classes."""
        if len(self._firsts) <= most:
            return self._firsts
        can_be_tested = self._testable[self._firsts]
        sample = _evenly(torch.arange(len(self._firsts)), most)
        if can_be_tested[sample].sum() < FEWEST_TESTS:  # among very many classes of one example
            tests = _evenly(can_be_tested.nonzero()[:, 0], FEWEST_TESTS)
            sample = torch.cat([sample, tests]).unique()
        return self._firsts[sample]

    def _new_votes(self) -> Votes:
        return Votes(self.support, self._classes, self.groups, self._backend)

    def _tally(
        self, votes: Votes, query: Encoded, pooled: Tensor, without: Tensor | None = None
    ) -> Tally:
        tallies = []
        for rows, count in batches(len(pooled), self._batch, query.features.is_cuda):
            hidden = None if without is None else without[rows]
            evidence, match = votes.tally(query.rows(rows), pooled[rows], hidden)
            tallies.append(Tally(evidence[:count], match[:count]))
        return Tally(*map(torch.cat, zip(*tallies, strict=True)))

    @cached_property
    def _perfect(self) -> float:
        """The likeness of a photo to a class whose only example is that photo."""
        _, shots = self._classes[self._order].unique_consecutive(return_counts=True)
        firsts = self.support.features[self._order[shots.cumsum(0) - shots][:SELF_MATCHES]]
        classes = torch.arange(len(firsts), device=self._labels.device)
        pooled = self._method.fit(firsts, classes, len(classes))(firsts).diagonal().mean().item()
        return pooled + (MATCH_SCALE if self.votes else 0)


def batches(total: int, size: int, padded: bool) -> Iterator[tuple[Tensor, int]]:
    """The row numbers of each batch, and how many of them count.

    If `padded`, the last row repeats to fill the last batch. A GPU's kernels are compiled, checked
    and timed for each new size of batch, which takes far longer than the spare rows do.
    """
    for start in range(0, total, size):
        count = min(size, total - start)
        yield torch.arange(start, start + (size if padded else count)).clamp_max(total - 1), count


def _evenly(values: Tensor, most: int) -> Tensor:
    count = min(most, len(values))
    return values[torch.arange(count) * len(values) // max(count, 1)]


def _joined(folds: Iterable[LeftOut]) -> LeftOut:
    numbers, pooled, tallies = zip(*folds, strict=True)
    tally = None if tallies[0] is None else Tally(*map(torch.cat, zip(*tallies, strict=True)))
    return LeftOut(torch.cat(numbers), torch.cat(pooled), tally)
