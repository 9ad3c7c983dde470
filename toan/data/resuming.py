"""Whether a run that is resumed has the images that it began with."""

import os
import unicodedata
import warnings
from collections.abc import Collection, Iterator
from dataclasses import replace
from pathlib import Path

from PIL import Image

from toan.data.catalog import Catalog
from toan.data.colour import transform_to_srgb
from toan.data.depth import is_deep_grey
from toan.data.entries import Entry, Item
from toan.data.folders import BINS
from toan.data.formats import RAW_SUFFIXES, open_image
from toan.data.image_set import ImageSet
from toan.data.images import READER
from toan.errors import InputError

# Before reader 3, the thumbnail in such a file was taken for the photo.
ONCE_READ_AS_TIFF = RAW_SUFFIXES - {".arw", ".cr2", ".dng", ".nef", ".pef"}


def check_same_images(
    catalog: Catalog, images: ImageSet, fingerprint: str | None, reader: int
) -> None:
    """Raise unless `images` have the run's `fingerprint`, which it took with that `reader`.

    An earlier reader's fingerprint can't match if these files are now read differently. The run
    then goes on with the pixels as they are read now, and a warning says why.
    """
    if images.fingerprint == fingerprint:
        return
    is_earlier = fingerprint and reader != READER
    reason = next(_changes(catalog, images, reader), None) if is_earlier else None
    if reason is None:
        raise InputError(
            f"can't resume: the images of these classes in {catalog.root} "
            "are not the ones that the run began with"
        )
    warnings.warn(
        f"the run began with an earlier release, which read the images of {catalog.root} "
        f"differently: {reason}. It goes on with the images as they are read now",
        stacklevel=2,
    )


def as_first_named(catalog: Catalog, classes: Collection[str], reader: int) -> Catalog:
    """The catalog under the names that a run recorded for its `classes`.

    Reader 1 left classes numbered where their names lay in `class_to_idx`, or behind a
    ConcatDataset. Without this, such a run's own data would pass for another data set.
    """
    is_numbered_run = reader == 1 and all(name.isdecimal() for name in classes)
    if not is_numbered_run or catalog.is_folder or len(catalog.ids) < len(catalog.classes):
        return catalog
    files = {number: catalog.files[name] for number, name in catalog.ids.items()}
    return replace(catalog, files=files, ids={}, numbered=True)


def _changes(catalog: Catalog, images: ImageSet, reader: int) -> Iterator[str]:
    """The reasons for which that earlier reader would have given other pixels."""
    has_copies = len(images.entries) < sum(len(catalog.files[name]) for name in images.classes)
    if reader == 1 and has_copies:
        yield "copies of an image now count once"
    if reader == 1 and images.random:
        yield "a Dataset's random transforms are now seeded"
    if any(isinstance(e, Item) and e.random and not e.content for e in images.entries):
        yield "images are no longer taken for copies where a random transform makes them alike"
    for name in images.classes if catalog.is_folder else ():
        for folder, folders, files in os.walk(catalog.root / name):
            for path in (Path(folder, child) for child in folders + files):
                if kind := _changed_path(path, reader):
                    yield f"{path} {kind}"
    for entry in images.entries:
        if kind := _changed_kind(entry, reader):
            yield f"{entry} {kind}"


def _changed_path(path: Path, reader: int) -> str | None:
    if path.suffix.lower() in ONCE_READ_AS_TIFF:
        return "is a camera raw file, and is now left out"
    if reader > 1:
        return None
    if path.is_symlink() and path.is_dir():
        return "is a linked folder"
    if path.name.lower() in BINS:
        return "is now left out"
    if not unicodedata.is_normalized("NFC", path.name):
        return "is now sorted by its composed accents"
    return None


def _changed_kind(entry: Entry, reader: int) -> str | None:
    source = entry.source()
    if isinstance(source, Path):
        with open_image(source) as image:
            return _changed_image(image, reader)
    return _changed_image(source, reader) if isinstance(source, Image.Image) else None


def _changed_image(image: Image.Image, reader: int) -> str | None:
    if reader > 1:
        return "is deep grey" if is_deep_grey(image) else None
    if transform_to_srgb(image):
        return "has a colour profile"
    return "is a TIFF, or deep grey" if image.format == "TIFF" or is_deep_grey(image) else None
