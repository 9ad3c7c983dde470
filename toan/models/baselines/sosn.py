"""SoSN (Zhang and Koniusz, arXiv 1811.04167): RelationNet on second-order statistics."""

from typing import Any

from torch import Tensor, nn

from toan.models.align import ClassMean
from toan.models.backbones import init_convs
from toan.models.base import FewShotModel
from toan.models.baselines.relationnet import Concatenation
from toan.models.blocks import row_by_row
from toan.models.comparator import COMPARATOR_WIDTH, Regressor, regression_loss
from toan.models.encoders import EncoderSource
from toan.models.layout import autocorrelation, on_maps
from toan.models.options import check_options
from toan_kernels.nn import ConvBlock


class SoSN(FewShotModel):
    builtin_name = "sosn"

    def __init__(
        self,
        encoder: EncoderSource = "convnet64",
        *,
        power_slope: float = 100.0,
        **encoder_options: Any,
    ) -> None:
        super().__init__(encoder, **encoder_options)
        check_options(power_slope=power_slope)
        self.power_slope = power_slope
        self.align = ClassMean()
        self.relate = Concatenation()
        self.score = self.make_comparator(side=self.feature_shape[0])

    def make_comparator(self, side: int) -> nn.Module:
        return SimilarityNetwork(side)

    def logits(self, support: Tensor, labels: Tensor | None, query: Tensor, ways: int) -> Tensor:
        prototypes = self.align(query, support, labels, ways)
        return self.score(self.relate(self.pool(prototypes), self.pool(query)))

    def pool(self, maps: Tensor) -> Tensor:
        """[..., c, h, w] -> [..., 1, c, c]: 2 sigmoid(ηM) - 1, for M of trace 1."""
        moments = autocorrelation(maps)
        trace = moments.diagonal(0, -2, -1).sum(-1).clamp_min(1e-12)[..., None, None]
        return (self.power_slope / 2 * moments / trace).tanh().unsqueeze(-3).to(maps.dtype)

    def scores(self, logits: Tensor) -> Tensor:
        return logits.sigmoid()

    def criterion(self, logits: Tensor, query_labels: Tensor) -> Tensor:
        return regression_loss(logits, query_labels)

    def pair_size(self, query: Tensor) -> int:
        return max(query.shape[-3:].numel(), COMPARATOR_WIDTH * query.shape[-3] ** 2)


@row_by_row
class SimilarityNetwork(Regressor):
    """Four conv blocks on two c x c matrices, read as an image's channels; two linear layers."""

    def __init__(self, side: int) -> None:
        # Unpadded, four blocks take 64x64 to 2x2, and would leave nothing of less than 46x46.
        padding = 0 if side >= 46 else 1
        blocks = nn.Sequential()
        for channels in (2, COMPARATOR_WIDTH, COMPARATOR_WIDTH, COMPARATOR_WIDTH):
            side += 2 * padding - 2
            pool = side > 1
            blocks.append(ConvBlock(channels, COMPARATOR_WIDTH, padding=padding, pool=pool))
            side = side // 2 if pool else side
        super().__init__(COMPARATOR_WIDTH * side**2, hidden=8)
        self.blocks = init_convs(blocks)

    def forward(self, relation: Tensor) -> Tensor:
        return self.regress(on_maps(self.blocks, relation).flatten(2))
