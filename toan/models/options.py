"""A model's options are its constructor's keywords. Here they are checked, listed and recorded."""

import inspect
import json
from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import Any

import numpy as np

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

# `config` takes these from the encoder that was built, or uses their names itself.
_NOT_RECORDED = {"encoder", "backbone", "pretrained", "name", "class", *ENCODER_OPTIONS}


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
    """The keywords and defaults that belong to the method, and not to its encoder."""
    others = {*_NOT_RECORDED, "pooled", "backbones"}
    keywords = reversed(constructor_keywords(cls).items())
    return {name: default for name, default in keywords if name not in others}


def model_options(cls: type) -> dict[str, Option]:
    """The class's own keywords whose default is a number, a string or a bool, for flags."""
    return {
        name: replace(OPTIONS[name], default=default)
        if name in OPTIONS and hasattr(cls, "builtin_name")
        else Option(default, "")
        for name, default in own_keywords(cls).items()
        if isinstance(default, int | float | str)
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

    recorded = {}
    for name, value in arguments.items():
        if name not in _NOT_RECORDED:
            try:
                recorded[name] = json.loads(json.dumps(value, default=_number))
            except (TypeError, ValueError):  # a module or a function, say
                continue
    return recorded


def _number(value: object) -> Any:
    if not isinstance(value, np.number | np.bool_):
        raise TypeError
    return value.item()
