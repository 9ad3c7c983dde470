"""How often a classifier is right: on labelled photos, or on its examples left out in turn."""

from collections import Counter
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from toan.prediction.examples import Examples
from toan.prediction.held_out import count_near_copies
from toan.prediction.scorer import Scorer


@dataclass(frozen=True)
class Check:
    """The result of labelling photos whose labels are known.

    If `left_out`, they are the examples, each labelled without it and its near copies. An example
    then isn't tested if its class would have none left.
    """

    accuracy: float | None  # None if nothing was tested
    classes: tuple[tuple[Any, int, int], ...]  # label, right, tested
    confused: tuple[tuple[Any, Any, int], ...]  # two labels, and mistakes either way; most first
    mistakes: tuple[tuple[Path | None, Any, Any], ...]  # a photo, its label, what it got
    near_copies: int = 0  # photos that are nearly the same as another that is an example
    votes: bool = False  # whether the tokens' votes count
    left_out: bool = True  # whether the examples were only measured against each other


def check_examples(examples: Examples, scorer: Scorer) -> Check:
    near_copies = len(examples.labels) - len(scorer.groups.unique())
    return _count(examples, scorer.labels_when_left_out(), near_copies, scorer, left_out=True)


def check_photos(photos: Examples, examples: Examples, scorer: Scorer) -> Check:
    answers = scorer.in_batches(photos.encoded, "checking").logits.argmax(1).tolist()
    near_copies = count_near_copies(photos, examples)
    return _count(photos, dict(enumerate(answers)), near_copies, scorer, left_out=False)


def _count(
    photos: Examples, answers: dict[int, int], near_copies: int, scorer: Scorer, left_out: bool
) -> Check:
    """`answers` holds the class that each tested photo got, by the photo's number."""
    names, labels = photos.classes, photos.labels.tolist()
    paths = [photo.path for photo in photos.photos]
    in_order = sorted(answers, key=lambda i: (labels[i], str(paths[i]), i))
    wrong = [(i, labels[i], answers[i]) for i in in_order if answers[i] != labels[i]]
    tested, missed = Counter(labels[i] for i in answers), Counter(own for _, own, _ in wrong)
    pairs = Counter((min(own, got), max(own, got)) for _, own, got in wrong)
    return Check(
        accuracy=1 - len(wrong) / len(answers) if answers else None,
        classes=tuple((name, tested[n] - missed[n], tested[n]) for n, name in enumerate(names)),
        confused=tuple((names[a], names[b], count) for (a, b), count in pairs.most_common()),
        mistakes=tuple((paths[i], names[own], names[got]) for i, own, got in wrong),
        near_copies=near_copies,
        votes=scorer.votes is not None,
        left_out=left_out,
    )
