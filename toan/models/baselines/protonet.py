"""ProtoNet (Snell et al., NeurIPS 2017): a metric between a query and each class's mean."""

from typing import Any

from torch import Tensor, nn

from toan.models.align import ClassMean, make_tomm, tomm_size
from toan.models.base import FewShotModel
from toan.models.baselines.metric import COSINE_SCALE, Cosine, Scale, SquaredDistance
from toan.models.encoders import EncoderSource
from toan.models.inference.baselines import plan_protonet
from toan.models.inference.head import Head
from toan_kernels import TOMM, tomm_distance
from toan_kernels.nn import is_plain
from toan_kernels.nn.planning import Planner


class ProtoNet(FewShotModel):
    builtin_name = "protonet"

    def __init__(self, encoder: EncoderSource = "convnet64", **encoder_options: Any) -> None:
        super().__init__(encoder, **encoder_options)
        self.align: nn.Module = ClassMean()
        self.relate: nn.Module = SquaredDistance()
        self.score = Scale(-1.0)

    def logits(self, support: Tensor, labels: Tensor | None, query: Tensor, ways: int) -> Tensor:
        return self.score(self.relate(self.align(query, support, labels, ways), query))

    def _plan_head(self, planner: Planner) -> Head | None:
        plain = is_plain(self.align, ClassMean) and is_plain(self.score, Scale)
        if not (plain and is_plain(self.relate, SquaredDistance, Cosine)):
            return None
        cosine = type(self.relate) is Cosine
        return plan_protonet(cosine, self.score.factor, self.feature_shape, planner)


class CosineProtoNet(ProtoNet):
    """On pooled features, which suits a pretrained backbone with no further training."""

    builtin_name = "cosine"

    def __init__(self, encoder: EncoderSource = "convnet64", **encoder_options: Any) -> None:
        super().__init__(encoder, **{"pooled": True, **encoder_options})
        self.relate = Cosine()
        self.score = Scale(COSINE_SCALE)


class ProtoNetTOMM(ProtoNet):
    builtin_name = "protonet+tomm"
    align: TOMM

    def __init__(
        self,
        encoder: EncoderSource = "convnet64",
        *,
        embedding: str = "shared",
        key_channels: int = 64,
        **encoder_options: Any,
    ) -> None:
        super().__init__(encoder, **encoder_options)
        self.align = make_tomm(self.feature_shape[0], embedding, key_channels)

    def logits(self, support: Tensor, labels: Tensor | None, query: Tensor, ways: int) -> Tensor:
        align = self.align
        if not (is_plain(align, TOMM) and is_plain(self.relate, SquaredDistance)):
            return super().logits(support, labels, query, ways)
        distances = tomm_distance(  # which writes no prototype
            *align.embed(query, support),
            support,
            target=query,
            labels=labels,
            ways=ways,
            softmax=align.softmax,
            dropout_p=align.dropout if align.training else 0.0,
            backend=align.backend,
        )
        return self.score(distances / (query.shape[-2] * query.shape[-1]))

    def pair_size(self, query: Tensor) -> int:
        return tomm_size(self.align, query)
