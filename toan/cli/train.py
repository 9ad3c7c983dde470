"""Train a model, by default with the papers' protocol."""

import argparse
from dataclasses import fields

from toan.cli import flags
from toan.cli.flags import add_number, at_least
from toan.models.create import BACKBONES, CHOICES, COMMON_OPTIONS, MODELS, PART_OPTIONS
from toan.training.loop import LOG_EVERY, SAVE_EVERY, train
from toan.training.plan import Request
from toan.training.settings import PRECISIONS, RECIPES, Settings

MODEL_OPTIONS = ("name", *COMMON_OPTIONS, *(key for part in PART_OPTIONS.values() for key in part))


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("data", metavar="DATA", type=flags.path, help=flags.DATA_HELP)
    parser.add_argument("--out", metavar="RUN", type=flags.path, required=True, help="a new folder")
    parser.add_argument("--split", help=f"{flags.SPLIT_HELP} (drawn by --seed)")
    flags.add_crop(parser, "no")
    parser.add_argument(
        "--init", metavar="RUN", type=flags.path, help="start from this run's model, or toan-cub's"
    )
    parser.add_argument(
        "--resume",
        action="store_true",
        help="go on from RUN's checkpoint, if any; settings left out are the run's",
    )

    model = parser.add_argument_group("model")
    model.add_argument("--model", dest="name", choices=MODELS, help="(toan)")
    model.add_argument("--backbone", help=f"{', '.join(BACKBONES)} or timm:NAME (convnet64)")
    model.add_argument(
        "--freeze-backbone", action="store_true", default=None, help="keep a timm backbone fixed"
    )
    add_number(model, "--image-size", at_least(1), "pixels a side (84, or a timm backbone's own)")
    add_number(model, "--bilinear-dim", at_least(1), "M, the relation's channels (1024 in TOAN)")
    add_number(model, "--groups", at_least(1), "N, GPBP's channel groups (4)")
    add_number(model, "--key-channels", at_least(1), "c', the width of TOMM's embedding d (64)")
    model.add_argument("--embedding", choices=CHOICES["embedding"], help="TOMM's d (shared)")
    model.add_argument("--grouping", choices=CHOICES["grouping"], help="learned is GP* (split)")
    model.add_argument(
        "--alignment-loss", choices=CHOICES["alignment_loss"], help="of pabn and lrpabn"
    )

    s, group = Settings, parser.add_argument_group("training")
    group.add_argument("--recipe", choices=RECIPES, help="fast has other defaults (paper)")
    flags.add_episode(group)
    add_number(group, "--episodes", at_least(1), f"in all, over all processes ({s.episodes})")
    add_number(group, "--pretrain", at_least(0), "of --episodes, those that pre-train the encoder")
    add_number(group, "--episodes-per-step", at_least(1), "in one update (one for each process)")
    add_number(group, "--lr", flags.positive, f"Adam's first learning rate ({s.lr})")
    add_number(group, "--halve-every", at_least(1), f"episodes at each rate ({s.halve_every})")
    add_number(group, "--clip", flags.not_negative, f"largest gradient norm, 0 for any ({s.clip})")
    group.add_argument("--precision", choices=PRECISIONS, help="bfloat16 is mixed (float32)")
    add_number(group, "--val-every", at_least(1), f"episodes between validations ({s.val_every})")
    add_number(
        group,
        "--val-episodes",
        at_least(0),
        f"in a validation, 0 for none ({s.val_episodes}, and fewer in short runs)",
    )
    add_number(group, "--seed", at_least(0), "of the weights, the episodes and the split (0)")
    add_number(group, "--save-every", at_least(1), f"episodes between checkpoints ({SAVE_EVERY})")
    add_number(group, "--log-every", at_least(1), f"episodes in a line of metrics ({LOG_EVERY})")
    flags.add_compute(parser)


def run(args: argparse.Namespace) -> None:
    request = Request(
        args.data,
        model=flags.given(args, MODEL_OPTIONS),
        training=flags.given(args, (field.name for field in fields(Settings))),
        split=args.split,
        crop=args.crop,
        init=args.init,
    )
    intervals = flags.given(args, ("save_every", "log_every"))
    progress = train(request, args.out, flags.compute(args), resume=args.resume, **intervals)
    if progress is None:
        return
    kept = "the last weights"
    if progress.best_accuracy is not None:
        kept = (
            f"the weights of episode {progress.best_episode:,}, "
            f"the best on the validation classes ({progress.best_accuracy:.2f}%)"
        )
    print(f"Trained {progress.episode:,} episodes in {progress.seconds:,.0f} s.")
    print(f"{args.out} holds {kept}.")
