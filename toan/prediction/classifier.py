"""A model and an encoded support set, to be queried many times."""

from __future__ import annotations

import os
import warnings
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from toan.data import LabelledImage, Sources, labelled_images
from toan.data.folders import OnError
from toan.errors import InputError
from toan.files import user_path
from toan.models import FewShotModel, module_of
from toan.prediction import encoding, held_out, loading, photos, stored
from toan.prediction.check import Check, check_examples, check_photos
from toan.prediction.confidence import Confidence
from toan.prediction.encoded import Encoded
from toan.prediction.examples import ExamplePhoto, Examples
from toan.prediction.held_out import Calibration
from toan.prediction.loading import ModelSource
from toan.prediction.photos import Labelled
from toan.prediction.reader import Reader
from toan.prediction.scorer import FEWEST_TESTS, Method, Scorer
from toan.prediction.trained import trained_method
from toan.runs import record
from toan.runtime.packing import packed_state
from toan_kernels.backends import Backend

TOO_FEW_EXAMPLES = (
    "too few examples can be left out to tell how often the labels are right: give a second "
    "photo, not a near copy, to four of the classes, or to half if they are fewer than eight; or "
    "calibrate on labelled photos"
)
ONE_CLASS = (
    "there is only one class, which every photo gets whatever it shows: give two classes or more, "
    "such as a class of other things"
)

Device = torch.device | str | None


@dataclass(frozen=True)
class Prediction:
    """A query's best class. `top` holds the best (label, score) pairs, this one first.

    The probabilities are None with one class, and where the examples are too few to tell how
    often labels are right.
    """

    path: Path | None  # None for an image that was given in memory
    label: Any  # None if `unknown` was asked for and the image resembles no class
    score: float
    top: tuple[tuple[Any, float], ...]
    probability: float | None = None  # that the best class is the right one
    probabilities: tuple[float | None, ...] = ()  # the same for each of `top`
    known: float | None = None  # the probability of being of any class


class Classifier:
    """Labels images from a few examples of each class.

    An image is a path, a PIL image, or a tensor or array of uint8 or of floats in [0, 1]. Where
    several are expected, a folder, a batch, a Dataset or one image will do too. The answers don't
    depend on the order in which the examples came.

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
        self._saved_photos: frozenset[ExamplePhoto] = frozenset()  # for which that spread stands
        self._files_with_thumbnails: set[Path] = set()  # that it was loaded from or saved to
        self._calibration: Calibration | None = None
        half = half and self._pretrained and self._half_is_harmless(images)
        self._reader = Reader(self._model, half, progress)
        examples = self._reader.examples(images, support, tokens=self._pretrained)
        self._use(examples.without_copies([entry for entry, _ in images]).in_fixed_order())

    @property
    def has_probabilities(self) -> bool:
        """False with one class, or with too few examples to tell how often labels are right."""
        self._settle()
        return self._calibration is not None or self._scorer.has_probabilities

    def predict(self, images: Sources, top: int = 1, *, unknown: bool = False) -> list[Prediction]:
        """Each image's `top` best classes.

        With `unknown`, an image may be of none of the classes. The probabilities allow for that,
        and where it is likelier than the best class the label is None. After `calibrate`, it must
        be so much likelier that only about one in twenty of such photos loses its label.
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

    def add(
        self, support: Labelled, labels: Iterable[Any] | None = None, *, relabel: bool = False
    ) -> None:
        """More examples, of new classes or present ones. Only they are encoded.

        A photo that is an example under another label is left out of both classes, or with
        `relabel`, moves to the new one.
        """
        images = labelled_images(support, labels, "the added set")
        added = self._reader.examples(images, support, tokens=self._pretrained)
        if added.encoded.tokens is not None and not self._has_tokens:
            warnings.warn(
                f"{self._file} was saved by an earlier release without its examples' tokens, so "
                "small details can't vote, and classes that look alike may get far fewer right. "
                "Build the classifier again from all of its photos",
                stacklevel=2,
            )
        names: list[object] = [entry for entry, _ in images]
        if present := self._examples.giving_way_to(added) if relabel else self._examples:
            names[:0] = [photo.path or "an earlier example" for photo in present.photos]
            added = present.joined(added)
        self._use(added.without_copies(names).in_fixed_order())

    def remove(self, *labels: Any) -> None:
        """Forget these classes."""
        self._use(self._examples.without_classes(labels))

    def check(self, labelled: Labelled | None = None, labels: Iterable[Any] | None = None) -> Check:
        """How many labelled photos get their own label. They take the forms of a support set.

        Without them, each example is left out in turn, which can't show how new photos will do.
        """
        self._require_two_classes("can't check the labels")
        self._settle()
        if labelled is None:
            return check_examples(self._examples, self._scorer)
        labelled_photos = self._held_out(labelled, labels, tokens=self._scorer.votes is not None)
        return check_photos(labelled_photos, self._examples, self._scorer)

    def calibrate(self, labelled: Labelled, labels: Iterable[Any] | None = None) -> None:
        """Fit `probability` and `known` to labelled photos like those that will be asked about.

        No best class changes. The photos' features are kept and saved, so the fit follows later
        changes of the examples. Another call replaces them.
        """
        self._require_two_classes("can't calibrate")
        labelled_photos = self._held_out(labelled, labels, tokens=self._has_tokens)
        if (count := len(labelled_photos.photos)) < FEWEST_TESTS:
            raise InputError(
                f"calibrating needs at least {FEWEST_TESTS} labelled photos that are no examples, "
                f"got {count}; five of each class do well"
            )
        if near_copies := held_out.count_near_copies(labelled_photos, self._examples):
            warnings.warn(
                f"{near_copies} of the {count} labelled photos are near copies of an example, so "
                "the probabilities may be too high for photos that aren't",
                stacklevel=2,
            )
        self._calibration = Calibration(labelled_photos)

    def save(self, path: str | os.PathLike[str], *, thumbnails: bool | None = None) -> None:
        """Write one file, from which `load` makes this classifier without its images or run.

        It holds the photos' features, from which blurry pictures of them can be made, and the
        examples' names from the class's folder down. `thumbnails` adds small JPEGs. By default a
        new file gets none, and this classifier's own file keeps those that it has.
        """
        model, file = self._model, user_path(path)
        if thumbnails is None:
            thumbnails = file.resolve() in self._files_with_thumbnails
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
            calibration=self._fitted_calibration(),
        )
        stored.write(file, content, thumbnails)
        if thumbnails:
            self._files_with_thumbnails.add(file.resolve())
        else:
            self._files_with_thumbnails.discard(file.resolve())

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
        self._saved_photos, self._calibration = frozenset(content.examples.photos), None
        has_thumbnails = any(photo.thumbnail for photo in content.examples.photos)
        self._files_with_thumbnails = {file.resolve()} if has_thumbnails else set()
        self._use(self._reader.placed(content.examples))
        if content.calibration is not None:
            labelled, confidence = content.calibration
            self._calibration = Calibration(self._reader.placed(labelled), confidence)
        return self

    def _use(self, examples: Examples) -> None:
        self._calibration = held_out.after_a_change(self._calibration, examples)
        ways, count = len(examples.classes), len(examples.labels)
        self._scorer = Scorer(
            Method() if self._pretrained else trained_method(self._model, ways, count),
            examples.encoded,
            examples.labels,
            order=examples.by_label(),
            batch=self._reader.batch_size,
            backend=self._backend,
            progress=lambda folds, name: self._reader.bar(name, "part", iterable=folds, delay=1),
        )
        self._examples, self.classes, self._is_settled = examples, examples.classes, False

    def _settle(self) -> None:
        """Measure the spread, if the examples are too few to do without it.

        This waits for the first answer or save, so that the examples may arrive in parts.
        """
        if self._is_settled:
            return
        is_default = self._pretrained and loading.is_default(self._model)
        if is_default and not self._scorer.has_enough_tests:
            self._scorer.spread = self._spread()
        self._is_settled = True

    def _spread(self) -> float | None:
        """The mean over all examples. A file's examples have no pixels, but the file has theirs."""
        ordered = [self._examples.photos[row] for row in self._examples.by_label().tolist()]
        if self._saved_spread is None:
            return self._measure_spread(ordered)
        new = [photo for photo in ordered if photo not in self._saved_photos]
        measured = self._measure_spread(new) or self._saved_spread
        return self._saved_spread + (measured - self._saved_spread) * len(new) / len(ordered)

    def _held_out(self, labelled: Labelled, labels: Iterable[Any] | None, tokens: bool) -> Examples:
        listed = labelled_images(labelled, labels, "the labelled set")
        images = held_out.under_known_labels(listed, self.classes)
        encoded = self._reader.examples(images, labelled, tokens, bar="labelled")
        distinct = encoded.without_copies([entry for entry, _ in images])
        return held_out.without_examples(distinct, self._examples)

    def _fitted_calibration(self) -> Calibration | None:
        if self._calibration is not None and self._calibration.confidence is None:
            labelled = self._calibration.photos
            confidence = self._scorer.confidence_from(labelled.encoded, labelled.labels)
            self._calibration = Calibration(labelled, confidence)
        return self._calibration

    def _confidence(self) -> Confidence | None:
        calibration = self._fitted_calibration()
        return self._scorer.confidence if calibration is None else calibration.confidence

    def _half_is_harmless(self, images: Sequence[LabelledImage]) -> bool:
        sample = _some(images, encoding.TRIED_IN_HALF)
        pixels = [photos.read(entry, self._model.image_size) for entry, _ in sample]
        return encoding.half_is_harmless(self._model, torch.stack(pixels))

    def _measure_spread(self, examples: Sequence[ExamplePhoto]) -> float | None:
        sample = _some(examples, encoding.ALTERED_COPIES)
        found = (photo.pixels(self._model.image_size) for photo in sample)
        pixels = [image for image in found if image is not None]
        return encoding.spread(self._model, pixels, self._reader.half) if pixels else None

    def _require_two_classes(self, refusal: str) -> None:
        if len(self.classes) < 2:
            raise InputError(f"{refusal}: {ONE_CLASS}")

    def _check_request(self, top: int, unknown: bool) -> None:
        if top < 1:
            raise InputError(f"top must be at least 1, got {top}")
        if unknown:
            self._require_two_classes("can't tell what is unknown")
        if unknown and None in self.classes:
            raise InputError("with unknown the label None means no class, so rename the class None")
        if unknown and not self.has_probabilities:
            raise InputError(f"unknown needs probabilities, and {TOO_FEW_EXAMPLES}")

    def _answer(
        self, sources: Sequence[object], encoded: Encoded, top: int, unknown: bool
    ) -> Iterator[Prediction]:
        scored, confidence = self._scorer(encoded), self._confidence()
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
                known = chances.known[p].item()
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
            yield sources, self._reader.encode(pixels, tokens=self._scorer.votes is not None)

    @property
    def _has_tokens(self) -> bool:
        return self._examples.encoded.tokens is not None


def _some(items: Sequence[Any], most: int) -> Sequence[Any]:
    """At most so many, spread evenly."""
    return items[:: max(1, len(items) // most)][:most]
