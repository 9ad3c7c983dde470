"""TOAN (Huang et al., arXiv 2005.13820). `forward` is its Figure 3, after the encoder."""

from typing import Any, ClassVar

from torch import Tensor

from toan.models.align import TOMM_OPTIONS, WithTOMM, make_tomm, tomm_size
from toan.models.bilinear import GPBP_OPTIONS, LearnedGroupGPBP, make_gpbp
from toan.models.blocks import has_batch_statistics
from toan.models.comparator import Comparator, Regression
from toan.models.head import has_kernels
from toan_kernels import GPBP, TOMM, tomm_gpbp
from toan_kernels.nn import is_plain


class TOAN(WithTOMM, Regression):
    """Eq. 3: align each class to the query, relate the two, and score the relation."""

    options = TOMM_OPTIONS | GPBP_OPTIONS
    # The cost of a pair grows with M, and a short run needs many pairs.
    fast_options: ClassVar = {"bilinear_dim": 128}
    smallest_side = Comparator.SMALLEST_SIDE

    def __init__(
        self, channels: int, side: int, bilinear_dim: int, groups: int, grouping: str, **d: Any
    ) -> None:
        super().__init__(channels, side)
        self.bilinear_dim = bilinear_dim
        self.align = self.make_align(channels, **d)
        self.relate = make_gpbp(channels, bilinear_dim, groups, grouping)
        self.score = Comparator(bilinear_dim, side)

    make_align: Any = staticmethod(make_tomm)

    def forward(self, support: Tensor, labels: Tensor | None, query: Tensor, ways: int) -> Tensor:
        if self.can_fuse():
            return self.fused(support, labels, query, ways)
        prototypes = self.prototypes(support, labels, query, ways)  # TOMM, Eq. 5 and 6
        relation = self.relate(prototypes, query)  # GPBP, Eq. 7 to 11: [P, C, M, h, w]
        return self.score(relation)  # the comparator, Eq. 12: [P, C]

    def prototypes(
        self, support: Tensor, labels: Tensor | None, query: Tensor, ways: int
    ) -> Tensor:
        """[P, C, c, h, w], also from a part that gives all queries the same ones."""
        prototypes = self.align(query, support, labels, ways)
        return prototypes.expand(query.shape[0], *prototypes.shape[-4:])

    def can_fuse(self) -> bool:
        return is_plain(self.relate, GPBP, LearnedGroupGPBP) and is_plain(self.score, Comparator)

    def fused(self, support: Tensor, labels: Tensor | None, query: Tensor, ways: int) -> Tensor:
        """`forward` with the comparator's first conv inside GPBP: no relation is written."""
        align, relate, score = self.align, self.relate, self.score
        if not is_plain(align, TOMM) or any(map(has_batch_statistics, (align, relate, score))):
            # GPBP's batch statistics need all the prototypes first.
            prototypes = self.prototypes(support, labels, query, ways)
            return score.finish(relate(prototypes, query, **score.first_conv()))

        query = query[..., : score.used_side, : score.used_side]
        query = query.movedim(-3, -1).contiguous().movedim(-1, -3)  # one copy for both of its uses
        weights: dict[str, Any] = relate.folded() | score.first_conv()
        embedded, key = align.embed(query, support)
        convolved = tomm_gpbp(  # Eq. 4 in one pass, which writes no prototype either
            embedded,
            key,
            support,
            query_features=query,
            labels=labels,
            ways=ways,
            softmax=align.softmax,
            backend=align.backend,
            **weights,
        )
        return score.finish(convolved)

    def relations(self, support: Tensor, labels: Tensor | None, query: Tensor, ways: int) -> Tensor:
        return self.relate(self.prototypes(support, labels, query, ways), query).mean((-2, -1))

    def pair_size(self, query: Tensor) -> int:
        unwritten = self.can_fuse() and has_kernels(self.relate.backend, query)
        relation = 0 if unwritten else self.bilinear_dim * query.shape[-2:].numel()
        return max(tomm_size(self.align, query), relation)
