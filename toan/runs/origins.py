"""Which run a model in memory comes from, and so which classes it has seen."""

import os
from collections.abc import Mapping
from typing import Any, NamedTuple

from torch import nn

from toan.data import canonical
from toan.runs.folder import SEEN_PARTS

_ORIGIN = "_toan_origin"  # the attribute of a layer that holds its Origin


class Origin(NamedTuple):
    """What a trained or loaded model knows of its run, so that it is tested as the run would be."""

    run: str
    config: dict[str, Any]
    seen: dict[str, list[str]]  # the classes that trained or chose its weights, or its ancestors'
    episode: int | None


def origin(model: nn.Module) -> Origin | None:
    """The run of a model, or of the first part of it that has one, with all that any part saw."""
    each = (vars(layer).get(_ORIGIN) for layer in model.modules())
    found = list({id(one): one for one in each if one is not None}.values())
    if not found:
        return None
    seen = {part: sorted({c for one in found for c in one.seen[part]}) for part in SEEN_PARTS}
    return found[0]._replace(seen=seen)


def remember(
    model: nn.Module,
    run: str | os.PathLike[str],
    config: dict[str, Any],
    notes: Mapping[str, Any] | None = None,
) -> None:
    """Mark a model as `run`'s. `notes` are those of the run's weights, if it has been given them.

    Every layer is marked, so that a wrapper, or another model built on its encoder, knows too.
    """
    notes = notes or {}
    validated = notes.get("val_accuracy") is not None
    own = {"train": config["split"]["train"], "val": config["split"]["val"] if validated else []}
    parent = config.get("init", {})
    seen = {p: sorted(set(map(canonical, [*own[p], *parent.get(p, ())]))) for p in SEEN_PARTS}
    known = Origin(os.fspath(run), config, seen, notes.get("episode"))
    for layer in model.modules():
        vars(layer)[_ORIGIN] = known
