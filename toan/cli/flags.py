"""Flags and value types that several commands share."""

import argparse
from collections.abc import Callable, Iterable, Mapping
from pathlib import Path
from typing import Any, get_args

from toan.files import user_path
from toan.runs import PACKAGED
from toan.runtime.compute import Compute
from toan.runtime.options import Option
from toan.runtime.user_code import import_class
from toan_kernels.backends import Backend

DATA_HELP = "a folder of class folders, or CUB, Stanford Dogs, Stanford Cars or NABirds as shipped"
RUN_HELP = f"a folder from `toan train`, or the packaged {' or '.join(PACKAGED)}"
SPLIT_HELP = "a split's name, such as cub_dn4, or a folder with train.txt, val.txt and test.txt"


def path(text: str) -> Path:
    return user_path(text)


def _bounded(kind: type, holds: Callable[[Any], bool], expected: str) -> Callable[[str], Any]:
    def parse(text: str) -> Any:
        try:
            if holds(value := kind(text)):
                return value
        except ValueError:
            pass
        raise argparse.ArgumentTypeError(f"expected {expected}, got {text!r}")

    return parse


def at_least(least: int) -> Callable[[str], Any]:
    return _bounded(int, lambda n: least <= n < 2**63, f"a whole number of {least} or more")


def add_number(
    parser: argparse._ActionsContainer, flag: str, kind: Callable[[str], Any], text: str
) -> None:
    parser.add_argument(flag, type=kind, metavar="N", help=text)


def add_option(
    parser: argparse._ActionsContainer,
    name: str,
    option: Option,
    default: object = None,
    checked: bool = True,
) -> None:
    """A flag that is None unless given. `default` is for the help, where the option's won't do."""
    if default is None and option.kind is not bool:
        default = option.default
    text = option.help + ("" if default is None else f" ({default})")
    how: dict[str, Any] = {"type": option.kind, "metavar": "N"}
    if option.choices:
        how = {"choices": option.choices}
    elif option.kind is bool:
        how = {"action": argparse.BooleanOptionalAction}
    elif checked and option.kind is int:
        how["type"] = at_least(option.lowest)
    elif checked:
        how["type"] = _bounded(option.kind, option.allows, option.expected)
    parser.add_argument(f"--{name.replace('_', '-')}", help=text.replace("%", "%%"), **how)


def add_options(parser: argparse._ActionsContainer, options: Mapping[str, Option]) -> None:
    for name, option in options.items():
        add_option(parser, name, option)


def add_crop(parser: argparse._ActionsContainer, default: str) -> None:
    parser.add_argument(
        "--crop",
        action=argparse.BooleanOptionalAction,
        help=f"crop images to their bounding boxes ({default})",
    )


def add_own_model(parser: argparse._ActionsContainer) -> None:
    parser.add_argument(
        "--model",
        metavar="FILE.py:CLASS",
        help="the class of a model of your own; a run or a classifier holds no code",
    )


def own_model(args: argparse.Namespace) -> Any:
    """The class that `--model` names, or None."""
    return None if args.model is None else import_class(args.model)


def add_compute(parser: argparse.ArgumentParser, graphs: bool = True) -> None:
    group = parser.add_argument_group("computing")
    group.add_argument(
        "--backend", choices=get_args(Backend), default="auto", help="of the ops (auto)"
    )
    group.add_argument(
        "--device", default="auto", help="cpu, cuda, cuda:N or mps (CUDA if present)"
    )
    if graphs:
        group.add_argument("--no-graphs", action="store_true", help="don't replay CUDA graphs")
    parser.set_defaults(no_graphs=not graphs)


def compute(args: argparse.Namespace) -> Compute:
    return Compute(args.backend, args.device, not args.no_graphs)


def given(args: argparse.Namespace, names: Iterable[str]) -> dict[str, Any]:
    """Those of the named flags that are on the command line."""
    return {name: value for name in names if (value := getattr(args, name)) is not None}


def keywords(args: argparse.Namespace, *but: str) -> dict[str, Any]:
    """All the flags that were given, for the function whose keywords they are."""
    return given(args, (name for name in vars(args) if name not in ("command", *but)))
