"""Samples episodes as a pure function of (seed, episode), with the same result on every device.

Every class and image gets a hash of the episode's number, and the smallest hashes are drawn. So
there is no generator state to save, and the draw is a few tensor ops of static shape that a CUDA
graph can replay.
"""

import hashlib
import struct

import torch

from toan.data.cache import ImageSet
from toan.data.images import Pixels, as_float
from toan.errors import InputError

MASK = 2**32 - 1
UPLOAD_ROWS = 1024  # images copied to the device at a time, so that the host never holds them all


def _mix(x: torch.Tensor) -> torch.Tensor:
    """A bijection of 32-bit values, so that distinct inputs never tie.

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
    """

    def __init__(
        self,
        image_set: ImageSet,
        ways: int,
        shots: int,
        queries: int,
        seed: int,
        device: str | torch.device = "cpu",
    ) -> None:
        _check_sizes(image_set, ways, shots, queries)
        self.image_set, self.ways, self.shots, self.queries = (image_set, ways, shots, queries)
        self.device = torch.device(device)

        digest = hashlib.sha256(str(seed).encode()).digest()
        self._episode_key, class_key, image_key = struct.unpack_from("<3I", digest)
        self._counts = torch.tensor(image_set.counts, device=self.device)
        self._starts = self._counts.cumsum(0) - self._counts
        self._positions = torch.arange(max(image_set.counts), device=self.device)
        self._class_salts = _mix(torch.arange(len(self._counts), device=self.device) ^ class_key)
        self._image_salts = _mix(self._positions ^ image_key)
        self._labels = torch.arange(ways * queries, device=self.device) // queries
        self.images = _upload(image_set.images, self.device)
        self.resident = isinstance(self.images, torch.Tensor)

    def indices(self, episode: int | torch.Tensor) -> torch.Tensor:
        """Return rows of `images`, [..., ways, shots + queries], supports first."""
        if not isinstance(episode, torch.Tensor):
            episode = torch.full((), episode, dtype=torch.int64, device=self.device)
        state = _mix((episode & MASK) ^ self._episode_key)[..., None]
        drawn, classes = _mix(self._class_salts ^ state).topk(self.ways, largest=False)
        # The drawn hashes are all small, so they are mixed again before they serve as keys.
        hashes = _mix(self._image_salts ^ _mix(drawn)[..., None])  # [..., ways, largest class]
        hashes = hashes.masked_fill(self._positions >= self._counts[classes][..., None], MASK + 1)
        positions = hashes.topk(self.shots + self.queries, largest=False).indices
        return self._starts[classes][..., None] + positions

    def episode(
        self, episode: int | torch.Tensor
    ) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor]:
        """Return support [..., C, K, 3, H, W], query [..., P, 3, H, W] and its labels [..., P]."""
        rows = self.indices(episode)
        support, query = rows[..., : self.shots], rows[..., self.shots :].flatten(-2)
        return (self._fetch(support), self._fetch(query), self._labels.expand_as(query).clone())

    def _fetch(self, rows: torch.Tensor) -> torch.Tensor:
        if isinstance(self.images, torch.Tensor):
            return as_float(self.images[rows])
        pixels = self.images[rows.cpu().contiguous().numpy()]
        return as_float(torch.from_numpy(pixels).to(self.device))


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
