"""What a stored model is, so that loading can tell whether it has rebuilt the same one.

Runs and classifiers hold weights but no code. Equal names and shapes don't show that two models
compute the same: one may have a hook, a layer without weights, or another `forward`. So a record
holds the model's class and arguments, its logits on a generated episode (the probe), and the
digest of any weights that the file leaves to a model hub.
"""

import copy
import hashlib
import random
import threading
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.parameter import is_lazy

from toan.errors import InputError
from toan.models import Foreign, Model, create_model
from toan.models.create import set_backend
from toan.models.encoders import CUSTOM
from toan.models.modes import evaluating
from toan.runs.weights import fit

# Ways, shots, and queries a class. Two shots show how a model combines them. A hub's backbone is
# large and its digest is checked too, so it gets the smallest episode that there is.
PROBE = (3, 2, 1)
HUB_PROBE = (2, 1, 1)
MOST_PROBE_IMAGES = 10_000

# How far logits may move: this share of their spread, and a tenth of it of their size, since an
# offset that all of them have is rounded too. The first allows for float32 sums in another order.
# The second is for a model that can't be copied, and so may run in TF32 or half precision.
FLOAT32_TOLERANCE = 1e-3
IN_PLACE_TOLERANCE = 1e-1

# A model whose arguments are all within this is cheap to build before its size is checked.
SMALL_ARGUMENT = 1024
LARGEST_IMAGE_SIZE = 4096

Weights = Mapping[str, Any]

# A probe changes settings of the whole process. Two at once would put back each other's changes.
_probing = threading.RLock()


def take(
    model: Model,
    *,
    weights: Weights | None = None,
    episode: Sequence[int] | None = None,
    elsewhere: bool = False,
) -> dict[str, Any]:
    """The record of a model, in types that JSON has. The model is left as it was.

    Args:
        weights: the state dict that is being stored, if the model now has another.
        episode: (ways, shots, queries) that the model is known to take. It becomes the probe's
            shape if the model fails on the usual one, as a head for five ways alone would.
        elsewhere: whether the weights stay out of the file, so that their digest must go in.
    """
    record: dict[str, Any] = {"model": dict(model.config)}
    if elsewhere:
        record["weights_sha256"] = _digest(model.state_dict())
    shape: Sequence[int] = HUB_PROBE if elsewhere else PROBE
    with _holding(model, weights):
        if episode is not None and not _takes(model, shape):
            shape = episode
        logits, in_place = _probe(model, shape, weights)
        again, _ = _probe(model, shape, weights)
    # A model that differs from itself, by a generator of its own, has no output to record.
    if _agree(again, logits, in_place):
        record["probe"] = {"episode": list(shape), "logits": logits.tolist(), "in_place": in_place}
    return record


def check(
    model: Model, stored: Mapping[str, Any] | None, path: Path, *, weights: Weights | None = None
) -> None:
    """Refuse a model that is not the one of the record `stored`. The model is left as it was.

    `weights` are the file's, if they aren't in the model yet. Files of format 1 have no record.
    """
    if stored is None:
        return
    try:
        config, probe = dict(stored["model"]), stored.get("probe")
        if probe is not None:
            shape, expected = _read_probe(probe)
    except (LookupError, TypeError, ValueError) as error:
        raise InputError(f"{path} is damaged: its model's record is unreadable ({error})") from None

    _check_class(model.config, config, path)
    if weights is not None:
        weights = fit(bare(model), weights, path)
    _check_arguments(model.config, config, path)
    if "weights_sha256" in stored and stored["weights_sha256"] != _digest(model.state_dict()):
        raise InputError(
            f"{path} was made with other weights than {config.get('backbone')} now has, so its "
            "features don't match them. Put back that version, or make it again from its photos"
        )
    if probe is None:
        return
    with _holding(model, weights):
        logits, in_place = _probe(model, shape, weights)
    if not _agree(logits, expected, in_place or bool(probe.get("in_place"))):
        raise InputError(
            f"{path} was saved from a model that computes something else: on a fixed episode its "
            f"logits began {_first(expected)}, and this model's begin {_first(logits)}. If it had "
            "a hook, a changed layer, or other code or arguments, pass it as it was built (model=)"
        )


def check_size(config: Mapping[str, Any], weights: Weights | None, path: Path) -> None:
    """Refuse `create_model(**config)` if it would allocate a size that the file doesn't hold."""
    size = config.get("image_size")
    if isinstance(size, int) and size > LARGEST_IMAGE_SIZE:
        raise InputError(
            f"{path} declares an image_size of {size}, and the limit is {LARGEST_IMAGE_SIZE}"
        )
    if weights is None or CUSTOM in (config.get("name"), config.get("backbone")):
        return
    # PyTorch takes a second or more to set up the meta device, which usual models needn't pay.
    if not any(type(v) is int and v > SMALL_ARGUMENT for v in config.values()):
        return
    try:
        with torch.device("meta"):
            outline = create_model(**{**config, "pretrained": False})
    except (InputError, TypeError, RuntimeError) as error:
        raise InputError(f"can't build the model of {path}: {error}") from None
    fit(outline, weights, path)


def bare(model: nn.Module) -> nn.Module:
    """The module whose state dict is stored: the user's own, if `model` is our adapter for it."""
    return model.module if isinstance(model, Foreign) else model


def probe_episode(shape: Sequence[int], size: int) -> tuple[Tensor, Tensor]:
    """Supports [C, K, 3, size, size] and queries [P, 3, size, size], the same on every machine.

    Stored records depend on these pixels, so they must never change. Each channel is a tint, a
    broad wave and a fine one, so that the images differ in colour, layout and texture.
    """
    ways, shots, queries = shape
    images = ways * (shots + queries)
    # RandomState's streams are frozen, unlike those of PyTorch and of NumPy's newer generators.
    draws = np.random.RandomState(0).uniform(-1, 1, (images, 3, 6, 1, 1))
    tint, phase, broad_x, broad_y, fine_x, fine_y = np.moveaxis(draws, 2, 0)
    y, x = np.mgrid[:size, :size]
    broad = np.sin(12 * (broad_x * x + broad_y * y) / size + 3 * phase)
    fine = np.sin(2 * (fine_x * x + fine_y * y))
    pixels = torch.from_numpy(0.5 + 0.2 * tint + 0.2 * broad + 0.1 * fine).float()
    return pixels[: ways * shots].unflatten(0, (ways, shots)), pixels[ways * shots :]


def _probe(model: Model, shape: Sequence[int], weights: Weights | None) -> tuple[Tensor, bool]:
    """The probe's logits, and whether the model itself had to compute them.

    They come from a float32 copy on the CPU, so that the model's device and type don't matter.
    """
    # The user's code may hold what can't be copied, or insist on its device or type.
    with suppress(Exception):
        return _logits(_float32_copy(model, weights), shape), False
    return _logits(model, shape), True


def _takes(model: Model, shape: Sequence[int]) -> bool:
    try:
        _logits(_float32_copy(model, None), shape)
    except Exception:
        return False
    return True


def _float32_copy(model: Model, weights: Weights | None) -> Model:
    twin = copy.deepcopy(model).to("cpu", torch.float32)
    if weights is not None:  # a half-precision model has rounded them
        bare(twin).load_state_dict(weights)
    set_backend(twin, "torch")
    return twin


def _logits(model: Model, shape: Sequence[int]) -> Tensor:
    support, query = (x.to(model.device) for x in probe_episode(shape, model.image_size))
    with _repeatable(model.device), evaluating(model):
        return model(support, None, query).to("cpu", torch.float32)


@contextmanager
def _repeatable(device: torch.device) -> Iterator[None]:
    """Seed the global generators and turn off rounding shortcuts, and put all back afterwards."""
    with _probing, ExitStack() as stack:
        stack.enter_context(torch.random.fork_rng([device] if device.type == "cuda" else []))
        stack.callback(random.setstate, random.getstate())
        stack.callback(np.random.set_state, np.random.get_state())
        torch.default_generator.manual_seed(0)
        random.seed(0)
        np.random.seed(0)
        stack.enter_context(torch.autocast(device.type, enabled=False))
        # Under a lowered matmul precision, oneDNN computes float32 products in bfloat16.
        stack.callback(setattr, torch.backends.mkldnn, "enabled", torch.backends.mkldnn.enabled)
        torch.backends.mkldnn.enabled = False  # type: ignore[assignment]
        yield


@contextmanager
def _holding(model: Model, weights: Weights | None) -> Iterator[None]:
    """Lend `weights` to the model, in place: a hook may refer to it even from a copy."""
    if weights is None:
        yield
        return
    module = bare(model)
    own = {k: copy.deepcopy(v) for k, v in module.state_dict().items() if not is_lazy(v)}
    try:
        module.load_state_dict(weights)
        yield
    finally:
        module.load_state_dict({**weights, **own})


def _agree(logits: Tensor, expected: Tensor, in_place: bool) -> bool:
    if logits.shape != expected.shape:
        return False
    finite = expected.nan_to_num(nan=0, posinf=0, neginf=0)
    scale = float(finite.max() - finite.min() + finite.abs().max() / 10)
    tolerance = (IN_PLACE_TOLERANCE if in_place else FLOAT32_TOLERANCE) * scale
    return torch.allclose(logits, expected, rtol=0, atol=tolerance + 1e-6, equal_nan=True)


def _read_probe(probe: Mapping[str, Any]) -> tuple[Sequence[int], Tensor]:
    ways, shots, queries = shape = probe["episode"]
    logits = torch.tensor(probe["logits"], dtype=torch.float32)
    if not all(type(count) is int and count > 0 for count in shape):
        raise ValueError(f"its episode is {shape}")
    if ways * (shots + queries) > MOST_PROBE_IMAGES or logits.shape != (ways * queries, ways):
        raise ValueError(f"logits {list(logits.shape)} for an episode {shape}")
    return shape, logits


def _check_class(config: Mapping[str, Any], stored: Mapping[str, Any], path: Path) -> None:
    now, then = (c.get("class", c.get("name")) for c in (config, stored))
    if now != then:
        raise InputError(f"{path} was saved from a model of class {then}, and this one is {now}")


def _check_arguments(config: Mapping[str, Any], stored: Mapping[str, Any], path: Path) -> None:
    for key in sorted(config.keys() & stored.keys() - {"freeze_backbone"}):
        if config[key] != stored[key]:
            raise InputError(
                f"{path} was saved from a model with {key}={stored[key]!r}, "
                f"and this one has {key}={config[key]!r}"
            )


def _digest(weights: Mapping[str, Tensor]) -> str:
    digest = hashlib.sha256()
    for name in sorted(weights):
        digest.update(weights[name].to("cpu", torch.float32).contiguous().numpy().data)
    return digest.hexdigest()


def _first(logits: Tensor) -> str:
    return ", ".join(f"{value:.5g}" for value in logits.flatten()[:3].tolist())
