"""The `rayscreen` command: runs a subcommand, and turns a user's fault into one line.

Each subcommand imports what it needs as it starts, so that `--help` and `predict` stay quick.
"""

import argparse
import shlex
import sys
from collections.abc import Sequence
from contextlib import nullcontext
from dataclasses import asdict, fields
from pathlib import Path
from typing import TYPE_CHECKING, Any

from rayscreen.cli.arguments import build_parser
from rayscreen.cli.terminal import INTERRUPTED, READER_GONE, expendable_output, printable
from rayscreen.errors import RayscreenError
from rayscreen.runs.interrupts import interrupts
from rayscreen.runs.options import TuneOptions
from rayscreen.system.startup import lasting_objects

if TYPE_CHECKING:
    from rayscreen.runs.tables.table import ReadOptions

_RESUME = "tune --detach --resume --name"


def main(argv: Sequence[str] | None = None) -> int:
    with expendable_output(), interrupts.handled():
        return _run(build_parser().parse_args(argv))


def _run(arguments: argparse.Namespace) -> int:
    commands = {
        **{"tune": _tune, "predict": _predict, "export": _export, "report": _report},
        **{"up": _up, "status": _status, "stop": _stop, "fetch": _fetch, "down": _down},
        "compare": _compare,
    }
    try:
        return commands[arguments.command](arguments)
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


def _tune(arguments: argparse.Namespace) -> int:
    if arguments.detach:
        return _detach(arguments)
    if arguments.name:
        raise RayscreenError("--name needs --detach; --out names the folder of any other run")
    from rayscreen.search.engines.ray_tune.session import head_start

    on_ray = (arguments.engine or TuneOptions.engine) == "ray"
    with head_start(arguments.address, arguments.workers) if on_ray else nullcontext():
        with lasting_objects():
            from rayscreen.cli.display import Display
            from rayscreen.runs.folder import settle_options
            from rayscreen.runs.tune import tune

        return 0 if tune(settle_options(_given(arguments)), Display()) else INTERRUPTED


def _given(arguments: argparse.Namespace) -> dict[str, Any]:
    """The fields of TuneOptions that the user typed."""
    typed = {option.name: getattr(arguments, option.name, None) for option in fields(TuneOptions)}
    reading = asdict(_reading_options(arguments))
    typed["reading"] = {name: value for name, value in reading.items() if value not in (None, ())}
    return {name: value for name, value in typed.items() if value is not None}


def _predict(arguments: argparse.Namespace) -> int:
    from rayscreen.runs.predict import PredictJob, predict_file

    job = PredictJob(
        model=arguments.model,
        data=arguments.data,
        out=arguments.out,
        coverage=arguments.interval,
        flag_far=arguments.far,
        keep=tuple(arguments.keep or ()),
        reading=_reading_options(arguments),
    )
    n_rows = predict_file(job, _say)
    _say(f"Wrote {n_rows:,} prediction{'s' * (n_rows != 1)} to {job.out}.")
    return 0


def _say(line: str) -> None:
    """On standard error, so that --out can be standard output."""
    print(printable(line), file=sys.stderr)


def _export(arguments: argparse.Namespace) -> int:
    from rayscreen.deploy.modelfile import load
    from rayscreen.runs.export.write import export_onnx

    predictor = load(arguments.model)
    check = export_onnx(predictor, arguments.onnx, arguments.interval)
    print(f"Wrote {arguments.onnx}, with one input for each of {len(predictor.columns)} columns.")
    print(
        f"On {check.rows} made-up rows, onnxruntime agrees with the model "
        f"to {check.error:.1e} of the spread."
    )
    return 0


def _report(arguments: argparse.Namespace) -> int:
    from rayscreen.runs.folder import run_folders
    from rayscreen.runs.report.page import write_report

    for folder in run_folders(arguments.folder) or [arguments.folder]:
        print(printable(f"Wrote {write_report(folder)}"))
    return 0


def _up(arguments: argparse.Namespace) -> int:
    from rayscreen.service.keeper import up

    service, is_new = up(arguments.workers, print)
    workers = f"{service.workers} worker{'s' * (service.workers > 1)}"
    if not is_new and arguments.workers not in (None, service.workers):
        raise RayscreenError(f"the service is up already, with {workers}: `rayscreen down` ends it")
    print(
        f"The service is up{'' if is_new else ' already'}, with {workers}, until `rayscreen down`."
    )
    print(service.welcome)
    return 0


def _down(arguments: argparse.Namespace) -> int:
    from rayscreen.service.keeper import down

    stopped = down(arguments.force)
    print("The service was not up." if stopped is None else "The service is down.")
    for name in stopped or ():
        print(f"Stopped {name}. After `rayscreen up`: {_command(_RESUME, name, None)}")
    return 0


def _detach(arguments: argparse.Namespace) -> int:
    from rayscreen.service.searches import searches_at

    if arguments.out or arguments.engine == "local":
        raise RayscreenError(
            "--detach runs on a cluster, so it takes neither --engine local nor --out: "
            "`rayscreen fetch NAME --out DIR` brings its run folder"
        )
    name, infos = searches_at(arguments.address).submit(_given(arguments), arguments.name)
    for info in infos:
        for line in (*info.notes, *(f"Warning: {warning}" for warning in info.warnings)):
            print(printable(line))
        print(printable(f"Predicting {info.target!r} from {len(info.features):,} columns."))
    print(f"Sent the search {name} to {arguments.address or 'the service'}.")
    print(f"To follow it:  {_command('status --watch', None, arguments.address)}")
    print(f"For its model: {_command('fetch', name, arguments.address)} --out DIR")
    return 0


def _status(arguments: argparse.Namespace) -> int:
    from rayscreen.cli.overview import show_statuses
    from rayscreen.service.searches import searches_at

    searches = searches_at(arguments.address)
    show_statuses(searches.statuses, arguments.json, arguments.watch)
    if searches.dashboard is None and not arguments.json:
        print("The service is down: `rayscreen up` starts it.")
    return 0


def _stop(arguments: argparse.Namespace) -> int:
    from rayscreen.service.searches import searches_at

    searches, name = searches_at(arguments.address), arguments.name
    if searches.status(name).active:
        searches.stop([name])
    status = searches.status(name)
    print(f"The search {name} has {status.state}, after {status.trials:,} trials.")
    if status.state == "stopped":
        print(f"To go on: {_command(_RESUME, name, arguments.address)}")
    return 0


def _fetch(arguments: argparse.Namespace) -> int:
    with lasting_objects():
        from rayscreen.cli.display import Display
        from rayscreen.runs.folder import read_info, read_summary, run_folders
        from rayscreen.service.fetch import fetch
        from rayscreen.service.searches import searches_at

    status = fetch(searches_at(arguments.address), arguments.name, Path(arguments.out))
    display = Display()
    display.say(f"Fetched the {status.state} search {status.name} into {arguments.out}.")
    for folder in run_folders(Path(arguments.out)):
        if summary := read_summary(folder):
            display.finished(folder, summary)
            for warning in read_info(folder).warnings:
                display.warn(warning)
    return 0


def _compare(arguments: argparse.Namespace) -> int:
    from rayscreen.cli.overview import show_ranking
    from rayscreen.runs.comparison import compare

    show_ranking(compare(arguments.folders))
    return 0


def _command(words: str, name: str | None, address: str | None) -> str:
    """For the user to copy."""
    ending = [*([name] if name else []), *(["--address", address] if address else [])]
    return printable(shlex.join(["rayscreen", *words.split(), *ending]))


def _reading_options(args: argparse.Namespace) -> "ReadOptions":
    """The parsed options, for `read_table` and `read_chunks`."""
    from rayscreen.runs.tables.table import ReadOptions

    return ReadOptions(
        sheet=args.sheet,
        header=args.header,
        skip=tuple(args.skip or ()),
        keep_rows=tuple(args.keep_rows or ()),
        delimiter=args.delimiter,
        encoding=args.encoding,
        decimal=args.decimal,
        date_order=args.date_order,
        dates=tuple(args.dates or ()),
        numbers=tuple(args.numbers or ()),
        variants=getattr(args, "variants", None),
        missing=tuple(args.missing or ()),
        categorical=tuple(getattr(args, "categorical", None) or ()),
    )
