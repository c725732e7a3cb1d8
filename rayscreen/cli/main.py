"""The `rayscreen` command: picks the subcommand, and turns a user's fault into one line."""

import argparse
import sys
from collections.abc import Sequence
from typing import NoReturn

from rayscreen import __version__
from rayscreen.cli import export, predict, report, tune
from rayscreen.cli.terminal import INTERRUPTED, READER_GONE, expendable_output, printable
from rayscreen.errors import RayscreenError
from rayscreen.runs.interrupts import interrupts


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        """Leave out the usage text, which would bury the cause."""
        self.exit(2, f"rayscreen: error: {printable(message)} (see {self.prog} --help)\n")


def build_parser() -> argparse.ArgumentParser:
    parser = _Parser(
        prog="rayscreen",
        description="Tune a support vector model on a table, then use or export it.",
    )
    parser.add_argument("--version", action="version", version=f"rayscreen {__version__}")
    subparsers = parser.add_subparsers(title="commands", metavar="COMMAND", required=True)
    for command in (tune, predict, export, report):
        command.add_parser(subparsers)
    return parser


def main(argv: Sequence[str] | None = None) -> int:
    with expendable_output(), interrupts.handled():
        return _run(build_parser().parse_args(argv))


def _run(arguments: argparse.Namespace) -> int:
    try:
        return arguments.run(arguments) or 0
    except RayscreenError as error:
        cause = str(error)
    except BrokenPipeError:  # as in `predict --out /dev/stdout | head`
        return READER_GONE
    except OSError as error:
        cause = f"{error.filename}: {error.strerror}" if error.filename else str(error)
    except KeyboardInterrupt:
        print("rayscreen: interrupted", file=sys.stderr)
        return INTERRUPTED
    print(f"rayscreen: error: {printable(cause)}", file=sys.stderr)
    return 1
