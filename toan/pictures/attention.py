"""What TOMM does: supports aligned to queries (Fig. 4), and where a query position attends."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING

import torch
import torch.nn.functional as F
from torch import Tensor

from toan.data import Source, Sources, each_image
from toan.errors import InputError
from toan.models import FewShotModel
from toan.pictures.canvas import SHOWN_PIXELS, image_grid, show
from toan.prediction import photos
from toan.prediction.loading import ModelSource, open_model
from toan_kernels import TOMM, tomm

if TYPE_CHECKING:
    from matplotlib.figure import Figure

MAX_IMAGES = 16  # along one side of a grid


def plot_alignment(model: ModelSource, support: Sources, queries: Sources) -> Figure:
    """The paper's Fig. 4: each support (a row) with its colours moved to match each query."""
    model = open_model(model)
    rows, columns = _few("support", support), _few("queries", queries)
    query, key = _embed(model, columns, rows)
    side, margin = query.shape[-1], _margin(model)
    inside = slice(margin, model.image_size - margin)
    seen = _read(rows, model.image_size)[..., inside, inside]
    colours = F.adaptive_avg_pool2d(seen, side)
    aligned = tomm(query, key[:, None], colours[:, None]).clamp(0, 1)  # [P, S, 3, h, w]

    figure, grid = image_grid(len(rows) + 1, len(columns) + 1, side=1.15)
    grid[0, 0].text(0.97, 0.5, "queries →", ha="right", va="center")
    grid[0, 0].text(0.5, 0.03, "supports ↓", ha="center", va="bottom")
    for axes, image in zip(grid[0, 1:], _read(columns, SHOWN_PIXELS), strict=True):
        show(axes, image)
    for row, image, results in zip(
        grid[1:], _read(rows, SHOWN_PIXELS), aligned.unbind(1), strict=True
    ):
        for axes, picture in zip(row, [image, *results], strict=True):
            show(axes, picture)
    return figure


def plot_attention(
    model: ModelSource,
    support: Sources,
    query: Source,
    points: Sequence[tuple[float, float]] = ((0.5, 0.5),),
) -> Figure:
    """Where points of the query (a row each) attend in each support.

    A point is (x, y), as fractions of the width and height from the top left.
    """
    if not 0 < len(points) <= MAX_IMAGES or not all(map(_is_point, points)):
        raise InputError(
            f"points must be 1 to {MAX_IMAGES} pairs (x, y) of fractions from 0 to 1, got {points}"
        )
    model = open_model(model)
    columns, queries = _few("support", support), _few("query", query, most=1)
    embedded, key = _embed(model, queries, columns)
    channels, side = key.shape[1], key.shape[-1]
    edge = _margin(model) / model.image_size

    figure, grid = image_grid(len(points), len(columns) + 1, side=1.6, caption=0.2)
    shown, supports = _read(queries, SHOWN_PIXELS)[0], _read(columns, SHOWN_PIXELS)
    for row, point in zip(grid, points, strict=True):
        x, y = (min(max(int((p - edge) / (1 - 2 * edge) * side), 0), side - 1) for p in point)
        logits = embedded[0, :, y, x] @ key.flatten(2) / channels**0.5  # [S, hw], Eq. 6
        show(row[0], shown)
        row[0].plot(*point, "o", markersize=11, color="none", mec="black", mew=3.5)
        row[0].plot(*point, "o", markersize=11, color="none", mec="white", mew=1.5)
        row[0].set_title("query", size=9)
        for axes, image, weights in zip(row[1:], supports, logits.softmax(-1), strict=True):
            show(axes, 0.6 * image)
            heat = (weights / weights.max()).view(side, side).numpy()
            axes.imshow(
                heat,
                "inferno",
                vmin=0,
                vmax=1,
                alpha=0.85 * heat,
                extent=(edge, 1 - edge, 1 - edge, edge),
                interpolation="nearest",
            )
            axes.set_title(f"peak {weights.max():.1%}", size=9)
        for axes in row:
            axes.set(xlim=(0, 1), ylim=(1, 0))
    return figure


def _is_point(point: object) -> bool:
    return isinstance(point, Sequence) and len(point) == 2 and all(0 <= p <= 1 for p in point)


def _few(name: str, images: Sources, most: int = MAX_IMAGES) -> list[Source]:
    found = list(each_image(images))
    if not 0 < len(found) <= most:
        raise InputError(f"{name} has {len(found)} images, and this picture takes 1 to {most}")
    return found


def _read(images: Sequence[Source], size: int) -> Tensor:
    return torch.stack([photos.read(image, size) for image in images])


@torch.no_grad()
def _embed(
    model: FewShotModel, queries: Sequence[Source], support: Sequence[Source]
) -> tuple[Tensor, Tensor]:
    """The attention's query and key (Eq. 5), as float32 on the CPU."""
    align = getattr(model, "align", None)
    if not isinstance(align, TOMM):
        name = model.config.get("class", model.config["name"])
        raise InputError(
            f"this picture shows TOMM, which {name} doesn't have; use toan or a +tomm model"
        )
    features = (
        model.encode(_read(x, model.image_size).to(model.device)) for x in (queries, support)
    )
    query, key = align.embed(*features)
    return query.float().cpu(), key.float().cpu()


def _margin(model: FewShotModel) -> int:
    """Pixels at each edge that lie outside the feature map's cells: unpadded convs lose them."""
    return model.image_size % model.feature_shape[-1] // 2
