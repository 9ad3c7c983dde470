"""Small parts of a photo vote for the class in which they find their best match.

A pooled feature describes the whole photo, and misses a small difference such as a label on a
carton. A token is the backbone's feature of one patch, so the difference is all that it sees.

The constants were chosen with DINOv2, on half of the grocery classes and on the training and
validation classes of birds and cars.
"""

from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from toan.prediction.encoded import Encoded, directions
from toan.runtime.compute import without_autocast
from toan_kernels import nearest
from toan_kernels.backends import Backend

CHANNELS = 128  # the first of a token's. A projection fitted to the examples did no better
MARGIN = 1 / 8  # of a photo's side. The tokens there are left out: they are mostly background
FALLOFF = 4.0  # a token's vote weighs exp(-FALLOFF * r²), where r is 1 at the margin
SHARPNESS = 20.0  # of the softmax over classes that turns a token's best cosines into its vote

# A photo is compared only with the nearest examples of the classes that its pooled feature ranks
# first, so its votes take the same time however many examples there are.
CANDIDATES = 16
SHOTS = 4


class Tally(NamedTuple):
    """Both are [P, C]. A class that wasn't a candidate gets the least value of those that were."""

    evidence: Tensor  # the log of the class's share of the votes
    match: Tensor  # the mean of the tokens' best cosines in the class


class Match(NamedTuple):
    """A part of a photo and its match in an example, as (x, y) in fractions from the top left."""

    photo: tuple[float, float]
    example: tuple[float, float]


def tokens_of(maps: Tensor) -> Tensor:
    """A backbone's last maps [N, c, h, w] -> unit vectors [N, side, side, channels] in bfloat16."""
    # One of two grids, so that the margin is whole cells and `nearest` meets few shapes.
    grid = 16 if min(maps.shape[2:]) >= 12 else 8
    margin = round(MARGIN * grid)
    maps = F.interpolate(maps[:, :CHANNELS].float(), grid, mode="bilinear")
    middle = maps[:, :, margin:-margin, margin:-margin]
    return F.normalize(middle).movedim(1, -1).bfloat16().contiguous()


class Votes:
    """The examples' tokens, in which queries look for matches.

    Examples with equal `groups` are near copies of each other.
    """

    def __init__(
        self, support: Encoded, labels: Tensor, groups: Tensor, backend: Backend = "auto"
    ) -> None:
        assert support.tokens is not None
        self._side = support.tokens.shape[1]
        self._tokens = support.tokens.flatten(1, 2)
        self._directions = directions(support.features)
        self._labels, self._groups, self._backend = labels.cpu(), groups, backend
        self._weights = _centre_weights(self._side)

    def tally(self, query: Encoded, pooled: Tensor, without: Tensor | None = None) -> Tally:
        """Count the votes of P queries, whose pooled features have the logits `pooled` [P, C].

        `without` [P] holds, for each query, a group of examples that it must not see.
        """
        candidates = _candidates(pooled)
        best = self._best_cosines(query, self._nearest_shots(query, candidates, without))
        shares = ((SHARPNESS * best).softmax(1) * self._weights).sum(2)
        match = (best * self._weights).sum(2)

        def of_every_class(values: Tensor) -> Tensor:
            return values.amin(1, keepdim=True).expand_as(pooled).scatter(1, candidates, values)

        return Tally(of_every_class(shares.log()), of_every_class(match))

    def explain(
        self, query: Encoded, pooled: Tensor, label: int, example: int, count: int
    ) -> list[Match]:
        """The parts of one query that voted most for a class, and their matches in an example.

        Only parts whose first choice is that class count, and no two of them touch.
        """
        assert query.tokens is not None
        candidates = _candidates(pooled)
        best = self._best_cosines(query, self._nearest_shots(query, candidates, None))[0]
        vote, choice = (SHARPNESS * best).softmax(0).max(0)
        strength = torch.where(candidates[0, choice] == label, vote * self._weights, 0)
        strength = strength.view(self._side, self._side)

        tokens, keys = query.tokens[0].float(), self._tokens[example].float()
        matches: list[Match] = []
        while len(matches) < count and strength.max() > 0:
            row, column = divmod(int(strength.argmax()), self._side)
            found = divmod(int((keys * tokens[row, column]).sum(1).argmax()), self._side)
            matches.append(Match(self._point(row, column), self._point(*found)))
            strength[max(row - 1, 0) : row + 2, max(column - 1, 0) : column + 2] = 0
        return matches

    @without_autocast()
    def _nearest_shots(self, query: Encoded, candidates: Tensor, without: Tensor | None) -> Tensor:
        """The examples of each candidate class that are most like the query: [P, candidates, K].

        A class with fewer than K repeats its nearest, which changes no best match.
        """
        cosines = directions(query.features) @ self._directions.T  # [P, S]
        if without is not None:
            cosines = cosines.masked_fill(self._groups == without[:, None], -torch.inf)
        in_class = self._labels == candidates[:, :, None]  # [P, candidates, S]
        by_class = torch.where(in_class, cosines[:, None], -torch.inf)
        best = by_class.topk(min(SHOTS, len(self._labels)))
        return torch.where(best.values.isfinite(), best.indices, best.indices[..., :1])

    def _best_cosines(self, query: Encoded, shots: Tensor) -> Tensor:
        """Each query token's best cosine in each candidate class: [P, candidates, n]."""
        assert query.tokens is not None
        # Every query is an episode of its own, because each has its own candidates.
        tokens = query.tokens.flatten(1, 2)[:, None]  # [P, 1, n, channels]
        keys = self._tokens[shots.to(tokens.device)]  # [P, candidates, K, n, channels]
        found = nearest(tokens, keys, layout="tokens", backend=self._backend)
        return found.values[:, 0, :, :, 0].cpu()

    def _point(self, row: int, column: int) -> tuple[float, float]:
        step = (1 - 2 * MARGIN) / self._side
        return MARGIN + (column + 0.5) * step, MARGIN + (row + 0.5) * step


def _candidates(pooled: Tensor) -> Tensor:
    """A NaN logit, which marks a class that must stay hidden, ranks last."""
    return pooled.nan_to_num(-torch.inf).topk(min(CANDIDATES, pooled.shape[1])).indices


def _centre_weights(side: int) -> Tensor:
    """Weights [side * side] that sum to 1. People point the camera at their subject."""
    squares = torch.linspace(-1, 1, side, dtype=torch.float32).square()
    return (-FALLOFF * (squares[:, None] + squares)).flatten().softmax(0)
