"""From what was asked for to a checked run: its configuration, model and samplers."""

import hashlib
from collections.abc import Mapping
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

import torch
from torch import nn

from toan import runs
from toan.data import Catalog, EpisodeSampler, Split, load_images, open_dataset, resolve_split
from toan.data.layouts import Data
from toan.data.splits import PARTS, SplitChoice
from toan.errors import InputError
from toan.evaluation.protocol import SPLIT_SEED
from toan.models import Foreign, Model, as_few_shot, create_model
from toan.models.create import set_backend
from toan.runtime.console import remark
from toan.training import resuming
from toan.training.settings import Settings
from toan.training.start import start_as_a_metric

Config = Mapping[str, Any]


@dataclass(frozen=True)
class Request:
    """What the user gave. The rest comes from the run being resumed, or else from the defaults."""

    data: Data
    model: Mapping[str, Any] = field(default_factory=dict)  # "name" and create_model's options
    training: Mapping[str, Any] = field(default_factory=dict)  # fields of Settings
    split: SplitChoice = None
    crop: bool | None = None
    init: Path | None = None  # the run whose model and weights to start from
    split_seed: int | None = None
    module: nn.Module | None = None  # a model that is built already


@dataclass(frozen=True)
class Plan:
    config: dict[str, Any]
    settings: Settings
    model: Model
    train: EpisodeSampler
    val: EpisodeSampler | None


def make_plan(
    request: Request,
    run: Path,
    recorded: Config | None,
    *,
    backend: str,
    device: torch.device,
    processes: int,
    pretrained: bool,
) -> Plan:
    """`recorded` is the configuration of `run`, to be resumed, which the request must agree with.

    `pretrained` is False when a checkpoint will replace the model's first weights.
    """
    training = {
        **(resuming.recorded_settings(recorded, run) if recorded else {}),
        **request.training,
    }
    parent = _describe_parent(request.init) if request.init else None
    if recorded:
        options = request.model
        if request.module is not None:
            size = options.get("image_size", recorded["model"].get("image_size"))
            options = as_few_shot(request.module, size).config
        others = {"crop": request.crop, "split_seed": request.split_seed}
        resuming.check_same_options({**options, **request.training, **others}, recorded)
        resuming.check_same_parent(
            parent, recorded.get("init"), pretrained and request.module is None
        )
    seed = training.get("seed", Settings.seed)
    crop = recorded["data"]["cropped"] if recorded else bool(request.crop)
    listed = request.split or (runs.recorded_split(recorded).folder if recorded else None)
    catalog = open_dataset(request.data, crop, listed)
    split, split_seed = _choose_split(request, recorded, catalog, seed)

    torch.manual_seed(seed)
    model = _make_model(request, run, recorded, backend, pretrained).to(device)
    if origin := runs.origin(model.module if isinstance(model, Foreign) else model):
        parent = {"name": Path(origin.run).name, **(parent or {}), **origin.seen}
    if not any(p.requires_grad for p in model.parameters()):
        raise InputError(f"{model.config['name']} has nothing to train: all its weights are frozen")
    if training.get("recipe") == "pairs" and not _compares_all_pairs(model):
        raise InputError(
            f"--recipe pairs needs a head with all_pairs, which {model.config['name']} lacks; "
            "use --model bitomm"
        )
    obstacle = _why_not_pretrain(model)
    if recorded:
        settings = Settings(**training)
    else:
        sizes = [len(catalog.files[name]) for name in split.train]
        # Only the caller knows where a module's weights come from.
        vouched = request.module is not None and training.get("pretrain") == 0
        trained = bool(obstacle or parent or vouched)
        settings = Settings.with_defaults(training, processes, sizes, trained)
    settings.check(processes)
    if obstacle and settings.pretrain:
        raise InputError(f"{obstacle}, so leave out --pretrain")

    parts = {"train": split.train}
    if settings.val_episodes and len(split.val) > 1:
        parts["val"] = split.val
    samplers = {
        part: _sampler(catalog, part, classes, settings, model, recorded)
        for part, classes in parts.items()
    }
    if settings.recipe == "fast" and not (parent or isinstance(model, Foreign)):
        start_as_a_metric(model)

    if recorded:
        if settings.episodes > (before := recorded["training"]["episodes"]):
            remark(f"Extending the run: --episodes was {before}, and is now {settings.episodes}.")
        config = {**recorded, "training": recorded["training"] | asdict(settings)}
    else:
        config = {
            "format": runs.FORMAT,
            "model": model.config,
            "training": asdict(settings),
            "data": {
                "name": catalog.name,
                "cropped": catalog.cropped,
                "fingerprints": {part: s.image_set.fingerprint for part, s in samplers.items()},
            },
            "split": {"source": split.source, "seed": split_seed}
            | {part: list(getattr(split, part)) for part in PARTS},
        } | ({"init": parent} if parent else {})
    return Plan(config, settings, model, samplers["train"], samplers.get("val"))


def _choose_split(
    request: Request, recorded: Config | None, catalog: Catalog, seed: int
) -> tuple[Split, int]:
    """The split, and the seed that would draw it."""
    if recorded:
        split, seed = runs.recorded_split(recorded), runs.split_seed(recorded)
        if request.split is not None:
            resuming.check_same_split(resolve_split(catalog, request.split, seed), split)
        return split, seed
    if request.split_seed is not None:
        seed = SPLIT_SEED.check("split_seed", request.split_seed)
    split = resolve_split(catalog, request.split, seed)
    if split.drawn and request.split_seed is None:
        remark(
            f"The split is drawn with --seed {seed}, so another seed tests on other classes. "
            f"--split-seed {seed} keeps these."
        )
    return split, seed


def _make_model(
    request: Request, run: Path, recorded: Config | None, backend: str, pretrained: bool
) -> Model:
    if request.module is not None:
        if request.init:
            runs.load(request.init, model=request.module)
        if backend != "auto":
            set_backend(request.module, backend)
        size = request.model.get("image_size", recorded and recorded["model"].get("image_size"))
        return as_few_shot(request.module, size)
    if request.init:
        had = runs.read_config(request.init)["model"]
        if differences := resuming.differences(request.model, had, str(request.init)):
            raise InputError(f"--init sets the model: {differences}")
        return runs.load(request.init, backend=backend)
    if recorded:
        return runs.build(recorded, run, backend, pretrained=pretrained)
    options = request.model
    if str(options.get("backbone")).startswith("timm:") and request.training.get("pretrain"):
        # Before any download.
        raise InputError(f"{options['backbone']} is pretrained already, so leave out --pretrain")
    has_gpbp = options.get("name", "toan") in ("toan", "relationnet+gpbp")
    if request.training.get("recipe") == "fast" and has_gpbp:
        options = {"bilinear_dim": 128, **options}
    return create_model(**{**options, "backend": backend})


def _compares_all_pairs(model: Model) -> bool:
    return not isinstance(model, Foreign) and hasattr(model, "all_pairs")


def _why_not_pretrain(model: Model) -> str | None:
    if isinstance(model, Foreign):
        return "only a model from create_model has an encoder to pre-train"
    if model.config["backbone"].startswith("timm:"):
        return f"{model.config['backbone']} is pretrained already"
    if not any(p.requires_grad for p in model.encoder.parameters()):
        return "the backbone is frozen"
    return None


def _sampler(
    catalog: Catalog,
    part: str,
    classes: tuple[str, ...],
    settings: Settings,
    model: Model,
    recorded: Config | None,
) -> EpisodeSampler:
    began_with = recorded["data"].get("fingerprints", {}).get(part) if recorded else None
    images = load_images(catalog, classes, model.image_size, fingerprint=began_with)
    if recorded and images.fingerprint != began_with:
        raise InputError(
            f"can't resume: the images of the {part} classes in {catalog.root} "
            "are not the ones that the run began with"
        )
    # Training with more ways than there are validation classes is common, and no fault.
    ways = min(settings.ways, len(classes)) if part == "val" else settings.ways
    try:
        return EpisodeSampler(
            images, ways, settings.shots, settings.queries, settings.seed, model.device
        )
    except InputError as error:
        raise InputError(f"{part} classes of {catalog.root}: {error}") from None


def _describe_parent(run: Path) -> dict[str, Any]:
    """What a run records of the one that it starts from. A digest outlives any path."""
    runs.read_config(run)  # these two say what is wrong, if it is no run
    runs.read_weights(run)
    folder = runs.locate(run).resolve()
    digest = hashlib.sha256((folder / runs.WEIGHTS).read_bytes()).hexdigest()
    return {"name": folder.name, "sha256": digest}
