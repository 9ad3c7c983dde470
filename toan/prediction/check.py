"""How well a support set tells its own classes apart."""

from collections import Counter
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from toan.prediction.examples import Examples
from toan.prediction.scorer import Scorer


@dataclass(frozen=True)
class Check:
    """The result of labelling each example without it and its near copies.

    An example isn't tested if its class would then have none left.
    """

    accuracy: float | None  # None if nothing was tested
    classes: tuple[tuple[Any, int, int], ...]  # label, right, tested
    confused: tuple[tuple[Any, Any, int], ...]  # two labels, and mistakes either way; most first
    mistakes: tuple[tuple[Path | None, Any, Any], ...]  # an example, its label, what it got
    near_copies: int = 0  # examples that are nearly the same as an earlier one
    votes: bool = False  # whether the tokens' votes count


def check_examples(examples: Examples, scorer: Scorer) -> Check:
    names, labels = examples.classes, examples.labels.tolist()
    answers = scorer.labels_when_left_out()
    wrong = [(i, labels[i], answers[i]) for i in sorted(answers) if answers[i] != labels[i]]
    tested, missed = Counter(labels[i] for i in answers), Counter(own for _, own, _ in wrong)
    pairs = Counter((min(own, got), max(own, got)) for _, own, got in wrong)
    return Check(
        accuracy=1 - len(wrong) / len(answers) if answers else None,
        classes=tuple((name, tested[n] - missed[n], tested[n]) for n, name in enumerate(names)),
        confused=tuple((names[a], names[b], count) for (a, b), count in pairs.most_common()),
        mistakes=tuple((examples.photos[i].path, names[own], names[got]) for i, own, got in wrong),
        near_copies=len(labels) - len(scorer.groups.unique()),
        votes=scorer.votes is not None,
    )
