"""What the pictures share: figures, grids of images, and names that stay text."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

from torch import Tensor

from toan.prediction.report import printable

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure

DPI = 120
SHOWN_PIXELS = 168  # the side of a photo, as it is drawn
LITERAL: dict[str, Any] = {"parse_math": False, "usetex": False}  # or "$x$" would be a formula


def new_figure(width: float, height: float) -> Figure:
    # Imported here because it is slow to load. Without pyplot no window or global state is made.
    from matplotlib.figure import Figure

    return Figure((width, height), DPI, layout="constrained")


def image_grid(rows: int, columns: int, side: float, caption: float = 0.0) -> tuple[Figure, Any]:
    """A figure and its bare axes [rows, columns]. Sizes are inches; each row gets a caption."""
    figure = new_figure(columns * side, rows * (side + caption))
    grid = figure.subplots(rows, columns, squeeze=False)
    for axes in grid.flat:
        axes.set_axis_off()
    return figure, grid


def show(axes: Axes, image: Tensor) -> None:
    """Draw [3, H, W] over the unit square, with y pointing down."""
    axes.imshow(image.movedim(0, -1).numpy(), extent=(0, 1, 1, 0), interpolation="bicubic")


def shorten(name: object, length: int) -> str:
    """Cut out the middle of a long name: names in one set tend to differ at their ends."""
    text = printable(name)
    if len(text) <= length:
        return text
    return f"{text[: length // 2]}…{text[len(text) - (length - 1) // 2 :]}"
