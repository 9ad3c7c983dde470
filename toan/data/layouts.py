"""Recognises how a data set is laid out."""

import os
import warnings
from pathlib import Path, PureWindowsPath

from toan.data.catalog import Catalog
from toan.data.entries import Photo
from toan.data.folders import list_classes, list_images, visible
from toan.data.listings import PARTS, find_listing, part_folder, read_listing
from toan.data.names import ByName, canonical, compose_accents
from toan.data.official import official_layout
from toan.errors import InputError
from toan.files import user_path

# The folders that the archives and `download` make; their parent is accepted in their place.
TOP_FOLDERS = ("CUB_200_2011", "nabirds", "stanford_dogs")


def open_folder(root: Path, crop: bool = False, split: object = None) -> Catalog:
    """Recognise the layout under `root`. The arguments are those of `open_dataset`."""
    if not os.path.isdir(root):
        problem = "is a file" if os.path.exists(root) else "does not exist"
        raise InputError(f"the data set {root} {problem}; expected a folder of class folders")
    if reader := official_layout(root):
        return reader(root, crop)
    inner = [(root / top, found) for top in TOP_FOLDERS if (found := official_layout(root / top))]
    if len(inner) > 1:
        choices = " or ".join(str(top) for top, _ in inner)
        raise InputError(f"{root} holds several data sets; name one: {choices}")
    if inner:
        top, reader = inner[0]
        return reader(top, crop)
    refuse_crop(crop, str(root))
    return _part_folders(root) or _class_folders(root, split)


def refuse_crop(crop: bool, data: str) -> None:
    if crop:
        raise InputError(
            f"cannot crop: {data} has no bounding boxes; "
            "the official layouts of CUB, Stanford Dogs, Stanford Cars and NABirds do"
        )


def _catalog(root: Path, classes: ByName[Path], own_split: Path | None = None) -> Catalog:
    files = {name: tuple(map(Photo, paths)) for name, paths in classes.items()}
    return Catalog(root.resolve().name, root, files, own_split=own_split)


def _part_folders(root: Path) -> Catalog | None:
    """train/, val/ and test/ divide either the classes, or the images of each class."""
    folders = {part: folder for part in PARTS if (folder := part_folder(root, part))}
    has_unlabelled_test = "test" not in folders and os.path.isdir(root / "test")
    has_second_part = len(folders) > 1 or has_unlabelled_test
    if "train" not in folders or not has_second_part:
        return None
    if has_unlabelled_test:
        warnings.warn(f"left out {root / 'test'}: its images are in no class folders", stacklevel=3)
    parts = {part: list_classes(folder) for part, folder in folders.items()}
    classes = ByName(group for part in parts.values() for group in part.items())
    divides_classes = any(name not in parts["train"] for name in parts.get("test", ()))
    return _catalog(root, classes, root if divides_classes else None)


def _class_folders(root: Path, split: object) -> Catalog:
    classes = list_classes(root)
    with_images = [name for name, paths in classes.items() if paths]
    if with_images and [name.lower() for name in with_images] != ["images"]:
        return _catalog(root, ByName(classes.items()))

    # The images are in one folder, and split files beside it or elsewhere say what they are.
    images = root / with_images[0] if with_images else root
    own_split = root if find_listing(root, "train") else None
    if with_images and any(map(os.path.isdir, visible(images))):
        return _catalog(root, ByName(list_classes(images).items()), own_split)
    given = user_path(split) if isinstance(split, str | os.PathLike) else None
    for folder in (root, given):
        if folder and os.path.isdir(folder) and (labelled := _labelled_by_csv(images, folder)):
            return _catalog(root, labelled, folder)
    raise InputError(
        f"{root} has no class folders with images; expected {root / 'CLASS' / 'photo.jpg'}, or "
        "images/ with train.csv and test.csv (filename,label) beside it or in the --split folder"
    )


def _labelled_by_csv(images: Path, folder: Path) -> ByName[Path]:
    """Group the files of `images` as the CSV files of `folder` label them."""
    paths = {compose_accents(path.name): path for path in list_images(images)}
    labels: dict[str, str] = {}
    for part in PARTS:
        file = find_listing(folder, part)
        if file is None or file.suffix.lower() != ".csv":
            continue
        for label, image in read_listing(file):
            name = compose_accents(PureWindowsPath(image).name)
            if not name:
                raise InputError(f"{file} has a row of {label!r} with no filename")
            if labels.setdefault(name, canonical(label)) != canonical(label):
                raise InputError(f"{file} labels {name} {label!r}, but it is also {labels[name]!r}")
    # A missing file keeps its place, so that it is named if its class is used.
    return ByName((labels[name], [paths.get(name, images / name)]) for name in sorted(labels))
