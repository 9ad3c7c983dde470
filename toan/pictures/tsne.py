"""The paper's Fig. 6: t-SNE of the queries' relation features."""

from __future__ import annotations

import math
from collections.abc import Iterable
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from toan.data import labelled_images
from toan.errors import InputError
from toan.models import methods_of
from toan.pictures.canvas import LITERAL, new_figure, shorten
from toan.prediction import photos
from toan.prediction.classifier import Classifier
from toan.prediction.encoded import Encoded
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

    images = labelled_images(queries, labels, "the query set")
    numbers, classes = photos.numbered("the query set", (label for _, label in images))
    if len(images) < FEWEST_QUERIES:
        raise InputError(f"t-SNE needs at least {FEWEST_QUERIES} queries, got {len(images)}")
    batches = classifier._encode_queries([entry for entry, _ in images])
    relations = torch.cat([_relations(classifier, encoded) for _, encoded in batches])
    # Random starting points: the default, PCA, divides by zero if all features are equal.
    perplexity = min(PERPLEXITY, (len(images) - 1) / 3)
    tsne = TSNE(perplexity=perplexity, init="random", random_state=0)
    points = tsne.fit_transform(relations.numpy())

    legend_columns = math.ceil(len(classes) / LEGEND_ROWS)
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
def _relations(classifier: Classifier, queries: Encoded) -> Tensor:
    """Each query's relations to all C classes, averaged over positions: [P, C * M].

    A model that compares by a metric has no relations, so its logits stand for them.
    """
    examples = classifier._examples
    method = methods_of(classifier._model).relations
    rows = []
    for query in queries.features.split(1):  # one at a time: a relation is as large as its maps
        episode = examples.encoded.features, examples.labels, query, len(examples.classes)
        relations = method(*episode) if method else None
        if relations is None:
            return classifier._scorer(queries).logits
        rows.append(relations.flatten(1).float().cpu())
    return torch.cat(rows)
