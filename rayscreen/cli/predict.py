"""`rayscreen predict`: a model and a data file to a CSV file of predictions."""

import argparse
import sys
from pathlib import Path
from typing import Any

from rayscreen.cli.reading import add_reading_arguments, reading_options
from rayscreen.cli.terminal import printable


def add_parser(subparsers: Any) -> None:
    parser = subparsers.add_parser(
        "predict",
        help="predict the rows of a file",
        description="Write a CSV file with the column 'prediction' and one row for each data row.",
    )
    add = parser.add_argument
    add("model", type=Path, metavar="MODEL", help="a model.rayscreen file, or its run folder")
    add("data", type=Path, metavar="DATA", help="a file in any format that tune reads")
    add("--out", type=Path, required=True, metavar="FILE", help="the CSV file to write")
    add(
        "--interval",
        type=float,
        nargs="?",
        const=0.9,
        metavar="COVERAGE",
        help="add 'lower' and 'upper', which hold this share of true values (default: 0.9)",
    )
    add("--far", action="store_true", help="add 'far': whether a row is unlike the training rows")
    add("--keep", action="append", metavar="COLUMNS", help="copy these columns, such as an id")
    add_reading_arguments(parser, categorical=False)
    parser.set_defaults(run=run)


def run(arguments: argparse.Namespace) -> int:
    from rayscreen.runs.predict import PredictJob, predict_file

    job = PredictJob(
        model=arguments.model,
        data=arguments.data,
        out=arguments.out,
        coverage=arguments.interval,
        flag_far=arguments.far,
        keep=tuple(arguments.keep or ()),
        reading=reading_options(arguments),
    )
    n_rows = predict_file(job, _say)
    _say(f"Wrote {n_rows:,} prediction{'s' * (n_rows != 1)} to {job.out}.")
    return 0


def _say(line: str) -> None:
    """On standard error, so that --out can be standard output."""
    print(printable(line), file=sys.stderr)
