"""The pipeline that every model shares. For TOAN it is Eq. 3: comparator, GPBP, TOMM, encoder."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from toan.errors import InputError
from toan.models.encode import Encoder, in_eval_mode
from toan.models.episode import check_episode, check_labels, check_maps, check_range, class_blocks
from toan.models.layout import widen
from toan.models.relate import LowRankProduct, NearestDescriptors, OuterProduct, SquaredDistance
from toan.models.score import Comparator, Regressor, Vote
from toan_kernels import GPBP, TOMM, tomm_gpbp
from toan_kernels.backends import choose

# Elements in the largest tensor of one block of pairs, in eval mode: 128 MiB of float32 on the
# CPU. The papers' TOAN episodes fit in one block. A GPU needs larger blocks to stay busy.
CPU_BLOCK = 2**25
GPU_BLOCK = 2**27

# The term is least when all features are equal, so it must stay far below the main loss.
ALIGNMENT_WEIGHT = 0.001


class FewShotModel(nn.Module):
    """Scores P queries against the C classes of a support set. Made by `create_model`.

    A support set is either images [S, 3, H, W] with labels [S], which are 0..C-1 in any order
    and number, or images [C, K, 3, H, W] with `labels=None`, which makes no host sync.
    """

    def __init__(
        self,
        encoder: Encoder,
        align: nn.Module,
        relate: nn.Module,
        score: nn.Module,
        config: dict[str, Any],
    ) -> None:
        super().__init__()
        self.encoder = encoder
        self.align = align
        self.relate = relate
        self.score = score
        self.config = config
        self.image_size = encoder.image_size

    def forward(
        self, support: Tensor, labels: Tensor | None, query: Tensor, ways: int | None = None
    ) -> Tensor:
        """Support and query images in [0, 1] -> logits [P, C], larger for nearer.

        Without labels, both may have one more leading axis, of independent episodes.
        """
        labels, ways = self._check_images(support, labels, query, ways)
        if support.ndim == 6:
            return torch.stack([self(s, None, q) for s, q in zip(support, query, strict=True)])
        support, query = self._encode_episode(support, query)
        return self._compare(support, labels, query, ways)

    def encode(self, images: Tensor) -> Tensor:
        """Images [N, 3, H, W] in [0, 1] -> features [N, c, h, w], for `compare`."""
        check_maps("images", images, "N", (3, self.image_size, self.image_size), self._device)
        return self.encoder(images)

    def compare(
        self, support: Tensor, labels: Tensor | None, query: Tensor, ways: int | None = None
    ) -> Tensor:
        """As `forward`, from features: encode a support set once, then query it many times."""
        shape = self.encoder.feature_shape
        labels, ways = check_episode(support, labels, query, ways, shape, self._device)
        if support.ndim == 6:
            episodes = zip(support, query, strict=True)
            return torch.stack([self._compare(s, None, q, ways) for s, q in episodes])
        return self._compare(support, labels, query, ways)

    def scores(self, logits: Tensor) -> Tensor:
        """Logits as scores in [0, 1]: the sigmoid of a comparator, the softmax of a metric."""
        return logits.sigmoid() if isinstance(self.score, Regressor) else logits.softmax(-1)

    def loss(
        self, support: Tensor, labels: Tensor | None, query: Tensor, query_labels: Tensor
    ) -> Tensor:
        """The model's own objective on one episode, alignment term included."""
        return self.loss_and_logits(support, labels, query, query_labels)[0]

    def loss_and_logits(
        self, support: Tensor, labels: Tensor | None, query: Tensor, query_labels: Tensor
    ) -> tuple[Tensor, Tensor]:
        """`loss`, and the logits [P, C] that it came from."""
        labels, ways = self._check_images(support, labels, query, None)
        if support.ndim == 6:
            raise InputError(f"the loss takes one episode, got support {list(support.shape)}")
        query_labels = check_labels("query_labels", query_labels, query.shape[0], self._device)
        # Elsewhere this would be a host sync; there the loss's own kernel asserts the range.
        if query_labels.is_cpu and not torch.compiler.is_compiling():
            check_range("query_labels", int(query_labels.min()), int(query_labels.max()), ways)

        support, query = self._encode_episode(support, query)
        logits = self._compare(support, labels, query, ways)
        if isinstance(self.score, Regressor):
            loss = F.mse_loss(logits.sigmoid(), F.one_hot(query_labels, ways).to(logits.dtype))
        else:
            loss = F.cross_entropy(logits, query_labels)
        if self.config.get("alignment_loss", "none") != "none":
            prototypes = self.align(query, support, labels, ways)
            loss = loss + ALIGNMENT_WEIGHT * self._misalignment(prototypes, query)
        return loss, logits

    def _encode_episode(self, support: Tensor, query: Tensor) -> tuple[Tensor, Tensor]:
        images = support.flatten(0, -4)
        if in_eval_mode(self.encoder):
            features, query = self.encoder(images), self.encoder(query)
        else:  # one batch, so that supports and queries share their batch statistics
            joint = self.encoder(torch.cat([images, query]))
            features, query = joint.split([images.shape[0], query.shape[0]])
        return features.unflatten(0, support.shape[:-3]), query

    def _compare(self, support: Tensor, labels: Tensor | None, query: Tensor, ways: int) -> Tensor:
        """In eval mode pairs are independent, so many of them go through in blocks."""
        if torch.compiler.is_compiling() or not in_eval_mode(self):
            return self._logits(support, labels, query, ways)
        pairs = max(1, (CPU_BLOCK if query.is_cpu else GPU_BLOCK) // self._pair_size(query))
        if len(query) * support.shape[:-3].numel() <= pairs:
            return self._logits(support, labels, query, ways)
        columns = [
            torch.cat([self._logits(s, s_labels, q, s_ways) for q in query.split(step)])
            for s, s_labels, s_ways, step in class_blocks(support, labels, ways, len(query), pairs)
        ]
        return torch.cat(columns, 1)

    def _logits(self, support: Tensor, labels: Tensor | None, query: Tensor, ways: int) -> Tensor:
        """Align, relate, score."""
        align, relate, score = self.align, self.relate, self.score

        if isinstance(score, Vote):  # every support image is a prototype of its own
            prototypes = align(query, support.flatten(0, -4)[:, None])
            return score(relate(prototypes, query), labels, ways)

        if not isinstance(score, Comparator):
            return widen(score(relate(align(query, support, labels, ways), query)))

        # Relating takes over the comparator's first conv, so the relation is never written.
        if isinstance(align, TOMM) and isinstance(relate, GPBP) and in_eval_mode(self):
            query = query[..., : score.used_side, : score.used_side]
            weights: dict[str, Any] = relate.folded() | score.first_conv()
            convolved = tomm_gpbp(  # Eq. 4 in one pass
                *align.embed(query, support),
                support,
                query_features=query,
                labels=labels,
                ways=ways,
                backend=align.backend,
                **weights,
            )
        else:  # in training, GPBP's batch statistics need all the prototypes first
            prototypes = align(query, support, labels, ways)
            if isinstance(relate, GPBP):
                prototypes = prototypes.expand(query.shape[0], *prototypes.shape[-4:])
            convolved = relate(prototypes, query, **score.first_conv())
        return widen(score.finish(convolved))

    def _misalignment(self, prototypes: Tensor, query: Tensor) -> Tensor:
        """PABN's Eq. 5 or 6 over all pairs, divided by c so that one weight suits both."""
        channels = query.shape[-3]
        if self.config["alignment_loss"] == "loss2":
            prototypes, query = prototypes.sum(-3, keepdim=True), query.sum(-3, keepdim=True)
        return SquaredDistance()(prototypes, query).mean() / channels

    def _pair_size(self, query: Tensor) -> int:
        """Elements that one (query, support image) pair adds to the largest intermediate."""
        c, h, w = query.shape[-3:]
        sizes = [c * h * w]
        if isinstance(self.relate, OuterProduct):
            sizes.append(c * c)
        if isinstance(self.relate, NearestDescriptors) or _is_unfused(self.align, query):
            sizes.append((h * w) ** 2)
        if isinstance(self.relate, LowRankProduct) or _is_unfused(self.relate, query):
            sizes.append(self.config["bilinear_dim"] * h * w)
        return max(sizes)

    def _check_images(
        self, support: Tensor, labels: Tensor | None, query: Tensor, ways: int | None
    ) -> tuple[Tensor | None, int]:
        shape = (3, self.image_size, self.image_size)
        return check_episode(support, labels, query, ways, shape, self._device)

    @property
    def _device(self) -> torch.device:
        return self.encoder.mean.device


def _is_unfused(part: nn.Module, x: Tensor) -> bool:
    """Whether `part` is an op's module that will run as plain PyTorch on `x`."""
    return isinstance(part, TOMM | GPBP) and choose(part.backend, x.device, x.dtype) == "reference"
