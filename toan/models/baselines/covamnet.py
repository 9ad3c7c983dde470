"""CovaMNet (Li et al., AAAI 2019): how well a query's positions fit a class's covariance."""

from typing import Any

from torch import Tensor, nn

from toan.models.align import class_means
from toan.models.backbones import DN4_BACKBONES
from toan.models.base import FewShotModel
from toan.models.encoders import EncoderSource
from toan.models.layout import autocorrelation, descriptors
from toan.models.options import check_options


class CovaMNet(FewShotModel):
    """As its authors' code of January 2019."""

    builtin_name = "covamnet"

    def __init__(
        self, encoder: EncoderSource = "convnet64", *, dropout: float = 0.5, **encoder_options: Any
    ) -> None:
        super().__init__(encoder, backbones=DN4_BACKBONES, **encoder_options)
        check_options(dropout=dropout)
        self.require_side(2)  # one position has no covariance
        side = self.feature_shape[-1]
        self.dropout = nn.Dropout(dropout)
        self.score = nn.Linear(side * side, 1, bias=False)
        nn.init.constant_(self.score.weight, 1 / side**2)

    def logits(self, support: Tensor, labels: Tensor | None, query: Tensor, ways: int) -> Tensor:
        means = class_means(support.mean((-2, -1), keepdim=True), labels, ways)
        centred = support - (means[:, None] if labels is None else means[labels])
        covariances = class_means(autocorrelation(centred), labels, ways)  # [C, c, c]
        x = descriptors(query - query.mean((-2, -1), keepdim=True))
        # x'Σx for each position x and class: one product serves all classes.
        projected = (x @ covariances.flatten(0, 1).T.to(x.dtype)).unflatten(-1, (ways, -1))
        fits = (projected * x[:, :, None]).sum(-1).mT  # [P, C, hw]
        return self.score(self.dropout(fits)).squeeze(-1)
