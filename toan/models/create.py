"""`create_model`, and the table of the classes that it knows by name."""

import inspect
from typing import Any

from torch import nn

from toan.errors import InputError
from toan.models.base import FewShotModel
from toan.models.baselines.bifrn import BiFRN
from toan.models.baselines.covamnet import CovaMNet
from toan.models.baselines.crosstransformers import CrossTransformers
from toan.models.baselines.dn4 import DN4
from toan.models.baselines.format_1 import BiFRNFormat1, SoSNFormat1
from toan.models.baselines.frn import FRN
from toan.models.baselines.matchingnet import MatchingNet, MatchingNetTOMM
from toan.models.baselines.pabn import LRPABN, PABN
from toan.models.baselines.pcm import PCM
from toan.models.baselines.protonet import CosineProtoNet, ProtoNet, ProtoNetTOMM
from toan.models.baselines.relationnet import RelationNet, RelationNetGPBP, RelationNetTOMM
from toan.models.baselines.sosn import SoSN
from toan.models.bitomm import BiTOMM
from toan.models.encoders import CUSTOM
from toan.models.options import ENCODER_OPTIONS, constructor_keywords, own_keywords, with_literals
from toan.models.toan import TOAN
from toan.runtime.compute import BACKEND

MODELS: dict[str, type[FewShotModel]] = {
    cls.builtin_name: cls
    for cls in (
        TOAN,
        ProtoNet,
        MatchingNet,
        RelationNet,
        DN4,
        PABN,
        LRPABN,
        ProtoNetTOMM,
        MatchingNetTOMM,
        RelationNetTOMM,
        RelationNetGPBP,
        CosineProtoNet,
        PCM,
        SoSN,
        CovaMNet,
        FRN,
        CrossTransformers,
        BiFRN,
        BiTOMM,
    )
}
_STORED_ONLY: dict[str, type[FewShotModel]] = {
    cls.builtin_name: cls for cls in (BiFRNFormat1, SoSNFormat1)
}
_NEEDS_BACKBONE = (
    "its backbone is a module of your own: pass one like it as backbone= to toan.load, or the "
    "whole model as model="
)


def create_model(
    name: str | type[FewShotModel] = "toan",
    *,
    backend: str = "auto",
    pretrained: bool = True,
    **options: Any,
) -> FewShotModel:
    """Build one of `MODELS`, in training mode. `create_model(**model.config)` builds it again.

    `name` may also be a subclass of `FewShotModel`. `backend` is that of the ops. With
    `pretrained=False` a timm backbone downloads nothing. docs/models.md lists the options; one
    given as None keeps its default. `backbone` is a name, or a module from images in [0, 1] to
    feature maps, which the model then shares with you.
    """
    cls = find_model(name)
    BACKEND.check("backend", backend)
    options = with_literals(options)
    given = {key: value for key, value in options.items() if value is not None}
    if cls not in MODELS.values():  # to a user's class, None may be a value like any other
        given |= {key: options[key] for key in own_keywords(cls) if key in options}
    elif given.get("backbone") == CUSTOM:
        raise InputError(_NEEDS_BACKBONE)
    known = ["backbone", *ENCODER_OPTIONS, *own_keywords(cls)]
    if unknown := [key for key in given if key not in known]:
        label = name if isinstance(name, str) else cls.__name__
        raise InputError(f"{label} has no option {unknown[0]!r}; it has {', '.join(known)}")

    model = _construct(cls, given if pretrained else {**given, "pretrained": pretrained})
    _check_backbone(model, given)
    set_backend(model, backend)
    if model.config["backbone"] == CUSTOM:  # the other layers follow the user's module
        model.to(model.device, model.dtype)
    return model


def find_model(name: str | type[FewShotModel]) -> type[FewShotModel]:
    if isinstance(name, type) and issubclass(name, FewShotModel):
        return name
    if isinstance(name, str) and (cls := MODELS.get(name) or _STORED_ONLY.get(name)):
        return cls
    raise InputError(
        f"the model must be one of {', '.join(MODELS)}, or a subclass of toan.FewShotModel; "
        f"got {name!r}"
    )


def set_backend(model: nn.Module, backend: str) -> None:
    """Make every fused layer of `model` run on `backend`."""
    for layer in model.modules():
        if BACKEND.allows(getattr(layer, "backend", None)):
            layer.backend = backend  # type: ignore[assignment]


def _construct(cls: type[FewShotModel], given: dict[str, Any]) -> FewShotModel:
    """`cls(**given)`, except that the encoder's options reach `FewShotModel` directly.

    So it doesn't matter which of them a constructor passes on, or sets itself. One that names an
    option as a parameter gets it too.
    """
    arguments, keywords = dict(given), constructor_keywords(cls)
    if arguments.get("backbone") == CUSTOM:  # a configuration's name for a module
        del arguments["backbone"]  # so the class has to make it itself
    asked = {key: arguments[key] for key in (*ENCODER_OPTIONS, "pretrained") if key in arguments}
    for key in asked:
        if not (key in keywords and _subclass_names(cls, key)):
            del arguments[key]
    if "backbone" in arguments and "backbone" not in keywords:
        backbone = arguments.pop("backbone")
        if "encoder" in inspect.signature(cls.__init__).parameters:
            arguments["encoder"] = backbone
        elif "encoder" in keywords:  # behind **options, where the class may pass one of its own
            asked["backbone"] = backbone

    try:
        inspect.signature(cls.__init__).bind(None, **arguments)
    except TypeError as error:
        raise InputError(f"{cls.__name__} can't be built from these options: {error}") from None
    model = cls.__new__(cls, **arguments)
    model._asked = asked
    cls.__init__(model, **arguments)
    return model


def _subclass_names(cls: type[FewShotModel], parameter: str) -> bool:
    """Whether a constructor other than `FewShotModel`'s has this parameter."""
    subclasses = cls.__mro__[: cls.__mro__.index(FewShotModel)]
    constructors = [vars(owner)["__init__"] for owner in subclasses if "__init__" in vars(owner)]
    return any(parameter in inspect.signature(init).parameters for init in constructors)


def _check_backbone(model: FewShotModel, given: dict[str, Any]) -> None:
    """A user's class may make its encoder itself, and so ignore what was asked for."""
    built = model.config["backbone"]
    asked = CUSTOM if isinstance(given.get("backbone"), nn.Module) else given.get("backbone", built)
    if asked == built:
        return
    if asked == CUSTOM:
        raise InputError(_NEEDS_BACKBONE)
    raise InputError(
        f"{type(model).__name__} has backbone={built!r}, not {asked!r}. To choose, give its "
        "constructor an `encoder` argument, and pass that on to FewShotModel"
    )
