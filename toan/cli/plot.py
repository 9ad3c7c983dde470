"""Draw alignments, attention, t-SNE, training curves or a contact sheet."""

from __future__ import annotations

import argparse
from collections.abc import Callable
from typing import TYPE_CHECKING

from toan import pictures, runs
from toan.cli import flags, predict
from toan.data import open_dataset
from toan.errors import InputError
from toan.files import locked, replacing
from toan.models import FewShotModel
from toan.prediction import photos
from toan.prediction.loading import is_pretrained, open_model

if TYPE_CHECKING:
    from matplotlib.figure import Figure

FORMATS = ("png", "jpg", "jpeg", "webp", "pdf", "svg")
WAYS, SHOTS, QUERIES = 5, 5, 30  # of the paper's Fig. 6


def add_arguments(parser: argparse.ArgumentParser) -> None:
    kinds = parser.add_subparsers(required=True, metavar="PICTURE")

    def add(draw: Callable[[argparse.Namespace], Figure]) -> argparse.ArgumentParser:
        summary = draw.__doc__
        kind = kinds.add_parser(
            draw.__name__, help=summary, description=summary, allow_abbrev=False
        )
        kind.add_argument(
            "--out", metavar="FILE", type=flags.path, required=True, help="a new PNG, PDF or SVG"
        )
        kind.set_defaults(draw=draw)
        return kind

    def add_tomm(draw: Callable[[argparse.Namespace], Figure]) -> argparse.ArgumentParser:
        kind = add(draw)
        kind.add_argument("run", metavar="RUN", help="of a model with TOMM")
        for flag in ("--support", "--query"):
            kind.add_argument(flag, metavar="IMAGE_OR_DIR", nargs="+", required=True)
        flags.add_own_model(kind)
        flags.add_compute(kind, graphs=False)
        return kind

    add_tomm(alignment)
    add_tomm(attention).add_argument(
        "--at",
        metavar=("X", "Y"),
        nargs=2,
        type=float,
        action="append",
        help="a point of the query, as fractions from its top left; may be repeated (0.5 0.5)",
    )

    kind = add(tsne)
    kind.add_argument("run", metavar="RUN", help=predict.RUN_HELP)
    kind.add_argument("data", metavar="DATA", type=flags.path, help=flags.DATA_HELP)
    flags.add_number(kind, "--ways", flags.at_least(1), f"classes ({WAYS})")
    flags.add_number(kind, "--shots", flags.at_least(1), f"support images a class ({SHOTS})")
    flags.add_number(kind, "--queries", flags.at_least(1), f"the most of a class ({QUERIES})")
    flags.add_number(kind, "--seed", flags.at_least(0), "of the episode (0)")
    kind.set_defaults(ways=WAYS, shots=SHOTS, queries=QUERIES, seed=0)
    flags.add_own_model(kind)
    predict.add_backbone_options(kind)
    flags.add_compute(kind, graphs=False)

    add(curves).add_argument("run", metavar="RUN", help=flags.RUN_HELP)
    kind = add(predictions)
    predict.add_inputs(kind)
    kind.add_argument(
        "--examples",
        metavar="DIR",
        type=flags.path,
        help="where a CLASSIFIER's photos are now (beside it, or in this folder)",
    )


def run(args: argparse.Namespace) -> int:
    form = args.out.suffix[1:].lower()
    if form not in FORMATS:
        raise InputError(f"--out must end in .{', .'.join(FORMATS)}; got {args.out}")
    predict.refuse_existing(args.out, "--out")
    args.unreadable = predict.Unreadable()
    figure = args.draw(args)
    args.out.parent.mkdir(parents=True, exist_ok=True)
    with locked(args.out):
        predict.refuse_existing(args.out, "--out")  # another command may have been faster
        with replacing(args.out) as file:
            figure.savefig(file, format=form)
    predict.write([str(args.out)])
    return args.unreadable.status


def alignment(args: argparse.Namespace) -> Figure:
    """Supports aligned to each query: the paper's Fig. 4."""
    return pictures.plot_alignment(_model(args), args.support, args.query)


def attention(args: argparse.Namespace) -> Figure:
    """Where a point of one query attends in each support."""
    points = args.at or [(0.5, 0.5)]
    return pictures.plot_attention(_model(args), args.support, args.query, points)


def tsne(args: argparse.Namespace) -> Figure:
    """t-SNE of one episode's relation features: the paper's Fig. 6."""
    split = None
    if not is_pretrained(args.run):
        split = runs.recorded_split(runs.read_config(flags.path(args.run)))
    catalog = open_dataset(args.data, split=split.folder if split else None)
    held_out = split.test if split else ()
    classes = [name for name in held_out if name in catalog.files] or catalog.classes
    sizes = args.ways, args.shots, args.queries
    support, queries = photos.draw_episode(catalog, classes, *sizes, args.seed)
    return pictures.plot_tsne(predict.classifier(args, args.run, support), queries)


def curves(args: argparse.Namespace) -> Figure:
    """A run's loss and accuracy."""
    return pictures.plot_curves(args.run)


def predictions(args: argparse.Namespace) -> Figure:
    """The most doubtful images first, beside their nearest examples, with the parts that voted."""
    name, support, images = predict.inputs(args)
    if not images:
        raise InputError("give the images to draw")
    classifier = predict.classifier(args, name, support)
    return pictures.plot_predictions(
        classifier,
        images,
        args.top,
        unknown=args.unknown,
        examples=args.examples,
        on_error=args.unreadable,
    )


def _model(args: argparse.Namespace) -> FewShotModel:
    device = flags.compute(args).select_device()
    return open_model(predict.model_source(args, args.run), args.backend).to(device)
