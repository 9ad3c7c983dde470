"""From what was asked for to a checked run: its configuration, model and samplers."""

import hashlib
from collections.abc import Mapping
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any

import torch
from torch import nn

from toan import data, runs
from toan.data import Catalog, EpisodeSampler, ImageSet, Split
from toan.errors import InputError
from toan.evaluation.protocol import SPLIT_SEED
from toan.models import MODELS, FewShotModel, module_of
from toan.models.encoders import CUSTOM
from toan.runs import formats
from toan.runtime.console import remark
from toan.training import first_model, resuming
from toan.training.recipes import RECIPES, Start
from toan.training.request import Request
from toan.training.settings import Functions, Settings, flag

Config = Mapping[str, Any]


@dataclass(frozen=True)
class Plan:
    config: dict[str, Any]
    settings: Settings
    model: FewShotModel
    train: EpisodeSampler
    val: EpisodeSampler | None


def plan_new_run(request: Request, backend: str, device: torch.device, processes: int) -> Plan:
    given = request.settings
    recipe = RECIPES[given.get("recipe", Settings.recipe)]
    _check_applicable(given, request.functions)
    digest = _describe_weights(request.init) if request.init else {}
    catalog = data.open_dataset(request.data, bool(request.crop), request.split)
    split_seed = data.SPLIT_SEED
    if request.split_seed is not None:
        split_seed = SPLIT_SEED.check("split_seed", request.split_seed)
    split = data.resolve_split(catalog, request.split, split_seed)

    torch.manual_seed(given.get("seed", Settings.seed))
    model = first_model.for_new_run(request, recipe, backend).to(device)
    first_model.check_trainable(model)
    origin = runs.origin(module_of(model))

    images = _load_images(catalog, split, model, given)
    # Only the caller knows where a module's weights come from, and says so with pretrain=0.
    declared_trained = isinstance(request.model, nn.Module) and given.get("pretrain") == 0
    start = Start(
        images["train"].counts,
        processes,
        trained=origin is not None or declared_trained or _has_pretrained_backbone(model),
        has_encoder=model.has_encoder,
    )
    settings = recipe.settings(given, start)
    settings.check(processes)
    train, val = _samplers(catalog, images, settings, model)

    config: dict[str, Any] = {
        "format": runs.FORMAT,
        "model": model.config,
        "training": asdict(settings),
        "data": {"name": catalog.name, "cropped": catalog.cropped}
        | _describe_images(images, data.READER),
        "split": {"source": split.source, "seed": split_seed}
        | {part: list(getattr(split, part)) for part in data.PARTS},
    }
    if functions := request.functions.given():
        config["functions"] = functions
    if origin:
        config["init"] = {"name": Path(origin.run).name, **digest, **origin.seen}
    return Plan(config, settings, model, train, val)


def plan_resumed_run(
    request: Request,
    run: Path,
    has_checkpoint: bool,
    backend: str,
    device: torch.device,
    processes: int,
) -> Plan:
    """The request must agree with the run's configuration, but may leave anything out."""
    recorded = runs.read_config(run)
    settings = resuming.recorded_settings(recorded, run)
    if request.init:
        resuming.check_same_parent(_describe_weights(request.init), recorded.get("init"))
    torch.manual_seed(settings.seed)
    model = _resumed_model(request, run, recorded, settings, has_checkpoint, backend).to(device)
    first_model.check_trainable(model)
    resuming.check_same_functions(request.functions.given(), recorded.get("functions", []))

    split = runs.recorded_split(recorded)
    opened = data.open_dataset(
        request.data, recorded["data"]["cropped"], request.split or split.folder
    )
    reader = recorded["data"]["reader"]
    catalog = data.as_first_named(opened, [*split.train, *split.val, *split.test], reader)
    if catalog is opened:  # otherwise the run's class names remain those of its first reader
        reader = data.READER
    if request.split is not None:
        requested = data.resolve_split(catalog, request.split, recorded["split"]["seed"])
        resuming.check_same_split(requested, split)
    images = _load_images(catalog, split, model, vars(settings))
    _check_same_images(catalog, images, recorded["data"])

    if (episodes := request.settings.get("episodes", 0)) > settings.episodes:
        remark(f"Extending the run: --episodes was {settings.episodes}, and is now {episodes}.")
        settings = replace(settings, episodes=episodes)
    settings.check(processes)
    config = recorded | {
        "training": recorded["training"] | asdict(settings),
        "data": recorded["data"] | _describe_images(images, reader),
    }
    return Plan(config, settings, model, *_samplers(catalog, images, settings, model))


def _resumed_model(
    request: Request,
    run: Path,
    recorded: Config,
    settings: Settings,
    has_checkpoint: bool,
    backend: str,
) -> FewShotModel:
    """The run's model. Without a checkpoint to replace them, it has the run's first weights."""
    if first_model.is_built_by_user(request):
        request = replace(request, settings=vars(settings) | dict(request.settings))
        model = first_model.users_module(request, backend, recorded["model"].get("image_size"))
        keys = formats.as_stored(model.config, recorded["model"])
        if has_checkpoint and keys["name"] == CUSTOM:
            keys = resuming.without_own_arguments(keys, recorded["model"])
        resuming.check_same_options(request, keys, recorded, settings)
        if request.init and not has_checkpoint:
            runs.load_start(request.init, module_of(model))
    else:
        keys = resuming.model_keys(request, recorded["model"])
        resuming.check_same_options(request, keys, recorded, settings)
        if "init" in recorded and not has_checkpoint:
            if not request.init:
                parent = recorded["init"].get("name")
                raise InputError(f"the run has no checkpoint yet, so give its --init ({parent})")
            return first_model.for_new_run(request, RECIPES[settings.recipe], backend)
        model = first_model.from_config(request, recorded, run, backend, first=not has_checkpoint)
    runs.check_model(run, module_of(model))
    return model


def _check_applicable(given: Config, functions: Functions) -> None:
    """Refuse a setting that the run would ignore."""
    chosen = given.get("recipe", Settings.recipe)
    for name, recipe in RECIPES.items():
        for setting in recipe.own_settings:
            if given.get(setting) and name != chosen:
                raise InputError(f"{flag(setting)} needs --recipe {name}, and this is {chosen}")
    if functions.optimizer and "lr" in given:
        raise InputError("your optimizer sets its own rate, so leave out lr")
    if functions.scheduler and "halve_every" in given:
        raise InputError("your scheduler sets the rates, so leave out halve_every")


def has_given_weights(request: Request, model: FewShotModel) -> bool:
    """False only where the first weights are known to be random: a new built-in model's."""
    is_built_in = request.model is None or request.model in MODELS.values()
    return not is_built_in or request.init is not None or _has_pretrained_backbone(model)


def _has_pretrained_backbone(model: FewShotModel) -> bool:
    if not model.has_encoder:
        return False
    frozen = not any(p.requires_grad for p in model.encoder.parameters())
    return frozen or model.config["backbone"].startswith("timm:")


def _load_images(
    catalog: Catalog, split: Split, model: FewShotModel, given: Config
) -> dict[str, ImageSet]:
    """The images of the training classes, and of the validation classes if the run validates."""
    size = given.get("resize") or model.image_size
    if size < model.image_size:
        raise InputError(
            f"--resize must be at least the model's image size, {model.image_size}; got {size}"
        )
    images = {"train": data.load_images(catalog, split.train, size)}
    if given.get("val_episodes") != 0 and len(split.val) > 1:
        images["val"] = data.load_images(catalog, split.val, size)
    return images


def _check_same_images(catalog: Catalog, images: Mapping[str, ImageSet], recorded: Config) -> None:
    for part, image_set in images.items():
        fingerprint = recorded.get("fingerprints", {}).get(part)
        try:
            data.check_same_images(catalog, image_set, fingerprint, recorded["reader"])
        except InputError as error:
            raise InputError(f"{part} classes: {error}") from None


def _samplers(
    catalog: Catalog, images: Mapping[str, ImageSet], settings: Settings, model: FewShotModel
) -> tuple[EpisodeSampler, EpisodeSampler | None]:
    def sampler(part: str, image_set: ImageSet, ways: int, shots: int, queries: int) -> Any:
        try:
            return EpisodeSampler(
                image_set, ways, shots, queries, settings.seed, model.device, fresh=part == "train"
            )
        except InputError as error:
            raise InputError(f"{part} classes of {catalog.root}: {error}") from None

    train = sampler("train", images["train"], settings.ways, settings.shots, settings.queries)
    if "val" not in images:
        return train, None
    # Training with more ways than there are validation classes is common, and no fault.
    ways = settings.val_ways or min(settings.ways, len(images["val"].classes))
    shots = settings.val_shots or settings.shots
    queries = settings.val_queries or settings.queries
    return train, sampler("val", images["val"].centre(model.image_size), ways, shots, queries)


def _describe_images(images: Mapping[str, ImageSet], reader: int) -> dict[str, Any]:
    return {
        "fingerprints": {part: image_set.fingerprint for part, image_set in images.items()},
        "marks": {part: image_set.marks() for part, image_set in images.items()},
        "reader": reader,
    }


def _describe_weights(run: Path) -> dict[str, Any]:
    """What a run records of the one that it starts from. A digest outlives any path."""
    runs.read_config(run)  # these two say what is wrong, if it is no run
    runs.read_weights(run)
    folder = runs.locate(run).resolve()
    digest = hashlib.sha256((folder / runs.WEIGHTS).read_bytes()).hexdigest()
    return {"name": folder.name, "sha256": digest}
