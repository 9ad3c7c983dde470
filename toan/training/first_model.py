"""The model that training starts with: the user's module, a stored run's model, or a new one."""

import inspect
from collections.abc import Mapping
from pathlib import Path
from typing import Any, cast

import torch
from torch import nn

from toan import runs
from toan.errors import InputError
from toan.models import (
    ENCODER_OPTIONS,
    MODELS,
    FewShotModel,
    as_few_shot,
    create_model,
    module_of,
    set_backend,
)
from toan.models.modes import evaluating
from toan.training.recipes import Recipe
from toan.training.request import Request
from toan.training.resuming import differences, model_keys
from toan.training.settings import Settings

Config = Mapping[str, Any]


def for_new_run(request: Request, recipe: Recipe, backend: str) -> FewShotModel:
    if is_built_by_user(request):
        model = users_module(request, backend)
        if request.init:
            runs.load_start(request.init, module_of(model))
        return model
    if request.init:
        return _from_parent(request, request.init, recipe, backend)

    backbone = str(request.options.get("backbone"))
    if backbone.startswith("timm:") and request.settings.get("pretrain"):  # before any download
        raise InputError(f"{backbone} is pretrained already, so leave out --pretrain")
    model_class: Any = request.model or MODELS["toan"]
    options = {**recipe.model_defaults(model_class), **request.options}
    return create_model(model_class, backend=backend, **options).float()


def _from_parent(request: Request, parent: Path, recipe: Recipe, backend: str) -> FewShotModel:
    """The parent's own model, or the requested class on the parent's encoder."""
    had = runs.read_config(parent)["model"]
    wanted, model_class = model_keys(request, had), cast(type[FewShotModel], request.model)
    if all(wanted[key] == had.get(key) for key in ("name", "class") if key in wanted):
        if found := differences(wanted, had, str(parent)):
            raise InputError(f"--init sets the model: {found}")
        return runs.load(parent, backend=backend, model=_users_class(request)).float()

    encoder = {key: had[key] for key in ("backbone", *ENCODER_OPTIONS) if key in had}
    options = {**encoder, **recipe.model_defaults(model_class), **request.options}
    model = create_model(model_class, backend=backend, pretrained=False, **options).float()
    runs.load_start(parent, model)
    return model


def from_config(
    request: Request, recorded: Config, run: Path, backend: str, first: bool
) -> FewShotModel:
    """The run's model with new weights, which are pretrained ones only for its `first` episode."""
    own_class, path = _users_class(request), run / runs.CONFIG
    return runs.build(recorded["model"], path, own_class, backend, pretrained=first).float()


def is_built_by_user(request: Request) -> bool:
    """Whether the model is a module, or a plain class, whose arguments no run records."""
    model = request.model
    return isinstance(model, nn.Module) or not (model is None or issubclass(model, FewShotModel))


def users_module(request: Request, backend: str, image_size: int | None = None) -> FewShotModel:
    """`image_size` is for a module that has none, if the request gives none either."""
    module: Any = request.model
    options = dict(request.options)
    image_size = options.pop("image_size", image_size)
    if isinstance(module, type):
        module = _construct(module, options)
    if backend != "auto":
        set_backend(module, backend)
    model = as_few_shot(runs.unwrap(module), image_size)
    _materialise_lazy_layers(model, request.settings)
    return model


def check_trainable(model: FewShotModel) -> None:
    name = model.config.get("class", model.config["name"])
    trained = [p for p in model.parameters() if p.requires_grad]
    if not trained:
        raise InputError(f"{name} has nothing to train: all its weights are frozen")
    if half := {p.dtype for p in trained} & {torch.float16, torch.bfloat16}:
        raise InputError(
            f"{name} has {half.pop()} weights, which would round small updates away: call its "
            "float(), and pass precision='bfloat16' for mixed precision"
        )


def _users_class(request: Request) -> Any:
    """The requested class, unless it is one of ours, which a run names by itself."""
    return None if request.model in MODELS.values() else request.model


def _construct(module_class: type[nn.Module], options: Mapping[str, Any]) -> nn.Module:
    try:
        inspect.signature(module_class).bind(**options)
    except TypeError as error:
        raise InputError(f"can't build {module_class.__name__}: {error}") from None
    return module_class(**options)


def _materialise_lazy_layers(model: FewShotModel, settings: Mapping[str, Any]) -> None:
    """A lazy layer gets its shapes from its first call, and the optimiser needs them before."""
    if not any(map(nn.parameter.is_lazy, [*model.parameters(), *model.buffers()])):
        return
    ways, shots = settings.get("ways", Settings.ways), settings.get("shots", Settings.shots)
    shape = ways, shots, 3, model.image_size, model.image_size
    support = torch.rand(shape, dtype=model.dtype, device=model.device)
    with evaluating(model):
        model(support, None, support[:, 0])
    if unused := [name for name, p in model.named_parameters() if nn.parameter.is_lazy(p)]:
        raise InputError(
            f"a call of the model leaves its lazy {unused[0].removeprefix('module.')} without a "
            "shape: give that layer its sizes"
        )
