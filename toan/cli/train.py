"""Train a model, by default with the papers' protocol."""

import argparse
import ast
from collections import defaultdict
from dataclasses import replace
from typing import Any

from toan import data
from toan.cli import flags
from toan.evaluation.protocol import SPLIT_SEED
from toan.models import ENCODER_OPTIONS, MODELS, default_backbone, model_options
from toan.models.backbones import BACKBONES
from toan.runtime.options import Option
from toan.training.api import train
from toan.training.settings import INTERVALS, Settings

TO_GO_ON = "add --resume"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("data", metavar="DATA", type=flags.path, help=flags.DATA_HELP)
    parser.add_argument("--out", metavar="RUN", type=flags.path, required=True, help="a new folder")
    parser.add_argument("--split", help=f"{flags.SPLIT_HELP} (DATA's own, or else drawn)")
    flags.add_option(parser, "split_seed", SPLIT_SEED, data.SPLIT_SEED)
    flags.add_crop(parser, "no")
    parser.add_argument(
        "--init", metavar="RUN", type=flags.path, help=f"start from {flags.RUN_HELP}"
    )
    parser.add_argument(
        "--resume",
        action="store_true",
        help="go on from RUN's checkpoint, if any; settings left out are the run's",
    )

    model = parser.add_argument_group("model")
    model.add_argument("--model", help=f"{', '.join(MODELS)}, or FILE.py:CLASS (toan)")
    backbones = _defaults({name: default_backbone(cls) for name, cls in MODELS.items()})
    model.add_argument("--backbone", help=f"{', '.join(BACKBONES)} or timm:NAME ({backbones})")
    flags.add_options(model, ENCODER_OPTIONS)
    _add_model_options(model)
    model.add_argument(
        "--option",
        dest="options",
        action="append",
        type=_name_and_value,
        metavar="NAME=VALUE",
        help="a keyword of your own class; VALUE is a Python literal, or else a text",
    )

    training = parser.add_argument_group("training", "The defaults shown are --recipe paper's.")
    flags.add_options(training, Settings.options() | INTERVALS)
    flags.add_compute(parser)


def _add_model_options(parser: argparse._ActionsContainer) -> None:
    """One flag for each name. It takes what any model would, and the chosen model checks it."""
    owners: dict[str, dict[str, Option]] = defaultdict(dict)
    for model, cls in MODELS.items():
        for name, option in model_options(cls).items():
            owners[name][model] = option
    for name, options in owners.items():
        choices = dict.fromkeys(c for option in options.values() for c in option.choices)
        merged = replace(next(iter(options.values())), choices=tuple(choices))
        defaults = _defaults({model: option.default for model, option in options.items()})
        flags.add_option(parser, name, merged, defaults, checked=False)


def _defaults(by_model: dict[str, object]) -> str:
    models = defaultdict(list)
    for model, default in by_model.items():
        models[default].append(model)
    return "; ".join(f"{default} in {', '.join(names)}" for default, names in models.items())


def _name_and_value(text: str) -> tuple[str, Any]:
    name, equals, value = text.partition("=")
    if not (equals and name.isidentifier()):
        raise argparse.ArgumentTypeError(f"expected NAME=VALUE, got {text!r}")
    try:
        return name, ast.literal_eval(value)
    except (ValueError, SyntaxError):
        if value in ("true", "false"):  # as a text, "false" would count as true
            return name, value == "true"
        return name, value


def run(args: argparse.Namespace) -> None:
    keywords = flags.keywords(args, "model", "data", "options")
    done = train(args.model, args.data, options=dict(args.options or ()), **keywords)
    if done is None:
        return
    kept = "the last weights"
    if done.val_accuracy is not None:
        kept = (
            f"the weights of episode {done.best_episode:,}, "
            f"the best on the validation classes ({done.val_accuracy:.2f}%)"
        )
    print(f"Trained {done.episodes:,} episodes in {done.seconds:,.0f} s.")
    print(f"{args.out} holds {kept}.")
