"""The models that runs and classifiers of format 1 hold under the names "bifrn" and "sosn".

They are not their authors' models, and their weights fit no other layers. They are kept so that
stored files give the logits that they always gave.
"""

from typing import Any

from torch import Tensor, nn

from toan.models.baselines.bifrn import BiFRN
from toan.models.baselines.sosn import SoSN
from toan.models.blocks import row_by_row
from toan.models.comparator import Comparator
from toan.models.encoders import EncoderSource
from toan.models.transformer import SelfAttention, feed_forward


class BiFRNFormat1(BiFRN):
    """It refines with PyTorch's encoder layer, and averages the shots' errors."""

    builtin_name = "bifrn-format1"

    def __init__(
        self, encoder: EncoderSource = "conv4", *, dropout: float = 0.1, **encoder_options: Any
    ) -> None:
        super().__init__(encoder, dropout=dropout, **encoder_options)
        self.refine = PostNormLayer(self.feature_shape[0])

    def shots_counted(self, support: Tensor, ways: int) -> float:
        return 1.0


@row_by_row
class PostNormLayer(nn.Module):
    def __init__(self, channels: int) -> None:
        super().__init__()
        self.self_attn = SelfAttention(channels, heads=1)
        self.linear1 = nn.Linear(channels, channels)
        self.linear2 = nn.Linear(channels, channels)
        self.norm1 = nn.LayerNorm(channels)
        self.norm2 = nn.LayerNorm(channels)

    def forward(self, x: Tensor) -> Tensor:
        x = self.norm1(x + self.self_attn(x))
        return self.norm2(x + feed_forward(x, self.linear1, self.linear2))


class SoSNFormat1(SoSN):
    """It has TOAN's comparator of two blocks."""

    builtin_name = "sosn-format1"

    def make_comparator(self, side: int) -> nn.Module:
        return ScaledComparator(2, side)


@row_by_row
class ScaledComparator(Comparator):
    """The linear layers' input is scaled down as if it had RelationNet's 576 values."""

    def regress(self, rows: Tensor) -> Tensor:
        return super().regress(rows * min(1, 576 / rows.shape[-1]))
