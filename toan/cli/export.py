"""Write a run's model as an ONNX file that takes any number of queries."""

import argparse

from toan import runs
from toan.cli import flags
from toan.errors import InputError
from toan.files import locked
from toan.models import as_few_shot
from toan.models.export import check_path, export_onnx
from toan.training.settings import Settings


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("run", metavar="RUN", type=flags.path, help=flags.RUN_HELP)
    parser.add_argument("--onnx", metavar="FILE", type=flags.path, required=True, help="a new file")
    flags.add_number(parser, "--ways", flags.at_least(1), "classes in the support set (the run's)")
    flags.add_number(parser, "--shots", flags.at_least(1), "images of each class (the run's)")
    flags.add_own_model(parser)


def run(args: argparse.Namespace) -> None:
    trained = runs.read_config(args.run)["training"]
    ways = args.ways or trained.get("ways", Settings.ways)
    shots = args.shots or trained.get("shots", Settings.shots)
    model = as_few_shot(runs.load(args.run, model=flags.own_model(args)))
    check_path(args.onnx)
    with locked(args.onnx):  # so that no other export makes the file after this check
        if args.onnx.exists():
            raise InputError(f"{args.onnx} already exists; remove it or choose another --onnx")
        export_onnx(model, args.onnx, ways, shots)
    image = f"3, {model.image_size}, {model.image_size}"
    print(
        f"{args.onnx}: support [{ways}, {shots}, {image}] and query [P, {image}] "
        f"-> logits and scores [P, {ways}]"
    )
