"""What a stage of training minimises.

`batch(episode)` draws the inputs on the device, and `forward(*batch)` returns the loss and the
accuracy. The loss is a `forward` because DistributedDataParallel wraps no other method.
"""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from toan.data import EpisodeSampler
from toan.models import FewShotModel, Model
from toan.models.backbones import BACKBONES
from toan.training.augment import DRAWS, augment, draws, roughen
from toan_kernels import TOMM
from toan_kernels.nn import wide

BATCH_IMAGES = 64
CROP_SIZE = 0.74  # 84 -> 62 pixels, which halves the cost of an image
CHEAP_SIZE = 32  # smaller images have no pixels to spare
SMALLEST_CROP = 0.55  # so that on average a crop keeps the image's own scale
LABEL_SMOOTHING = 0.1
SMALLEST_EPISODE_CROP = 0.75
THINNED_SIDE = 16  # on maps this large, neighbouring positions say much the same


class Episodes(nn.Module):
    """The model's own loss on plain episodes, as in the papers."""

    def __init__(self, model: Model, sampler: EpisodeSampler) -> None:
        super().__init__()
        self.model, self.sampler = model, sampler

    def batch(self, episode: Tensor) -> tuple[Tensor, ...]:
        return self.sampler.episode(episode)

    def forward(self, support: Tensor, query: Tensor, labels: Tensor) -> tuple[Tensor, Tensor]:
        loss, logits = self.model.loss_and_logits(support, None, query, labels)
        return loss, _accuracy(logits, labels)


class AugmentedEpisodes(nn.Module):
    """The model's own loss on augmented episodes: the fast recipe for a module that isn't ours."""

    def __init__(self, model: Model, sampler: EpisodeSampler, seed: int) -> None:
        super().__init__()
        self.model, self.sampler, self.seed = model, sampler, seed

    def batch(self, episode: Tensor) -> tuple[Tensor, ...]:
        support, query, labels = self.sampler.episode(episode)
        images = torch.cat([support.flatten(0, 1), query])
        random = draws(self.seed, episode, len(images), DRAWS)
        return augment(images, random, self.model.image_size, SMALLEST_EPISODE_CROP), labels

    def forward(self, images: Tensor, labels: Tensor) -> tuple[Tensor, Tensor]:
        support = images[: -len(labels)].unflatten(0, (self.sampler.ways, -1))
        loss, logits = self.model.loss_and_logits(support, None, images[-len(labels) :], labels)
        return loss, _accuracy(logits, labels)


class FastEpisodes(AugmentedEpisodes):
    """The head's fast criterion, with an encoder that has been trained before."""

    model: FewShotModel

    def __init__(self, model: FewShotModel, sampler: EpisodeSampler, seed: int) -> None:
        super().__init__(model, sampler, seed)
        # A quarter of the supports' positions costs TOMM a third less.
        large = model.feature_shape[-1] >= THINNED_SIDE
        self.stride = 2 if large and isinstance(getattr(model, "align", None), TOMM) else 1

    def forward(self, images: Tensor, labels: Tensor) -> tuple[Tensor, Tensor]:
        ways, shots = self.sampler.ways, self.sampler.shots
        # A small episode's batch statistics are far from the running ones that testing uses.
        support, query = self.model.encoder.eval()(images).split([ways * shots, len(labels)])
        support = support[..., :: self.stride, :: self.stride].unflatten(0, (ways, shots))
        logits = wide(self.model.logits(support, None, query, ways))
        loss = F.cross_entropy(logits, labels)
        if type(self.model).criterion is not FewShotModel.criterion:
            loss = loss + self.model.criterion(logits, labels)
        return loss, _accuracy(logits, labels)


class Classification(nn.Module):
    """Pre-training: the encoder and a linear layer tell all the training classes apart."""

    def __init__(self, model: FewShotModel, sampler: EpisodeSampler, seed: int) -> None:
        super().__init__()
        self.encoder, self.sampler, self.seed = model.encoder, sampler, seed
        self.size, self.classifier = _shrunk(model, CROP_SIZE), _classifier(model, sampler)
        self.counts = torch.tensor(sampler.image_set.counts, device=sampler.device)
        self.starts = self.counts.cumsum(0) - self.counts

    def batch(self, episode: Tensor) -> tuple[Tensor, ...]:
        """Every class is as likely as any other, whatever its size."""
        random = draws(self.seed, episode, BATCH_IMAGES, 2 + DRAWS)
        labels = random[:, 0] % len(self.counts)
        images = self.sampler._fetch(self.starts[labels] + random[:, 1] % self.counts[labels])
        return augment(images, random[:, 2:], self.size, SMALLEST_CROP), labels

    def forward(self, images: Tensor, labels: Tensor) -> tuple[Tensor, Tensor]:
        # The root mean square weighs the few positions on the object above the background.
        pooled = (wide(self.encoder.train()(images)).square().mean((2, 3)) + 1e-6).sqrt()
        logits = self.classifier(pooled)
        loss = F.cross_entropy(logits, labels, label_smoothing=LABEL_SMOOTHING)
        return loss, _accuracy(logits, labels)


class AllPairs(nn.Module):
    """The pairs recipe: in an episode each image is a query, and a support for all the others.

    The encoder is most of the cost, and this gets the most comparisons out of each image. Beside
    them, a linear layer tells all the training classes apart by the head's summaries.
    """

    def __init__(self, model: FewShotModel, sampler: EpisodeSampler, seed: int) -> None:
        super().__init__()
        self.model, self.sampler, self.seed = model, sampler, seed
        self.classifier = _classifier(model, sampler)
        self.ends = torch.tensor(sampler.image_set.counts, device=sampler.device).cumsum(0)

    def batch(self, episode: Tensor, scale: float) -> tuple[Tensor, ...]:
        """Images [C·K, 3, H, W] at this share of the model's size, and their classes."""
        rows = self.sampler.indices(episode).flatten()
        random = draws(self.seed, episode, len(rows), DRAWS)
        smallest = SMALLEST_CROP if scale < 1 else SMALLEST_EPISODE_CROP
        images = augment(self.sampler._fetch(rows), random, _shrunk(self.model, scale), smallest)
        if scale == 1:  # the other sizes are resampled more roughly than any photo is
            images[1::2] = roughen(images[1::2], self.seed, episode)
        return images, torch.bucketize(rows, self.ends, right=True)

    def forward(self, images: Tensor, classes: Tensor) -> tuple[Tensor, Tensor]:
        pairs = self.model.all_pairs(self.model.encoder(images))  # type: ignore[operator]
        assert pairs is not None
        ways, each = self.sampler.ways, len(images) // self.sampler.ways
        # Rolled by 1 to K − 1, each class's k-th image meets every other of its images as a shot.
        logits = wide(pairs[0]).view(ways, each, ways, each)
        logits = torch.cat([logits.roll(k, 3).diagonal(0, 1, 3) for k in range(1, each)], 2)
        labels = torch.arange(ways, device=images.device)[:, None].expand(-1, logits.shape[2])
        named = self.classifier(wide(pairs[1]))
        loss = F.cross_entropy(named, classes, label_smoothing=LABEL_SMOOTHING)
        return loss + F.cross_entropy(logits, labels), _accuracy(logits.mT, labels)


def _classifier(model: FewShotModel, sampler: EpisodeSampler) -> nn.Module:
    channels, classes = model.feature_shape[0], len(sampler.image_set.classes)
    layers = nn.Sequential(nn.BatchNorm1d(channels), nn.Linear(channels, classes))
    return layers.to(sampler.device, torch.promote_types(model.dtype, torch.float32))


def _shrunk(model: FewShotModel, scale: float) -> int:
    if model.config["backbone"] not in BACKBONES:  # it may take no other size
        return model.image_size
    return max(round(scale * model.image_size), min(model.image_size, CHEAP_SIZE))


def _accuracy(logits: Tensor, labels: Tensor) -> Tensor:
    return (logits.argmax(-1) == labels).float().mean()
