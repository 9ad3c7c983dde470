"""Reading photos ahead of the model, and numbering their labels."""

import os
import random
from collections import deque
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping, Sequence, Sized
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeVar

import torch
from torch import Tensor

from toan.data import (
    Catalog,
    DatasetImages,
    InMemory,
    Item,
    Photo,
    Source,
    Sources,
    as_float,
    canonical,
    each_image,
    is_dataset,
    plain_label,
    read_image,
)
from toan.data.folders import OnError
from toan.data.images import Pixels, checked_tensor
from toan.errors import InputError

Labelled = Sources | Mapping[Any, Sources]
Readable = TypeVar("Readable", bound=Source | Photo | InMemory | Item)

MOST_DECODERS = 4  # threads. Each may hold a whole photo of up to 250 megapixels


def listed(images: Sources, on_error: OnError = None) -> Iterable[Source]:
    """As `each_image`, but with a length, unless `images` has none: a generator is left lazy."""
    if is_dataset(images):
        return DatasetImages(images)
    each = each_image(images, on_error)
    return list(each) if isinstance(images, Sized | os.PathLike) else each


def read(image: Source | Photo | InMemory | Item, size: int) -> Tensor:
    """Floats [3, size, size] in [0, 1], on the CPU."""
    if isinstance(image, Photo):
        return as_float(image.read(size))
    if isinstance(image, InMemory | Item):
        source = image.source()
        try:
            return read(source, size)
        except InputError as error:
            raise InputError(f"{image}: {error}") from error
    if isinstance(image, Tensor) and image.is_floating_point() and image.shape == (3, size, size):
        return checked_tensor(image)  # not rounded to 8 bits
    return as_float(read_image(image, size))


def read_ahead(
    images: Iterable[Readable], size: int, ahead: int, on_error: OnError = None
) -> Iterator[tuple[Readable, Tensor]]:
    """Each image with its pixels, in order, while threads decode the next `ahead` files.

    With `on_error`, an unreadable image is reported to it and left out.
    """
    pool = ThreadPoolExecutor(min(torch.get_num_threads(), MOST_DECODERS))
    waiting: deque[tuple[Readable, Future[Pixels | Tensor]]] = deque()

    def start(image: Readable) -> Future[Pixels | Tensor]:
        # The threads run no PyTorch, which would start a pool of its own in each of them.
        if isinstance(image, Path):
            return pool.submit(read_image, image, size)
        if isinstance(image, Photo):
            return pool.submit(image.read, size)
        # An image in memory is read at once, because its owner may reuse or close it.
        done: Future[Pixels | Tensor] = Future()
        try:
            done.set_result(read(image, size))
        except InputError as error:
            done.set_exception(error)
        return done

    def finish(leave: int) -> Iterator[tuple[Readable, Tensor]]:
        while len(waiting) > leave:
            image, future = waiting.popleft()
            try:
                pixels = future.result()
            except InputError as error:
                if on_error is None:
                    raise
                on_error(error)
            else:
                yield image, pixels if isinstance(pixels, Tensor) else as_float(pixels)

    try:
        for image in images:
            waiting.append((image, start(image)))
            yield from finish(leave=ahead)
        yield from finish(leave=0)
    finally:
        pool.shutdown(wait=False, cancel_futures=True)


def numbered(name: str, labels: Iterable[Any]) -> tuple[list[int], list[Any]]:
    """Each label's number, and the labels in order of first appearance."""
    number_of: dict[Hashable, int] = {}
    numbers: list[int] = []
    classes: list[Any] = []
    for index, label in enumerate(map(plain_label, labels)):
        if label != label:  # NaN
            raise InputError(f"label {index} of {name} is {label}, which names no class")
        number = number_of.setdefault(label_key(label), len(classes))
        if number == len(classes):
            classes.append(label)
        numbers.append(number)
    return numbers, classes


def label_key(label: Any) -> Hashable:
    """Labels with equal keys are one class. Unlike a label, a key can always be hashed."""
    label = plain_label(label)
    if isinstance(label, str):
        return canonical(label)
    if isinstance(label, tuple):
        return tuple(map(label_key, label))
    if isinstance(label, list):
        return list, *map(label_key, label)
    if isinstance(label, dict):
        return dict, frozenset((key, label_key(value)) for key, value in label.items())
    return label if isinstance(label, Hashable) else _Unhashable(label)


def class_named(classes: Sequence[Any]) -> Callable[[Any], Any]:
    """A function from a name to its class, or to the name itself if there is none.

    A class from Python may be a number, which a folder's name or a command gives as text.
    """
    by_text = {label_key(str(label)): label for label in classes}
    by_name = by_text | {label_key(label): label for label in classes}
    return lambda name: by_name.get(label_key(name), name)


@dataclass(frozen=True)
class _Unhashable:
    """All of these have one hash, so a dict tells them apart by equality."""

    label: Any

    def __hash__(self) -> int:
        return 0


def draw_episode(
    catalog: Catalog, classes: Sequence[str], ways: int, shots: int, queries: int, seed: int
) -> tuple[dict[str, list[Path]], dict[str, list[Path]]]:
    """The support and query files of one episode, by class. A small class gives fewer queries."""
    large = [name for name in classes if len(catalog.files[name]) > shots]
    if len(large) < ways:
        raise InputError(
            f"{ways} ways need {ways} classes of more than {shots} images, but {len(large)} of "
            f"these {len(classes)} in {catalog.root} have as many; use fewer ways or shots"
        )
    rng = random.Random(seed)
    support, query = {}, {}
    for name in sorted(rng.sample(large, ways)):
        files = [photo.path for photo in catalog.files[name]]
        rng.shuffle(files)
        support[name], query[name] = files[:shots], files[shots : shots + queries]
    return support, query
