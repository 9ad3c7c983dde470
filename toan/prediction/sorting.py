"""Copies photos into a folder for each label. No file is overwritten, moved or copied twice."""

import hashlib
import os
import re
import shutil
import uuid
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from itertools import count
from pathlib import Path
from typing import Any

from toan.data import canonical
from toan.errors import InputError
from toan.files import NAME_BYTES, locked
from toan.prediction.classifier import Prediction
from toan.prediction.report import UNKNOWN, is_unlabelled

# What some system forbids in a name. A dot at the start hides a folder, or leads out as "..".
UNSAFE = re.compile(r'[\x00-\x1f\x7f/\\:*?"<>|\ud800-\udfff]|^\.|[. ]\Z')
WINDOWS_DEVICES = re.compile(r"(con|prn|aux|nul|com\d|lpt\d)(\.|\Z)", re.IGNORECASE)


class Sorter:
    """Sorts into `root`. A photo that is anywhere in it stays there, so the user may move it."""

    def __init__(self, root: Path, classes: Sequence[Any]) -> None:
        self.root, self.copied, self.present = root, 0, 0
        self._unread: dict[int, list[Path]] = defaultdict(list)  # root's files, by their size
        self._digests: set[bytes] = set()  # of root's files that have been read
        _check_folders(root, classes)

    def copying(self, predictions: Iterable[Prediction]) -> Iterator[Prediction]:
        """Yield each prediction once its photo is in the folder."""
        self.root.mkdir(parents=True, exist_ok=True)
        with locked(self.root / "sorting"):  # commands that sort into one folder take turns
            for file in _files(self.root):
                self._unread[file.stat().st_size].append(file)
            for prediction in predictions:
                assert prediction.path is not None
                name = UNKNOWN if is_unlabelled(prediction) else folder_name(prediction.label)
                self._add(prediction.path, self.root / name)
                yield prediction

    def _add(self, photo: Path, folder: Path) -> None:
        # Only a file of the same size can be a copy, so most of them are never read.
        self._digests.update(map(_digest, self._unread.pop(photo.stat().st_size, ())))
        if (digest := _digest(photo)) in self._digests:
            self.present += 1
            return
        _copy(photo, folder)
        self._digests.add(digest)
        self.copied += 1


def folder_name(label: Any) -> str:
    """The label, with what a folder's name can't hold written as in a URL: a/b is a%2Fb."""
    name = UNSAFE.sub(lambda found: _escaped(found[0]), str(label)) or "%00"
    return _escaped(name[0]) + name[1:] if WINDOWS_DEVICES.match(name) else name


def _escaped(character: str) -> str:
    return "".join(f"%{byte:02X}" for byte in character.encode(errors="surrogatepass"))


def _check_folders(root: Path, classes: Sequence[Any]) -> None:
    """Whatever would go wrong for a label is refused before the first photo is copied."""
    if os.path.lexists(root) and not root.is_dir():
        raise InputError(f"can't sort into {root}: it is not a folder")
    owners: dict[str, str] = {}
    folders = [(f"the class {label!r}", folder_name(label)) for label in classes]
    for owner, name in [("the photos without a label", UNKNOWN), *folders]:
        key, folder = canonical(name).casefold(), root / name  # many drives ignore the case
        if key in owners:
            raise InputError(f"{owners[key]} and {owner} would share {folder}; rename a class")
        owners[key] = owner
        if len(os.fsencode(name)) > NAME_BYTES:
            raise InputError(f"the name of {owner} is too long for a folder; rename it")
        if folder.is_symlink() or folder.is_file():
            kind = "a link" if folder.is_symlink() else "a file"
            raise InputError(f"can't sort {owner} into {folder}: it is {kind}; move it away")


def _files(root: Path) -> Iterator[Path]:
    for folder, folders, names in os.walk(root):
        folders[:] = [name for name in folders if not name.startswith(".")]
        paths = (Path(folder, name) for name in names if not name.startswith("."))
        yield from filter(os.path.isfile, paths)


def _digest(file: Path) -> bytes:
    return hashlib.sha256(file.read_bytes()).digest()


def _copy(photo: Path, folder: Path) -> None:
    """The copy gets its name only once it is whole, so a stopped command leaves no half photo."""
    folder.mkdir(exist_ok=True)
    partial = folder / f".{uuid.uuid4().hex}.partial"
    try:
        shutil.copyfile(photo, partial)
        with suppress(OSError):  # some drives keep no permissions
            shutil.copystat(photo, partial)
        partial.rename(next(path for path in _names(photo, folder) if not os.path.lexists(path)))
    finally:
        partial.unlink(missing_ok=True)


def _names(photo: Path, folder: Path) -> Iterator[Path]:
    """a.jpg, a-2.jpg, a-3.jpg and so on. None is hidden, or `_files` would miss it."""
    for number in count(1):
        ending = photo.suffix if number == 1 else f"-{number}{photo.suffix}"
        stem = os.fsencode(photo.stem.lstrip(".") or "photo")
        if len(stem) > (room := NAME_BYTES - len(os.fsencode(ending))):
            stem = stem[:room].decode(errors="ignore").encode()
        yield folder / (os.fsdecode(stem) + ending)
