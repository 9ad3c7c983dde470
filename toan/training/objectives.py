"""What the stages of training minimise.

An objective's `forward` takes a batch and returns the loss and the accuracy. The loss is a
`forward` because DistributedDataParallel wraps no other method.
"""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from toan.data import EpisodeSampler
from toan.models import FewShotModel, methods_of
from toan_kernels import TOMM
from toan_kernels.nn import at_least_float32

LABEL_SMOOTHING = 0.1
THINNED_SIDE = 16  # on maps this large, neighbouring positions say much the same


class Objective(nn.Module):
    checkpoint_prefix = ""  # before the names of its own state and of its optimiser's

    def own_state(self) -> dict[str, Tensor]:
        """The state of its layers that are not the model's, and are dropped after training."""
        return {}


class Episodes(Objective):
    """The model's own loss on each episode, as in the papers."""

    def __init__(self, model: FewShotModel, sampler: EpisodeSampler) -> None:
        super().__init__()
        self.model, self.methods = model, methods_of(model)
        self.ways, self.shots, self.queries = sampler.ways, sampler.shots, sampler.queries
        self.on_features = self.can_train_on_features(model)

    def can_train_on_features(self, model: FewShotModel) -> bool:
        """Not where `loss_and_logits` has more than the criterion, as PABN's alignment loss."""
        only_criterion = type(model).loss_and_logits is FewShotModel.loss_and_logits
        return only_criterion and self.methods.on_features

    def forward(self, images: Tensor, classes: Tensor, labels: Tensor) -> tuple[Tensor, Tensor]:
        features = self.model.encoder(images) if self.on_features else None
        inputs = images if features is None else features
        support, query = inputs.split([self.ways * self.shots, len(labels)])
        loss, logits = self.episode_loss(support.unflatten(0, (self.ways, -1)), query, labels)
        return self.add_auxiliary_loss(loss, images, features, classes), accuracy(logits, labels)

    def episode_loss(self, support: Tensor, query: Tensor, labels: Tensor) -> tuple[Tensor, Tensor]:
        """Supports [C, K, ...] and queries [P, ...] -> the loss, and the logits [P, C].

        Both are features if `on_features`, and else images.
        """
        if not self.on_features:
            return self.methods.loss_and_logits(support, None, query, labels)
        logits = self.logits(support, query)
        return self.criterion(logits, labels), logits

    def logits(self, support: Tensor, query: Tensor) -> Tensor:
        return self.model.compare_unchecked(support, None, query, self.ways)

    def criterion(self, logits: Tensor, labels: Tensor) -> Tensor:
        return self.model.criterion(logits, labels)

    def add_auxiliary_loss(
        self, loss: Tensor, images: Tensor, features: Tensor | None, classes: Tensor
    ) -> Tensor:
        auxiliary_loss = self.methods.auxiliary_loss
        if auxiliary_loss is None:
            return loss
        if features is None:
            features = self.model.encode(images)
        return loss + auxiliary_loss(features, classes)


class CrossEntropyEpisodes(Episodes):
    """Episodes with cross-entropy, which learns faster than the papers' losses."""

    def __init__(self, model: FewShotModel, sampler: EpisodeSampler) -> None:
        super().__init__(model, sampler)
        # TOMM takes supports of any size, and a quarter of their positions costs a third less.
        aligns = isinstance(getattr(model, "align", None), TOMM) and not model.customises("logits")
        self.stride = 2 if aligns and model.feature_shape[-1] >= THINNED_SIDE else 1

    def can_train_on_features(self, model: FewShotModel) -> bool:
        """The built-in models' alignment losses are left out."""
        return self.methods.on_features

    def logits(self, support: Tensor, query: Tensor) -> Tensor:
        return super().logits(support[..., :: self.stride, :: self.stride], query)

    def criterion(self, logits: Tensor, labels: Tensor) -> Tensor:
        loss = self.model.criterion(logits, labels)
        is_cross_entropy = type(self.model).criterion is FewShotModel.criterion
        if is_cross_entropy or self.model.customises("criterion"):
            return loss
        # The papers' MSE stays. Cross-entropy ignores a shift of all logits, and the scores don't.
        return loss + F.cross_entropy(logits, labels)


class AfterPretraining(CrossEntropyEpisodes):
    """The fast recipe's second stage, in which the encoder keeps its running statistics."""

    def train(self, mode: bool = True) -> "AfterPretraining":
        super().train(mode)
        if self.model.has_encoder:
            # A small episode's batch statistics are far from the running ones that testing uses.
            self.model.encoder.eval()
        return self


class Pretraining(Objective):
    """The encoder and a linear layer tell all the training classes apart."""

    checkpoint_prefix = "pretrain/"

    def __init__(self, model: FewShotModel, sampler: EpisodeSampler) -> None:
        super().__init__()
        self.encoder, self.classifier = model.encoder, TrainingClassifier(model, sampler)

    def forward(self, images: Tensor, classes: Tensor) -> tuple[Tensor, Tensor]:
        logits = self.classifier(root_mean_square(self.encoder(images)))
        loss = F.cross_entropy(logits, classes, label_smoothing=LABEL_SMOOTHING)
        return loss, accuracy(logits, classes)

    def own_state(self) -> dict[str, Tensor]:
        return self.classifier.state_dict(prefix="classifier.")


class AllPairs(CrossEntropyEpisodes):
    """The pairs recipe: each image of a batch is a query, and a support for all the others.

    The batch is a grid of C classes by K images. Each column in turn is the support set of a 1-shot
    episode, whose queries are the other columns. The encoder is most of the cost, and this gets the
    most comparisons out of each image. Beside them, a linear layer tells all the training classes
    apart by a summary of each image.
    """

    def __init__(
        self, model: FewShotModel, sampler: EpisodeSampler, multi_shot_weight: float
    ) -> None:
        super().__init__(model, sampler)
        self.multi_shot_weight = multi_shot_weight if self.shots > 1 else 0.0
        self.in_one_pass = self.methods.all_pairs is not None
        has_summaries = self.on_features or self.in_one_pass
        self.classifier = TrainingClassifier(model, sampler) if has_summaries else None

    def forward(self, images: Tensor, classes: Tensor, keys: Tensor) -> tuple[Tensor, Tensor]:
        features = None
        if self.on_features:
            features = self.model.encoder(images)
        elif self.in_one_pass:
            features = self.model.encode(images)
        inputs = features if features is not None and self.on_features else images
        columns = self.shots + self.queries

        summaries: Any
        if self.methods.all_pairs is not None and features is not None:
            pair_logits, summaries = self.methods.all_pairs(features)
            loss, share_right = self.loss_of_all_pairs(at_least_float32(pair_logits))
        else:
            summaries = root_mean_square(inputs) if self.on_features else None
            loss, share_right = self.loss_of_episodes(inputs, keys, 1, range(columns))
        if self.multi_shot_weight:
            # As many episodes as there can be with no image a query twice.
            turns = range(0, self.shots + 1, self.queries)
            multi_shot_loss, _ = self.loss_of_episodes(inputs, keys, self.shots, turns)
            loss = loss + self.multi_shot_weight * multi_shot_loss
        if self.classifier is not None:
            class_logits = self.classifier(at_least_float32(summaries))
            loss = loss + F.cross_entropy(class_logits, classes, label_smoothing=LABEL_SMOOTHING)
        return self.add_auxiliary_loss(loss, images, features, classes), share_right

    def loss_of_episodes(
        self, inputs: Tensor, keys: Tensor, shots: int, turns: range
    ) -> tuple[Tensor, Tensor]:
        """The mean loss and accuracy, with the grid's columns rotated by each of `turns`.

        After a rotation the first `shots` columns are the supports, and the rest the queries.
        """
        grid = torch.arange(len(inputs), device=inputs.device).view(self.ways, -1)
        queries = grid.shape[1] - shots
        order = keys[: self.ways * queries].argsort()  # or a query's place would give its class
        labels = order // queries
        losses, accuracies = [], []
        for turn in turns:
            support_rows, query_rows = grid.roll(turn, 1).split([shots, queries], 1)
            support = _select(inputs, support_rows.flatten()).unflatten(0, (self.ways, shots))
            query = _select(inputs, query_rows.flatten()[order])
            loss, logits = self.episode_loss(support, query, labels)
            losses.append(loss)
            accuracies.append(accuracy(logits, labels))
        return torch.stack(losses).mean(), torch.stack(accuracies).mean()

    def loss_of_all_pairs(self, pair_logits: Tensor) -> tuple[Tensor, Tensor]:
        """The same for all 1-shot episodes, from each image's logit for each image, [C·K, C·K]."""
        ways, columns = self.ways, self.shots + self.queries
        # [query's class, query's column, support's class, support's column]
        grid = pair_logits.reshape(ways, columns, ways, columns)
        # A diagonal pairs equal columns. Rolling first pairs each column with another one.
        diagonals = [grid.roll(turn, 3).diagonal(0, 1, 3) for turn in range(1, columns)]
        logits = torch.cat(diagonals, 2).mT  # [query's class, pairs of columns, support's class]
        labels = torch.arange(ways, device=logits.device)[:, None].expand(logits.shape[:2])
        logits, labels = logits.flatten(0, 1), labels.flatten()
        return self.criterion(logits, labels), accuracy(logits, labels)

    def own_state(self) -> dict[str, Tensor]:
        return {} if self.classifier is None else self.classifier.state_dict(prefix="classifier/")


class TrainingClassifier(nn.Sequential):
    """Summaries of images [N, c] -> logits of the training classes."""

    def __init__(self, model: FewShotModel, sampler: EpisodeSampler) -> None:
        channels, classes = model.feature_shape[0], len(sampler.image_set.classes)
        norm = nn.BatchNorm1d(channels, dtype=model.dtype)
        super().__init__(norm, nn.Linear(channels, classes, dtype=model.dtype))
        self.to(sampler.device)


def root_mean_square(maps: Tensor) -> Tensor:
    """[N, c, h, w] -> [N, c]. It weighs the few positions on the object above the background."""
    return (at_least_float32(maps).square().mean((2, 3)) + 1e-6).sqrt()


def accuracy(logits: Tensor, labels: Tensor) -> Tensor:
    return (logits.argmax(-1) == labels).float().mean()


def _select(maps: Tensor, rows: Tensor) -> Tensor:
    """`maps[rows]`, with the channels innermost, as the kernels like them."""
    return maps.movedim(1, -1).index_select(0, rows).movedim(-1, 1)
