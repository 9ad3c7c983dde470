"""Probabilities from logits, calibrated on labelled photos or on examples left out in turn."""

import math
from dataclasses import dataclass, replace
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

STRANGERS = 0.2  # the share of photos that are taken to be of none of the classes
MOST_UNLABELLED = 0.05  # the share of a user's labelled photos that may be taken for strangers

# Priors, as (mean, standard deviation), which count for less the more examples there are. They
# were chosen on CUB's and Cars' training and validation classes.
LOG_SHARPNESS_SPREAD = 0.5  # its mean depends on the model
LOG_SLOPE = (math.log(7), 0.5)
THRESHOLD = (0.15, 0.1)
# An example that acts as a stranger meets one class fewer than a real stranger does, so its best
# likeness is too low. This, divided by the number of classes, is added to the threshold's mean.
FEW_RIVALS = 0.4
GRID = torch.linspace(-8, 8, 97, dtype=torch.float64)  # in standard deviations of a prior


class Scores(NamedTuple):
    """Both are [P, C], on the CPU. Unless tokens vote, they are equal."""

    logits: Tensor  # they tell which class a photo is of
    likeness: Tensor  # comparable between photos: it tells whether a photo is of any class


class Chances(NamedTuple):
    probabilities: Tensor  # [P, C]
    known: Tensor  # [P], the probability of being of any of the classes
    unlabelled: Tensor  # [P], True where the photo is taken for a stranger


@dataclass(frozen=True)
class Confidence:
    """A factor for the logits of a softmax, and a logistic curve on the best likeness."""

    sharpness: float
    threshold: float
    slope: float
    least_margin: float = 0.0  # for a label. At 0, a stranger is as likely as the best class

    def chances(self, scores: Scores, unknown: bool) -> Chances:
        """With `unknown`, a photo may be a stranger; otherwise it is of one of the classes."""
        probabilities, known = (
            self._among_classes(scores),
            self._log_odds_of_known(scores).sigmoid(),
        )
        if not unknown:
            return Chances(probabilities, known, torch.zeros(len(known), dtype=torch.bool))
        unlabelled = self._margins(scores) < self.least_margin
        return Chances(probabilities * known[:, None], known, unlabelled)

    def sparing(self, members: Scores) -> "Confidence":
        """With a margin so low that `unknown` leaves few photos like these unlabelled.

        Where strangers look like members, a margin of 0 gives up a fifth of the members.
        """
        margins = self._margins(members)
        # A new photo falls below the k-th least of n margins with the probability k / (n + 1).
        k = max(1, int(MOST_UNLABELLED * (len(margins) + 1)))
        return replace(self, least_margin=min(0.0, margins.kthvalue(k).values.item()))

    def _margins(self, scores: Scores) -> Tensor:
        """The log of the odds of the best class against a stranger: [P]."""
        return self._log_odds_of_known(scores) + self._among_classes(scores).amax(1).log()

    def _among_classes(self, scores: Scores) -> Tensor:
        return (self.sharpness * scores.logits.double()).softmax(1)

    def _log_odds_of_known(self, scores: Scores) -> Tensor:
        evidence = self.slope * (scores.likeness.double().amax(1) - self.threshold)
        return evidence + math.log((1 - STRANGERS) / STRANGERS)


def calibrate(left_out: Scores, truth: Tensor, perfect: float, sharpness: float) -> Confidence:
    """Each setting is its posterior mean.

    Args:
        left_out: the scores of photos that the scorer didn't see. An example whose class had no
            other has NaN for that class, and acts only as a stranger.
        truth: their classes.
        perfect: the likeness of a photo to a class whose only example is that photo.
        sharpness: the mean of its prior.
    """
    likeness, tested = left_out.likeness.double(), was_tested(left_out.logits)
    members = likeness[tested].amax(1)
    strangers = likeness.scatter(1, truth[:, None], -torch.inf).amax(1)  # their own class hidden

    # Models' logits have no common unit. Here a typical stranger is 0 and a perfect match 1.
    zero = strangers.mean().item()
    unit = max(perfect - zero, strangers.std().item(), 1e-6)
    ways = likeness.shape[1]
    threshold, slope = _fit_logistic((members - zero) / unit, (strangers - zero) / unit, ways)
    fitted = fit_sharpness(left_out.logits[tested], truth[tested], sharpness)
    return Confidence(fitted.sharpness, zero + unit * threshold, slope / unit)


def was_tested(logits: Tensor) -> Tensor:
    """Which rows of left-out logits [N, C] had their own class among the choices: [N]."""
    return ~logits.isnan().any(1)


class SharpnessFit(NamedTuple):
    sharpness: float
    log_likelihood: float  # of the true classes, averaged over the prior, plus a constant


def fit_sharpness(logits: Tensor, truth: Tensor, prior_mean: float) -> SharpnessFit:
    logs = math.log(prior_mean) + LOG_SHARPNESS_SPREAD * GRID
    logits = logits.double()
    # Filled in place: small results between large temporaries would fragment the heap.
    log_posterior = -GRID.square() / 2
    for place, sharpness in enumerate(logs.exp()):
        log_posterior[place] -= F.cross_entropy(sharpness * logits, truth, reduction="sum")
    mean = (logs @ log_posterior.softmax(0)).exp()
    return SharpnessFit(mean.item(), log_posterior.logsumexp(0).item())


def _fit_logistic(members: Tensor, strangers: Tensor, ways: int) -> tuple[float, float]:
    """Threshold and slope, as if there were as many strangers as members."""
    thresholds = THRESHOLD[0] + FEW_RIVALS / ways + THRESHOLD[1] * GRID
    log_slopes = LOG_SLOPE[0] + LOG_SLOPE[1] * GRID
    stranger_weight = len(members) / len(strangers)

    losses = (GRID[:, None].square() + GRID.square()) / 2  # [slopes, thresholds], from the priors
    for row, slope in zip(losses, log_slopes.exp(), strict=True):
        row += F.softplus(slope * (thresholds[:, None] - members)).sum(1)
        row += stranger_weight * F.softplus(slope * (strangers - thresholds[:, None])).sum(1)
    posterior = (-losses).flatten().softmax(0).view_as(losses)
    return (posterior.sum(0) @ thresholds).item(), (posterior.sum(1) @ log_slopes).exp().item()
