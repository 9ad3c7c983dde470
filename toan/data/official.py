"""The official layouts of CUB, NABirds, Stanford Dogs and Stanford Cars."""

import os
import warnings
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any
from xml.etree import ElementTree

import numpy as np

from toan.data.catalog import Catalog
from toan.data.entries import Photo
from toan.data.folders import list_classes
from toan.data.images import Box
from toan.errors import InputError

CARS_TEST_LABELS = "cars_test_annos_withlabels.mat"
DEVKITS = ("devkit", "car_devkit/devkit", "car_devkit")  # the last two are Kaggle's


def official_layout(root: Path) -> Callable[[Path, bool], Catalog] | None:
    """The reader of the data set in `root`, if it is one of the four."""
    if os.path.isfile(root / "image_class_labels.txt"):
        return _birds
    if any(root.glob("Images/n[0-9]*-*")):
        return _dogs
    if os.path.isdir(root / "car_ims"):
        return _cars_in_one_folder
    # Kaggle's copies have a cars_annos.mat too, for a car_ims/ that they lack.
    if os.path.isdir(root / "cars_train"):
        return _cars_with_devkit
    return _cars_in_one_folder if os.path.isfile(root / "cars_annos.mat") else None


def _birds(root: Path, crop: bool) -> Catalog:
    """CUB-200-2011 and NABirds, which share their text files' format."""
    names = _table(root / "classes.txt")
    paths = _table(root / "images.txt")
    labels = _table(root / "image_class_labels.txt")
    boxes: dict[str, Box] = {}
    if crop:
        with _reading(root / "bounding_boxes.txt") as file:
            table = _table(file)
            for key in paths:
                x, y, width, height = map(float, table[key].split())
                boxes[key] = (x, y, x + width, y + height)
    images = root / "images"
    with _reading(root / "image_class_labels.txt"):
        photos = [(labels[key], Photo(images / paths[key], boxes.get(key))) for key in paths]
    # CUB numbers its images; NABirds gives them UUIDs.
    name = "cub" if all(map(str.isdigit, paths)) else "nabirds"
    with _reading(root / "classes.txt"):
        return _by_class_id(name, root, crop, names, photos)


def _dogs(root: Path, crop: bool) -> Catalog:
    def photo(breed: str, path: Path) -> Photo:
        if not crop:
            return Photo(path)
        with _reading(root / "Annotation" / breed / path.stem) as file:
            # A photo of several dogs has a box for each: the first is taken.
            box = ElementTree.parse(file).findall("object/bndbox")[0]
            x1, y1, x2, y2 = (int(box.findtext(k, "")) for k in ("xmin", "ymin", "xmax", "ymax"))
        return Photo(path, (x1, y1, x2 + 1, y2 + 1))

    files = {
        breed: tuple(photo(breed, path) for path in paths)
        for breed, paths in list_classes(root / "Images").items()
    }
    return Catalog("dogs", root, files, crop)


def _cars_in_one_folder(root: Path, crop: bool) -> Catalog:
    with _reading(root / "cars_annos.mat") as file:
        mat = _load_mat(file)
        photos = [_car(row, root / row["relative_im_path"], crop) for row in mat["annotations"]]
        return _by_class_id("cars", root, crop, _car_names(mat), photos)


def _cars_with_devkit(root: Path, crop: bool) -> Catalog:
    devkit = next((root / name for name in DEVKITS if (root / name).is_dir()), None)
    if devkit is None:
        raise InputError(
            f"{root} has no labels for cars_train: add devkit/, with cars_meta.mat and "
            "cars_train_annos.mat (cars_annos.mat labels only the copy in car_ims/)"
        )
    annotations = {root / "cars_train": devkit / "cars_train_annos.mat"}
    if (root / "cars_test").is_dir():
        places = [folder / CARS_TEST_LABELS for folder in (root, devkit, root / "cars_test")]
        if labels := next(filter(Path.is_file, places), None):
            annotations[root / "cars_test"] = labels
        else:
            warnings.warn(
                f"left out {root / 'cars_test'}, half of the images: the devkit has no labels for "
                f"it. To use it, put {CARS_TEST_LABELS} in {root}",
                stacklevel=3,
            )
    photos = []
    for folder, file in annotations.items():
        if (folder / folder.name).is_dir():  # Kaggle unpacks each archive into a folder of its name
            folder /= folder.name
        with _reading(file):
            rows = _load_mat(file)["annotations"]
            photos += [_car(row, folder / row["fname"], crop) for row in rows]
    with _reading(devkit / "cars_meta.mat") as file:
        return _by_class_id("cars", root, crop, _car_names(_load_mat(file)), photos)


def _car(row: Mapping[str, Any], path: Path, crop: bool) -> tuple[str, Photo]:
    x1, y1, x2, y2 = (int(row[f"bbox_{corner}"]) for corner in ("x1", "y1", "x2", "y2"))
    box = (x1 - 1, y1 - 1, x2, y2)  # MATLAB counts from 1 and includes the last pixel
    return str(int(row["class"])), Photo(path, box if crop else None)


def _car_names(mat: Mapping[str, Any]) -> dict[str, str]:
    return {str(number): name.strip() for number, name in enumerate(mat["class_names"], start=1)}


def _by_class_id(
    name: str, root: Path, crop: bool, names: Mapping[str, str], photos: Iterable[tuple[str, Photo]]
) -> Catalog:
    """Group (class id, photo) pairs. NABirds also names orders and families, which have none."""
    groups: dict[str, list[Photo]] = {}
    for class_id, photo in photos:
        groups.setdefault(names[class_id], []).append(photo)
    files = {
        label: tuple(sorted(groups[label], key=lambda photo: photo.path.parts))
        for label in sorted(groups)
    }
    return Catalog(name, root, files, crop, {i: n for i, n in names.items() if n in files})


def _table(file: Path) -> dict[str, str]:
    """Read lines of `id value`; the value may hold spaces."""
    with _reading(file):
        lines = file.read_text(encoding="utf-8-sig").splitlines()
        return dict(line.strip().split(maxsplit=1) for line in lines if line.strip())


def _load_mat(file: Path) -> dict[str, Any]:
    try:
        from scipy.io import loadmat
    except ImportError as error:
        raise InputError(f"reading {file} needs SciPy: pip install scipy ({error})") from error

    with file.open("rb") as stream:
        variables = loadmat(stream, squeeze_me=True)
    return {name: np.ravel(value) for name, value in variables.items()}


@contextmanager
def _reading(file: Path) -> Iterator[Path]:
    """Blame `file` for whatever goes wrong while it is parsed."""
    try:
        yield file
    except InputError:
        raise
    except KeyError as error:
        raise InputError(f"{file} has no entry {error}; expected the official file") from error
    except Exception as error:
        reason = getattr(error, "strerror", None) or f"it is not in the official format ({error})"
        raise InputError(f"cannot read {file}: {reason}") from error
