"""A user's task, drawn many times: a few photos of each class, and queries with strangers."""

from collections.abc import Iterable
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from toan.prediction.encoded import Encoded
from toan.prediction.scorer import Scorer

MOST_SHOTS = 5
QUERIES = 8  # of each class
BINS = 10


class Draw(NamedTuple):
    """Photos are numbered as the rows of features [classes, photos, ...], flattened."""

    support: Tensor
    labels: Tensor
    query: Tensor
    truth: Tensor  # -1 for a stranger


def draw(
    size: tuple[int, int], seed: int, ways: int, shots: tuple[int, int], shuffled: int
) -> Draw:
    """From `size` = (classes, photos). Each class gets from `shots[0]` to `shots[1]` examples.

    Only each class's first `shuffled` photos change places. Its examples are then its first photos
    and its queries its last. If classes are left over, a fifth of the queries are theirs.
    """
    generator = torch.Generator().manual_seed(seed)
    classes, photos = size
    order = torch.arange(photos).repeat(classes, 1)
    order[:, :shuffled] = torch.rand(classes, shuffled, generator=generator).argsort()
    rows = torch.randperm(classes, generator=generator)[:, None] * photos + order

    counts = torch.randint(shots[0], shots[1] + 1, (ways, 1), generator=generator)
    labels, shot = (torch.arange(MOST_SHOTS) < counts).nonzero().T
    members, others = rows[:ways, -QUERIES:].flatten(), rows[ways:, -QUERIES:].flatten()
    strangers = others[torch.randperm(len(others), generator=generator)[: len(members) // 4]]
    truth = F.pad(torch.arange(ways).repeat_interleave(QUERIES), (0, len(strangers)), value=-1)
    return Draw(rows[labels, shot], labels, torch.cat([members, strangers]), truth)


def divided(truth: Tensor, count: int, seed: int) -> tuple[Tensor, Tensor]:
    """The rows of `count` queries of each class; and of the rest, with a fifth of strangers."""
    generator, members = torch.Generator().manual_seed(seed), int((truth >= 0).sum())
    chosen = torch.rand(members // QUERIES, QUERIES, generator=generator).argsort() < count
    some, rest = (mask.flatten().nonzero()[:, 0] for mask in (chosen, ~chosen))
    return some, torch.cat([rest, torch.arange(members, len(truth))[: len(rest) // 4]])


def flattened(encoded: Encoded) -> Encoded:
    """[classes, photos, ...] -> [classes * photos, ...]"""
    return encoded.map(lambda tensor: tensor.flatten(0, 1))


def trust(tasks: Iterable[tuple[Scorer, Encoded, Tensor]]) -> dict[str, float]:
    """How far to trust the answers to (scorer, queries, truth). Percentages, but for the AUROC."""
    by_query, accuracies, aurocs, voting = [], [], [], []
    for scorer, query, truth in tasks:
        scores, confidence = scorer(query), scorer.confidence
        assert confidence is not None
        closed, open_ = (confidence.chances(scores, unknown) for unknown in (False, True))
        right, member, known = scores.logits.argmax(1) == truth, truth >= 0, open_.known
        chances = closed.probabilities.amax(1), open_.probabilities.amax(1)
        by_query.append((right, member, open_.unlabelled, *chances))
        accuracies.append(percent(right[member]))
        aurocs.append(percent(known[member, None] > known[~member]) / 100)
        voting.append(scorer.vote_weight > 0)

    right, member, unlabelled, probability, with_unknown = map(
        torch.cat, zip(*by_query, strict=True)
    )
    return {
        "draws": len(accuracies),
        **mean_and_interval("accuracy", accuracies),
        **mean_and_interval("auroc", aurocs),
        "ece": calibration_error(probability[member], right[member]),
        "too_sure_by": percent(probability[member]) - percent(right[member]),
        "ece_with_unknown": calibration_error(with_unknown, right),
        "strangers_unlabelled": percent(unlabelled[~member]),
        "members_unlabelled": percent(unlabelled[member]),
        "draws_that_vote": percent(torch.tensor(voting)),
    }


def mean_and_interval(name: str, values: list[float]) -> dict[str, float]:
    samples = torch.tensor(values, dtype=torch.float64)
    result = {name: samples.mean().item()}
    if len(values) > 1:
        result[f"{name}_ci95"] = 1.96 * samples.std().item() / len(values) ** 0.5
    return result


def calibration_error(probability: Tensor, right: Tensor) -> float:
    """The expected calibration error in percent, over bins of equal width."""
    bins = (probability * BINS).long().clamp_max(BINS - 1)
    gaps = bins.bincount(probability.double() - right.double())
    return 100 * gaps.abs().sum().item() / len(right)


def percent(hits: Tensor) -> float:
    return 100 * hits.double().mean().item()
