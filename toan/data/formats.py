"""Opens image files: which formats are read, under which of Pillow's settings, and which aren't."""

import functools
import threading
import warnings
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from PIL import Image, ImageFile, PngImagePlugin, UnidentifiedImageError

from toan.errors import InputError

MAX_PIXELS = 250_000_000  # a phone's "200 megapixels" is 16320 x 12240

# Photo formats only: Pillow's other plug-ins claim data files, and one of them runs Ghostscript.
FORMATS = ("JPEG", "PNG", "WEBP", "TIFF", "BMP", "GIF", "AVIF", "PPM", "JPEG2000", "HEIF")
SUFFIXES = {".jpg", ".jpeg", ".jfif", ".png", ".webp", ".tif", ".tiff", ".bmp", ".gif", ".avif"}
SUFFIXES |= {".ppm", ".pgm", ".jp2", ".heic", ".heif"}
# Many camera raw files pass for TIFFs, but Pillow sees only a thumbnail in them.
RAW_SUFFIXES = {".3fr", ".arw", ".cr2", ".cr3", ".crw", ".dcr", ".dng", ".erf", ".gpr", ".iiq"}
RAW_SUFFIXES |= {".kdc", ".mef", ".mos", ".mrw", ".nef", ".nrw", ".orf", ".pef", ".raf", ".rw2"}
RAW_SUFFIXES |= {".rwl", ".sr2", ".srf", ".srw", ".x3f"}
OTHER_SUFFIXES = {".bpg", ".dcm", ".exr", ".fits", ".jxl", ".jxr", ".pcx", ".psb", ".psd", ".qoi"}
OTHER_SUFFIXES |= {".tga", ".wdp", ".xcf"}
HEIC_BRANDS = (b"ftyphei", b"ftyphev", b"ftypmif1")
JPEG_XL_SIGNATURES = (b"\xff\x0a", b"\0\0\0\x0cJXL ")

# (module, name, value)
PILLOW_SETTINGS = (
    # Pillow warns past this limit, and refuses past twice that. Only Pillow can refuse in time,
    # as some decoders allocate while a file is being opened.
    (Image, "MAX_IMAGE_PIXELS", MAX_PIXELS // 2),
    # Other libraries set this on import, and Pillow then fills the rest of a cut file with grey.
    (ImageFile, "LOAD_TRUNCATED_IMAGES", False),
    # A colour profile or an editor's history may be larger than Pillow's 1 MB.
    (PngImagePlugin, "MAX_TEXT_CHUNK", 32 * 2**20),
)


class _OwnSettings:
    """Holds Pillow's process-wide settings at ours for as long as any thread is reading."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._readers = 0
        self._first_filter: object = None

    def __enter__(self) -> None:
        with self._lock:
            if self._readers == 0:
                self._saved = [getattr(module, name) for module, name, _ in PILLOW_SETTINGS]
                for module, name, value in PILLOW_SETTINGS:
                    setattr(module, name, value)
                self._silence_size_warning()
            self._readers += 1

    def __exit__(self, *exception: object) -> None:
        with self._lock:
            self._readers -= 1
            if self._readers == 0:
                for (module, name, _), value in zip(PILLOW_SETTINGS, self._saved, strict=True):
                    setattr(module, name, value)

    def _silence_size_warning(self) -> None:
        # Setting a filter makes Python forget which warnings it has shown, so it is set again only
        # after other code has changed the filters.
        if not warnings.filters or warnings.filters[0] != self._first_filter:
            ours = f".* limit of {MAX_PIXELS // 2} pixels"
            warnings.filterwarnings("ignore", ours, Image.DecompressionBombWarning)
            self._first_filter = warnings.filters[0]


_own_settings = _OwnSettings()


@contextmanager
def open_image(path: Path) -> Iterator[Image.Image]:
    """Whatever goes wrong with the file inside the block is an InputError that names it."""
    with reading(path), _open(path) as image:
        yield image


@contextmanager
def reading(name: object) -> Iterator[None]:
    """Pillow has our settings inside the block, and its errors become InputErrors with `name`."""
    try:
        with _own_settings:
            yield
    except (InputError, MemoryError):
        raise
    except Image.DecompressionBombError as error:
        raise InputError(
            f"cannot read {name}: it is past the limit of {MAX_PIXELS // 10**6} megapixels; "
            "scale it down"
        ) from error
    except Exception as error:  # Pillow's decoders raise a dozen types on damaged files.
        reason = getattr(error, "strerror", None) or str(error).strip() or type(error).__name__
        raise InputError(f"cannot read {name}: {reason}") from error


def is_image(path: Path) -> bool:
    """Whether a file holds a photo in a format that is read, whatever it is called."""
    try:
        with open_image(path):
            return not is_raw(path)
    except InputError as error:
        # A photo past the size limit is listed, so that the user gets an error and not a gap.
        return isinstance(error.__cause__, Image.DecompressionBombError)


def is_raw(path: Path) -> bool:
    return path.suffix.lower() in RAW_SUFFIXES


def why_unsupported(path: Path) -> str | None:
    """The format and the remedy, for a file that `is_image` refused. None if it is no photo."""
    start, suffix = b"", path.suffix.lower()
    with suppress(OSError), path.open("rb") as file:
        start = file.read(12)
    if is_raw(path):
        return "camera raw files are not read: export them as JPEG"
    if start[4:].startswith(HEIC_BRANDS) and "HEIF" not in _formats():
        return "HEIC needs pillow-heif: pip install pillow-heif"
    if start[4:].startswith(b"ftypavi") and "AVIF" not in _formats():
        return "AVIF needs a newer Pillow: pip install --upgrade pillow"
    if start.startswith(JPEG_XL_SIGNATURES):
        return "JPEG XL is not read: convert it to JPEG or PNG"
    if suffix in OTHER_SUFFIXES:
        return f"{suffix} files are not read: convert them to JPEG or PNG"
    return None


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
        damaged = f"it is damaged, or not one of {', '.join(_formats())}"
        raise ValueError(why_unsupported(path) or damaged) from None
