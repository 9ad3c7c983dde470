"""Nested state as named tensors, which safetensors can store without pickling anything.

An optimiser's state, and a module's extra state, mix tensors with numbers, strings, lists and
dicts. `pack(name, state)` stores the tensors as NAME/0, NAME/1, …, and the rest as JSON in NAME.
"""

import json
from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from toan.errors import InputError

EXTRA_STATE = "_extra_state"  # in a state_dict, the last part of the key of `get_extra_state()`


def pack(name: str, state: Any) -> dict[str, Tensor]:
    tensors: dict[str, Tensor] = {}

    def describe(value: Any) -> Any:
        if isinstance(value, Tensor):
            number = len(tensors)
            tensors[f"{name}/{number}"] = value
            return {"tensor": number}
        if isinstance(value, Mapping):  # as pairs, because JSON's keys can only be strings
            return {"dict": [[describe(key), describe(item)] for key, item in value.items()]}
        if isinstance(value, tuple):
            return {"tuple": [describe(item) for item in value]}
        if isinstance(value, list):
            return [describe(item) for item in value]
        if isinstance(value, np.number | np.bool_):
            return value.item()
        if value is None or isinstance(value, int | float | str):
            return value
        raise InputError(
            f"can't store {name}: it holds a {type(value).__name__}, and a run takes only "
            "tensors, numbers, strings, None, and lists, tuples and dicts of those"
        )

    text = json.dumps(describe(state)).encode()
    return {name: torch.frombuffer(bytearray(text), dtype=torch.uint8), **tensors}


def unpack(name: str, tensors: Mapping[str, Tensor]) -> Any:
    """The state that `pack(name, state)` put among `tensors`."""

    def rebuild(value: Any) -> Any:
        match value:
            case {"tensor": number}:
                return tensors[f"{name}/{number}"].clone()
            case {"dict": pairs}:
                return {rebuild(key): rebuild(item) for key, item in pairs}
            case {"tuple": items}:
                return tuple(rebuild(item) for item in items)
            case list():
                return [rebuild(item) for item in value]
        return value

    try:
        return rebuild(json.loads(tensors[name].cpu().numpy().tobytes()))
    except (KeyError, ValueError, TypeError) as error:
        raise InputError(f"the stored {name} is missing or damaged: {error!r}") from None


def packed_state(module: nn.Module) -> dict[str, Tensor]:
    """`module.state_dict()`, with any extra state packed. Weights are not copied."""
    tensors: dict[str, Tensor] = {}
    for name, value in module.state_dict().items():
        tensors |= {name: value} if isinstance(value, Tensor) else pack(f"{name}/json", value)
    return tensors


def without_extra_state(tensors: Mapping[str, Any]) -> dict[str, Tensor]:
    """The parameters and buffers, from a `state_dict` or from `packed_state`."""
    return {
        name: tensor
        for name, tensor in tensors.items()
        if name.rpartition(".")[2].partition("/")[0] != EXTRA_STATE
    }
