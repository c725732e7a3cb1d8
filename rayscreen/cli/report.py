"""`rayscreen report`: rebuild report.html from a run folder."""

import argparse
from pathlib import Path
from typing import Any

from rayscreen.cli.terminal import printable


def add_parser(subparsers: Any) -> None:
    parser = subparsers.add_parser(
        "report",
        help="rebuild a run's report.html",
        description="Rebuild report.html from a run folder, during or after the run.",
    )
    parser.add_argument("folder", type=Path, metavar="DIR", help="the run folder")
    parser.set_defaults(run=run)


def run(arguments: argparse.Namespace) -> int:
    from rayscreen.runs.folder import run_folders
    from rayscreen.runs.report.build import write_report

    for folder in run_folders(arguments.folder) or [arguments.folder]:
        print(printable(f"Wrote {write_report(folder)}"))
    return 0
