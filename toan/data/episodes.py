"""Samples episodes as a pure function of (seed, episode), with the same result on every device.

Every class and image gets a hash of the episode's number, and the smallest hashes are drawn. So
there is no generator state to save, and the draw is a few tensor ops of static shape that a CUDA
graph can replay.
"""

import hashlib
import struct

import numpy as np
import torch

from toan.data.image_set import ImageSet
from toan.data.images import Pixels, as_float
from toan.errors import InputError

MASK = 2**32 - 1
UPLOAD_ROWS = 1024  # images copied to the device at a time, so that the host never holds them all


def mix(x: torch.Tensor) -> torch.Tensor:
    """Hash 32-bit values by shifts and products. It is a bijection, so distinct inputs never tie.

    The constants come from Wellons's hash prospector. Both are under 2**31: int64 can't overflow.
    """
    x = ((x ^ (x >> 16)) * 0x21F0AAAD) & MASK
    x = ((x ^ (x >> 15)) * 0x735A2D97) & MASK
    return x ^ (x >> 15)


class EpisodeSampler:
    """Draws `ways` classes, and `shots + queries` different images of each, uniformly.

    `episode` is an int or an int64 tensor on `device`; a tensor's axes lead in every result.
    `images` is a copy on the device where `resident`, and then nothing here syncs with the host.
    It stays the memory-mapped array on the CPU, or if a copy would crowd the GPU.

    With `fresh`, as for training, a Dataset's random transform is drawn again in each episode,
    from the seed and the episode's number. The Dataset is then read on the host at every step.
    """

    def __init__(
        self,
        image_set: ImageSet,
        ways: int,
        shots: int,
        queries: int,
        seed: int,
        device: str | torch.device = "cpu",
        fresh: bool = False,
    ) -> None:
        _check_sizes(image_set, ways, shots, queries)
        self.image_set, self.ways, self.shots, self.queries = (image_set, ways, shots, queries)
        self.seed, self.device = seed, torch.device(device)
        self.fresh = fresh and image_set.random

        digest = hashlib.sha256(str(seed).encode()).digest()
        self._episode_key, class_key, image_key, order_key = struct.unpack_from("<4I", digest)
        self._counts = torch.tensor(image_set.counts, device=self.device)
        self._ends = self._counts.cumsum(0)
        self._starts = self._ends - self._counts
        self._positions = torch.arange(max(image_set.counts), device=self.device)
        self._class_salts = mix(torch.arange(len(self._counts), device=self.device) ^ class_key)
        self._image_salts = mix(self._positions ^ image_key)
        self._order_salts = mix(torch.arange(ways * queries, device=self.device) ^ order_key)
        self.images = image_set.images if self.fresh else _upload(image_set.images, self.device)
        self.resident = isinstance(self.images, torch.Tensor)

    def indices(self, episode: int | torch.Tensor) -> torch.Tensor:
        """Return rows of `images` by class, [..., ways, shots + queries], supports first."""
        drawn, classes = mix(self._class_salts ^ self._state(episode)).topk(
            self.ways, largest=False
        )
        # The drawn hashes are all small, so they are mixed again before they serve as keys.
        hashes = mix(self._image_salts ^ mix(drawn)[..., None])  # [..., ways, largest class]
        hashes = hashes.masked_fill(self._positions >= self._counts[classes][..., None], MASK + 1)
        positions = hashes.topk(self.shots + self.queries, largest=False).indices
        return self._starts[classes][..., None] + positions

    def draw(self, episode: int | torch.Tensor) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor]:
        """Return the rows of the supports [..., C, K] and queries [..., P], and labels [..., P].

        The queries are shuffled: in order of class, their places would give their labels away.
        """
        rows = self.indices(episode)
        order = mix(self._order_salts ^ self._state(episode)).argsort(-1)
        query = rows[..., self.shots :].flatten(-2).gather(-1, order)
        return rows[..., : self.shots], query, order // self.queries

    def episode(
        self, episode: int | torch.Tensor
    ) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor]:
        """Return support [..., C, K, 3, H, W], query [..., P, 3, H, W] and its labels [..., P]."""
        support, query, labels = self.draw(episode)
        return self.fetch(support, episode), self.fetch(query, episode), labels

    def fetch(self, rows: torch.Tensor, episode: int | torch.Tensor = 0) -> torch.Tensor:
        """Return these rows of `images` as floats [..., 3, H, W]. `episode` seeds fresh draws."""
        if isinstance(self.images, torch.Tensor):
            return as_float(self.images[rows])
        if self.fresh:
            pixels = self._redraw(rows, torch.as_tensor(episode))
        else:
            pixels = self.images[rows.cpu().contiguous().numpy()]
        return as_float(torch.from_numpy(pixels).to(self.device))

    def classes_of(self, rows: torch.Tensor) -> torch.Tensor:
        """Return the place of each row's class in `image_set.classes`."""
        return torch.bucketize(rows.contiguous(), self._ends, right=True)

    def _state(self, episode: int | torch.Tensor) -> torch.Tensor:
        """The episode's own hash, [..., 1]."""
        if not isinstance(episode, torch.Tensor):
            episode = torch.full((), episode, dtype=torch.int64, device=self.device)
        return mix((episode & MASK) ^ self._episode_key)[..., None]

    def _redraw(self, rows: torch.Tensor, episodes: torch.Tensor) -> Pixels:
        numbers, images = episodes.flatten().tolist(), []
        for episode, its_rows in zip(numbers, rows.reshape(len(numbers), -1).tolist(), strict=True):
            for row in its_rows:
                digest = hashlib.sha256(f"{self.seed} {episode} {row}".encode()).digest()
                images.append(self.image_set.redraw(row, int.from_bytes(digest[:4], "little")))
        return np.stack(images).reshape(*rows.shape, *self.images.shape[1:])


def _check_sizes(image_set: ImageSet, ways: int, shots: int, queries: int) -> None:
    for name, value in (("ways", ways), ("shots", shots), ("queries", queries)):
        if value < 1:
            raise InputError(f"{name} must be at least 1, got {value}")
    if len(image_set.classes) < ways:
        raise InputError(
            f"a {ways}-way episode needs {ways} classes, but this part of the split has "
            f"{len(image_set.classes)}; use fewer ways or more classes"
        )
    sizes = sorted(zip(image_set.counts, image_set.classes, strict=True))
    small = [f"{name!r} has {count}" for count, name in sizes if count < shots + queries]
    if small:
        more = f", and {len(small) - 10} more have too few" if len(small) > 10 else ""
        raise InputError(
            f"an episode needs {shots + queries} images of a class ({shots} support, {queries} "
            f"query), but {', '.join(small[:10])}{more}; use fewer queries or shots, or leave "
            "those classes out of the split"
        )


def _upload(source: Pixels, device: torch.device) -> torch.Tensor | Pixels:
    if device.type == "cpu":
        return source
    # Half of what is free stays free, for the model and its activations.
    if device.type == "cuda" and source.nbytes > torch.cuda.mem_get_info(device)[0] // 2:
        return source
    images = torch.empty(source.shape, dtype=torch.uint8, device=device)
    for start in range(0, len(source), UPLOAD_ROWS):
        rows = slice(start, start + UPLOAD_ROWS)
        images[rows] = torch.from_numpy(source[rows].copy())
    return images
