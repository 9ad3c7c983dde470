"""The one image reader, for training and prediction alike, and which files count as images."""

import functools
import math
import os
import struct
import threading
from collections.abc import Iterator
from pathlib import Path

import numpy as np
import torch
from numpy.typing import NDArray
from PIL import ExifTags, Image, UnidentifiedImageError

from toan.errors import InputError

Box = tuple[float, float, float, float]  # left, top, right, bottom, in the file's stored pixels
Pixels = NDArray[np.uint8]

MAX_PIXELS = 250_000_000  # a phone's "200 megapixels" is 16320 x 12240
# A JPEG is decoded at 1/2, 1/4 or 1/8 scale while its shorter side stays this long, which saves
# most of the 800 MB that 200 megapixels take and leaves ordinary photos untouched.
DRAFT_SIDE = 2048

# Photo formats only: Pillow's other plug-ins claim data files, and one of them runs Ghostscript.
FORMATS = ("JPEG", "PNG", "WEBP", "TIFF", "BMP", "GIF", "AVIF", "PPM", "JPEG2000", "HEIF")
SUFFIXES = {".jpg", ".jpeg", ".jfif", ".png", ".webp", ".tif", ".tiff", ".bmp", ".gif", ".avif"}
SUFFIXES |= {".ppm", ".pgm", ".jp2", ".heic", ".heif"}
# Camera raw files pass for TIFFs, but Pillow sees only a thumbnail of the JPEG beside them.
RAW_SUFFIXES = {".arw", ".cr2", ".dng", ".nef", ".pef"}
JUNK = {"thumbs.db", "__macosx", "__pycache__", "@eadir"}
HEIC_BRANDS = (b"ftyphei", b"ftyphev", b"ftypmif1")

# ImageOps.exif_transpose also rewrites the EXIF block, which fails on some cameras' tags.
UPRIGHT = {
    2: Image.Transpose.FLIP_LEFT_RIGHT,
    3: Image.Transpose.ROTATE_180,
    4: Image.Transpose.FLIP_TOP_BOTTOM,
    5: Image.Transpose.TRANSPOSE,
    6: Image.Transpose.ROTATE_270,
    7: Image.Transpose.TRANSVERSE,
    8: Image.Transpose.ROTATE_90,
}


class _OwnPixelLimit:
    """Lifts Pillow's lower, process-wide pixel limit for as long as any thread is reading."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._readers = 0

    def __enter__(self) -> None:
        with self._lock:
            if self._readers == 0:
                self._saved, Image.MAX_IMAGE_PIXELS = Image.MAX_IMAGE_PIXELS, None
            self._readers += 1

    def __exit__(self, *exception: object) -> None:
        with self._lock:
            self._readers -= 1
            if self._readers == 0:
                Image.MAX_IMAGE_PIXELS = self._saved


_own_pixel_limit = _OwnPixelLimit()


def read_image(
    source: str | os.PathLike[str] | Image.Image, size: int, box: Box | None = None
) -> Pixels:
    """Return a file's or PIL image's picture as upright RGB, squashed to uint8 [size, size, 3]."""
    if size < 1:
        raise InputError(f"size must be at least 1, got {size}")
    try:
        with _own_pixel_limit:
            if isinstance(source, Image.Image):
                return _decode(source, size, box)
            with _open(Path(source)) as image:
                return _decode(image, size, box, draft=box is None)
    except Exception as error:  # Pillow's decoders raise a dozen types on damaged files.
        is_pil = isinstance(source, Image.Image)
        name = (getattr(source, "filename", "") or "a PIL image") if is_pil else source
        reason = getattr(error, "strerror", None) or str(error).strip() or type(error).__name__
        raise InputError(f"cannot read {name}: {reason}") from error


def as_float(images: Pixels | torch.Tensor) -> torch.Tensor:
    """uint8 [..., H, W, 3] -> float32 [..., 3, H, W] in [0, 1], channels last in memory."""
    if isinstance(images, np.ndarray):
        floats = torch.from_numpy(images.astype(np.float32, order="C"))
    else:
        floats = images.to(torch.float32, copy=True)
    # In place: a second episode-sized buffer costs more in page faults than the division does.
    return floats.div_(255).movedim(-1, -3)


def list_images(folder: str | os.PathLike[str]) -> list[Path]:
    """Return the images in a folder and its subfolders, sorted, without hidden files and junk."""
    return list(_walk(Path(folder), ancestors=()))


def list_classes(folder: str | os.PathLike[str]) -> dict[str, list[Path]]:
    """Return the images of each subfolder by its name, sorted. Empty classes are kept."""
    return {entry.name: list_images(entry) for entry in visible(Path(folder)) if entry.is_dir()}


def visible(folder: Path) -> list[os.DirEntry[str]]:
    """Return a folder's entries by name, less those that systems and tools leave behind."""
    try:
        entries = sorted(os.scandir(folder), key=lambda entry: entry.name)
    except OSError as error:
        raise InputError(f"cannot list the folder {folder}: {error.strerror}") from error
    return [e for e in entries if not e.name.startswith(".") and e.name.lower() not in JUNK]


def _walk(folder: Path, ancestors: tuple[Path, ...]) -> Iterator[Path]:
    real = folder.resolve()
    if real in ancestors:  # a link back up the tree
        return
    for entry in visible(folder):
        path = folder / entry.name
        if entry.is_dir():
            yield from _walk(path, (*ancestors, real))
        elif path.suffix.lower() in SUFFIXES or (entry.is_file() and _is_misnamed_image(path)):
            yield path


def _is_misnamed_image(path: Path) -> bool:
    try:
        with _own_pixel_limit, _open(path):
            return path.suffix.lower() not in RAW_SUFFIXES
    except (OSError, ValueError):
        return False


@functools.cache
def _formats() -> tuple[str, ...]:
    Image.init()
    try:
        import pillow_heif
    except ImportError:
        return tuple(name for name in FORMATS if name in Image.OPEN and name != "HEIF")
    pillow_heif.register_heif_opener()
    return tuple(name for name in FORMATS if name in Image.OPEN)


def _open(path: Path) -> Image.Image:
    try:
        return Image.open(path, formats=_formats())
    except UnidentifiedImageError:
        with path.open("rb") as file:
            is_heic = file.read(12)[4:].startswith(HEIC_BRANDS)
        if is_heic and "HEIF" not in _formats():
            raise ValueError("HEIC needs the extra heic: pip install 'toan[heic]'") from None
        raise ValueError(f"it is damaged, or not one of {', '.join(_formats())}") from None


def _decode(image: Image.Image, size: int, box: Box | None, draft: bool = False) -> Pixels:
    if image.width * image.height > MAX_PIXELS:
        raise ValueError(
            f"{image.width} x {image.height} is past the limit of "
            f"{MAX_PIXELS // 10**6} megapixels; scale it down"
        )
    if draft:
        image.draft(None, (max(DRAFT_SIDE, size),) * 2)
    image.load()  # before the orientation is read: the TIFF decoder applies it and drops the tag
    turn = UPRIGHT.get(_orientation(image))
    if box is not None:
        image = _crop(image, box)
    if turn is not None:
        image = image.transpose(turn)
    return np.array(_to_rgb(image).resize((size, size), Image.Resampling.BILINEAR))


def _orientation(image: Image.Image) -> int:
    try:
        return image.getexif().get(ExifTags.Base.Orientation, 1)
    except (SyntaxError, struct.error):  # viewers show a picture with damaged EXIF as it is stored
        return 1


def _crop(image: Image.Image, box: Box) -> Image.Image:
    # Some official boxes reach past the edge, where Pillow would pad with black.
    left, top = max(math.floor(box[0]), 0), max(math.floor(box[1]), 0)
    right, bottom = (min(math.ceil(box[2]), image.width), min(math.ceil(box[3]), image.height))
    if left >= right or top >= bottom:
        raise ValueError(f"the box {box} holds none of its {image.width} x {image.height} pixels")
    return image.crop((left, top, right, bottom))


def _to_rgb(image: Image.Image) -> Image.Image:
    if image.mode.startswith(("I", "F")):
        image = _to_8_bit(image)
    if image.has_transparency_data:
        rgba = (image.convert("LA") if image.mode == "La" else image).convert("RGBA")
        image = Image.new("RGB", image.size, "white")
        image.paste(rgba, mask=rgba)
    return image if image.mode == "RGB" else image.convert("RGB")


def _to_8_bit(image: Image.Image) -> Image.Image:
    """Scale deep grey, which Pillow's own conversion would clip at 255."""
    values = np.asarray(image)
    low, high = values.min(), values.max()
    if not 0 <= low <= high <= 65535:
        raise ValueError(f"its values run from {low} to {high}; scale them to 8 or 16 bits")
    # The modes I and F state no white level, so it is the first that holds every value.
    levels = (65535,) if image.mode.startswith("I;16") else (1, 255, 65535)
    white = next(level for level in levels if high <= level)
    return Image.fromarray(np.rint(values * np.float32(255 / white)).astype(np.uint8))
