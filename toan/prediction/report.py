"""Predictions and checks as lines of a table, of CSV or of JSON. A name is text in all three."""

import csv
import io
import json
import math
import unicodedata
from collections.abc import Iterable, Iterator, Sequence

from toan.prediction.check import Check
from toan.prediction.classifier import Prediction

FORMULA_STARTS = ("=", "+", "-", "@", "\t", "\r", "\n")
DIGITS = 6
UNKNOWN = "(unknown)"
TEST_ON_PHOTOS = "To test on other photos, give --check a folder of their class folders."


def printable(name: object) -> str:
    """With escapes for what would steer a terminal, and for a file name's undecodable bytes."""
    return "".join(
        ascii(c)[1:-1] if unicodedata.category(c) in ("Cc", "Cs") else c for c in str(name)
    )


def table_lines(
    predictions: Iterable[Prediction],
    paths: Iterable[object],
    classes: Iterable[object],
    unknown: bool = False,
) -> Iterator[str]:
    """`paths` and `classes` size the columns, so that each row can be printed as it comes."""
    labels = ["label", *classes]
    if unknown:
        labels.append(UNKNOWN)
    widths = [_widest(["image", *paths]), _widest(labels)]
    yield _padded(["image", "label"], widths) + "score  probability"
    for prediction in predictions:
        for rank, (label, score, probability) in enumerate(_ranked(prediction, UNKNOWN)):
            path = "" if rank else prediction.path
            chance = "-" if probability is None else f"{probability:.3f}"
            yield _padded([path, label], widths) + f"{score:.3f}  {chance:>11}"


def csv_lines(predictions: Iterable[Prediction]) -> Iterator[str]:
    yield "path,label,score,rank,probability,known"
    for prediction in predictions:
        for rank, (label, score, probability) in enumerate(_ranked(prediction, ""), start=1):
            names = _no_formula(prediction.path), _no_formula(label)
            numbers = map(_rounded, (score, rank, probability, prediction.known))
            line = io.StringIO()
            csv.writer(line, quoting=csv.QUOTE_NONNUMERIC).writerow([*names, *numbers])
            yield line.getvalue().removesuffix("\r\n")


def json_lines(predictions: Iterable[Prediction]) -> Iterator[str]:
    """One list, with an object a line."""
    yield "["
    waiting = None  # a line gets its comma once another follows
    for prediction in predictions:
        if waiting:
            yield waiting + ","
        top = [
            {"label": label, "score": _rounded(score), "probability": _rounded(probability)}
            for (label, score), probability in zip(
                prediction.top, prediction.probabilities, strict=True
            )
        ]
        best = top[0] | {"label": prediction.label, "known": _rounded(prediction.known)}
        waiting = "  " + json.dumps({"path": str(prediction.path), **best, "top": top})
    if waiting:
        yield waiting
    yield "]"


def check_lines(check: Check) -> Iterator[str]:
    tested = sum(count for *_, count in check.classes)
    right = f"{tested - len(check.mistakes)} of {tested}"
    if check.accuracy is None:
        yield (
            "This measures the examples against each other, and none can be left out: every class "
            "has only one, or near copies of one."
        )
        yield TEST_ON_PHOTOS
    elif check.left_out:
        yield (
            f"This measures the examples against each other: left out in turn, {right} get their "
            f"own label ({check.accuracy:.0%})."
        )
        yield f"New photos may do far worse. {TEST_ON_PHOTOS}"
        if check.near_copies:
            yield f"{check.near_copies} are near copies of another, and were left out with it."
    else:
        yield f"{right} labelled photos get their own label ({check.accuracy:.0%})."
        if check.near_copies:
            yield f"{check.near_copies} are near copies of an example, which flatters this figure."
    if check.accuracy is None:
        return
    if check.votes:
        yield "Small details tell these classes apart, so the parts of each photo vote."
    worst_first = sorted(check.classes, key=lambda row: row[1] / row[2] if row[2] else math.inf)
    untested = "only one example" if check.left_out else "no photos"
    rows = [(name, f"{n} of {of}" if of else untested) for name, n, of in worst_first]
    yield from _table(("class", "right"), rows)
    yield from _table(("confused", "with", "mistakes"), check.confused)
    yield from _table(("example" if check.left_out else "photo", "of", "taken for"), check.mistakes)


def check_json(check: Check) -> Iterator[str]:
    content = {
        "accuracy": _rounded(check.accuracy),
        "left_out": check.left_out,
        "near_copies": check.near_copies,
        "votes": check.votes,
        "classes": [{"label": name, "right": n, "tested": of} for name, n, of in check.classes],
        "confused": [{"labels": [a, b], "mistakes": count} for a, b, count in check.confused],
        "mistakes": [
            {"path": str(path) if path else None, "label": label, "taken_for": got}
            for path, label, got in check.mistakes
        ],
    }
    yield json.dumps(content, indent=2)


def is_unlabelled(prediction: Prediction) -> bool:
    """Whether it was taken for a stranger. Without `unknown`, None may be a class's label."""
    return prediction.label is not prediction.top[0][0]


def _ranked(prediction: Prediction, unknown: str) -> list[tuple[object, float, float | None]]:
    """Label, score and probability of each rank. An image without a label gets one row."""
    if is_unlabelled(prediction):
        return [(unknown, prediction.score, prediction.probability)]
    return [(*pair, p) for pair, p in zip(prediction.top, prediction.probabilities, strict=True)]


def _table(header: Sequence[str], rows: Sequence[Sequence[object]]) -> Iterator[str]:
    if rows:
        widths = [_widest(column) for column in zip(header, *rows, strict=True)]
        yield ""
        yield from (_padded(row, widths).rstrip() for row in (header, *rows))


def _padded(cells: Iterable[object], widths: Iterable[int]) -> str:
    pairs = zip(map(printable, cells), widths, strict=True)
    return "".join(cell + " " * (width - _width(cell) + 2) for cell, width in pairs)


def _widest(cells: Iterable[object]) -> int:
    return max(map(_width, map(printable, cells)))


def _rounded(number: float | None) -> float | None:
    return None if number is None else round(number, DIGITS)


def _no_formula(name: object) -> str:
    text = str(name)
    return "'" + text if text.lstrip(" ").startswith(FORMULA_STARTS) else text


def _width(text: str) -> int:
    """In a terminal's columns."""
    spacing = (c for c in text if unicodedata.category(c) not in ("Mn", "Me", "Cf"))
    return sum(2 if unicodedata.east_asian_width(c) in "WF" else 1 for c in spacing)
