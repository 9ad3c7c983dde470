"""From what was asked for to a checked run: its configuration, model and samplers."""

from collections.abc import Mapping
from dataclasses import asdict, dataclass, field, fields
from pathlib import Path
from typing import Any

import torch

from toan import runs
from toan.data import Catalog, EpisodeSampler, Split, load_images, open_dataset, resolve_split
from toan.data.splits import PARTS, name_some
from toan.errors import InputError
from toan.models import FewShotModel, create_model
from toan.training.console import remark
from toan.training.settings import Settings


@dataclass(frozen=True)
class Request:
    """What the user gave. The rest comes from the run being resumed, or else from the defaults."""

    data: Path
    model: Mapping[str, Any] = field(default_factory=dict)  # "name" and create_model's options
    training: Mapping[str, Any] = field(default_factory=dict)  # fields of Settings
    split: str | None = None
    crop: bool | None = None


@dataclass(frozen=True)
class Plan:
    config: dict[str, Any]
    settings: Settings
    model: FewShotModel
    train: EpisodeSampler
    val: EpisodeSampler | None


def recorded_split(config: Mapping[str, Any]) -> Split:
    return Split(**{key: config["split"][key] for key in (*PARTS, "source")})


def make_plan(
    request: Request,
    recorded: Mapping[str, Any] | None,
    *,
    backend: str,
    device: torch.device,
    processes: int,
    pretrained: bool,
) -> Plan:
    """`recorded` is the configuration of the run to resume, which the request must agree with."""
    if recorded:
        _check_same_options(request, recorded)
        known = {f.name for f in fields(Settings)} & recorded["training"].keys()
        settings = Settings(**{**{k: recorded["training"][k] for k in known}, **request.training})
        options, crop = recorded["model"], recorded["data"]["cropped"]
    else:
        settings = Settings.with_defaults(request.training, processes)
        options, crop = request.model, bool(request.crop)
    settings.check(processes)

    catalog = open_dataset(request.data, crop)
    if recorded and request.split is None:
        split = recorded_split(recorded)
    else:
        split = resolve_split(catalog, request.split, settings.seed)
    if recorded:
        _check_same_split(split, recorded_split(recorded))

    torch.manual_seed(settings.seed)
    model = create_model(**options, backend=backend, pretrained=pretrained).to(device)
    if not any(p.requires_grad for p in model.parameters()):
        raise InputError(f"{model.config['name']} with a frozen backbone has nothing to train")

    samplers = {"train": _sampler(catalog, "train", split.train, settings, model, device)}
    if settings.val_episodes and len(split.val) > 1:
        samplers["val"] = _sampler(catalog, "val", split.val, settings, model, device)
    config: dict[str, Any] = {
        "format": runs.FORMAT,
        "model": model.config,
        "training": asdict(settings),
        "data": {
            "name": catalog.name,
            "cropped": catalog.cropped,
            "fingerprints": {part: s.image_set.fingerprint for part, s in samplers.items()},
        },
        "split": {"source": split.source} | {part: list(getattr(split, part)) for part in PARTS},
    }
    if recorded:
        for part, fingerprint in config["data"]["fingerprints"].items():
            if recorded["data"].get("fingerprints", {}).get(part) != fingerprint:
                raise InputError(
                    f"can't resume: the images of the {part} classes in {catalog.root} "
                    "are not the ones that the run began with"
                )
        if settings.episodes > (before := recorded["training"]["episodes"]):
            remark(f"Extending the run: --episodes was {before}, and is now {settings.episodes}.")
        config = {**recorded, "training": recorded["training"] | config["training"]}
    return Plan(config, settings, model, samplers["train"], samplers.get("val"))


def _sampler(
    catalog: Catalog,
    part: str,
    classes: tuple[str, ...],
    settings: Settings,
    model: FewShotModel,
    device: torch.device,
) -> EpisodeSampler:
    # Training with more ways than there are validation classes is common, and no fault.
    ways = min(settings.ways, len(classes)) if part == "val" else settings.ways
    images = load_images(catalog, classes, model.image_size)
    try:
        return EpisodeSampler(images, ways, settings.shots, settings.queries, settings.seed, device)
    except InputError as error:
        raise InputError(f"{part} classes of {catalog.root}: {error}") from None


def _check_same_options(request: Request, recorded: Mapping[str, Any]) -> None:
    given = {**request.model, **request.training, "crop": request.crop}
    had = {**recorded["model"], **recorded["training"], "crop": recorded["data"]["cropped"]}
    if given.get("episodes", 0) > had["episodes"]:
        del given["episodes"]  # nothing before a run's end depends on its length
    differences = [
        f"--{'model' if key == 'name' else key.replace('_', '-')} is {value}, "
        f"but the run has {had.get(key, 'no such option')}"
        for key, value in given.items()
        if value is not None and value != had.get(key)
    ]
    if differences:
        raise InputError(f"can't resume with other settings: {'; '.join(differences)}")


def _check_same_split(split: Split, recorded: Split) -> None:
    for part in PARTS:
        if moved := sorted(set(getattr(split, part)) ^ set(getattr(recorded, part))):
            raise InputError(
                f"can't resume with another --split: {split.source} and the run's "
                f"{recorded.source} differ in the {part} classes {name_some(moved)}"
            )
