"""Measure a run's accuracy on seeded episodes."""

import argparse
import json
from dataclasses import asdict

from toan import runs
from toan.cli import flags
from toan.evaluation.api import evaluate
from toan.evaluation.protocol import PART, RESIZE, SPLIT_SEED, Protocol


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("run", metavar="RUN", type=flags.path, help=flags.RUN_HELP)
    parser.add_argument("data", metavar="DATA", type=flags.path, help=flags.DATA_HELP)
    flags.add_own_model(parser)
    add_images(parser)
    flags.add_options(parser, Protocol.options())
    parser.add_argument("--json", action="store_true", help="print the result as a JSON object")
    flags.add_compute(parser)


def add_images(parser: argparse.ArgumentParser) -> None:
    """The flags that say which images are tested, and how they are read."""
    parser.add_argument("--split", help=f"{flags.SPLIT_HELP} (the run's)")
    flags.add_option(parser, "split_seed", SPLIT_SEED, "the run's")
    flags.add_option(parser, "classes", PART, "test; all if DATA has none of the run's classes")
    flags.add_crop(parser, "as in training, on the run's own data")
    flags.add_option(parser, "resize", RESIZE, "the run's")


def run(args: argparse.Namespace) -> None:
    own_class = flags.own_model(args)
    model = args.run if own_class is None else runs.load(args.run, model=own_class)
    result = evaluate(model, args.data, **flags.keywords(args, "run", "data", "model", "json"))
    if args.json:
        # A line a key: `indent` would give each of 10,000 episodes a line of its own.
        lines = [f"  {json.dumps(k)}: {json.dumps(v)}" for k, v in asdict(result).items()]
        print("{\n" + ",\n".join(lines) + "\n}")
    else:
        print(result)
