"""Importing a class that the user names on the command line. No stored file can name one."""

import importlib
import importlib.util
import os
import sys
from pathlib import Path
from types import ModuleType
from typing import Any

from torch import nn

from toan.errors import InputError


def import_class(name: str) -> Any:
    """The subclass of `nn.Module` that "FILE.py:CLASS" or "package.module:CLASS" stands for."""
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
    if str(path.parent) not in sys.path:
        sys.path.append(str(path.parent))  # so that it can import the files beside it
    spec.loader.exec_module(module)
    return module


def _import_module(source: str) -> ModuleType:
    if not all(part.isidentifier() for part in source.split(".")):
        raise InputError(f"{source} is neither a .py file nor the name of a module")
    try:
        return importlib.import_module(source)
    except ModuleNotFoundError as error:
        if not f"{source}.".startswith(f"{error.name}."):
            raise  # the module is there, and one of its own imports is not
        raise InputError(f"there is no module {source}; name a file as {source}.py") from None
