"""A data set's images by class, before any is decoded."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from toan.data.names import ByName


@dataclass(frozen=True)
class Catalog:
    """Classes are sorted by name, and so are the files of a folder's class."""

    name: str  # "cub", "dogs", "cars" or "nabirds"; otherwise the folder's or the Dataset's name
    root: Path  # unless `is_folder`, only a name for messages
    files: Mapping[str, tuple[Any, ...]] = field(repr=False)  # each an Entry; a Photo in a folder
    cropped: bool = False
    # A class's official id, or its number in a Dataset -> its name. Split files use either.
    ids: Mapping[str, str] = field(default_factory=dict, repr=False)
    # The folder of split files, or of train, val and test folders, that came with the images.
    own_split: Path | None = None
    is_folder: bool = True
    numbered: bool = False  # the classes are a Dataset's bare numbers, which mean nothing elsewhere

    def __post_init__(self) -> None:
        object.__setattr__(self, "files", ByName(self.files.items()))

    @property
    def classes(self) -> tuple[str, ...]:
        return tuple(self.files)
