"""Download a data set, check it and unpack it."""

import argparse

from toan.cli import flags
from toan.data import DATASETS, download


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("name", choices=DATASETS, help="for cars and nabirds, says where to go")
    parser.add_argument("--out", type=flags.path, default="data", help="where to put it (data)")


def run(args: argparse.Namespace) -> None:
    print(download(args.name, args.out))
