"""Examples and queries on their way through the model, a batch at a time."""

import os
from collections.abc import Iterable, Iterator, Sequence, Sized
from dataclasses import dataclass
from itertools import islice
from typing import Any

import torch
from torch import Tensor

from toan.data import LabelledImage
from toan.data.folders import OnError
from toan.files import user_path
from toan.models import FewShotModel
from toan.prediction import encoding, photos
from toan.prediction.encoded import Encoded
from toan.prediction.examples import ExamplePhoto, Examples, as_bytes, relative_name, thumbnail
from toan.runtime.console import progress_bar

# Images that go through the model at a time. A GPU needs more to stay busy.
CPU_BATCH = 8
GPU_BATCH = 64


@dataclass(frozen=True)
class Reader:
    model: FewShotModel
    half: bool  # whether a pretrained backbone may run in bfloat16
    progress: bool  # whether to draw progress bars

    @property
    def batch_size(self) -> int:
        return CPU_BATCH if self.model.device.type == "cpu" else GPU_BATCH

    def batches(
        self, images: Iterable[Any], name: str, on_error: OnError = None
    ) -> Iterator[tuple[tuple[Any, ...], Tensor]]:
        """Some of these single images at a time, with their pixels [N, 3, H, W]."""
        # A generator may wait for its next image, so it is never asked for more than is needed.
        total, ahead = (len(images), self.batch_size) if isinstance(images, Sized) else (None, 0)
        readable = photos.read_ahead(images, self.model.image_size, ahead, on_error)
        with self.bar(name, "image", total) as bar:
            while batch := list(islice(readable, self.batch_size)):
                sources, pixels = zip(*batch, strict=True)
                yield sources, torch.stack(pixels)
                bar.update(len(batch))

    def encode(self, pixels: Tensor, tokens: bool) -> Encoded:
        return encoding.encode(self.model, pixels, tokens=tokens, half=self.half)

    def examples(
        self, images: Sequence[LabelledImage], source: object, tokens: bool, bar: str = "support"
    ) -> Examples:
        """Encode `images`, which were listed from `source`. Copies are still among them."""
        numbers, classes = photos.numbered("the support set", (label for _, label in images))
        folder = user_path(source) if isinstance(source, str | os.PathLike) else None
        encoded = None
        origins: list[ExamplePhoto] = []
        for entries, batch in self.batches([entry for entry, _ in images], bar):
            some = self.encode(batch, tokens)
            if encoded is None:
                encoded = self._blank(len(images), like=some)
            _copy_rows(encoded, len(origins), some)
            for entry, pixels in zip(entries, map(as_bytes, batch), strict=True):
                name = relative_name(entry.path, images[len(origins)].label, folder)
                digest = entry.digest(pixels)
                origins.append(ExamplePhoto(entry.path, name, digest, thumbnail(pixels)))
        assert encoded is not None  # `labelled_images` refuses an empty set
        labels = torch.tensor(numbers, device=self.model.device)
        return Examples(tuple(classes), labels, encoded, origins)

    def placed(self, examples: Examples) -> Examples:
        """Stored examples on the model's device, with features in its type and memory format."""
        encoded = self._blank(len(examples.labels), like=examples.encoded)
        _copy_rows(encoded, 0, examples.encoded)
        labels = examples.labels.to(self.model.device)
        return Examples(examples.classes, labels, encoded, examples.photos)

    def bar(self, name: str, unit: str, total: Any = None, **options: Any) -> Any:
        return progress_bar(name, total, unit, leave=False, disable=not self.progress, **options)

    def _blank(self, count: int, like: Encoded) -> Encoded:
        """Room for all the examples at once: joining their batches would take twice as much."""
        model, shape = self.model, (count, *self.model.feature_shape)

        def blank(some: Tensor | None) -> Tensor | None:
            if some is None:
                return None
            return some.new_empty(count, *some.shape[1:], device=model.device)

        order = torch.channels_last if len(shape) == 4 else torch.contiguous_format
        features = torch.empty(shape, dtype=model.dtype, device=model.device, memory_format=order)
        return Encoded(features, blank(like.tokens), blank(like.layouts))


def _copy_rows(target: Encoded, start: int, source: Encoded) -> None:
    for whole, part in zip(target, source, strict=True):
        if whole is not None and part is not None:
            whole[start : start + len(part)] = part
