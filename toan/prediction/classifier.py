"""A model and an encoded support set, to be queried many times."""

from __future__ import annotations

import os
from collections.abc import Iterable, Iterator, Sequence, Sized
from dataclasses import dataclass, replace
from functools import partial
from itertools import islice
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from toan.data import Entry, LabelledImage, Sources, labelled_images
from toan.data.folders import OnError
from toan.errors import InputError
from toan.files import user_path
from toan.models import FewShotModel, Model
from toan.prediction import encoding, loading, photos, stored
from toan.prediction.check import Check, check_examples
from toan.prediction.encoded import Encoded
from toan.prediction.examples import ExamplePhoto, Examples, as_bytes, relative_name, thumbnail
from toan.prediction.loading import ModelSource
from toan.prediction.photos import Labelled
from toan.prediction.scorer import MOST_CALIBRATED, Logits, Method, Scorer, batches
from toan.runs import record
from toan.runtime.console import progress_bar
from toan.runtime.packing import packed_state
from toan_kernels.backends import Backend

# Images that go through the model at a time. A GPU needs more to stay busy.
CPU_BATCH = 8
GPU_BATCH = 64

# A trained model compares a left-out example with every class, so its calibration is limited to
# MOST_CALIBRATED pairs of them, but leaves out at least this many examples.
FEWEST_CALIBRATED = 20

TOO_FEW_EXAMPLES = (
    "too few examples can be left out to tell how often the labels are right: give a second "
    "photo, not a near copy, to four of the classes, or to half if they are fewer than eight"
)

Device = torch.device | str | None


@dataclass(frozen=True)
class Prediction:
    """A query's best class. `top` holds the best (label, score) pairs, this one first.

    The probabilities are None where the examples are too few to tell how often labels are right.
    """

    path: Path | None  # None for an image that was given in memory
    label: Any  # None if `unknown` was asked for and the image resembles no class
    score: float
    top: tuple[tuple[Any, float], ...]
    probability: float | None = None  # that the best class is the right one
    probabilities: tuple[float | None, ...] = ()  # the same for each of `top`
    known: float | None = None  # the probability of being of any class. None with one class


class Batch(NamedTuple):
    images: tuple[Any, ...]  # as they were given
    pixels: Tensor  # [N, 3, H, W], on the CPU


class Classifier:
    """Labels images from a few examples of each class.

    An image is a path, a PIL image, or a tensor or array of uint8 or of floats in [0, 1]. Where
    several are expected, a folder, a batch, a Dataset or one image will do too.

    Args:
        model: "dinov2", "timm:NAME", a run folder, or a module, which is copied.
        support: a folder of class folders, a mapping from label to images, a Dataset of
            (image, label), or images. Copies of an image count once.
        labels: one for each image, if `support` is images. Equal labels are one class.
        image_size: the side to which images are scaled, where the model doesn't fix it.
        device: where the model runs. Default: a module's own, or the CPU.
        half: whether a pretrained backbone may run in bfloat16, on a device that has it, if that
            barely changes the examples' features.
        backend: of the ops, for a model that is given by its name.
        progress: whether to draw progress bars on stderr.
    """

    def __init__(
        self,
        model: ModelSource,
        support: Labelled,
        labels: Iterable[Any] | None = None,
        *,
        image_size: int | None = None,
        device: Device = None,
        half: bool = True,
        backend: Backend = "auto",
        progress: bool = False,
    ) -> None:
        images = labelled_images(support, labels, "the support set")
        opened = loading.open_model(model, backend, image_size)
        self._model: Model = loading.skipping_nothing(opened).to(device)
        self._pretrained = loading.is_pretrained(model)
        self._backend, self._progress = backend, progress
        self._file: Path | None = None  # that it was loaded from
        self._saved_spread: float | None = None  # from that file
        self._half = half and self._pretrained and self._half_is_harmless(images)
        examples = self._encode_examples(images, support, tokens=self._pretrained)
        self._use(examples.without_copies([entry for entry, _ in images]))

    @property
    def has_probabilities(self) -> bool:
        """False if the examples are too few to tell how often the labels are right."""
        self._settle()
        return self._scorer.has_probabilities

    def predict(self, images: Sources, top: int = 1, *, unknown: bool = False) -> list[Prediction]:
        """Each image's `top` best classes.

        With `unknown`, an image may be of none of the classes. The probabilities allow for that,
        and where it is likelier than the best class the label is None.
        """
        return list(self.stream(images, top, unknown=unknown))

    def stream(
        self, images: Sources, top: int = 1, *, unknown: bool = False, on_error: OnError = None
    ) -> Iterator[Prediction]:
        """As `predict`, but lazily, so that `images` may be endless.

        With `on_error`, an unreadable image is left out, and its error goes to that function.
        """
        self._check_request(top, unknown)
        return (
            prediction
            for sources, encoded in self._encode_queries(photos.listed(images, on_error), on_error)
            for prediction in self._answer(sources, encoded, top, unknown)
        )

    def scores(self, images: Sources) -> Tensor:
        """Scores [P, C] in [0, 1] on the CPU, with a column for each of `classes`."""
        encodings = self._encode_queries(photos.listed(images))
        rows = [self._scorer(encoded).logits for _, encoded in encodings]
        no_rows = torch.empty(0, len(self.classes), dtype=torch.float32)
        return self._model.scores(torch.cat([no_rows, *rows]))

    def add(self, support: Labelled, labels: Iterable[Any] | None = None) -> None:
        """More examples, of new classes or present ones. Only they are encoded."""
        images, present = labelled_images(support, labels, "the added set"), self._examples
        added = self._encode_examples(images, support, tokens=present.encoded.tokens is not None)
        names = [photo.path or "an earlier example" for photo in present.photos]
        self._use(present.joined(added).without_copies([*names, *(entry for entry, _ in images)]))

    def remove(self, *labels: Any) -> None:
        """Forget these classes."""
        self._use(self._examples.without_classes(labels))

    def check(self) -> Check:
        """How well the examples tell their classes apart, when each is left out in turn."""
        self._settle()
        return check_examples(self._examples, self._scorer)

    def save(self, path: str | os.PathLike[str], *, thumbnails: bool = False) -> None:
        """Write one file, from which `load` makes this classifier without its images or run.

        The file holds no pixels unless `thumbnails` is set, and no path above a class's folder.
        """
        model = self._model
        if not thumbnails and model.feature_shape == (3, model.image_size, model.image_size):
            raise InputError(
                "this model compares whole images, so the file would hold the examples' pixels; "
                "allow that with thumbnails=True (--thumbnails), or give the model `encode` and "
                "`compare`, and no hook or forward that they would skip"
            )
        self._settle()
        content = stored.Stored(
            config=model.config,
            weights=None if self._pretrained else packed_state(record.bare(model)),
            record=record.take(model, elsewhere=self._pretrained),
            examples=self._examples,
            half=self._half,
            spread=self._scorer.spread,
        )
        stored.write(user_path(path), content, thumbnails)

    @classmethod
    def load(
        cls,
        path: str | os.PathLike[str],
        *,
        model: nn.Module | None = None,
        device: Device = None,
        half: bool = True,
        backend: Backend = "auto",
        progress: bool = False,
    ) -> Classifier:
        """Open what `save` wrote. If its model had your own code, pass one like it as `model`."""
        self, file = cls.__new__(cls), user_path(path)
        content = stored.read(file)
        self._model = loading.stored_model(content, file, model, backend).to(device)
        self._pretrained = content.weights is None
        self._backend, self._progress, self._file = backend, progress, file.absolute()
        self._half, self._saved_spread = half and content.half, content.spread

        examples = content.examples
        encoded = self._blank(len(examples.labels), like=examples.encoded)
        _copy_rows(encoded, 0, examples.encoded)
        labels = examples.labels.to(self._model.device)
        self._use(replace(examples, labels=labels, encoded=encoded))
        return self

    def _use(self, examples: Examples) -> None:
        ways = len(examples.classes)
        self._scorer = Scorer(
            Method() if self._pretrained else trained_method(self._model, ways),
            examples.encoded,
            examples.labels,
            batch=self._batch_size,
            backend=self._backend,
            progress=lambda folds, name: self._bar(name, "part", folds, delay=1),
        )
        self._examples, self.classes, self._is_settled = examples, examples.classes, False

    def _settle(self) -> None:
        """Choose the blend, and drop the tokens if it doesn't use them.

        This waits for the first answer or save, so that the examples may arrive in parts.
        """
        if self._is_settled:
            return
        scorer = self._scorer
        if scorer.votes is None:
            self._examples = replace(self._examples, encoded=scorer.support)
        if self._pretrained and loading.is_default(self._model) and not scorer.has_enough_tests:
            scorer.spread = self._saved_spread or self._measure_spread()
        self._is_settled = True

    def _half_is_harmless(self, images: Sequence[LabelledImage]) -> bool:
        sample = _some(images, encoding.TRIED_IN_HALF)
        pixels = [photos.read(entry, self._model.image_size) for entry, _ in sample]
        return encoding.half_is_harmless(self._model, torch.stack(pixels))

    def _measure_spread(self) -> float | None:
        sample = _some(self._examples.photos, encoding.ALTERED_COPIES)
        found = (photo.pixels(self._model.image_size) for photo in sample)
        pixels = [image for image in found if image is not None]
        return encoding.spread(self._model, pixels, self._half) if pixels else None

    def _check_request(self, top: int, unknown: bool) -> None:
        if top < 1:
            raise InputError(f"top must be at least 1, got {top}")
        if unknown and len(self.classes) < 2:
            raise InputError(
                "unknown needs two classes or more, to learn how alike different classes are; "
                "add a class of other things"
            )
        if unknown and None in self.classes:
            raise InputError("with unknown the label None means no class, so rename the class None")
        if unknown and not self.has_probabilities:
            raise InputError(f"unknown needs probabilities, and {TOO_FEW_EXAMPLES}")

    def _answer(
        self, sources: Sequence[object], encoded: Encoded, top: int, unknown: bool
    ) -> Iterator[Prediction]:
        scored, confidence = self._scorer(encoded), self._scorer.confidence
        scores = self._model.scores(scored.logits)
        chances = confidence.chances(scored, unknown) if confidence else None
        # By logit: a sigmoid in float32 rounds every confident score to 1.
        order = scored.logits.argsort(descending=True, stable=True)[:, :top]
        for p, (source, numbers) in enumerate(zip(sources, order.tolist(), strict=True)):
            labels = [self.classes[number] for number in numbers]
            best = tuple(zip(labels, scores[p, numbers].tolist(), strict=True))
            label, probabilities, known = labels[0], [None] * len(labels), None
            if chances is not None:
                label = None if chances.unlabelled[p] else label
                probabilities = chances.probabilities[p, numbers].tolist()
                known = None if chances.known is None else chances.known[p].item()
            yield Prediction(
                path=source if isinstance(source, Path) else None,
                label=label,
                score=best[0][1],
                top=best,
                probability=probabilities[0],
                probabilities=tuple(probabilities),
                known=known,
            )

    def _encode_examples(
        self, images: Sequence[LabelledImage], support: Labelled, tokens: bool
    ) -> Examples:
        numbers, classes = photos.numbered("the support set", (label for _, label in images))
        folder = user_path(support) if isinstance(support, str | os.PathLike) else None
        encoded, origins = None, list[ExamplePhoto]()
        for batch in self._read([entry for entry, _ in images], "support"):
            some = encoding.encode(self._model, batch.pixels, tokens=tokens, half=self._half)
            encoded = encoded or self._blank(len(images), like=some)
            _copy_rows(encoded, len(origins), some)
            for entry, image in zip(batch.images, batch.pixels, strict=True):
                origins.append(_origin(entry, image, images[len(origins)].label, folder))
        assert encoded is not None  # `labelled_images` refuses an empty set
        return Examples(
            tuple(classes), torch.tensor(numbers, device=self._model.device), encoded, origins
        )

    def _encode_queries(
        self, images: Iterable[Any], on_error: OnError = None
    ) -> Iterator[tuple[tuple[Any, ...], Encoded]]:
        """Batches of these single images, each batch with its encoding."""
        for sources, pixels in self._read(images, "queries", on_error):
            self._settle()  # a stream may outlive a change of the examples
            tokens = self._examples.encoded.tokens is not None
            yield sources, encoding.encode(self._model, pixels, tokens=tokens, half=self._half)

    def _read(self, images: Iterable[Any], name: str, on_error: OnError = None) -> Iterator[Batch]:
        # A generator may wait for its next image, so it is never asked for more than is needed.
        total, ahead = (len(images), self._batch_size) if isinstance(images, Sized) else (None, 0)
        readable = photos.read_ahead(images, self._model.image_size, ahead, on_error)
        with self._bar(name, "image", total=total) as bar:
            while batch := list(islice(readable, self._batch_size)):
                sources, pixels = zip(*batch, strict=True)
                yield Batch(sources, torch.stack(pixels))
                bar.update(len(batch))

    def _blank(self, count: int, like: Encoded) -> Encoded:
        """Room for all the examples at once: joining their batches would take twice as much."""

        def blank(some: Tensor) -> Tensor:
            return some.new_empty(count, *some.shape[1:], device=self._model.device)

        model, shape = self._model, (count, *self._model.feature_shape)
        order = torch.channels_last if len(shape) == 4 else torch.contiguous_format
        features = torch.empty(shape, dtype=model.dtype, device=model.device, memory_format=order)
        tokens = None if like.tokens is None else blank(like.tokens)
        return Encoded(features, tokens, None if like.layouts is None else blank(like.layouts))

    @property
    def _batch_size(self) -> int:
        return CPU_BATCH if self._model.device.type == "cpu" else GPU_BATCH

    def _bar(
        self, name: str, unit: str, steps: Any = None, total: Any = None, **options: Any
    ) -> Any:
        return progress_bar(
            name, total, unit, iterable=steps, leave=False, disable=not self._progress, **options
        )


def trained_method(model: Model, ways: int) -> Method:
    """Training has set the scale of the logits, so calibration starts from a sharpness of 1."""
    most = max(MOST_CALIBRATED // ways, FEWEST_CALIBRATED)
    return Method(partial(trained_logits, model), sharpness=1.0, most_calibrated=most)


def trained_logits(model: Model, support: Tensor, labels: Tensor, ways: int) -> Logits:
    """The model's own logits, as a function of the queries' features."""

    @torch.no_grad()
    def logits(query: Tensor) -> Tensor:
        supports = support.to(query.dtype)  # they differ under autocast
        if query.is_cuda and isinstance(model, FewShotModel):
            parts = [
                model.compare(supports, labels, query[rows], ways)[:count]
                for rows, count in batches(len(query), GPU_BATCH, padded=True)
            ]
            return encoding.finite("logits", torch.cat(parts).cpu())
        return encoding.finite("logits", model.compare(supports, labels, query, ways).cpu())

    return logits


def _origin(entry: Entry, image: Tensor, label: Any, folder: Path | None) -> ExamplePhoto:
    pixels, name = as_bytes(image), relative_name(entry.path, label, folder)
    return ExamplePhoto(entry.path, name, entry.digest(pixels), thumbnail(pixels))


def _copy_rows(target: Encoded, start: int, source: Encoded) -> None:
    for whole, part in zip(target, source, strict=True):
        if whole is not None and part is not None:
            whole[start : start + len(part)] = part


def _some(items: Sequence[Any], most: int) -> Sequence[Any]:
    """At most so many, spread evenly."""
    return items[:: max(1, len(items) // most)][:most]
