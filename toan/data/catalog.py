"""Which file shows which class, for class folders and the four data sets' official layouts."""

import os
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple
from xml.etree import ElementTree

import numpy as np

from toan.data.images import Box, list_classes, visible
from toan.errors import InputError

# The folders that the archives and `download` make; their parent is accepted in their place.
TOP_FOLDERS = ("CUB_200_2011", "nabirds", "stanford_dogs")
CARS_TEST_LABELS = "cars_test_annos_withlabels.mat"


class Photo(NamedTuple):
    path: Path
    box: Box | None = None


@dataclass(frozen=True)
class Catalog:
    """A data set's files by class, both sorted by name. Nothing is decoded yet."""

    name: str  # "cub", "dogs", "cars" or "nabirds"; for class folders, the folder's name
    root: Path
    files: Mapping[str, tuple[Photo, ...]] = field(repr=False)
    cropped: bool = False
    # Official class id -> class name, since published split files use either.
    ids: Mapping[str, str] = field(default_factory=dict, repr=False)

    @property
    def classes(self) -> tuple[str, ...]:
        return tuple(self.files)


def open_dataset(path: str | os.PathLike[str], crop: bool = False) -> Catalog:
    """Recognise the layout under `path`. With `crop`, photos are cut to their bounding boxes."""
    root = Path(path).expanduser()
    if not root.is_dir():
        problem = "is a file" if root.exists() else "does not exist"
        raise InputError(f"the data set {root} {problem}; expected a folder of class folders")
    if reader := _official_layout(root):
        return reader(root, crop)
    inner = [(root / top, found) for top in TOP_FOLDERS if (found := _official_layout(root / top))]
    if len(inner) > 1:
        choices = " or ".join(str(top) for top, _ in inner)
        raise InputError(f"{root} holds several data sets; name one: {choices}")
    top, reader = inner[0] if inner else (root, _class_folders)
    return reader(top, crop)


def _official_layout(root: Path) -> Callable[[Path, bool], Catalog] | None:
    if (root / "image_class_labels.txt").is_file():
        return _birds
    if any(root.glob("Images/n[0-9]*-*")):
        return _dogs
    if (root / "cars_annos.mat").is_file() or (root / "car_ims").is_dir():
        return _cars_in_one_folder
    if (root / "cars_train").is_dir():
        return _cars_with_devkit
    return None


def _class_folders(root: Path, crop: bool) -> Catalog:
    if crop:
        raise InputError(
            f"cannot crop: {root} is read as class folders, which have no bounding boxes; "
            "the official layouts of CUB, Stanford Dogs, Stanford Cars and NABirds do"
        )
    classes = list_classes(root)
    if not any(classes.values()):
        raise InputError(
            f"{root} has no class folders with images; expected {root / 'CLASS' / 'photo.jpg'}"
        )
    if {"train", "test"} <= classes.keys() and all(e.is_dir() for e in visible(root / "train")):
        raise InputError(
            f"{root} has train and test folders where classes are expected; put all class "
            "folders side by side, and list their names in train.txt, val.txt and test.txt"
        )
    files = {name: tuple(map(Photo, paths)) for name, paths in classes.items()}
    return Catalog(root.resolve().name, root, files)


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
    annotations = {root / "cars_train": root / "devkit" / "cars_train_annos.mat"}
    if (root / "cars_test").is_dir():
        places = (root / CARS_TEST_LABELS, root / "devkit" / CARS_TEST_LABELS)
        labels = next(filter(Path.is_file, places), None)
        if labels is None:
            raise InputError(
                f"the devkit has no labels for {root / 'cars_test'}: put {CARS_TEST_LABELS} in "
                f"{root}, or move cars_test away to use cars_train alone"
            )
        annotations[root / "cars_test"] = labels
    photos = []
    for folder, file in annotations.items():
        with _reading(file):
            rows = _load_mat(file)["annotations"]
            photos += [_car(row, folder / row["fname"], crop) for row in rows]
    with _reading(root / "devkit" / "cars_meta.mat") as file:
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
    from scipy.io import loadmat  # slow to import, and only Cars needs it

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
