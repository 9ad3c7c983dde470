"""A model's options are its constructor's keywords. Here they are checked, listed and recorded."""

import ast
import inspect
import json
from collections.abc import Iterator, Mapping
from contextlib import suppress
from dataclasses import replace
from typing import Any

import numpy as np

from toan.errors import InputError
from toan.runtime.options import Option

ENCODER_OPTIONS = {
    "image_size": Option(None, "pixels a side (84, or a timm backbone's own)"),
    "freeze_backbone": Option(False, "keep a pretrained backbone fixed"),
}

# What the built-in models' keywords mean and allow. The first value gives only the type: each
# model's default is in its constructor.
OPTIONS = {
    "embedding": Option("shared", "TOMM's d", ("shared", "separate", "none")),
    "key_channels": Option(1, "c', the width of the attention's queries and keys"),
    "value_channels": Option(1, "the width of the attention's values"),
    "bilinear_dim": Option(1, "M, the relation's channels"),
    "groups": Option(1, "N, GPBP's channel groups"),
    "grouping": Option("split", "learned is TOAN-GP*", ("split", "learned")),
    "alignment_loss": Option(
        "none",
        "the MSE of the maps (loss1) or of their channel sums (loss2)",
        ("none", "loss1", "loss2"),
    ),
    "hidden_dim": Option(1, "the width of each piece's MLP"),
    "power_slope": Option(1.0, "η, the slope of the power normalisation"),
    "dropout": Option(0.0, "the share that training drops", below=1),
}

# JSON turns a tuple into a list, and a dict's keys into text. Under this key, `config` has each
# argument that it changed once more, as Python source.
LITERALS = "literals"

# `config` takes these from the encoder that was built, or uses their names itself.
_NOT_RECORDED = {"encoder", "backbone", "pretrained", "name", "class", LITERALS, *ENCODER_OPTIONS}


def check_options(**values: Any) -> None:
    """Refuses a value that a built-in model's keyword doesn't allow."""
    for name, value in values.items():
        OPTIONS[name].check(name, value)


def constructor_keywords(cls: type) -> dict[str, Any]:
    """Each keyword that the class takes, with its default, or None if it has none."""
    return {
        parameter.name: None if parameter.default is parameter.empty else parameter.default
        for parameter in reversed(list(_parameters(cls)))  # so a subclass's default wins
    }


def _parameters(cls: type) -> Iterator[inspect.Parameter]:
    """A constructor with `**keywords` is taken to pass them on to its parent's."""
    for owner in cls.__mro__:
        if "__init__" not in vars(owner):
            continue
        _, *parameters = inspect.signature(vars(owner)["__init__"]).parameters.values()
        yield from (p for p in parameters if p.kind in (p.POSITIONAL_OR_KEYWORD, p.KEYWORD_ONLY))
        if not any(p.kind is p.VAR_KEYWORD for p in parameters):
            return


def own_keywords(cls: type) -> dict[str, Any]:
    """The keywords and defaults that a class's `config` may record, beside the encoder's."""
    others = {*_NOT_RECORDED, "backbones"}
    keywords = reversed(constructor_keywords(cls).items())
    return {name: default for name, default in keywords if name not in others}


def model_options(cls: type) -> dict[str, Option]:
    """The class's own keywords whose default is a number, a string or a bool, for flags."""
    return {
        name: replace(OPTIONS[name], default=default)
        if name in OPTIONS and hasattr(cls, "builtin_name")
        else Option(default, "")
        for name, default in own_keywords(cls).items()
        if isinstance(default, int | float | str) and name != "pooled"
    }


def default_backbone(cls: type) -> Any:
    """The default of the constructor's `encoder`; None if the class makes its encoder itself."""
    return constructor_keywords(cls).get("encoder")


def constructor_arguments(
    cls: type, args: tuple[Any, ...], keywords: Mapping[str, Any]
) -> dict[str, Any]:
    """The arguments of this call of the class, with the defaults, as far as JSON can hold them."""
    signature = inspect.signature(cls.__init__)  # type: ignore[misc]
    _, *parameters = signature.parameters.values()
    positional = [p.name for p in parameters if p.kind is p.POSITIONAL_OR_KEYWORD]
    defaults = {p.name: p.default for p in parameters if p.default is not p.empty}
    arguments = {**defaults, **dict(zip(positional, args, strict=False)), **keywords}

    recorded, literals = {}, {}
    for name, value in arguments.items():
        if name in _NOT_RECORDED:
            continue
        with suppress(TypeError, ValueError, SyntaxError):  # a module or a function, say
            recorded[name] = json.loads(_as_json(value))
            if recorded[name] != value and ast.literal_eval(repr(value)) == value:
                literals[name] = repr(value)
    return {**recorded, LITERALS: literals} if literals else recorded


def with_literals(config: Mapping[str, Any]) -> dict[str, Any]:
    """The recorded arguments as the constructor got them. One that was since changed stays so."""
    arguments = dict(config)
    try:
        for name, source in arguments.pop(LITERALS, {}).items():
            if name in arguments and same_as_json(value := ast.literal_eval(source), config[name]):
                arguments[name] = value
    except (AttributeError, TypeError, ValueError, SyntaxError) as error:
        raise InputError(f"{LITERALS} must map arguments to Python literals: {error}") from None
    return arguments


def same_as_json(a: Any, b: Any) -> bool:
    """Whether a configuration would hold the same for both. So NaN equals NaN, and (1,) is [1]."""
    try:
        return bool(_as_json(a) == _as_json(b) or a == b)
    except (TypeError, ValueError):
        return False


def _as_json(value: Any) -> str:
    return json.dumps(value, default=_number)


def _number(value: object) -> Any:
    if not isinstance(value, np.number | np.bool_):
        raise TypeError
    return value.item()
