"""Importing a class that the user names on the command line. No stored file can name one."""

import importlib
import importlib.util
import os
import pkgutil
import sys
from importlib.metadata import packages_distributions
from pathlib import Path
from types import ModuleType
from typing import Any

from torch import nn

from toan.errors import InputError

_folders: list[Path] = []  # the one that `_import_from` last put on the path


def import_class(name: str) -> Any:
    """The subclass of `nn.Module` that "FILE.py:CLASS" or "package.module:CLASS" stands for.

    A file's imports find the files beside it, until the next file is run.
    """
    source, _, class_name = name.rpartition(":")
    if not (source and class_name):
        raise InputError(f"a model of your own is named as FILE.py:CLASS, got {name!r}")
    module = _run_file(source) if source.endswith(".py") else _import_module(source)
    found = getattr(module, class_name, None)
    if not (isinstance(found, type) and issubclass(found, nn.Module)):
        raise InputError(f"{source} has no subclass of torch.nn.Module called {class_name}")
    return found


def _run_file(source: str) -> ModuleType:
    path = Path(os.path.expanduser(source)).resolve()
    if not path.is_file():
        raise InputError(f"there is no file {source}")
    # Its own name might be taken: the file may be called toan.py, or random.py.
    spec = importlib.util.spec_from_file_location(f"_toan_user_{path.stem}", path)
    assert spec is not None and spec.loader is not None
    module = sys.modules[spec.name] = importlib.util.module_from_spec(spec)
    _import_from(path.parent)
    spec.loader.exec_module(module)
    return module


def _import_from(folder: Path) -> None:
    """From now on, imports find the files in `folder` first, as under `python FILE.py`.

    Python knows a module by its name alone, so those that it has from the folder of an earlier
    file, or from elsewhere under the name of a file in this one, are forgotten.
    """
    earlier = _folders.pop() if _folders else None
    if earlier is not None and str(earlier) in sys.path:
        sys.path.remove(str(earlier))
    sys.path.insert(0, str(folder))
    _folders.append(folder)

    neighbours = {module.name for module in pkgutil.iter_modules([str(folder)])}
    neighbours |= {path.name for path in folder.iterdir() if path.is_dir()}
    for name in [name for name in sys.modules if "." not in name]:
        home = _folder_of(name)
        is_stale = home not in (None, folder) and (home == earlier or name in neighbours)
        if is_stale and not _is_library(name):
            for loaded in [key for key in sys.modules if key.partition(".")[0] == name]:
                del sys.modules[loaded]


def _folder_of(name: str) -> Path | None:
    """The folder in which an import found this top-level module or package."""
    spec = getattr(sys.modules[name], "__spec__", None)
    if spec is None:
        return None
    places = spec.submodule_search_locations or ([spec.origin] if spec.has_location else [])
    return next((Path(os.path.abspath(place)).parent for place in places), None)


def _is_library(name: str) -> bool:
    """A second import of one of these would make second copies of its classes."""
    ours = name.startswith("_toan_user_") or name in ("toan", "toan_kernels", "__main__")
    return ours or name in sys.stdlib_module_names or name in packages_distributions()


def _import_module(source: str) -> ModuleType:
    if not all(part.isidentifier() for part in source.split(".")):
        raise InputError(f"{source} is neither a .py file nor the name of a module")
    try:
        return importlib.import_module(source)
    except ModuleNotFoundError as error:
        if not f"{source}.".startswith(f"{error.name}."):
            raise  # the module is there, and one of its own imports is not
        raise InputError(f"there is no module {source}; name a file as {source}.py") from None
