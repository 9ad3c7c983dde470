"""A contact sheet of predictions, to look over those that deserve least trust."""

from __future__ import annotations

import heapq
import math
import os
import warnings
from collections.abc import Iterator, Sequence
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

import torch.nn.functional as F
from torch import Tensor

from toan.data import Sources
from toan.data.folders import OnError, visible
from toan.errors import InputError
from toan.files import user_path
from toan.pictures.canvas import LITERAL, SHOWN_PIXELS, new_figure, shorten, show
from toan.prediction import photos
from toan.prediction.classifier import Classifier, Prediction
from toan.prediction.encoded import Encoded
from toan.prediction.report import UNKNOWN, is_unlabelled

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure

MAX_IMAGES = 100
MAX_TOP = 10
FEWEST_CLASSES = 2  # beside an image, because doubt is between two classes
PANELS = 9  # images and examples in a row of the sheet, unless one image has more
SIDE, CAPTION, GAP = 1.45, 0.55, 0.25  # inches: of a panel, of its text, between two images' panels
EXAMPLE = 0.9  # an example's side, as a share of a panel's
TEXT: dict[str, Any] = {"size": 7, **LITERAL}
# A part that voted and its match have rings of one colour. The strongest vote is the first.
RING_COLOURS = ("#ffd400", "#00e5ff", "#ff4fd8", "#7dff4f")


class Entry(NamedTuple):
    prediction: Prediction
    source: Any
    encoded: Encoded  # of this one image


def plot_predictions(
    classifier: Classifier,
    images: Sources,
    top: int = 1,
    *,
    unknown: bool = False,
    examples: str | os.PathLike[str] | None = None,
    on_error: OnError = None,
) -> Figure:
    """The least probable labels first. Beside an image, its best classes' nearest examples.

    Where the tokens vote, rings mark the parts that voted most for the label, and their matches.
    A loaded classifier's photos are sought in the folder `examples` and its subfolders; by default
    in the classifier's own folder and the working folder.
    """
    if top > MAX_TOP:
        raise InputError(f"a sheet has room for a top of {MAX_TOP}, got {top}")
    classifier._check_request(top, unknown)
    folders = _folders_to_search(classifier, examples)
    total = 0

    def entries() -> Iterator[Entry]:
        nonlocal total
        for sources, batch in classifier._encode_queries(photos.listed(images, on_error), on_error):
            answers = classifier._answer(sources, batch, max(top, FEWEST_CLASSES), unknown)
            for row, (prediction, source) in enumerate(zip(answers, sources, strict=True)):
                total += 1
                yield Entry(prediction, source, batch.rows([row]))  # a copy, so the batch is freed

    shown = heapq.nsmallest(MAX_IMAGES, entries(), key=_trust)
    if not shown:
        raise InputError("there are no readable images to draw")
    if total > len(shown):
        warnings.warn(
            f"the sheet shows only the {len(shown)} most doubtful of {total:,} images", stacklevel=2
        )

    panels = 1 + len(shown[0].prediction.top)
    columns = min(len(shown), max(1, PANELS // panels))
    rows = math.ceil(len(shown) / columns)
    figure = new_figure(columns * (panels * SIDE + GAP), rows * (SIDE + CAPTION))
    figure.set_layout_engine("none")
    for place, entry in enumerate(shown):
        row, column = divmod(place, columns)
        axes = figure.add_axes((column / columns, 1 - (row + 1) / rows, 1 / columns, 1 / rows))
        axes.set_axis_off()
        _draw_photo(axes, entry)
        _draw_examples(axes, entry, classifier, folders)
        # The unit is a panel's side, and the image lies on the unit square.
        margin = GAP / SIDE / 2
        axes.set(xlim=(-margin, panels + margin))
        axes.set(ylim=(1 + 0.65 * CAPTION / SIDE, -0.35 * CAPTION / SIDE))
    return figure


def _trust(entry: Entry) -> float:
    """The probability, or where there is none, the best score's lead over the second."""
    prediction = entry.prediction
    if prediction.probability is not None:
        return prediction.probability
    return prediction.top[0][1] - prediction.top[1][1]


def _folders_to_search(
    classifier: Classifier, examples: str | os.PathLike[str] | None
) -> list[Path]:
    if examples is not None:
        roots = [user_path(examples)]
        if not roots[0].is_dir():
            raise InputError(f"examples must be a folder, and {roots[0]} is none")
    else:
        roots = [] if classifier._file is None else [classifier._file.parent, Path()]
    folders = list(roots)
    for root in roots:
        with suppress(InputError):  # it can't be listed
            folders += [Path(entry) for entry in visible(root) if os.path.isdir(entry)]
    return folders


def _draw_photo(axes: Axes, entry: Entry) -> None:
    prediction = entry.prediction
    show(axes, photos.read(entry.source, SHOWN_PIXELS))
    if prediction.path is not None:
        name = shorten(f"{prediction.path.parent.name}/{prediction.path.name}".lstrip("/"), 64)
        axes.text(0, -0.02, name, va="bottom", color="dimgray", **TEXT)
    if is_unlabelled(prediction):
        caption, colour = _caption(UNKNOWN, 1 - (prediction.known or 0)), "firebrick"
    else:
        caption, colour = _caption(prediction.label, prediction.probability), "black"
    axes.text(0, 1.03, caption, va="top", color=colour, weight="bold", **TEXT)


def _draw_examples(
    axes: Axes, entry: Entry, classifier: Classifier, folders: Sequence[Path]
) -> None:
    prediction, examples, scorer = entry.prediction, classifier._examples, classifier._scorer
    ranks = zip(prediction.top, prediction.probabilities, strict=True)
    for rank, ((label, _), probability) in enumerate(ranks):
        left, top = rank + 2 - EXAMPLE, 1 - EXAMPLE
        axes.text(left, 1.03, _caption(label, probability), va="top", color="dimgray", **TEXT)
        number = examples.classes.index(label)
        example = examples.nearest(entry.encoded.features, number)
        photo = examples.photos[example]
        pixels = photo.pixels(classifier._model.image_size, folders)
        if pixels is None:
            text = f"{shorten(photo.name or 'the example', 22)}\nwas not found"
            axes.text(left, top + EXAMPLE / 2, text, va="center", color="dimgray", **TEXT)
        else:
            axes.imshow(_as_shown(pixels), extent=(left, left + EXAMPLE, 1, top))

        if rank == 0 and scorer.votes and not is_unlabelled(prediction):
            pooled = scorer.pooled(entry.encoded.features)
            matches = scorer.votes.explain(
                entry.encoded, pooled, number, example, len(RING_COLOURS)
            )
            for match, colour in zip(matches, RING_COLOURS, strict=False):
                _ring(axes, *match.photo, colour)
                if pixels is not None:
                    x, y = match.example
                    _ring(axes, left + EXAMPLE * x, top + EXAMPLE * y, colour)


def _ring(axes: Axes, x: float, y: float, colour: str) -> None:
    """With a dark outline, so that it shows on any photo."""
    from matplotlib.patches import Circle
    from matplotlib.patheffects import withStroke

    outline = withStroke(linewidth=2.4, foreground="black")
    axes.add_patch(Circle((x, y), 0.05, fill=False, color=colour, lw=1.2, path_effects=[outline]))


def _as_shown(pixels: Tensor) -> Any:
    """[3, H, W] -> an array [side, side, 3] of the size at which it is drawn."""
    small = F.interpolate(pixels[None], SHOWN_PIXELS, mode="bilinear", antialias=True)
    return small[0].clamp(0, 1).movedim(0, -1).numpy()


def _caption(label: object, probability: float | None) -> str:
    name = shorten(label, 22)
    return name if probability is None else f"{name}\n{probability:.0%}"
