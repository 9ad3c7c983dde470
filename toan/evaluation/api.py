"""`toan.evaluate`: the command's flags as keywords, for any model and data."""

import copy
import hashlib
import math
import os
from typing import Any

import torch
from torch import nn

from toan import runs
from toan.data import Catalog, Data, EpisodeSampler, ImageSet, SplitChoice, load_images
from toan.errors import InputError
from toan.evaluation.accuracy import Accuracy, episode_accuracies
from toan.evaluation.classes import choose_classes
from toan.evaluation.protocol import RESIZE, Protocol
from toan.evaluation.result import Result
from toan.models import FewShotModel, as_few_shot
from toan.models.create import set_backend
from toan.runtime.compute import Compute

DIGEST_SIDE = 16  # of the photos that `Result.photos_digest` covers


def evaluate(
    model: nn.Module | str | os.PathLike[str],
    data: Data,
    *,
    split: SplitChoice = None,
    split_seed: int | None = None,
    classes: str | None = None,
    crop: bool | None = None,
    image_size: int | None = None,
    resize: int | None = None,
    backend: str = "auto",
    device: Any = "auto",
    no_graphs: bool = False,
    **settings: Any,
) -> Result:
    """Measure accuracy on seeded episodes, as `toan evaluate` does. The model is not changed.

    Args:
        model: a run, or a module that is called as `model(support, labels, query)`. One from
            `train` or `load` knows its run's split, as a run does. Any other is tested on the
            classes that `train` would have set aside.
        data: a folder, or a map-style torch Dataset of (image, label).
        classes: "test", "val", "train" or "all".
        image_size: for a module that has no attribute of that name. Default: 84.
        resize: read images at this side, and test on the central `image_size`. Default: the run's.
        settings: `ways`, `shots`, `queries`, `episodes`, `statistics` and `seed`.
    """
    if unknown := settings.keys() - Protocol.options().keys():
        known = ", ".join(Protocol.options())
        raise InputError(f"evaluate has no setting {min(unknown)!r}; it has {known}")
    protocol = Protocol(**{key: value for key, value in settings.items() if value is not None})
    compute = Compute(backend, str(device), not no_graphs)
    with compute.isolated():
        ready = _ready(model, image_size, compute)
        origin = runs.origin(ready)
        resize = _read_size(resize, ready.image_size, origin)
        tested = choose_classes(
            data, origin, split=split, split_seed=split_seed, part=classes, crop=crop
        )
        if tested.part != "all" and len(tested.classes) < protocol.ways:
            raise InputError(
                f"a {protocol.ways}-way episode needs {protocol.ways} classes, but the split has "
                f"{len(tested.classes)} {tested.part} classes: lower --ways, or pass --classes "
                "all if the model has seen none of this data"
            )
        images = load_images(tested.catalog, tested.classes, resize).centre(ready.image_size)
        shape = protocol.ways, protocol.shots, protocol.queries
        sampler = EpisodeSampler(images, *shape, protocol.seed, compute.select_device())
        shares = episode_accuracies(
            ready,
            sampler,
            protocol.episodes,
            statistics=protocol.statistics,
            use_graphs=compute.graphs,
        )
    accuracy = Accuracy.of(shares)
    if math.isnan(accuracy.mean):
        owner = origin.run if origin else "the model"
        raise InputError(f"the weights of {owner} give NaN or infinite logits, so have no accuracy")
    return Result(
        accuracy=accuracy.mean,
        ci95=accuracy.ci95,
        **vars(protocol),
        cropped=tested.catalog.cropped,
        image_size=ready.image_size,
        resize=resize,
        data=tested.catalog.name,
        split=tested.split,
        part=tested.part,
        classes=len(tested.classes),
        training_classes=tested.trained_on,
        model=str(ready.config["name"]),
        trained_episodes=origin.episode if origin else None,
        photos_digest=_photos_digest(tested.catalog, images),
        pixels_digest=images.fingerprint[:16],
        accuracies=(100 * shares).tolist(),
    )


def _ready(
    model: nn.Module | str | os.PathLike[str], image_size: int | None, compute: Compute
) -> FewShotModel:
    """The model on the chosen device and back end: a copy, if the caller's would have to change."""
    device: torch.device = compute.select_device()
    if isinstance(model, str | os.PathLike):
        return as_few_shot(runs.load(model, backend=compute.backend).to(device), image_size)
    ready = as_few_shot(runs.unwrap(model), image_size)
    if ready.device != device or compute.backend != "auto":
        ready = copy.deepcopy(ready).to(device)
        if compute.backend != "auto":
            set_backend(ready, compute.backend)
    return ready


def _read_size(resize: int | None, image_size: int, origin: runs.Origin | None) -> int:
    if resize is None and origin and origin.config["model"].get("image_size") == image_size:
        resize = origin.config["training"].get("resize")
    side: int = image_size if resize is None else RESIZE.check("resize", resize)
    if side < image_size:
        raise InputError(f"--resize must be at least the model's {image_size} pixels, got {side}")
    return side


def _photos_digest(catalog: Catalog, images: ImageSet) -> str:
    """With the settings, this decides the episodes, also for models of different image sizes."""
    digest = hashlib.sha256(str(images.counts).encode())
    for name in images.classes:
        digest.update(catalog.files[name][0].read(DIGEST_SIDE).tobytes())
    return digest.hexdigest()[:16]
