"""The `toan` command. Each subcommand is a module with a docstring, `add_arguments` and `run`.

One that can take up its work after a stop says how in `TO_GO_ON`.
"""

import argparse
import io
import sys
import warnings
from collections.abc import Sequence

from toan import __version__
from toan.cli import demo, download, evaluate, export, plot, predict, reproduce, table, train
from toan.cli.memory import out_of_memory
from toan.errors import InputError
from toan.runtime.console import remark
from toan.training.writer import Diverged, Stopped

COMMANDS = (train, evaluate, table, predict, plot, reproduce, export, download, demo)


def main(argv: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(prog="toan", description="Few-shot fine-grained recognition.")
    parser.add_argument("--version", action="version", version=f"toan {__version__}")
    commands = parser.add_subparsers(required=True, metavar="COMMAND")
    for module in COMMANDS:
        name, summary = module.__name__.rpartition(".")[2], module.__doc__
        # An abbreviation that works today would break when a later release adds a flag.
        command = commands.add_parser(name, help=summary, description=summary, allow_abbrev=False)
        module.add_arguments(command)
        command.set_defaults(command=module)
    args = parser.parse_args(argv)
    # A name that the terminal can't encode is escaped, as on stderr, and the result not lost.
    if isinstance(sys.stdout, io.TextIOWrapper) and sys.stdout.errors == "strict":
        sys.stdout.reconfigure(errors="backslashreplace")

    go_on = f"; {how} to go on" if (how := getattr(args.command, "TO_GO_ON", None)) else ""
    with warnings.catch_warnings():
        warnings.showwarning = lambda message, *_, **__: remark(f"toan: warning: {message}")
        try:
            return args.command.run(args) or 0
        except InputError as error:
            message, status = f"error: {error}", 2
        except Diverged as error:
            message, status = str(error), 1
        except Stopped as error:
            message, status = f"{error}{go_on}", 1
        except KeyboardInterrupt as error:
            message, status = (str(error) or "interrupted") + go_on, 130
        except (OSError, MemoryError, RuntimeError) as error:
            advice = out_of_memory(error, args)
            if not (advice or isinstance(error, OSError)):
                raise
            message, status = f"error: {advice or error}", 1
    remark(f"toan: {message}")
    return status
