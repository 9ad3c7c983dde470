"""What a request must have in common with the run that it resumes, or starts from."""

import warnings
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from toan import runs
from toan.data import PARTS, Split, canonical, name_some
from toan.errors import InputError
from toan.models import MODELS
from toan.models.options import ENCODER_OPTIONS, LITERALS, same_as_json
from toan.runs import formats
from toan.runtime.options import check_all
from toan.training.recipes import RECIPES
from toan.training.request import Request
from toan.training.settings import Settings, flag

Config = Mapping[str, Any]


def recorded_settings(recorded: Config, run: Path) -> Settings:
    """The run's settings, checked as flags are: its configuration may have been edited."""
    try:
        return Settings(**check_all(Settings.options(), recorded["training"]))
    except InputError as error:
        raise InputError(f"{run / runs.CONFIG} is damaged: training.{error}") from None


def check_same_options(
    request: Request, model: Config, recorded: Config, settings: Settings
) -> None:
    """`model` has the requested keys of the model's configuration, and `settings` are the run's."""
    given = {**request.settings, "crop": request.crop, "split_seed": request.split_seed}
    had = {
        **vars(settings),
        "crop": recorded["data"]["cropped"],
        "split_seed": recorded["split"]["seed"],
    }
    if RECIPES[settings.recipe].extendable and given.get("episodes", 0) > settings.episodes:
        del given["episodes"]
    found = differences(given, had, "the run"), differences(model, recorded["model"], "the run")
    if any(found):
        raise InputError(f"can't resume with other settings: {'; '.join(filter(None, found))}")


def model_keys(request: Request, stored: Config) -> dict[str, Any]:
    """What a request for a model by its class or options says about the `stored` configuration."""
    model_class: Any = request.model
    if model_class is None:
        return dict(request.options)
    if model_class not in MODELS.values():
        return {"class": model_class.__name__, **request.options}
    return formats.as_stored({"name": model_class.builtin_name, **request.options}, stored)


def without_own_arguments(config: Config, stored: Config) -> dict[str, Any]:
    """The probe decides whether a user's model is the run's, so its arguments are only remarked."""
    kept = ("name", "class", "backbone", *ENCODER_OPTIONS)
    if found := differences({k: v for k, v in config.items() if k not in kept}, stored, "the run"):
        warnings.warn(f"the model's arguments have changed: {found}", stacklevel=2)
    return {key: value for key, value in config.items() if key in kept}


def differences(given: Config, had: Config, owner: str) -> str:
    """The values of `given` that are not None, and not those that `owner` had, in words."""
    sentences = []
    for key, value in given.items():
        if value is None or key == LITERALS or same_as_json(value, had.get(key)):
            continue
        if key in ("name", "class"):
            model = given.get("class", value), had.get("class", had["name"])
            sentences.append(f"--model is {model[0]}, but {owner} has {model[1]}")
        else:
            before = had.get(key, "no such option")
            sentences.append(f"{flag(key)} is {value}, but {owner} has {before}")
    return "; ".join(dict.fromkeys(sentences))


def check_same_functions(given: list[str], had: list[str]) -> None:
    if missing := [name for name in had if name not in given]:
        raise InputError(
            f"the run has your own {missing[0]}, and holds no code: "
            f"resume it with toan.train(…, {missing[0]}=…)"
        )
    if added := [name for name in given if name not in had]:
        raise InputError(f"can't resume with your own {added[0]}: the run has its recipe's")


def check_same_parent(given: Config, had: Config | None) -> None:
    if given["sha256"] != (had or {}).get("sha256"):
        start = f"other weights, those of {had.get('name')} at that time" if had else "scratch"
        raise InputError(f"can't resume with this --init: the run started from {start}")


def check_same_split(split: Split, recorded: Split) -> None:
    for part in PARTS:
        now, before = (set(map(canonical, getattr(s, part))) for s in (split, recorded))
        if moved := sorted(now ^ before):
            raise InputError(
                f"can't resume with another --split: {split.source} and the run's "
                f"{recorded.source} differ in the {part} classes {name_some(moved)}"
            )
