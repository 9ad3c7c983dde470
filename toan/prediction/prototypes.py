"""Scores for a pretrained backbone's pooled features, fitted to the examples in closed form."""

import torch
import torch.nn.functional as F
from torch import Tensor

from toan.runtime.compute import without_autocast

# Chosen on CUB's and Cars' training and validation classes, with DINOv2 and ResNet-18.
CENTRING = 0.7  # the share of the mean class that is subtracted; all of it would hide unknowns
FEW_CLASSES = 10  # with this many classes that share is halved: their mean is too much like each
RIDGE = 0.6  # the scatter is blended with that of RIDGE * c examples that vary alike in all ways
SCALE = 30.0  # turns cosines, which differ by hundredths, into logits
SHARPNESS = 0.5  # the factor for those logits that calibration starts from

LEAST_SCATTER = 1e-4  # below it, examples are copies and differ by rounding
LEAST_AGREEMENT = 0.05  # a floor for r, the mean cosine of two examples of a class


class Prototypes:
    """The cosine to each class's mean, with two corrections.

    Directions in which examples of one class differ, such as pose and background, count for less.

    A mean of few shots keeps more noise, which lowers every cosine to it. If two examples of a
    class have the cosine r, the mean of K has the squared length r + (1 - r) / K. Multiplying by
    that length gives every K the same expected cosine.
    """

    @without_autocast()
    def __init__(self, support: Tensor, labels: Tensor, ways: int) -> None:
        support, labels = _directions(support), labels.cpu()
        shots = labels.bincount(minlength=ways)

        def class_means(rows: Tensor) -> Tensor:
            return rows.new_zeros(ways, rows.shape[1]).index_add(0, labels, rows) / shots[:, None]

        means = class_means(support)
        self._centre = CENTRING * means.sum(0) / (ways + FEW_CLASSES)

        residuals = support - means[labels]
        variance = residuals.square().sum() / max(1, len(support) - ways)
        scatter = residuals.T @ residuals / (RIDGE * variance.clamp_min(LEAST_SCATTER))
        self._scatter_root = torch.linalg.cholesky_ex(scatter + torch.eye(len(scatter))).L

        # r is measured before whitening, which is fitted to these examples and makes them agree.
        sums = class_means(F.normalize(support - self._centre)) * shots[:, None]
        pairs = (shots * (shots - 1)).sum().clamp_min(1)
        r = ((sums.square().sum() - len(support)) / pairs).clamp(LEAST_AGREEMENT, 1)
        self._weights = SCALE * self._whiten(means) * (r + (1 - r) / shots).sqrt()[:, None]

    @without_autocast()
    def __call__(self, query: Tensor) -> Tensor:
        """Features [P, c, 1, 1] -> logits [P, C], on the CPU."""
        return self._whiten(_directions(query)) @ self._weights.T

    def _whiten(self, rows: Tensor) -> Tensor:
        columns = torch.linalg.solve_triangular(
            self._scatter_root, (rows - self._centre).T, upper=False
        )
        return F.normalize(columns.T)


def _directions(features: Tensor) -> Tensor:
    return F.normalize(features.flatten(1).float().cpu())
