"""The inputs of a training step, drawn on the device as a function of the episode's number."""

from collections.abc import Callable
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor

from toan.data import EpisodeSampler
from toan.errors import InputError
from toan.models.episode import check_pixels
from toan.training.augment import DRAWS, augment, draws, random_crop, roughen


@dataclass(frozen=True)
class Crops:
    """How a stage of a recipe augments its images."""

    size: int  # the side that a crop is resized to
    smallest: float  # a crop's least side, as a share of the image's
    rough: bool = False  # whether every second image is also resampled and compressed


class Batches:
    """Each method returns the arguments of an objective's `forward`.

    `classes` are always the images' positions in the sorted list of training classes.
    """

    def __init__(
        self,
        sampler: EpisodeSampler,
        seed: int,
        image_size: int,
        augmentation: bool | Callable[[Tensor], Tensor],
    ) -> None:
        """`augmentation` is True for the recipe's, False for none, or the user's function.

        `image_size` is the model's. With --resize the sampler's images are larger.
        """
        self.sampler, self.seed = sampler, seed
        self.image_size, self.augmentation = image_size, augmentation
        self._sizes = torch.tensor(sampler.image_set.counts, device=sampler.device)
        self._first_rows = self._sizes.cumsum(0) - self._sizes

    def episode(self, episode: Tensor, crops: Crops) -> tuple[Tensor, Tensor, Tensor]:
        """Images [C·K + P, 3, H, W], their classes, and the labels [P] of the last P, the queries.

        The supports are sorted by label, and the queries shuffled.
        """
        support, query, labels = self.sampler.draw(episode)
        rows = torch.cat([support.flatten(), query])
        random = draws(self.seed, episode, len(rows), DRAWS)
        return self._images(rows, episode, random, crops), self.sampler.classes_of(rows), labels

    def grid(self, episode: Tensor, crops: Crops) -> tuple[Tensor, Tensor, Tensor]:
        """An episode's images class by class, their classes, and a random key for each image.

        Sorting some of the keys gives a random order for as many queries.
        """
        rows = self.sampler.indices(episode).flatten()
        random = draws(self.seed, episode, len(rows), DRAWS)
        keys = draws(self.seed + 1, episode, len(rows), 1).flatten()
        return self._images(rows, episode, random, crops), self.sampler.classes_of(rows), keys

    def mixed(self, episode: Tensor, crops: Crops, count: int) -> tuple[Tensor, Tensor]:
        """`count` images and their classes. A small class is as likely as a large one."""
        random = draws(self.seed, episode, count, 2 + DRAWS)
        classes = random[:, 0] % len(self._sizes)
        rows = self._first_rows[classes] + random[:, 1] % self._sizes[classes]
        return self._images(rows, episode, random[:, 2:], crops), classes

    def _images(self, rows: Tensor, episode: Tensor, random: Tensor, crops: Crops) -> Tensor:
        images = self.sampler.fetch(rows, episode)
        if self.augmentation is True:
            images = augment(images, random, crops.size, crops.smallest)
            if crops.rough:
                images[1::2] = roughen(images[1::2], self.seed, episode)
            return images

        if callable(self.augmentation):
            images = _checked(self.augmentation(images.contiguous()), images, self.image_size)
        if images.shape[-1] > self.image_size:
            images = random_crop(images, random[:, :2], self.image_size)
        if crops.size < self.image_size:
            images = F.interpolate(images, crops.size, mode="bilinear", antialias=True)
        return images


def _checked(result: object, images: Tensor, image_size: int) -> Tensor:
    """The user's augmentation may keep the images' size, or crop them to the model's."""
    shapes = {images.shape, (len(images), 3, image_size, image_size)}
    if isinstance(result, Tensor) and result.is_floating_point() and result.shape in shapes:
        check_pixels("augment's result", result)  # or testing would see other inputs than training
        return result.to(images.device)
    wanted = " or ".join(sorted(str(list(shape)) for shape in shapes))
    got = type(result).__name__
    if isinstance(result, Tensor):
        got = f"{result.dtype} {list(result.shape)}"
    raise InputError(f"augment must return float images {wanted}, got {got}")
