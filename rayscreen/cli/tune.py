"""`rayscreen tune`: its arguments."""

import argparse
import math
from collections.abc import Callable
from dataclasses import asdict, fields
from typing import Any

from rayscreen.cli.reading import add_reading_arguments, reading_options
from rayscreen.cli.terminal import INTERRUPTED
from rayscreen.runs.options import LEAVE_ONE_OUT, MAX_FOLDS, TuneOptions
from rayscreen.system.startup import lasting_objects

MAX_REPEATS = 100
SECONDS_IN = {"s": 1, "m": 60, "h": 3600}


def add_parser(subparsers: Any) -> None:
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
    add_reading_arguments(parser)
    parser.set_defaults(run=run)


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
        help="quick, thorough, paper, fingerprints or a YAML file (default: the model's own)",
    )
    add("--sampler", type=str.lower, metavar="NAME", help="grid, random, pso, ga, optuna or auto")
    add("--trials", type=_whole(1), metavar="N", help="candidates (default: 60, or a whole grid)")
    add("--seed", type=_whole(0, 2**32 - 1), metavar="N", help="of splits and sampler (default: 0)")
    add("--race", action="store_const", const=True, help="drop hopeless candidates early")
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
    add("--cv", type=_folds, metavar="K", help="folds, or loo to leave one out (default: 5)")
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


def run(arguments: argparse.Namespace) -> int:
    with lasting_objects():
        from rayscreen.cli.display import Display
        from rayscreen.runs.location import settle_options
        from rayscreen.runs.tune import tune

    return 0 if tune(settle_options(_given(arguments)), Display()) else INTERRUPTED


def _given(arguments: argparse.Namespace) -> dict[str, Any]:
    """The fields of TuneOptions that the user typed."""
    typed = {option.name: getattr(arguments, option.name, None) for option in fields(TuneOptions)}
    reading = asdict(reading_options(arguments))
    typed["reading"] = {name: value for name, value in reading.items() if value not in (None, ())}
    return {name: value for name, value in typed.items() if value is not None}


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
