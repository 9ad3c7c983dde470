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
from toan.data.entries import Entry
from toan.data.folders import BINS
from toan.data.image_set import ImageSet
from toan.data.images import READER, open_image
from toan.errors import InputError


def check_same_images(
    catalog: Catalog, images: ImageSet, fingerprint: str | None, reader: int
) -> None:
    """Raise unless `images` have the run's `fingerprint`, which it took with that `reader`.

    An earlier reader's fingerprint can't match if these files are now read differently. The run
    then goes on with the pixels as they are read now, and a warning says why.
    """
    if images.fingerprint == fingerprint:
        return
    reason = next(_changes(catalog, images), None) if fingerprint and reader != READER else None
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


def _changes(catalog: Catalog, images: ImageSet) -> Iterator[str]:
    """The reasons for which reader 1 would have given other pixels."""
    if len(images.entries) < sum(len(catalog.files[name]) for name in images.classes):
        yield "copies of an image now count once"
    if images.random:
        yield "a Dataset's random transforms are now seeded"
    for name in images.classes if catalog.is_folder else ():
        for folder, folders, files in os.walk(catalog.root / name):
            for path in (Path(folder, child) for child in folders + files):
                if path.is_symlink() and path.is_dir():
                    yield f"{path} is a linked folder"
                elif path.name.lower() in BINS:
                    yield f"{path} is now left out"
                elif not unicodedata.is_normalized("NFC", path.name):
                    yield f"{path} is now sorted by its composed accents"
    for entry in images.entries:
        if kind := _changed_kind(entry):
            yield f"{entry} {kind}"


def _changed_kind(entry: Entry) -> str | None:
    source = entry.source()
    if isinstance(source, Path):
        with open_image(source) as image:
            return _changed_image(image)
    return _changed_image(source) if isinstance(source, Image.Image) else None


def _changed_image(image: Image.Image) -> str | None:
    if transform_to_srgb(image):
        return "has a colour profile"
    if image.format == "TIFF" or image.mode.startswith(("I", "F")):
        return "is a TIFF, or deep grey"
    return None
