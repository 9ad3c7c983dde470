"""Any module as a `FewShotModel`, and the one place that asks which methods a model has."""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from toan.errors import InputError
from toan.models.base import FewShotModel
from toan.models.blocks import is_intercepted
from toan.models.encoders import CUSTOM, PAPER_IMAGE_SIZE
from toan.models.episode import check_logits
from toan.models.modes import evaluating
from toan.runtime.options import Option


class Adapter(FewShotModel):
    """A plain module, which is called as `module(support, labels, query)`.

    The module always gets contiguous images [S, 3, H, W], labels [S] and images [P, 3, H, W].
    Unless it has both `encode` and `compare`, an image is its own features. With `whole`, it is
    so in any case.
    """

    has_encoder = False
    capturable = False  # its code may wait for the host, or change its shapes

    def __init__(self, module: nn.Module, image_size: int, *, whole: bool = False) -> None:
        nn.Module.__init__(self)  # FewShotModel's would build an encoder
        self.module: Any = module
        self.image_size, self.training = image_size, module.training
        self.config = {"name": CUSTOM, "class": type(module).__name__, "image_size": image_size}
        self.two_steps = not whole and all(_method(module, name) for name in ("encode", "compare"))
        with evaluating(self):
            features = self.encode(torch.zeros(2, 3, image_size, image_size, device=self.device))
        if not isinstance(features, Tensor) or features.ndim < 2 or len(features) != 2:
            raise InputError("the model's encode must return one tensor [N, ...] for N images")
        self.feature_shape: Any = tuple(features.shape[1:])

    def forward(
        self, support: Tensor, labels: Tensor | None, query: Tensor, ways: int | None = None
    ) -> Tensor:
        return _logits(self.module, 3, support.to(self.dtype), labels, query.to(self.dtype))

    def encode(self, images: Tensor) -> Tensor:
        images = images.to(self.dtype).contiguous()
        return self.module.encode(images) if self.two_steps else images

    def compare(
        self, support: Tensor, labels: Tensor | None, query: Tensor, ways: int | None = None
    ) -> Tensor:
        compare = self.module.compare if self.two_steps else self.module
        return _logits(compare, len(self.feature_shape), support, labels, query)

    def scores(self, logits: Tensor) -> Tensor:
        return own(logits) if (own := _method(self.module, "scores")) else logits.softmax(-1)

    def loss_and_logits(
        self, support: Tensor, labels: Tensor | None, query: Tensor, query_labels: Tensor
    ) -> tuple[Tensor, Tensor]:
        episode = _labelled(support.to(self.dtype), labels, query.to(self.dtype))
        if both := _method(self.module, "loss_and_logits"):
            return both(*episode, query_labels)
        if loss := _method(self.module, "loss"):
            return _with_second_pass(self, loss, *episode, query_labels)
        logits = self(*episode)
        return F.cross_entropy(logits, query_labels), logits

    def customises(self, method: str) -> bool:
        return _method(self.module, method) is not None


def as_few_shot(model: nn.Module, image_size: int | None = None) -> FewShotModel:
    """A `FewShotModel` as it is, and any other adapted. `image_size` is for one that has none."""
    if not isinstance(model, nn.Module):
        raise InputError(f"model must be a torch.nn.Module, got {type(model).__name__}")
    size = getattr(model, "image_size", PAPER_IMAGE_SIZE if image_size is None else image_size)
    size = Option(None, "").check("image_size", size)
    if image_size not in (None, size):
        raise InputError(f"image_size is {image_size}, but the model has {size}")
    return model if isinstance(model, FewShotModel) else Adapter(model, size)


def module_of(model: nn.Module) -> nn.Module:
    """The module that the user has, and whose weights are stored: `model` without its adapter."""
    return model.module if isinstance(model, Adapter) else model


def on_whole_images(model: FewShotModel) -> FewShotModel:
    """The same model, whose `encode` does nothing and whose `compare` is a whole call."""
    whole = Adapter(module_of(model), model.image_size, whole=True)
    whole.config = model.config
    return whole


class Methods(NamedTuple):
    """The short cuts that skip none of the user's code, and the optional methods, or None."""

    two_steps: bool  # `encode` and then `compare` do all that a call does
    on_features: bool  # `encoder` and then `logits` do, and the user has written no loss
    loss_and_logits: Callable[[Tensor, Tensor | None, Tensor, Tensor], tuple[Tensor, Tensor]]
    all_pairs: Callable[[Tensor], tuple[Tensor, Tensor]] | None
    auxiliary_loss: Callable[[Tensor, Tensor], Tensor] | None
    relations: Callable[[Tensor, Tensor | None, Tensor, int], Tensor] | None


def methods_of(model: FewShotModel) -> Methods:
    """What training, testing and the pictures may call, as the model now stands."""
    module, adapted = module_of(model), isinstance(model, Adapter)
    two_steps = model.two_steps if isinstance(model, Adapter) else not model.customises("forward")
    two_steps = two_steps and not is_intercepted(module)
    own_steps = adapted or model.customises("encode") or model.customises("compare")
    own_loss = model.customises("loss") or model.customises("loss_and_logits")
    on_features = two_steps and not own_steps and not own_loss

    def loss_and_logits(*episode: Any) -> tuple[Tensor, Tensor]:
        if own_loss and not adapted and not model.customises("loss_and_logits"):
            return _with_second_pass(model, model.loss, *episode)
        return model.loss_and_logits(*episode)

    # A built-in `all_pairs` stands for the built-in `logits`, and none stands for a user's loss.
    stock = on_features and not model.customises("logits")
    has_all_pairs = stock or (model.customises("all_pairs") and not own_loss)
    return Methods(
        two_steps,
        on_features,
        loss_and_logits,
        all_pairs=_optional(model, "all_pairs") if has_all_pairs else None,
        auxiliary_loss=_optional(model, "auxiliary_loss"),
        relations=None if adapted else _optional(model, "relations"),
    )


def _optional(model: FewShotModel, name: str) -> Any:
    """The method, or None. A user's may call `view`, so it gets contiguous tensors."""
    method = _method(module_of(model), name)
    if method is None or not model.customises(name):
        return method
    return lambda *inputs: method(*(x.contiguous() if isinstance(x, Tensor) else x for x in inputs))


def _method(module: nn.Module, name: str) -> Any:
    """None for a layer of that name, such as `self.loss = nn.CrossEntropyLoss()`."""
    found = getattr(module, name, None)
    return found if callable(found) and not isinstance(found, nn.Module) else None


def _with_second_pass(
    model: FewShotModel, loss: Callable[..., Tensor], *episode: Tensor
) -> tuple[Tensor, Tensor]:
    """A user's `loss` returns no logits, so the training accuracy costs a second pass."""
    with evaluating(model):
        logits = model(*episode[:3])
    return loss(*episode), logits


def _logits(
    call: Callable[..., Tensor], axes: int, support: Tensor, labels: Tensor | None, query: Tensor
) -> Tensor:
    """`axes` is the number that one image or its features have."""
    if query.ndim == axes + 2:
        episodes = zip(support, query, strict=True)
        return torch.stack([_logits(call, axes, s, None, q) for s, q in episodes])
    ways = len(support) if labels is None else int(labels.max()) + 1
    return check_logits(call(*_labelled(support, labels, query)), query.shape[0], ways)


def _labelled(
    support: Tensor, labels: Tensor | None, query: Tensor
) -> tuple[Tensor, Tensor, Tensor]:
    if labels is None:
        ways, shots = support.shape[:2]
        labels = torch.arange(ways * shots, device=support.device) // shots
        support = support.flatten(0, 1)
    return support.contiguous(), labels, query.contiguous()
