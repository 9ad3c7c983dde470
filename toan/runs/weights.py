"""Whether stored weights fit a model, and the state dict that puts them into it."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from torch import Tensor, nn
from torch.nn.parameter import is_lazy

from toan.errors import InputError
from toan.runs.formats import upgrade_scalars
from toan.runtime.packing import unpack, without_extra_state

COMPILED = "_orig_mod."  # torch.compile puts this into the names of the weights that it wraps


def check_fit(target: Mapping[str, Any], stored: Mapping[str, Any], path: Path) -> None:
    """Refuse unless both state dicts have the same names and shapes."""
    for name in sorted(target.keys() | stored.keys()):
        if name in stored and name in target and is_lazy(target[name]):
            continue  # a lazy layer takes its shape from the weights
        wanted, found = _describe(target, name), _describe(stored, name)
        if wanted != found:
            raise InputError(
                f"{path} doesn't fit the model: {name} is {found} in the file "
                f"and {wanted} in the model"
            )


def fit(module: nn.Module, stored: Mapping[str, Tensor], path: Path) -> dict[str, Any]:
    """What `load_state_dict` takes, from `packed_state` of a model that is built like `module`.

    It doesn't matter which parts of either model were compiled.
    """
    target = module.state_dict()
    stored = upgrade_scalars(uncompiled(target), uncompiled(stored))
    check_fit(without_extra_state(uncompiled(target)), without_extra_state(stored), path)
    return {
        name: stored[plain] if plain in stored else unpack(f"{plain}/json", stored)
        for name, plain in zip(target, uncompiled(target), strict=True)
    }


def uncompiled(state: Mapping[str, Any]) -> dict[str, Any]:
    return {name.replace(COMPILED, ""): value for name, value in state.items()}


def _describe(state: Mapping[str, Any], name: str) -> str:
    if name not in state:
        return "absent"
    return "lazy" if is_lazy(state[name]) else str(list(state[name].shape))
