"""One description of a setting, which checks it as a flag, as a keyword and in config.json."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, field, fields
from numbers import Integral, Real
from typing import Any

import numpy as np

from toan.errors import InputError

ABOVE_ZERO = math.ulp(0)  # the smallest positive float: as `least`, it refuses 0 itself


@dataclass(frozen=True)
class Option:
    """One of `choices`, or a value of the default's type.

    With None as the default, the option may be None, and `optional` is its type otherwise.
    A number is under `below`, and at least `least`: by default 1 if it is whole, and else 0.
    """

    default: Any
    help: str
    choices: tuple[str, ...] = ()
    least: float | None = None
    below: float = math.inf
    optional: type = int

    @property
    def kind(self) -> type:
        return self.optional if self.default is None else type(self.default)

    @property
    def expected(self) -> str:
        if self.choices:
            return f"one of {', '.join(self.choices)}"
        if self.kind is bool:
            return "True or False"
        if self.kind is int:
            whole = f"a whole number of {self.lowest} or more"
            return "a positive integer" if self.lowest == 1 else whole
        start = "above 0" if self.lowest == ABOVE_ZERO else f"of {self.lowest:g} or more"
        end = f" and below {self.below:g}" if self.below < math.inf else ""
        return f"a number {start}{end}"

    def allows(self, value: Any) -> bool:
        if self.choices:
            return isinstance(value, str) and value in self.choices
        if self.kind is bool or isinstance(value, bool):
            return self.kind is bool and isinstance(value, bool | np.bool_)
        if self.kind is int:
            return isinstance(value, Integral) and self.lowest <= int(value) < 2**63
        return isinstance(value, Real) and bool(self.lowest <= value < self.below)

    def check(self, name: str, value: Any) -> Any:
        """The value as a type that JSON has."""
        if not self.allows(value):
            raise InputError(f"{name} must be {self.expected}, got {value!r}")
        return self.kind(value)

    def field(self) -> Any:
        """For a dataclass that derives from `Checked`."""
        return field(default=self.default, metadata={"option": self})

    @property
    def lowest(self) -> Any:
        if self.least is not None:
            return self.least
        return 1 if self.kind is int else 0


class Checked:
    """A dataclass whose fields are all options."""

    def __post_init__(self) -> None:
        for name, value in check_all(self.options(), vars(self)).items():
            object.__setattr__(self, name, value)

    @classmethod
    def options(cls) -> dict[str, Option]:
        return {f.name: f.metadata["option"] for f in fields(cls)}  # type: ignore[arg-type]


def check_all(options: Mapping[str, Option], values: Mapping[str, Any]) -> dict[str, Any]:
    """Those of `values` that are among the options, checked."""
    checked = {}
    for name, value in values.items():
        if option := options.get(name):
            unset = value is None and option.default is None
            checked[name] = None if unset else option.check(name, value)
    return checked
