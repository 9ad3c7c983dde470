"""What a stored model is, so that loading can tell whether it has rebuilt the same one.

Runs and classifiers hold weights but no code. Equal names and shapes don't show that two models
compute the same: one may have a hook, a layer without weights, or another `forward`. So a record
holds what the model computes on generated images, the probe, and that alone decides. The class
and its arguments word the error, and stand in only where a file has no probe.
"""

import copy
import threading
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.parameter import is_lazy

from toan.errors import InputError
from toan.models import FewShotModel, create_model, module_of
from toan.models.create import set_backend
from toan.models.encoders import CUSTOM
from toan.models.modes import evaluating
from toan.models.options import LITERALS, same_as_json
from toan.models.timm_backbone import STORED
from toan.runs import formats
from toan.runs.weights import fit
from toan.runtime.generators import restoring_generators, seed_generators

# Ways, shots, and queries a class. Two shots show how a model combines them. A hub's backbone is
# large, and the code around it is ours, so it gets the smallest episode that there is.
PROBE = (3, 2, 1)
HUB_PROBE = (2, 1, 1)
MOST_PROBE_IMAGES = 10_000

# What a probe may hold: the logits for each form of a support set, the scores, and some features.
OUTPUTS = ("logits", "labelled", "scores", "features")
PROBED_FEATURES = 64

# How far an output may move: this share of its spread, and a tenth of it of its size, since an
# offset that all values have is rounded too. The first allows for float32 sums in another order.
# The second is for a model that can't be had in float32, and so may run in TF32 or half precision.
FLOAT32_TOLERANCE = 1e-3
ROUGH_TOLERANCE = 1e-1

# A model whose arguments are all within this is cheap to build before its size is checked.
SMALL_ARGUMENT = 1024
LARGEST_IMAGE_SIZE = 4096

Weights = Mapping[str, Any]

# A probe changes settings of the whole process. Two at once would put back each other's changes.
_probing = threading.RLock()


class OtherModel(InputError):
    """The probe shows that a model is not the one that was stored."""


class Probe(NamedTuple):
    outputs: dict[str, Tensor]
    rough: bool  # whether they may have been computed in less than float32


def take(
    model: FewShotModel,
    *,
    weights: Weights | None = None,
    episode: Sequence[int] | None = None,
    features: bool = False,
    elsewhere: bool = False,
) -> dict[str, Any]:
    """The record of a model, in types that JSON has. The model is left as it was.

    Args:
        weights: the state dict that is being stored, if the model now has another.
        episode: (ways, shots, queries) that the model is known to take. It becomes the probe's
            shape if the model fails on the usual one, as a head for five ways alone would.
        features: whether the file holds features, which a later `encode` must then match.
        elsewhere: whether the weights stay out of the file, on a model hub.
    """
    shape: Sequence[int] = HUB_PROBE if elsewhere else PROBE
    names = ["logits"] if elsewhere else ["logits", "labelled", "scores"]
    names += ["features"] if features else []
    with _holding(model, weights):
        if episode is not None and not _takes(model, shape):
            shape = episode
        first, again = (_probe(model, shape, names, weights) for _ in range(2))
    record: dict[str, Any] = {"model": dict(model.config)}
    # A model that differs from itself, by a generator of its own, has no output to record.
    if _disagreement(again, first) is None:
        outputs = {name: values.tolist() for name, values in first.outputs.items()}
        record["probe"] = {"episode": list(shape), **outputs, "in_place": first.rough}
    return record


def check(
    model: FewShotModel, stored: Mapping[str, Any], path: Path, *, weights: Weights | None = None
) -> None:
    """Refuse a model that is not the one of the record `stored`. The model is left as it was.

    `weights` are the file's, if they aren't in the model yet.
    """
    try:
        config, probe = dict(stored["model"]), stored.get("probe")
        if probe is not None:
            shape, expected = _read_probe(probe)
    except (LookupError, TypeError, ValueError) as error:
        raise InputError(f"{path} is damaged: its model's record is unreadable ({error})") from None

    other = _other_description(formats.as_stored(model.config, config), config)
    hint = f". It was saved from a model {other}" if other else ""
    if weights is not None:
        try:
            weights = fit(module_of(model), weights, path)
        except InputError as error:
            raise InputError(f"{error}{hint}") from None
    if probe is None:
        if other:
            raise InputError(f"{path} was saved from a model {other}")
        return
    with _holding(model, weights):
        found = _probe(model, shape, list(expected.outputs), weights)
    if name := _disagreement(found, expected):
        raise OtherModel(
            f"{path} was saved from a model that computes something else: on a fixed episode its "
            f"{'logits with labels' if name == 'labelled' else name} began "
            f"{_first(expected.outputs[name])}, and this model's begin "
            f"{_first(found.outputs.get(name))}{hint}. If it had a hook, a changed layer, or other "
            "code or arguments, pass it as it was built (model=)"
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
            outline = create_model(**{**config, "pretrained": STORED})
    except (InputError, TypeError, RuntimeError) as error:
        raise InputError(f"can't build the model of {path}: {error}") from None
    fit(outline, weights, path)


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


def _probe(
    model: FewShotModel, shape: Sequence[int], names: Sequence[str], weights: Weights | None
) -> Probe:
    """From a float32 copy on the CPU, so that the model's device and type don't matter."""
    # The user's code may hold what can't be copied, or insist on its device or type.
    with suppress(Exception):
        outputs = _outputs(_float32_copy(model, weights), shape, names)
        return Probe(outputs, rough=_has_rounded_buffers(module_of(model)))
    return Probe(_outputs(model, shape, names), rough=True)


def _takes(model: FewShotModel, shape: Sequence[int]) -> bool:
    try:
        _outputs(_float32_copy(model, None), shape, ["logits"])
    except Exception:
        return False
    return True


def _has_rounded_buffers(module: nn.Module) -> bool:
    """Whether it has buffers in half precision that no file holds, and so none can restore."""
    half = {name for name, b in module.named_buffers() if b.is_floating_point() and b.itemsize < 4}
    return bool(half and half - module.state_dict().keys())


def _float32_copy(model: FewShotModel, weights: Weights | None) -> FewShotModel:
    twin = copy.deepcopy(model).to("cpu", torch.float32)
    if weights is not None:  # a half-precision model has rounded them
        module_of(twin).load_state_dict(weights)
    set_backend(twin, "torch")
    return twin


def _outputs(model: FewShotModel, shape: Sequence[int], names: Sequence[str]) -> dict[str, Tensor]:
    """Stored records depend on these inputs, so they must never change."""
    support, query = (x.to(model.device) for x in probe_episode(shape, model.image_size))
    ways, shots = support.shape[:2]
    with _repeatable(model.device), evaluating(model):
        logits = model(support, None, query)
        outputs = {"logits": logits}
        if "labelled" in names:
            # In reverse order, and with a shot fewer in the first class, if it has two.
            rows = torch.arange(1 if shots > 1 else 0, ways * shots, device=model.device).flip(0)
            with suppress(Exception):  # a model that takes only even shots can still be trained
                outputs["labelled"] = model(support.flatten(0, 1)[rows], rows // shots, query)
        if "scores" in names:  # of fixed logits, since a softmax would magnify the others' rounding
            fixed = torch.linspace(-3, 3, logits.numel(), dtype=logits.dtype, device=logits.device)
            with suppress(Exception):  # training never calls it
                outputs["scores"] = model.scores(fixed.view(ways, -1).T)
        if "features" in names:
            features = model.encode(query[:1]).flatten()
            outputs["features"] = features[:: max(1, len(features) // PROBED_FEATURES) | 1]
    return {name: values.to("cpu", torch.float32) for name, values in outputs.items()}


@contextmanager
def _repeatable(device: torch.device) -> Iterator[None]:
    """Seed the global generators and turn off rounding shortcuts, and put all back afterwards."""
    with _probing, ExitStack() as stack:
        stack.enter_context(restoring_generators(device))
        seed_generators(0)
        stack.enter_context(torch.autocast(device.type, enabled=False))
        # Under a lowered matmul precision, oneDNN computes float32 products in bfloat16.
        stack.callback(setattr, torch.backends.mkldnn, "enabled", torch.backends.mkldnn.enabled)
        torch.backends.mkldnn.enabled = False  # type: ignore[assignment]
        yield


@contextmanager
def _holding(model: FewShotModel, weights: Weights | None) -> Iterator[None]:
    """Lend `weights` to the model, in place: a hook may refer to it even from a copy."""
    if weights is None:
        yield
        return
    module = module_of(model)
    own = {k: copy.deepcopy(v) for k, v in module.state_dict().items() if not is_lazy(v)}
    try:
        module.load_state_dict(weights)
        yield
    finally:
        module.load_state_dict({**weights, **own})


def _disagreement(found: Probe, expected: Probe) -> str | None:
    """The name of the first output that differs by more than rounding does."""
    share = ROUGH_TOLERANCE if found.rough or expected.rough else FLOAT32_TOLERANCE
    for name, wanted in expected.outputs.items():
        values = found.outputs.get(name)
        if values is None or values.shape != wanted.shape:
            return name
        finite = wanted.nan_to_num(nan=0, posinf=0, neginf=0)
        scale = float(finite.max() - finite.min() + finite.abs().max() / 10)
        if not torch.allclose(values, wanted, rtol=0, atol=share * scale + 1e-6, equal_nan=True):
            return name
    return None


def _read_probe(probe: Mapping[str, Any]) -> tuple[Sequence[int], Probe]:
    ways, shots, queries = shape = probe["episode"]
    outputs = {n: torch.tensor(probe[n], dtype=torch.float32) for n in OUTPUTS if n in probe}
    logits = outputs["logits"]
    if not all(type(count) is int and count > 0 for count in shape):
        raise ValueError(f"its episode is {shape}")
    if ways * (shots + queries) > MOST_PROBE_IMAGES or logits.shape != (ways * queries, ways):
        raise ValueError(f"logits {list(logits.shape)} for an episode {shape}")
    if not all(values.numel() for values in outputs.values()):
        raise ValueError("an output of its probe is empty")
    return shape, Probe(outputs, bool(probe.get("in_place")))


def _other_description(config: Mapping[str, Any], stored: Mapping[str, Any]) -> str | None:
    """How the stored model's class or arguments differ from this one's, in words."""
    now, then = (c.get("class", c.get("name")) for c in (config, stored))
    if now != then:
        return f"of class {then}, and this one is {now}"
    for key in sorted(config.keys() & stored.keys() - {"freeze_backbone", LITERALS}):
        if not same_as_json(config[key], stored[key]):
            return f"with {key}={stored[key]!r}, and this one has {key}={config[key]!r}"
    return None


def _first(values: Tensor | None) -> str:
    if values is None:
        return "with an error"
    return ", ".join(f"{value:.5g}" for value in values.flatten()[:3].tolist())
