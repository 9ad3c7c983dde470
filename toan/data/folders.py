"""Which files of a folder are images, and of which class."""

import os
import warnings
from collections import defaultdict
from collections.abc import Callable, Iterator
from pathlib import Path

from toan.data.formats import SUFFIXES, is_image, is_raw, why_unsupported
from toan.data.names import canonical, compose_accents, name_some
from toan.errors import InputError

OnError = Callable[[InputError], object] | None

# In lower case. Bins and snapshots of Windows, Synology, QNAP and Linux hold deleted photos.
BINS = {"$recycle.bin", "recycler", "#recycle", "#snapshot", "@recycle", "@recently-snapshot"}
BINS |= {"system volume information", "lost+found", "network trash folder"}
JUNK = BINS | {"thumbs.db", "__macosx", "__pycache__", "@eadir", "@__thumb", "@transcode"}


def list_images(folder: str | os.PathLike[str], on_error: OnError = None) -> list[Path]:
    """Return the images in a folder and its subfolders, sorted, without hidden files and junk.

    With `on_error`, a folder that cannot be listed is reported to it, and the rest is returned.
    Photos in formats that aren't read are counted in an error for it, or else in a warning.
    """
    folder = Path(folder)
    walk = _Walk(folder, {_real(folder): folder}, on_error)
    images = list(walk.images(folder, folder))
    walk.report_unsupported()
    return images


def list_classes(folder: str | os.PathLike[str]) -> dict[str, list[Path]]:
    """Return the images of each subfolder by its name, sorted.

    An empty folder and a broken link are classes without images. A link to another class's folder
    is left out.
    """
    root = Path(folder)
    owners: dict[Path, Path] = {}
    paths = [root / entry.name for entry in visible(root) if _may_be_folder(entry)]
    for path in sorted(paths, key=os.path.islink):  # a real folder has the first claim
        real = _real(path)
        if _real(root).is_relative_to(real):
            _leave_out(path, "leads back to the data set")
        elif owners.setdefault(real, path) != path:
            _leave_out(path, f"leads to the class {owners[real].name!r}")

    walk = _Walk(root, owners, on_error=None)
    classes: dict[str, list[Path]] = {}
    class_folders = set(owners.values())
    for path in paths:
        if path not in class_folders:
            continue
        name = canonical(path.name)
        if name in classes:
            warnings.warn(
                f"{root} has two folders {name!r}, with accents or spaces encoded differently; "
                "they are read as one class",
                stacklevel=2,
            )
        classes.setdefault(name, []).extend(walk.images(path, path))
    walk.report_unsupported()
    return classes


def visible(folder: Path) -> list[os.DirEntry[str]]:
    """Return a folder's entries by name, less those that systems and tools leave behind."""
    try:
        entries = sorted(
            os.scandir(folder), key=lambda entry: (compose_accents(entry.name), entry.name)
        )
    except OSError as error:
        raise InputError(f"cannot list the folder {folder}: {error.strerror}") from error
    return [e for e in entries if not is_junk(e.name)]


def is_junk(name: str) -> bool:
    return name.startswith(".") or name.lower() in JUNK


class _Walk:
    """Visits each real folder once, on behalf of the class that it belongs to."""

    def __init__(self, root: Path, owners: dict[Path, Path], on_error: OnError) -> None:
        self.root, self.on_error = root, on_error
        self.owners = owners  # a class's real folder -> its path in root
        # A link to one of these would take in the whole data set.
        self.above = {_real(root), *_real(root).parents}
        for real in owners:
            self.above.update(real.parents)
        self.visited: dict[Path, Path] = {}  # a real folder -> the path by which it was reached
        self.unsupported: dict[str, list[str]] = defaultdict(list)  # a reason -> photos in root

    def images(self, folder: Path, owner: Path) -> Iterator[Path]:
        if not self._enters(folder, owner):
            return
        try:
            entries = visible(folder)
        except InputError as error:
            if self.on_error is None:
                raise
            self.on_error(error)
            return
        images, others = [], []
        for entry in entries:
            path = folder / entry.name
            if _may_be_folder(entry):
                yield from self.images(path, owner)
            elif path.suffix.lower() in SUFFIXES or (os.path.isfile(path) and is_image(path)):
                images.append(path)
                yield path
            elif os.path.isfile(path):
                others.append(path)
        stems = {path.stem for path in images}
        for path in others:
            has_its_jpeg = is_raw(path) and path.stem in stems  # cameras write the two together
            if not has_its_jpeg and (reason := why_unsupported(path)):
                self.unsupported[reason].append(str(path.relative_to(self.root)))

    def report_unsupported(self) -> None:
        for reason, names in self.unsupported.items():
            count = "1 photo" if len(names) == 1 else f"{len(names):,} photos"
            message = f"left out {count} in {self.root} ({name_some(names)}), because {reason}"
            if self.on_error is None:
                warnings.warn(message, stacklevel=3)
            else:
                self.on_error(InputError(message))

    def _enters(self, folder: Path, owner: Path) -> bool:
        """Whether the class `owner` gets this folder's images. A warning names any loss."""
        real = _real(folder)
        enclosing = [self.owners[path] for path in (real, *real.parents) if path in self.owners]
        if os.path.islink(folder) and not os.path.exists(folder):
            _leave_out(folder, f"is a broken link to {os.readlink(folder)}")
        elif enclosing and enclosing[0] != owner:
            _leave_out(folder, f"belongs to the class {enclosing[0].name!r}")
        elif not enclosing and real in self.above:
            _leave_out(folder, "leads to a folder above")
        elif real not in self.visited:
            self.visited[real] = folder
            return True
        elif not self.visited[real].is_relative_to(owner):
            _leave_out(folder, f"is the same folder as {self.visited[real]}")
        return False


def _may_be_folder(entry: os.DirEntry[str]) -> bool:
    """A broken link is taken for a folder, unless it is named like an image."""
    if not entry.is_symlink():
        return entry.is_dir()
    if os.path.exists(entry):
        return os.path.isdir(entry)
    return Path(entry.name).suffix.lower() not in SUFFIXES


def _real(path: Path) -> Path:
    return Path(os.path.realpath(path))  # Path.resolve raises on a loop of links


def _leave_out(path: Path, reason: str) -> None:
    warnings.warn(f"left out the images under {path}: it {reason}", stacklevel=2)
