"""The paper's Fig. 6: t-SNE of the queries' relation features."""

from __future__ import annotations

from collections.abc import Iterable
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from toan.errors import InputError
from toan.pictures.canvas import LITERAL, new_figure, shorten
from toan.prediction import photos
from toan.prediction.classifier import Classifier
from toan.prediction.photos import Labelled

if TYPE_CHECKING:
    from matplotlib.figure import Figure

PERPLEXITY = 30.0
FEWEST_QUERIES = 4
LEGEND_ROWS = 20


def plot_tsne(
    classifier: Classifier, queries: Labelled, labels: Iterable[Any] | None = None
) -> Figure:
    """Each query as its class's number, placed by its relations to all the support classes.

    `queries` and `labels` take the forms of a support set. The labels only mark the points.
    """
    try:
        from sklearn.manifold import TSNE
    except ImportError as error:
        raise InputError(f"t-SNE needs scikit-learn: pip install scikit-learn ({error})") from error

    images, numbers, classes = photos.by_class("the query set", queries, labels)
    if len(images) < FEWEST_QUERIES:
        raise InputError(f"t-SNE needs at least {FEWEST_QUERIES} queries, got {len(images)}")
    batches = classifier._encode(images, "queries")
    relations = torch.cat([_relation(classifier, q) for *_, some in batches for q in some.split(1)])
    # Random starting points: the default, PCA, divides by zero if all features are equal.
    perplexity = min(PERPLEXITY, (len(images) - 1) / 3)
    tsne = TSNE(perplexity=perplexity, init="random", random_state=0)
    points = tsne.fit_transform(relations.numpy())

    legend_columns = -(-len(classes) // LEGEND_ROWS)
    figure = new_figure(5 + 2.5 * legend_columns, 5)
    axes = figure.subplots()
    for number, label in enumerate(classes):
        x, y = points[[n == number for n in numbers]].T
        area = 45 * len(str(number))
        name = " " + shorten(label, 30)  # a legend hides labels that start with "_"
        axes.scatter(x, y, s=area, c=f"C{number}", marker=f"${number}$", lw=0.3, label=name)
    legend = figure.legend(loc="outside right upper", frameon=False, ncols=legend_columns)
    for text in legend.get_texts():
        text.update(LITERAL)
    axes.set(xticks=[], yticks=[], title=f"t-SNE of {len(images)} queries' relation features")
    return figure


@torch.no_grad()
def _relation(classifier: Classifier, query: Tensor) -> Tensor:
    """One query's relations to all C classes, each averaged over positions: [1, C * M]."""
    examples = classifier._examples
    episode = examples.features, examples.labels, query, len(examples.classes)
    method = getattr(classifier._model, "relations", None)
    relations = method(*episode) if method else None
    return classifier._logits(query) if relations is None else relations.flatten(1).float().cpu()
