"""The decoded images of some classes, each image once."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from itertools import islice

from toan.data.cache import decode
from toan.data.catalog import Catalog
from toan.data.copies import distinct, without_stored_copies
from toan.data.entries import Entry, Item
from toan.data.images import Pixels, centre, check_resize
from toan.data.names import name_some
from toan.errors import InputError

MARKS = 4  # images that stand for a class in `marks`
MARK_BYTES = 8


@dataclass(frozen=True, eq=False)
class ImageSet:
    """Decoded images: the `counts[0]` of `classes[0]`, then those of `classes[1]`, and so on."""

    images: Pixels = field(repr=False)  # [N, size, size, 3], read-only
    classes: tuple[str, ...]
    counts: tuple[int, ...]
    fingerprint: str  # of the classes and pixels: the same for a copy of the files elsewhere
    entries: tuple[Entry, ...] = field(default=(), repr=False)  # where each image came from
    digests: tuple[bytes, ...] = field(default=(), repr=False)
    read_size: int = 0  # the side at which the images were read, before any centre crop

    @property
    def random(self) -> bool:
        """Whether a Dataset draws the pixels at random. `images` then holds one fixed draw."""
        return any(isinstance(entry, Item) and entry.random for entry in self.entries)

    def centre(self, size: int) -> ImageSet:
        """A view of each image's central `size` x `size` pixels."""
        check_resize(size, self.images.shape[1])
        return replace(self, images=centre(self.images, size))

    def redraw(self, row: int, seed: int) -> Pixels:
        """An image with its Dataset's random transform drawn from `seed`."""
        entry = self.entries[row]
        if not (isinstance(entry, Item) and entry.random):
            return self.images[row]
        return centre(entry.read(self.read_size, seed), self.images.shape[1])

    def marks(self) -> dict[str, list[str]]:
        """A few short digests of each class, by which `recognise` finds it under any name.

        They are the class's smallest, so they stay much the same as images come and go.
        """
        return {name: sorted(marks)[:MARKS] for name, marks in self._marks_of_every_image()}

    def recognise(self, marks: Mapping[str, Sequence[str]]) -> dict[str, str]:
        """Map each class that holds an image of another set's `marks` to its name in that set."""
        owners = {mark: name for name, some in marks.items() for mark in some}
        return {
            name: owners[mark]
            for name, own in self._marks_of_every_image()
            for mark in own
            if mark in owners
        }

    def _marks_of_every_image(self) -> Iterator[tuple[str, list[str]]]:
        digests = iter(self.digests)
        for name, count in zip(self.classes, self.counts, strict=True):
            yield name, [digest[:MARK_BYTES].hex() for digest in islice(digests, count)]


def load_images(
    catalog: Catalog, classes: Sequence[str], size: int, *, resize: int | None = None
) -> ImageSet:
    """Return the distinct images of `classes`, in that order, decoding them unless they are cached.

    With `resize`, they are read at that side, and the central `size` pixels are kept.
    """
    if unknown := [name for name in classes if name not in catalog.files]:
        raise InputError(f"{catalog.root} does not have the classes {name_some(unknown)}")
    read_size = size if resize is None else resize
    check_resize(size, read_size)

    images = without_stored_copies(catalog, classes)
    decoded = decode(catalog, classes, images, read_size)
    entries, labels = [image.image for image in images], [image.label for image in images]
    # Only the pixels show a copy that has another format, or other tags.
    kept = distinct(labels, decoded.digests, entries, catalog.root)
    counts = Counter(labels[i] for i in kept)
    return ImageSet(
        centre(decoded.pixels, size),
        tuple(classes),
        tuple(counts[name] for name in classes),
        decoded.fingerprint,
        tuple(entries[i] for i in kept),
        tuple(decoded.digests[i] for i in kept),
        read_size,
    )
