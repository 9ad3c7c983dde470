"""Any module that is called as `model(support, labels, query)`, with our models' methods."""

from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from toan.errors import InputError
from toan.models.base import FewShotModel
from toan.models.encoders import CUSTOM, PAPER_IMAGE_SIZE
from toan.models.episode import check_logits
from toan.models.modes import evaluating, placement
from toan.runtime.options import Option


class Foreign(nn.Module):
    """The module always gets contiguous images [S, 3, H, W], labels [S] and images [P, 3, H, W].

    Unless it has both `encode` and `compare`, an image is its own features.
    """

    capturable = False  # its code may wait for the host, or change its shapes

    def __init__(self, module: nn.Module, image_size: int) -> None:
        super().__init__()
        self.module, self.image_size, self.training = module, image_size, module.training
        self.config = {"name": CUSTOM, "class": type(module).__name__, "image_size": image_size}
        self.two_steps = bool(self._method("encode") and self._method("compare"))
        with evaluating(self):
            features = self.encode(torch.zeros(2, 3, image_size, image_size, device=self.device))
        if not isinstance(features, Tensor) or features.ndim < 2 or len(features) != 2:
            raise InputError("the model's encode must return one tensor [N, ...] for N images")
        self.feature_shape = tuple(features.shape[1:])

    def forward(
        self, support: Tensor, labels: Tensor | None, query: Tensor, ways: int | None = None
    ) -> Tensor:
        return self._logits(self.module, 3, support.to(self.dtype), labels, query.to(self.dtype))

    def encode(self, images: Tensor) -> Tensor:
        images = images.to(self.dtype).contiguous()
        return self._method("encode")(images) if self.two_steps else images

    def compare(
        self, support: Tensor, labels: Tensor | None, query: Tensor, ways: int | None = None
    ) -> Tensor:
        compare = self._method("compare") if self.two_steps else self.module
        return self._logits(compare, len(self.feature_shape), support, labels, query)

    def scores(self, logits: Tensor) -> Tensor:
        return own(logits) if (own := self._method("scores")) else logits.softmax(-1)

    def loss_and_logits(
        self, support: Tensor, labels: Tensor | None, query: Tensor, query_labels: Tensor
    ) -> tuple[Tensor, Tensor]:
        episode = _labelled(support.to(self.dtype), labels, query.to(self.dtype))
        if both := self._method("loss_and_logits"):
            return both(*episode, query_labels)
        if loss := self._method("loss"):
            with evaluating(self):  # only for the training accuracy
                logits = self(*episode)
            return loss(*episode, query_labels), logits
        logits = self(*episode)
        return F.cross_entropy(logits, query_labels), logits

    @property
    def all_pairs(self) -> Any:
        """The module's own method for the pairs recipe, or None."""
        return self._method("all_pairs")

    def state_dict(self, *args: Any, **keywords: Any) -> Any:
        """The module's own keys, so that a run's weights load into it without us."""
        return self.module.state_dict(*args, **keywords)

    @property
    def device(self) -> torch.device:
        return placement(self.module)[0]

    @property
    def dtype(self) -> torch.dtype:
        return placement(self.module)[1]

    def _method(self, name: str) -> Any:
        """None for a layer of that name, such as `self.loss = nn.CrossEntropyLoss()`."""
        found = getattr(self.module, name, None)
        return found if callable(found) and not isinstance(found, nn.Module) else None

    def _logits(
        self,
        call: Callable[..., Tensor],
        axes: int,
        support: Tensor,
        labels: Tensor | None,
        query: Tensor,
    ) -> Tensor:
        """`axes` is the number that one image or its features have."""
        if query.ndim == axes + 2:
            episodes = zip(support, query, strict=True)
            return torch.stack([self._logits(call, axes, s, None, q) for s, q in episodes])
        ways = len(support) if labels is None else int(labels.max()) + 1
        return check_logits(call(*_labelled(support, labels, query)), query.shape[0], ways)


Model = FewShotModel | Foreign


def as_few_shot(model: nn.Module, image_size: int | None = None) -> Model:
    """Ours as it is, and any other in a `Foreign`. `image_size` is for one that has none."""
    if not isinstance(model, nn.Module):
        raise InputError(f"model must be a torch.nn.Module, got {type(model).__name__}")
    size = getattr(model, "image_size", PAPER_IMAGE_SIZE if image_size is None else image_size)
    size = Option(None, "").check("image_size", size)
    if image_size not in (None, size):
        raise InputError(f"image_size is {image_size}, but the model has {size}")
    return model if isinstance(model, FewShotModel | Foreign) else Foreign(model, size)


def _labelled(support: Tensor, labels: Tensor | None, query: Tensor) -> tuple[Tensor, ...]:
    if labels is None:
        ways, shots = support.shape[:2]
        labels = torch.arange(ways * shots, device=support.device) // shots
        support = support.flatten(0, 1)
    return support.contiguous(), labels, query.contiguous()
