"""Which folder a run writes to: never an earlier run's, unless that run is being resumed."""

import itertools
import re
import shutil
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

from rayscreen.errors import RayscreenError
from rayscreen.runs import folder as files
from rayscreen.runs.options import TuneOptions, resumed_options
from rayscreen.search import log

DEFAULT_PARENT = Path("runs")
_RAY_JOB_COPY = "/runtime_resources/working_dir_files/"
_OURS = (
    *(files.RUN, files.SUMMARY, files.PREDICTIONS, files.MODEL, files.REPORT),
    *(files.NESTED, f"{files.TARGET}*/{files.RUN}", log.HEADER, log.LOG, log.TABLE),
)


def settle_options(given: Mapping[str, Any]) -> TuneOptions:
    """Complete the options that were typed: with defaults, or with those of the resumed run."""
    out = Path(given["out"]) if "out" in given else None
    if not given.get("resume"):
        if out is not None:
            _refuse_an_earlier_run(out)
        return TuneOptions(**given)
    out = out or _latest_folder(given.get("data"))
    folders = files.run_folders(out)
    if not folders:
        raise RayscreenError(f"{out} holds no run to resume: leave out --resume to start one")
    written = files.read_info(folders[0]).options
    try:
        saved = files.typed_record(TuneOptions, written).saved()
    except (TypeError, ValueError) as error:
        raise RayscreenError(f"{folders[0] / files.RUN} is damaged: {error}") from error
    return resumed_options(saved, {**given, "out": str(out)})


def target_folders(root: Path, targets: list[str]) -> list[Path]:
    if len(targets) == 1:
        return [root]
    return [root / f"{files.TARGET}{n}-{_slug(name)}" for n, name in enumerate(targets, 1)]


def with_absolute_paths(options: TuneOptions) -> TuneOptions:
    """So that a resume finds the files from any working directory."""
    data, space = (
        str(Path(name).absolute()) if name and Path(name).exists() else name
        for name in (options.data, options.space)
    )
    return replace(options, data=data, space=space)


@contextmanager
def claimed_folder(options: TuneOptions) -> Iterator[Path]:
    """The run's folder, locked. A new run that ends before its first trial leaves nothing."""
    wanted = Path(options.out) if options.out else DEFAULT_PARENT
    if _RAY_JOB_COPY in wanted.resolve().as_posix():
        raise RayscreenError(
            f"{wanted} is in a Ray job's copy of its working folder, which Ray deletes: "
            "give an absolute --out"
        )
    created = [path for path in (wanted, *wanted.parents) if not path.exists()]
    root = wanted if options.out else _new_folder(options.data)
    with log.lock_folder(root):
        if options.resume:
            yield root
            return
        _refuse_an_earlier_run(root)
        try:
            yield root
        finally:
            if not has_trials(root):
                _remove(root, created if options.out else [root, *created])


def has_trials(root: Path) -> bool:
    logs = (folder / log.LOG for folder in files.run_folders(root))
    return any(path.is_file() and path.stat().st_size for path in logs)


def _refuse_an_earlier_run(folder: Path) -> None:
    if folder.exists() and not folder.is_dir():
        raise RayscreenError(f"--out {folder} is a file, not a folder")
    for path in _our_files(folder):
        raise RayscreenError(
            f"{folder} holds an earlier run ({path.relative_to(folder)}): "
            "add --resume to go on with it, or choose another --out"
        )


def _our_files(folder: Path) -> list[Path]:
    return [path for pattern in _OURS for path in folder.glob(pattern)]


def _remove(root: Path, created: list[Path]) -> None:
    with suppress(OSError):  # The error that ended the run is the one to report.
        for folder in files.run_folders(root):
            if folder != root:
                shutil.rmtree(folder)
        for path in (*_our_files(root), root / log.LOCK):
            path.unlink()
        for folder in created:
            folder.rmdir()


def _new_folder(data: str | None) -> Path:
    """Numbered after every earlier run on this file, so that the highest is always the latest."""
    first = max(_numbered_folders(data), default=0) + 1
    DEFAULT_PARENT.mkdir(exist_ok=True)
    for number in itertools.count(first):
        folder = DEFAULT_PARENT / (_stem(data) + (f"-{number}" if number > 1 else ""))
        with suppress(FileExistsError):  # Another command was quicker.
            folder.mkdir()
            break
    return folder


def _latest_folder(data: str | None) -> Path:
    folders = _numbered_folders(data)
    if not folders:
        raise RayscreenError(
            f"there is no run {DEFAULT_PARENT / _stem(data)} to resume: give its folder with --out"
        )
    return folders[max(folders)]


def _numbered_folders(data: str | None) -> dict[int, Path]:
    pattern = re.compile(re.escape(_stem(data)) + r"(?:-([0-9]+))?")
    matches = ((pattern.fullmatch(path.name), path) for path in DEFAULT_PARENT.glob("*"))
    return {int(match[1] or 1): path for match, path in matches if match}


def _stem(data: str | None) -> str:
    return "diabetes" if data is None else _slug(Path(data.removesuffix(".gz")).stem)


def _slug(name: str) -> str:
    """Safe as a file name and in a shell. It has no hyphen, which sets off a folder's number."""
    return re.sub(r"\W+", "_", name)[:48].strip("_") or "data"
