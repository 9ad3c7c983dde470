"""Names of classes. Those that look alike are one name, however they are encoded."""

import re
import unicodedata
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import TypeVar

Value = TypeVar("Value")

# Spreadsheets and web pages leave these in names, where they look like a space or like nothing.
ODD_SPACES = re.compile("[\u00a0\u2000-\u200a\u202f\u205f]")
INVISIBLE = re.compile("[\u00ad\u200b\u200e\u200f\u202a-\u202e\u2060\u2066-\u2069\ufeff]")


def canonical(name: str) -> str:
    """The spelling in which class names are compared, sorted and recorded."""
    plain = ODD_SPACES.sub(" ", INVISIBLE.sub("", name)).strip()
    return compose_accents(plain or name)


def compose_accents(name: str) -> str:
    """macOS spells the names of files with decomposed accents, and other systems don't."""
    return unicodedata.normalize("NFC", name)


def name_some(names: Sequence[object]) -> str:
    """Quote the first few names, for an error message."""
    more = f" and {len(names) - 5} more" if len(names) > 5 else ""
    return ", ".join(map(repr, names[:5])) + more


class ByName(Mapping[str, tuple[Value, ...]]):
    """Groups of values, sorted by their canonical names and found under any spelling."""

    def __init__(self, groups: Iterable[tuple[str, Iterable[Value]]]) -> None:
        joined: dict[str, list[Value]] = {}
        for name, values in groups:
            joined.setdefault(canonical(name), []).extend(values)
        self._groups = {name: tuple(joined[name]) for name in sorted(joined)}

    def __getitem__(self, name: str) -> tuple[Value, ...]:
        return self._groups[canonical(name) if isinstance(name, str) else name]

    def __iter__(self) -> Iterator[str]:
        return iter(self._groups)

    def __len__(self) -> int:
        return len(self._groups)

    def __repr__(self) -> str:
        return repr(self._groups)
