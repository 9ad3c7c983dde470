"""Train and test the rows of a paper's table, and print them beside the published figures."""

import argparse
from dataclasses import fields

from toan.cli import flags
from toan.cli.flags import add_number, at_least
from toan.errors import InputError
from toan.evaluation.protocol import SPLIT_SEED, Protocol
from toan.reproduce.experiment import Experiment, Options
from toan.reproduce.report import report
from toan.reproduce.results import Results, read_results
from toan.reproduce.tables import CLASS_COUNTS, SHOTS, Row, Table, read_tables
from toan.training.processes import launched_processes
from toan.training.settings import Settings

TO_GO_ON = "give the same command again"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    tables = list(read_tables())
    parser.add_argument(
        "table", metavar="TABLE", type=str.upper, choices=tables, help=", ".join(tables)
    )
    # With nargs="?", no option could stand between TABLE and DATA.
    parser.add_argument(
        "data", metavar="DATA", type=flags.path, help=f"{flags.DATA_HELP}; or only --results"
    ).required = False
    parser.add_argument(
        "--out", type=flags.path, default="runs/reproduce", help="holds the runs (runs/reproduce)"
    )
    parser.add_argument(
        "--results",
        metavar="FILE",
        type=flags.path,
        help="a JSON file that collects the figures; those that it has aren't measured again",
    )
    parser.add_argument("--rows", nargs="+", metavar="NAME", help="only these rows")
    parser.add_argument("--shots", type=int, choices=SHOTS, help="only this column")
    parser.add_argument(
        "--dataset", choices=CLASS_COUNTS, help="which set DATA is (by its number of classes)"
    )
    parser.add_argument("--split", help=f"{flags.SPLIT_HELP} (the paper's, as far as it is known)")
    flags.add_option(parser, "split_seed", SPLIT_SEED, "0")
    flags.add_crop(parser, "no")
    add_number(parser, "--seed", at_least(0), "of the weights and the episodes (0)")

    training = parser.add_argument_group("training, as in `toan train`")
    flags.add_option(training, "recipe", Settings.options()["recipe"])
    add_number(training, "--episodes", at_least(2), f"the recipe's ({Settings.episodes})")
    for name in ("pretrain", "val_episodes", "precision"):
        flags.add_option(training, name, Settings.options()[name], "the recipe's")
    training.add_argument(
        "--train-shots", type=int, choices=SHOTS, help="train one model for both columns"
    )

    testing = parser.add_argument_group("testing")
    add_number(
        testing, "--test-episodes", at_least(2), f"{Protocol.episodes}, or --episodes if less"
    )
    add_number(testing, "--queries", at_least(1), "query images a class (the paper's)")
    flags.add_option(testing, "statistics", Protocol.options()["statistics"])
    flags.add_compute(parser)


def run(args: argparse.Namespace) -> None:
    table = read_tables()[args.table]
    rows, shots = _chosen_rows(table, args), [args.shots] if args.shots else list(SHOTS)
    options = flags.given(args, (field.name for field in fields(Options)))
    if args.data is not None:
        experiment = Experiment(table, args.data, args.dataset, args.out, Options(**options))
        results = _measure(experiment, rows, shots, args)
    elif args.results is None or options:
        raise InputError("give DATA, or --results FILE and no settings, to print what FILE holds")
    else:
        results = read_results(args.results, args.table)
    print(report(table, rows, shots, results))


def _chosen_rows(table: Table, args: argparse.Namespace) -> list[Row]:
    names = [row.name for row in table.rows]
    wanted = {name.lower() for name in args.rows or names}
    if unknown := wanted - {name.lower() for name in names}:
        raise InputError(f"table {args.table} has no row {min(unknown)!r}; it has {names}")
    return [row for row in table.rows if row.name.lower() in wanted]


def _measure(
    experiment: Experiment, rows: list[Row], shots: list[int], args: argparse.Namespace
) -> Results:
    if launched_processes() > 1:
        raise InputError("reproduce runs as one process; give each device its own --rows instead")
    for k in shots:
        experiment.check(k)
    results = Results(args.table, experiment.setting())
    for k in shots:
        for row in rows:
            if args.results:
                results.reload(args.results)  # another process may have added to it
            if results.cell(row.name, k) is not None:
                continue
            cell = experiment.measure(row, k, flags.compute(args))
            if args.results:
                results.add_to_file(args.results, row.name, k, cell)
            else:
                results.add(row.name, k, cell)
    return results
