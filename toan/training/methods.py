"""Which of a model's methods the user wrote. Training takes no short cut past any of those."""

from typing import Any

from torch import Tensor, nn

from toan.models import FewShotModel, Foreign, Model
from toan.models.modes import evaluating

ON_IMAGES = ("forward", "encode", "compare", "loss", "loss_and_logits")


def module_of(model: Model) -> nn.Module:
    """The module that the user has, without the `Foreign` that we put around a plain one."""
    return model.module if isinstance(model, Foreign) else model


def method(model: Model, name: str) -> Any:
    """None if it has no such method. A layer, as in `self.loss = nn.MSELoss()`, is no method."""
    found = getattr(module_of(model), name, None)
    return found if callable(found) and not isinstance(found, nn.Module) else None


def is_users(model: Model, name: str) -> bool:
    """Whether the model has this method, and from outside toan."""
    found = method(model, name)
    return found is not None and not getattr(found, "__module__", "").startswith("toan.")


def trains_on_features(model: Model) -> bool:
    """Whether `encoder` and then `logits` do all that calling the model does."""
    if not isinstance(model, FewShotModel) or model._forward_hooks or model._forward_pre_hooks:
        return False
    return not any(is_users(model, name) for name in ON_IMAGES)


def loss_on_images(
    model: Model, support: Tensor, query: Tensor, labels: Tensor
) -> tuple[Tensor, Tensor]:
    """The loss and the logits of one episode, from the model's own methods."""
    only_loss = is_users(model, "loss") and not is_users(model, "loss_and_logits")
    if isinstance(model, FewShotModel) and only_loss:
        with evaluating(model):  # only for the training accuracy
            logits = model(support, None, query)
        return model.loss(support, None, query, labels), logits
    return model.loss_and_logits(support, None, query, labels)
