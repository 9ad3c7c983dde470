"""Decodes images once, in parallel, into a memory-mapped file that processes share.

A file holds the pixels of the distinct images, then a digest of every image, copies included, and
then the fingerprint. It is named `SET-STATE.pixels`: SET digests what was asked for and STATE the
photos as they are on disk, so a changed photo misses the cache, and the file made then replaces the
stale one. A Dataset has no such state, so its file has no name and ends with the process.
"""

import errno
import hashlib
import json
import os
import shutil
import tempfile
from collections import Counter
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import IO, NamedTuple

import numpy as np
import PIL
from filelock import FileLock

from toan.data.catalog import Catalog
from toan.data.copies import first_of_each, group_copies
from toan.data.entries import DIGEST_BYTES, Entry, LabelledImage, Photo
from toan.data.images import READER, Pixels
from toan.errors import InputError
from toan.files import user_path
from toan.runtime.console import progress_bar

FORMAT = 3  # raise it when the file's layout changes
FINGERPRINT_BYTES = 32
MAX_THREADS = 16  # each holds a full-size photo
BATCH = 256  # the most decoded images that wait in memory to be written


class Decoded(NamedTuple):
    pixels: Pixels  # [distinct images, size, size, 3], read-only
    digests: list[bytes]  # of every image that was asked for
    fingerprint: str


def cache_folder() -> Path:
    if folder := os.environ.get("TOAN_CACHE"):
        return user_path(folder)
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "toan"


def decode(
    catalog: Catalog, classes: Sequence[str], images: Sequence[LabelledImage], size: int
) -> Decoded:
    """The pixels of `images`, which are those of `classes` in that order, from the cache."""
    request = _Request(classes, images, size)
    if not catalog.is_folder:
        return request.decode_for_this_process()
    stem = _digest(str(catalog.root.resolve()), catalog.cropped, classes, size)
    stamps = [(image.label, *_stamp(image.image)) for image in images]
    return request.decode_once(stem, _digest(FORMAT, READER, PIL.__version__, stamps))


class _Request:
    def __init__(self, classes: Sequence[str], images: Sequence[LabelledImage], size: int) -> None:
        self.classes, self.size, self.folder = classes, size, cache_folder()
        self.entries = [image.image for image in images]
        self.labels = [image.label for image in images]
        self.image_bytes = 3 * size * size

    def decode_for_this_process(self) -> Decoded:
        with self._blaming_the_cache():
            self.folder.mkdir(parents=True, exist_ok=True)
            file = tempfile.TemporaryFile(dir=self.folder)  # noqa: SIM115
        try:
            self._fill(file)
            with self._blaming_the_cache():
                decoded = self._map(file)
            assert decoded is not None
            return decoded
        finally:
            with suppress(OSError):  # closing tries a failed write again
                file.close()

    def decode_once(self, stem: str, state: str) -> Decoded:
        """Of the processes that ask at the same time, one decodes and the others wait."""
        path = self.folder / f"{stem}-{state}.pixels"
        with self._blaming_the_cache(), ExitStack() as stack:
            if decoded := self._open(path):
                return decoded
            self.folder.mkdir(parents=True, exist_ok=True)
            # The system releases the lock of a process that dies.
            stack.enter_context(FileLock(self.folder / f"{stem}.lock"))
            if decoded := self._open(path):
                return decoded
            for stale in self.folder.glob(f"{stem}-*"):
                stale.unlink()  # a process that has mapped it keeps its pixels
            partial = path.with_suffix(".partial")
            stack.callback(partial.unlink, missing_ok=True)
            with partial.open("w+b") as file:
                self._fill(file)
                os.fsync(file.fileno())
            partial.replace(path)
            decoded = self._open(path)
            assert decoded is not None
            return decoded

    def _fill(self, file: IO[bytes]) -> None:
        with self._blaming_the_cache():
            # Checked first, since resizing to an absurd size could get the process killed.
            free = shutil.disk_usage(self.folder).free  # some network drives always say 0
            if 0 < free < len(self.entries) * self.image_bytes:
                raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
        digests = []
        with progress_bar("decoding", len(self.entries), "image", leave=False, delay=1) as progress:
            # An OSError of a user's Dataset is raised here, and is no fault of the cache.
            for pixels, digest in _read_all(self.entries, self.size):
                with self._blaming_the_cache():
                    file.write(pixels)
                digests.append(digest)
                progress.update()
        with self._blaming_the_cache():
            fingerprint = self._keep_only(file, self._distinct(digests))
            file.write(b"".join(digests) + fingerprint)
            file.truncate()
            file.flush()

    def _keep_only(self, file: IO[bytes], rows: list[int]) -> bytes:
        """Move these rows to the start of the file, stop after them, and return the fingerprint."""
        sizes = Counter(self.labels[row] for row in rows)
        heading = _digest(self.classes, [sizes[name] for name in self.classes], self.size)
        fingerprint = hashlib.sha256(heading.encode())
        for place, row in enumerate(rows):
            file.seek(row * self.image_bytes)
            pixels = file.read(self.image_bytes)
            if getattr(self.entries[row], "repeatable", True):
                fingerprint.update(pixels)
            if place != row:
                file.seek(place * self.image_bytes)
                file.write(pixels)
        file.seek(len(rows) * self.image_bytes)
        return fingerprint.digest()

    def _distinct(self, digests: Sequence[bytes]) -> list[int]:
        return first_of_each(self.labels, group_copies(digests))

    def _open(self, path: Path) -> Decoded | None:
        try:
            with path.open("rb") as file:
                return self._map(file)
        except FileNotFoundError:
            return None

    def _map(self, file: IO[bytes]) -> Decoded | None:
        """None if the file was cut short."""
        tail_bytes = len(self.entries) * DIGEST_BYTES + FINGERPRINT_BYTES
        pixel_bytes = os.fstat(file.fileno()).st_size - tail_bytes
        if pixel_bytes < 0:
            return None
        # Read-only, because a private writable map larger than memory is refused.
        data = np.memmap(file, dtype=np.uint8, mode="r")
        tail = data[pixel_bytes:-FINGERPRINT_BYTES].tobytes()
        digests = [tail[i : i + DIGEST_BYTES] for i in range(0, len(tail), DIGEST_BYTES)]
        count = len(self._distinct(digests))
        if pixel_bytes != count * self.image_bytes:
            return None
        pixels = data[:pixel_bytes].reshape(count, self.size, self.size, 3)
        return Decoded(pixels, digests, data[-FINGERPRINT_BYTES:].tobytes().hex())

    @contextmanager
    def _blaming_the_cache(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            megabytes = len(self.entries) * self.image_bytes / 1e6
            advice = "set TOAN_CACHE to another folder"
            if error.errno == errno.ENOSPC:
                advice += ", or lower --image-size"
            raise InputError(
                f"cannot keep {megabytes:,.1f} MB of decoded images in {self.folder}: "
                f"{error.strerror}; {advice}"
            ) from error


def _digest(*values: object) -> str:
    return hashlib.sha256(json.dumps(values).encode()).hexdigest()[:24]


def _stamp(photo: Entry) -> tuple[object, ...]:
    assert isinstance(photo, Photo)
    try:
        stat = photo.path.stat()
    except OSError as error:
        raise InputError(f"cannot read {photo.path}: {error.strerror}") from error
    # The change time catches a replacement that kept the size and the modification time.
    return photo.path.name, photo.box, stat.st_size, stat.st_mtime_ns, stat.st_ctime_ns


def _read_all(entries: Sequence[Entry], size: int) -> Iterator[tuple[bytes, bytes]]:
    """Each image's pixels and digest, in order."""

    def read(entry: Entry) -> tuple[bytes, bytes]:
        pixels = entry.read(size)
        return pixels.tobytes(), entry.digest(pixels)

    if not all(isinstance(entry, Photo) for entry in entries):  # a Dataset need not be thread-safe
        yield from map(read, entries)
        return
    # Threads suffice: Pillow releases the GIL while it decodes and resizes.
    with ThreadPoolExecutor(min(os.cpu_count() or 1, MAX_THREADS)) as pool:
        for start in range(0, len(entries), BATCH):
            yield from pool.map(read, entries[start : start + BATCH])
