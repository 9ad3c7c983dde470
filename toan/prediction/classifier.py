"""A model and an encoded support set, to be queried many times."""

from __future__ import annotations

import os
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from toan.data import LabelledImage, Sources, labelled_images
from toan.data.folders import OnError
from toan.errors import InputError
from toan.files import user_path
from toan.models import FewShotModel, module_of
from toan.prediction import encoding, loading, photos, stored
from toan.prediction.check import Check, check_examples
from toan.prediction.encoded import Encoded
from toan.prediction.examples import Examples
from toan.prediction.loading import ModelSource
from toan.prediction.photos import Labelled
from toan.prediction.reader import Reader
from toan.prediction.scorer import Method, Scorer
from toan.prediction.trained import trained_method
from toan.runs import record
from toan.runtime.packing import packed_state
from toan_kernels.backends import Backend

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
        self._model: FewShotModel = loading.skipping_nothing(opened).to(device)
        self._pretrained = loading.is_pretrained(model)
        self._backend = backend
        self._file: Path | None = None  # that it was loaded from
        self._saved_spread: float | None = None  # from that file
        half = half and self._pretrained and self._half_is_harmless(images)
        self._reader = Reader(self._model, half, progress)
        examples = self._reader.examples(images, support, tokens=self._pretrained)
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
        added = self._reader.examples(images, support, self._has_tokens)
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
            weights=None if self._pretrained else packed_state(module_of(model)),
            record=record.take(model, features=True, elsewhere=self._pretrained),
            examples=self._examples,
            half=self._reader.half,
            spread=self._scorer.spread,
        )
        stored.write(user_path(path), content, thumbnails)

    @classmethod
    def load(
        cls,
        path: str | os.PathLike[str],
        *,
        model: loading.OwnModel = None,
        device: Device = None,
        half: bool = True,
        backend: Backend = "auto",
        progress: bool = False,
    ) -> Classifier:
        """Open what `save` wrote. For a model with your own code, pass its class or one like it."""
        self, file = cls.__new__(cls), user_path(path)
        content = stored.read(file)
        self._model = loading.stored_model(content, file, model, backend).to(device)
        self._pretrained = content.weights is None
        self._backend, self._file, self._saved_spread = backend, file.absolute(), content.spread
        self._reader = Reader(self._model, half and content.half, progress)
        self._use(self._reader.placed(content.examples))
        return self

    def _use(self, examples: Examples) -> None:
        ways = len(examples.classes)
        self._scorer = Scorer(
            Method() if self._pretrained else trained_method(self._model, ways),
            examples.encoded,
            examples.labels,
            batch=self._reader.batch_size,
            backend=self._backend,
            progress=lambda folds, name: self._reader.bar(name, "part", iterable=folds, delay=1),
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
        return encoding.spread(self._model, pixels, self._reader.half) if pixels else None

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

    def _encode_queries(
        self, images: Iterable[Any], on_error: OnError = None
    ) -> Iterator[tuple[tuple[Any, ...], Encoded]]:
        """Batches of these single images, each batch with its encoding."""
        for sources, pixels in self._reader.batches(images, "queries", on_error):
            self._settle()  # a stream may outlive a change of the examples
            yield sources, self._reader.encode(pixels, self._has_tokens)

    @property
    def _has_tokens(self) -> bool:
        return self._examples.encoded.tokens is not None


def _some(items: Sequence[Any], most: int) -> Sequence[Any]:
    """At most so many, spread evenly."""
    return items[:: max(1, len(items) // most)][:most]
