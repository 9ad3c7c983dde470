"""The base class of every model: it checks and encodes an episode, then calls `logits`."""

from typing import Any, ClassVar

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from toan.errors import InputError
from toan.models.backbones import BACKBONES, Backbones
from toan.models.blocks import ROW_BY_ROW, can_cut, has_batch_statistics, logits_in_blocks
from toan.models.encoders import CUSTOM, EncoderSource, make_encoder, saves_launches
from toan.models.episode import (
    check_episode,
    check_logits,
    check_maps,
    check_pixels,
    check_query_labels,
)
from toan.models.inference.head import Head
from toan.models.inference.plan import Plans, find_plan
from toan.models.modes import placement
from toan.models.options import constructor_arguments
from toan_kernels.nn import at_least_float32
from toan_kernels.nn.planning import Planner


class FewShotModel(nn.Module):
    """Scores P queries against the C classes of a support set. A subclass writes `logits`.

    A support set is either images [S, 3, H, W] with labels [S], which are 0..C-1 in any order
    and number, or images [C, K, 3, H, W] with `labels=None`, which makes no host sync.

    Args:
        encoder: a backbone's name, "timm:NAME", or a module from images in [0, 1] to feature maps.
        image_size: pixels a side; by default 84, or a timm backbone's own.
        freeze_backbone: keeps a pretrained backbone's weights and running statistics fixed.
        pretrained: False builds a timm backbone without downloading its weights.
        pooled: whether the encoder pools its maps to 1x1.
        backbones: what the backbones' names stand for, since some papers have their own variants.
    """

    # A built-in model's name in `create_model` and in run folders. Subclasses don't inherit it.
    builtin_name: ClassVar[str]
    has_encoder: ClassVar[bool] = True  # only the adapter of a plain module has none
    # Outside `__dict__`, so that no copy, pickle or replica of the model takes them along.
    __slots__ = ("_plans",)
    _plans: Plans | None
    _arguments: dict[str, Any]
    _asked: dict[str, Any]  # the encoder's options from `create_model`

    def __new__(cls, *args: Any, **keywords: Any) -> Any:
        """Notes the constructor's arguments for `config`, so that no subclass has to."""
        model = super().__new__(cls)
        model._arguments, model._asked = constructor_arguments(cls, args, keywords), {}
        return model

    def __init__(
        self,
        encoder: EncoderSource = "convnet64",
        *,
        image_size: int | None = None,
        freeze_backbone: bool = False,
        pretrained: bool = True,
        pooled: bool = False,
        backbones: Backbones = BACKBONES,
    ) -> None:
        super().__init__()
        asked = self._asked  # so a subclass's constructor need not pass these on
        self.encoder = make_encoder(
            asked.pop("backbone", encoder),
            asked.pop("image_size", image_size),
            asked.pop("freeze_backbone", freeze_backbone),
            asked.pop("pretrained", pretrained),
            pooled,
            backbones,
        )
        self.image_size = self.encoder.image_size
        self.feature_shape = self.encoder.feature_shape

        name = vars(type(self)).get("builtin_name")
        self.config: dict[str, Any] = {
            **({"name": name} if name else {"name": CUSTOM, "class": type(self).__name__}),
            "backbone": self.encoder.name,
            "image_size": self.image_size,
            "freeze_backbone": self.encoder.frozen,
            **self._arguments,
        }

    # What a subclass writes. Only `logits` is needed.

    def logits(self, support: Tensor, labels: Tensor | None, query: Tensor, ways: int) -> Tensor:
        """The method itself, on features that have been checked: logits [P, C], larger for nearer.

        Supports are [C, K, c, h, w] with `labels=None`, or [S, c, h, w] with labels [S].
        `class_means` takes both forms. Queries are [P, c, h, w]. A user's method gets them
        contiguous.
        """
        raise NotImplementedError(
            f"{type(self).__name__} must define logits(self, support, labels, query, ways)"
        )

    def scores(self, logits: Tensor) -> Tensor:
        """Logits as scores in [0, 1]."""
        return logits.softmax(-1)

    def criterion(self, logits: Tensor, query_labels: Tensor) -> Tensor:
        """The loss of logits [P, C]."""
        return F.cross_entropy(logits, query_labels)

    def pair_size(self, query: Tensor) -> int:
        """Elements that one (query, support image) pair adds to the largest tensor in `logits`.

        Eval mode cuts a large episode into blocks of queries and classes by this size. That is
        right only if a pair's logit doesn't depend on the other pairs, so a class of your own gets
        whole episodes unless it defines this method itself. 0 also asks for whole episodes.
        """
        return query.shape[-3:].numel()

    # What a user calls.

    def forward(
        self, support: Tensor, labels: Tensor | None, query: Tensor, ways: int | None = None
    ) -> Tensor:
        """Support and query images in [0, 1] -> logits [P, C], larger for nearer.

        Without labels, both may have one more leading axis, of independent episodes.
        """
        plan = find_plan(self, support, query)
        device = self.device if plan is None else plan.device
        labels, ways = self._check_images(support, labels, query, ways, device)

        def one_episode(support: Tensor, query: Tensor) -> Tensor:
            if plan is None or plan.encoder is None:
                support, query = self._encode_episode(support, query)
            elif plan.head is None:
                support, query = plan.encode_episode(support, query)
            else:
                return plan.logits(support, labels, query, ways)
            return self.compare_unchecked(support, labels, query, ways)

        if support.ndim == 6:
            return torch.stack([one_episode(s, q) for s, q in zip(support, query, strict=True)])
        return one_episode(support, query)

    def encode(self, images: Tensor) -> Tensor:
        """Images [N, 3, H, W] in [0, 1] -> features [N, c, h, w], for `compare`."""
        check_maps("images", images, "N", (3, self.image_size, self.image_size), self.device)
        if images.is_cpu:  # elsewhere the check would wait for the device
            check_pixels("images", images)
        plan = find_plan(self, images)
        return self.encoder(images) if plan is None or plan.encoder is None else plan.encode(images)

    def compare(
        self, support: Tensor, labels: Tensor | None, query: Tensor, ways: int | None = None
    ) -> Tensor:
        """As `forward`, from features: encode a support set once, then query it many times."""
        labels, ways = check_episode(support, labels, query, ways, self.feature_shape, self.device)
        if support.ndim == 6:
            episodes = zip(support, query, strict=True)
            return torch.stack([self.compare_unchecked(s, None, q, ways) for s, q in episodes])
        return self.compare_unchecked(support, labels, query, ways)

    def loss(
        self, support: Tensor, labels: Tensor | None, query: Tensor, query_labels: Tensor
    ) -> Tensor:
        """The model's own objective on one episode."""
        return self.loss_and_logits(support, labels, query, query_labels)[0]

    def loss_and_logits(
        self, support: Tensor, labels: Tensor | None, query: Tensor, query_labels: Tensor
    ) -> tuple[Tensor, Tensor]:
        """`loss`, and the logits [P, C] that it came from."""
        logits = self(support, labels, query)
        return self.criterion(logits, check_query_labels(query_labels, logits)), logits

    @property
    def device(self) -> torch.device:
        return placement(self)[0]

    @property
    def dtype(self) -> torch.dtype:
        return placement(self)[1]

    @property
    def capturable(self) -> bool:
        """Whether a CUDA graph can hold the model: no host sync, and static shapes.

        That is unknown for other people's code. A subclass may say `capturable = True`.
        """
        return CUSTOM not in (self.config["name"], self.config["backbone"])

    def customises(self, method: str) -> bool:
        """Whether the user has written this method, in a subclass or on the instance."""
        cls = type(self)
        ours = next((c for c in cls.__mro__ if "builtin_name" in c.__dict__), FewShotModel)
        inherited = getattr(cls, method, None) is getattr(ours, method, None)
        return method in self.__dict__ or not inherited

    def compare_unchecked(
        self, support: Tensor, labels: Tensor | None, query: Tensor, ways: int
    ) -> Tensor:
        """`compare` for one episode whose features and labels are known to be right."""
        plan = find_plan(self, support, query)
        if plan is not None and plan.can_compare(support, query):
            return plan.compare(support, labels, query, ways)
        if self.customises("logits"):  # which may call `view`. Our own are faster channels-last
            support, query = support.contiguous(), query.contiguous()
        if self.training or torch.compiler.is_compiling():
            logits = self.logits(support, labels, query, ways)
        else:
            size = self.pair_size(query)
            logits = logits_in_blocks(
                self.logits, support, labels, query, ways, size, self._can_cut
            )
        return at_least_float32(check_logits(logits, query.shape[0], ways))

    def require_side(self, smallest: int) -> None:
        """For a constructor: refuses feature maps that are smaller than the method needs."""
        if (side := self.feature_shape[-1]) < smallest:
            raise InputError(
                f"image_size={self.image_size} is too small: {type(self).__name__} needs feature "
                f"maps of at least {smallest}x{smallest}, and {self.encoder.name} makes "
                f"{side}x{side}"
            )

    def _check_images(
        self,
        support: Tensor,
        labels: Tensor | None,
        query: Tensor,
        ways: int | None,
        device: torch.device,
    ) -> tuple[Tensor | None, int]:
        shape = (3, self.image_size, self.image_size)
        checked = check_episode(support, labels, query, ways, shape, device)
        # On a GPU this waits for the device, as the check of the labels has done already.
        if query.is_cpu or labels is not None:
            check_pixels("support", support)
            check_pixels("query", query)
        return checked

    def _encode_episode(self, support: Tensor, query: Tensor) -> tuple[Tensor, Tensor]:
        """Supports and queries make one batch if they must share its statistics."""
        images = support.flatten(0, -4)
        if has_batch_statistics(self.encoder) or saves_launches(self.encoder, images, query):
            joint = self.encoder(torch.cat([images, query]))
            features, query = joint.split([images.shape[0], query.shape[0]])
        else:
            features, query = self.encoder(images), self.encoder(query)
        return features.unflatten(0, support.shape[:-3]), query

    def _plan_head(self, planner: Planner) -> Head | None:
        """A built-in model's `logits` as planned steps, where its parts are plain."""
        return None

    def _apply(self, *args: Any, **keywords: Any) -> Any:
        self._plans = None  # which would keep the tensors that a move to another device replaces
        return super()._apply(*args, **keywords)

    def _can_cut(self) -> bool:
        """Whether each (query, class) pair is known to be scored apart from the others."""
        parts = [part for part in self.children() if part is not self.encoder]
        if self.config["name"] == CUSTOM:
            return "pair_size" in vars(type(self)) and all(map(can_cut, parts))
        return all(type(part) in ROW_BY_ROW and can_cut(part) for part in parts)
