"""Paths as users give them, and the one way to write a file: locked, beside it, then renamed."""

import os
import shutil
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import BinaryIO

from filelock import FileLock

PARTIAL = ".partial"
NAME_BYTES = 255  # the longest name that common file systems take


def user_path(path: str | os.PathLike[str]) -> Path:
    """With ~ expanded. Path.expanduser raises on a name such as ~copy, which is no user's."""
    return Path(os.path.expanduser(path))


@contextmanager
def locked(path: str | os.PathLike[str]) -> Iterator[None]:
    """Wait until no other process or thread is writing `path`, and keep them waiting in turn.

    Hold the lock from reading a file to writing it back, so that nobody's change is lost between
    the two. The thread that holds it may take it again, as `replacing` does.
    """
    if _is_special(path):
        yield
        return
    lock_file = _beside(path, prefix=".", suffix=".lock")
    lock = FileLock(lock_file, is_singleton=True)
    try:
        lock_file.parent.stat()  # FileLock would create a missing folder
        lock.acquire()
    except OSError as error:
        raise OSError(error.errno, error.strerror, os.fspath(path)) from error
    try:
        yield
    finally:
        # Removed while it is held: afterwards the file might be the next holder's.
        if lock.lock_counter == 1:
            with suppress(OSError):
                lock_file.unlink()
        lock.release()


@contextmanager
def replacing(path: str | os.PathLike[str]) -> Iterator[BinaryIO]:
    """Yield a file to write, which takes the place of `path` if the block ends without an error.

    Whatever stops the process or the machine, `path` is the old file or the whole new one. Writers
    of one path take turns. A killed process leaves NAME.partial and .NAME.lock, which the next
    write of NAME takes over.
    """
    if _is_special(path):
        with open(path, "wb") as file:
            yield file
        return
    target = Path(os.path.realpath(path))  # a link must stay a link
    partial = _beside(path, suffix=PARTIAL)
    with locked(path):
        try:
            with partial.open("wb") as file:
                with suppress(OSError):  # a new file, or a file system without permissions
                    shutil.copymode(target, partial)
                yield file
                file.flush()
                os.fsync(file.fileno())
            partial.replace(target)
        except OSError as error:
            if error.errno and error.filename in (None, str(partial)):
                raise OSError(error.errno, error.strerror, os.fspath(path)) from error
            raise
        finally:
            with suppress(OSError):
                partial.unlink()


def _is_special(path: str | os.PathLike[str]) -> bool:
    """Whether `path` is a pipe, a device or a folder, which a rename must not replace."""
    return os.path.exists(path) and not os.path.isfile(path)


def _beside(path: str | os.PathLike[str], *, prefix: str = "", suffix: str) -> Path:
    """A helper file next to the real file. A long name is cut to leave room for any suffix."""
    target = Path(os.path.realpath(path))
    stem = os.fsencode(target.name)[: NAME_BYTES - len(PARTIAL) - 1].decode(errors="ignore")
    return target.with_name(prefix + stem + suffix)
