"""Race chosen rows, and work with results files. docs/performance.md has examples."""

import argparse
import json
import sys
import traceback
from pathlib import Path

from benchmarks.speed import chart, page, rows, tables, winners
from benchmarks.speed.baselines.variant import Variant
from benchmarks.speed.cells import Data
from benchmarks.speed.paper import TABLES
from benchmarks.speed.suite import Suite, merged, save
from benchmarks.speed.timing import Setup, use_huge_pages
from benchmarks.speed.work import Work
from toan_kernels.backends.select import BACKENDS

ROOT = Path(__file__).resolve().parents[2]
PAGE, CHART = ROOT / "docs" / "performance.md", ROOT / "docs" / "images" / "table-ix.png"


def read(path: Path) -> Data:
    results = json.loads(path.read_bytes())
    if not (isinstance(results, dict) and "races" in results):
        raise ValueError(f"{path} is not a results file of the races")
    return results


def list_rows(args: argparse.Namespace) -> None:
    """Print the groups and their rows."""
    setup = Setup.best_device()
    if args.rows:
        print(*rows.select(setup, args.rows), sep="\n")
        return
    for name, group in rows.groups(setup).items():
        print(name, *group, sep="\n  ")


def _row_of(path: Path, work: Work) -> Data:
    races = read(path)["races"]
    if str(work) not in races:
        raise ValueError(f"{path} has no row {str(work)!r}")
    return races[str(work)]


def _variants(args: argparse.Namespace, setup: Setup, work: Work) -> list[Variant] | None:
    if args.earlier:
        return winners.with_compiled(work, _row_of(args.earlier, work))
    return winners.recorded(setup, work) if args.winners else None


def race(args: argparse.Namespace) -> None:
    """Race some rows, each with the wide search for best PyTorch unless told otherwise."""
    options = dict(backend=args.backend, compile=not args.no_compile, tiny=args.tiny)
    suite = Suite(Setup.best_device(**options, quick=not args.memory), args.record)
    chosen = rows.select(suite.setup, args.rows)
    if args.resume:
        suite.resume()
    failed = []
    for work in chosen:
        if str(work) in suite.results["races"]:
            continue
        try:
            row = suite.race(work, _variants(args, suite.setup, work))
        except Exception:
            if not args.keep_going:
                raise
            traceback.print_exc()
            failed.append(str(work))
        else:
            print(tables.line(work, row), flush=True)
    for title in TABLES:
        suite.take_turns(title)
    print(f"\n{tables.markdown(suite.results)}")
    if failed:
        sys.exit("These rows failed:\n" + "\n".join(failed))


def compile_ahead(args: argparse.Namespace) -> None:
    """Fill torch.compile's cache for `race --from`. Several may run at once."""
    suite = Suite(Setup.best_device(tiny=args.tiny))
    for work in rows.select(suite.setup, args.rows):
        suite.compile_ahead(work, winners.with_compiled(work, _row_of(args.earlier, work)))


def merge(args: argparse.Namespace) -> None:
    """Join results files of one machine. Of a row that several have, the last is kept."""
    save(args.out, merged([read(path) for path in args.results]))


def print_tables(args: argparse.Namespace) -> None:
    """Print a results file as Markdown."""
    print(tables.markdown(read(args.results)))


def draw_chart(args: argparse.Namespace) -> None:
    """Draw Table IX from a results file."""
    chart.draw(read(args.results), args.picture)


def compare(args: argparse.Namespace) -> None:
    """Show whether a short run claims more than a run with the wide search."""
    print(page.comparison(read(args.short), read(args.full)))


def remember(args: argparse.Namespace) -> None:
    """Let the short run start from the winners of these results' wide searches."""
    save(winners.FILE, winners.remember(read(args.results)))


def _real(path: Path) -> Data:
    results = read(path)
    if results["options"]["tiny"]:
        raise ValueError(f"{path} is a rehearsal at tiny sizes")
    return results


def publish(args: argparse.Namespace) -> None:
    """Put results files' tables into docs/performance.md, and draw the README's chart."""
    if not (args.full or args.short):
        raise ValueError("publish needs --full FILE, --short FILE or both")
    text = PAGE.read_text(encoding="utf-8")
    if args.full:
        text = page.filled(text, "results", page.results_part(_real(args.full)))
    if args.short:
        short = _real(args.short)
        text = page.filled(text, "table ix", page.paper_part(short))
        chart.draw(short, CHART)
    PAGE.write_text(text, encoding="utf-8")


def make_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.speed", description=__doc__)
    commands = parser.add_subparsers(required=True, metavar="COMMAND")

    def command(name: str, run: object) -> argparse.ArgumentParser:
        sub = commands.add_parser(name, help=run.__doc__, description=run.__doc__)
        sub.set_defaults(run=run)
        return sub

    rows_help = "a group, a row's name, or a part of some rows' names"
    earlier = dict(dest="earlier", type=Path, metavar="FILE")
    command("list", list_rows).add_argument(
        "--rows", nargs="+", help="print only these rows' names"
    )

    sub = command("race", race)
    sub.add_argument("rows", nargs="+", help=rows_help)
    sub.add_argument("--record", type=Path, metavar="FILE", help="write JSON after every row")
    sub.add_argument("--resume", action="store_true", help="keep the rows that FILE already has")
    sub.add_argument("--keep-going", action="store_true", help="after a row fails, race the rest")
    sub.add_argument("--memory", action="store_true", help="also measure memory, and profile")
    sub.add_argument("--no-compile", action="store_true", help="leave torch.compile out")
    sub.add_argument("--backend", choices=BACKENDS, default="auto")
    sub.add_argument("--tiny", action="store_true", help="rehearse at tiny sizes")
    start = sub.add_mutually_exclusive_group()
    start.add_argument("--winners", action="store_true", help="try the recorded winners alone")
    start.add_argument("--from", **earlier, help="try FILE's finalists, and the fastest compiled")

    sub = command("compile", compile_ahead)
    sub.add_argument("rows", nargs="+", help=rows_help)
    sub.add_argument("--from", **earlier, required=True, help="an earlier race of those rows")
    sub.add_argument("--tiny", action="store_true", help="rehearse at tiny sizes")

    sub = command("merge", merge)
    sub.add_argument("out", type=Path)
    sub.add_argument("results", type=Path, nargs="+")

    command("tables", print_tables).add_argument("results", type=Path)

    sub = command("chart", draw_chart)
    sub.add_argument("results", type=Path)
    sub.add_argument("picture", type=Path, help="a PNG, SVG or PDF file")

    sub = command("compare", compare)
    sub.add_argument("short", type=Path)
    sub.add_argument("full", type=Path)

    command("remember", remember).add_argument("results", type=Path)

    sub = command("publish", publish)
    sub.add_argument("--full", type=Path, metavar="FILE", help="for all but the paper's tables")
    sub.add_argument("--short", type=Path, metavar="FILE", help="for Table IX and the chart")
    return parser


def main(argv: list[str] | None = None) -> None:
    parser = make_parser()
    args = parser.parse_args(argv)
    use_huge_pages()
    try:
        args.run(args)
    except (OSError, ValueError) as error:
        parser.exit(2, f"error: {error}\n")


if __name__ == "__main__":
    main()
