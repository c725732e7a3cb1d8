"""The arguments of the subcommands, and how typed values are read."""

import argparse
import io
import math
from collections.abc import Callable
from pathlib import Path
from typing import Any, NoReturn

from rayscreen import __version__
from rayscreen.cli.terminal import printable
from rayscreen.runs.options import LEAVE_ONE_OUT, MAX_FOLDS

MAX_REPEATS = 100
SECONDS_IN = {"s": 1, "m": 60, "h": 3600}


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
    subparsers = parser.add_subparsers(
        title="commands", dest="command", metavar="COMMAND", required=True
    )
    for add_command in (
        _add_tune,
        _add_predict,
        _add_export,
        _add_report,
        _add_compare,
        _add_service,
    ):
        add_command(subparsers)
    return parser


def _add_tune(subparsers: Any) -> None:
    # No argument has a default here, so that --resume can tell which ones were typed.
    parser = subparsers.add_parser(
        "tune",
        help="search for the best model of a table",
        description="Search for the best model of a table, score it on rows that the search never "
        "saw, and write it to a run folder with a report.",
    )
    parser.add_argument(
        "data", nargs="?", metavar="DATA", help="the table (default: scikit-learn's diabetes data)"
    )
    _add_columns(parser.add_argument_group("columns, by name or position").add_argument)
    _add_search(parser.add_argument_group("the search").add_argument)
    _add_scores(parser.add_argument_group("the scores").add_argument)
    _add_running(parser.add_argument_group("where it runs").add_argument)
    _add_reading(parser)


def _add_columns(add: Callable[..., object]) -> None:
    several = {"action": "append", "metavar": "COLUMNS", "type": _text}
    one = {"metavar": "COLUMN", "type": _text}
    add("--target", **several, help="what to predict; a,b tunes each apart (default: the last)")
    add("--features", **several, help="use only these")
    add("--drop", **several, help="leave these out")
    add("--group", **one, help="keep rows with one value of it on one side of every split")
    add("--time", **one, help="always score on later rows than were fitted on")
    add("--weight", **one, help="each row's weight, in fitting and in scoring")


def _add_search(add: Callable[..., object]) -> None:
    add(
        "--model",
        type=_names,
        action="extend",
        metavar="NAMES",
        help="svr (default), tsvr, twsvr, or for classes svc, twsvm; svr,twsvr compares two",
    )
    add(
        "--space",
        type=_text,
        metavar="NAME_OR_FILE",
        help="plain, quick, thorough, paper, fingerprints or a YAML file (default: a wide one)",
    )
    add("--sampler", type=str.lower, metavar="NAME", help="grid, random, pso, ga, optuna or auto")
    add("--trials", type=_whole(1), metavar="N", help="candidates (default: 60 or more, or a grid)")
    add("--seed", type=_whole(0, 2**32 - 1), metavar="N", help="of splits and sampler (default: 0)")
    add("--race", action="store_const", const=True, help="drop hopeless candidates early")
    add("--single", action="store_const", const=True, help="keep the best model alone: no blend")
    add("--time-budget", type=_seconds, metavar="TIME", help="stop searching after 90, 10m or 2h")
    add("--trial-time-limit", type=_seconds, metavar="TIME", help="(default: scaled to the data)")


def _add_scores(add: Callable[..., object]) -> None:
    add(
        "--metric",
        type=str.lower,
        metavar="NAME",
        help="rmse (default), mae, mse, r2, mape; for classes accuracy (default), "
        "balanced_accuracy, f1_macro, mcc, roc_auc",
    )
    add("--cv", type=_folds, metavar="K", help="folds, or loo to leave one out (default: up to 5)")
    add("--repeats", type=_whole(1, MAX_REPEATS), metavar="N", help="shuffles of the folds")
    add("--test-size", type=_share, metavar="SHARE", help="of the rows held out (default: 0.2)")
    add(
        "--nested",
        type=_whole(2, MAX_FOLDS),
        metavar="K",
        help="instead of holding rows out, test on K outer folds with a search in each",
    )
    add(
        "--gap",
        type=_whole(0),
        metavar="N",
        help="distinct times left out before each scored period (default: 1%% of them)",
    )
    add(
        "--split-duplicates",
        action="store_const",
        const=True,
        help="equal rows are separate observations, so they may fall in different folds",
    )


def _add_running(add: Callable[..., object]) -> None:
    add("--engine", choices=["ray", "local"], help="local is this process alone (default: ray)")
    add("--address", type=_text, help="join this Ray cluster: HOST:PORT or auto")
    add("--workers", type=_whole(1), metavar="N", help="trials at once (default: one a core)")
    add("--out", type=_text, metavar="DIR", help="the run folder (default: a new one in runs/)")
    add("--resume", action="store_const", const=True, help="go on with --out, or the last run")
    add("--detach", action="store_true", help="leave it to the service, or to the --address")
    add("--name", type=_text, help="of a detached search (default: the data file's)")


def _add_predict(subparsers: Any) -> None:
    parser = subparsers.add_parser(
        "predict",
        help="predict the rows of a file",
        description="Write a CSV file with the column 'prediction' and one row for each data row.",
    )
    add = parser.add_argument
    add("model", type=Path, metavar="MODEL", help="a model.rayscreen file, or its run folder")
    add("data", type=Path, metavar="DATA", help="a file in any format that tune reads")
    add("--out", type=Path, required=True, metavar="FILE", help="the CSV file to write")
    _add_interval(add)
    add("--far", action="store_true", help="add 'far': whether a row is unlike the training rows")
    add("--keep", action="append", metavar="COLUMNS", help="copy these columns, such as an id")
    _add_reading(parser, categorical=False)


def _add_interval(add: Callable[..., object]) -> None:
    add(
        "--interval",
        type=float,
        nargs="?",
        const=0.9,
        metavar="COVERAGE",
        help="add 'lower' and 'upper', which hold this share of true values (default: 0.9)",
    )


def _add_export(subparsers: Any) -> None:
    parser = subparsers.add_parser(
        "export",
        help="write a model as ONNX",
        description="Write the preprocessing and the model as one ONNX graph, checked in "
        "onnxruntime first. Needs the extra 'onnx'.",
    )
    add = parser.add_argument
    add("model", type=Path, metavar="MODEL", help="a model.rayscreen file, or its run folder")
    add("--onnx", type=Path, required=True, metavar="FILE", help="the file to write")
    _add_interval(add)


def _add_report(subparsers: Any) -> None:
    parser = subparsers.add_parser(
        "report",
        help="rebuild a run's report.html",
        description="Rebuild report.html from a run folder, during or after the run.",
    )
    parser.add_argument("folder", type=Path, metavar="DIR", help="the run folder")


def _add_compare(subparsers: Any) -> None:
    parser = subparsers.add_parser(
        "compare",
        help="rank finished runs",
        description="Rank finished runs, and say if their folds or test rows differ.",
    )
    parser.add_argument("folders", type=Path, nargs="+", metavar="DIR", help="run folders")


def _add_service(subparsers: Any) -> None:
    def command(name: str, summary: str, anywhere: bool = True) -> Callable[..., object]:
        parser = subparsers.add_parser(name, help=summary, description=f"{summary.capitalize()}.")
        if anywhere:
            where = "a cluster other than the service: HOST:PORT, auto or its dashboard's URL"
            parser.add_argument("--address", type=_text, help=where)
        return parser.add_argument

    add = command("up", "start the service: a private cluster that stays", anywhere=False)
    add("--workers", type=_whole(1), metavar="N", help="cores to use (default: all)")
    add = command("status", "list the detached searches")
    add("--watch", action="store_true", help="keep it up to date until none is left to run")
    add("--json", action="store_true", help="as a JSON list")
    add = command("stop", "stop a detached search, keeping its trials")
    add("name", metavar="NAME", help="as `status` shows it")
    add = command("fetch", "write a detached search's best model so far to a run folder")
    add("name", metavar="NAME", help="as `status` shows it")
    add("--out", type=_text, required=True, metavar="DIR", help="the run folder to write")
    add = command("down", "end the service, keeping its searches", anywhere=False)
    add("--force", action="store_true", help="even if a command or a program is using it")


def _add_reading(parser: argparse.ArgumentParser, categorical: bool = True) -> None:
    """`categorical` is false where a model already fixes the columns' kinds."""
    group = parser.add_argument_group("reading the file (needed only where a message asks)")
    add = group.add_argument
    add("--sheet", metavar="NAME", help="sheet of a workbook, by name or position")
    add("--header", type=_header, metavar="ROW", help="row of the column names, or none")
    add("--skip", action="append", metavar="ROWS", help="leave out these rows, such as 1,2,40-45")
    add("--keep-rows", action="append", metavar="ROWS", help="samples that look like summaries")
    add("--delimiter", type=_delimiter, metavar="CHAR", help="one character, tab or space")
    add("--encoding", type=_encoding, metavar="NAME", help="such as cp1251 or shift_jis")
    add("--decimal", choices=["point", "comma"], help="the decimal mark in 1.234 or 1,234")
    add("--date-order", choices=["dmy", "mdy", "ymd"], help="the order in 01/02/2024")
    add("--missing", action="append", metavar="TEXT", help="also means no value; repeatable")
    add("--dates", action="append", metavar="COLUMNS", help="dates, even if written as numbers")
    add("--numbers", action="append", metavar="COLUMNS", help="numbers, even -9999 or 20240131")
    if categorical:
        add("--variants", choices=["keep", "merge"], help="categories such as Co and CO")
        add("--categorical", action="append", metavar="COLUMNS", help="read these as categories")


def _text(typed: str) -> str:
    """An unset shell variable must not pass for a choice of the default."""
    if not typed.replace(",", "").strip():
        raise argparse.ArgumentTypeError("it is empty")
    return typed


def _names(typed: str) -> list[str]:
    return _text(typed).lower().replace(",", " ").split()


def _whole(least: int, most: int | None = None) -> Callable[[str], int]:
    def parse(typed: str) -> int:
        if not typed.isdecimal() or not least <= int(typed) <= (most or math.inf):
            span = f"of {least} or more" if most is None else f"from {least} to {most}"
            raise argparse.ArgumentTypeError(f"{typed!r} is not a whole number {span}")
        return int(typed)

    return parse


def _folds(typed: str) -> int | str:
    return LEAVE_ONE_OUT if typed.lower() == LEAVE_ONE_OUT else _whole(2, MAX_FOLDS)(typed)


def _share(typed: str) -> float:
    share = _number(typed[:-1]) / 100 if typed.endswith("%") else _number(typed)
    if not 0 <= share < 1:
        raise argparse.ArgumentTypeError(f"{typed!r} is not a share below 1, such as 0.2 or 20%")
    return share


def _seconds(typed: str) -> float:
    unit = SECONDS_IN.get(typed[-1:].lower())
    seconds = _number(typed[:-1]) * unit if unit else _number(typed)
    if not 0 < seconds < math.inf:
        raise argparse.ArgumentTypeError(f"{typed!r} is not a time such as 90, 90s, 10m or 2h")
    return seconds


def _number(typed: str) -> float:
    try:
        return float(typed)
    except ValueError:
        return math.nan


def _header(typed: str) -> int:
    if typed.lower() != "none" and not typed.isdecimal():
        raise argparse.ArgumentTypeError("give a row number, or none")
    return int(typed) if typed.isdecimal() else 0


def _delimiter(typed: str) -> str:
    delimiter = {"tab": "\t", "\\t": "\t", "space": " "}.get(typed.lower(), typed)
    if len(delimiter) != 1 or delimiter in '"\r\n':
        raise argparse.ArgumentTypeError("give one character, tab or space")
    return delimiter


def _encoding(typed: str) -> str:
    try:
        io.TextIOWrapper(io.BytesIO(), typed)
    except LookupError:
        raise argparse.ArgumentTypeError(f"{typed!r} is not a text encoding") from None
    return typed
