"""Train a model, by default with the papers' protocol."""

import argparse
from collections import defaultdict
from dataclasses import replace

from toan.cli import flags
from toan.evaluation.protocol import SPLIT_SEED
from toan.models import ENCODER_OPTIONS, MODELS, default_backbone, model_options
from toan.models.backbones import BACKBONES
from toan.runtime.options import Option
from toan.training.api import train
from toan.training.settings import INTERVALS, Settings


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("data", metavar="DATA", type=flags.path, help=flags.DATA_HELP)
    parser.add_argument("--out", metavar="RUN", type=flags.path, required=True, help="a new folder")
    parser.add_argument("--split", help=f"{flags.SPLIT_HELP} (DATA's own, or else drawn)")
    flags.add_option(parser, "split_seed", SPLIT_SEED, "--seed")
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
    model.add_argument("--model", choices=MODELS, help="(toan)")
    backbones = _defaults({name: default_backbone(head) for name, head in MODELS.items()})
    model.add_argument("--backbone", help=f"{', '.join(BACKBONES)} or timm:NAME ({backbones})")
    flags.add_options(model, ENCODER_OPTIONS)
    _add_head_options(model)

    flags.add_options(parser.add_argument_group("training"), Settings.options() | INTERVALS)
    flags.add_compute(parser)


def _add_head_options(parser: argparse._ActionsContainer) -> None:
    """One flag for each name. It takes what any head would, and the chosen head then checks it."""
    owners: dict[str, dict[str, Option]] = defaultdict(dict)
    for model, head in MODELS.items():
        for name, option in model_options(head).items():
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


def run(args: argparse.Namespace) -> None:
    done = train(args.model, args.data, **flags.keywords(args, "model", "data"))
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
