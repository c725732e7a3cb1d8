"""The run folder: what its files hold, and which folder a run writes to.

A run never writes to an earlier run's folder, unless it resumes that run.
"""

import itertools
import json
import re
import shutil
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import asdict, dataclass, field
from pathlib import Path
from types import GenericAlias
from typing import Any, TypeVar, get_origin, get_type_hints

from rayscreen.deploy.cells import listing
from rayscreen.deploy.modelfile import FILE_NAME, TARGET_FOLDER
from rayscreen.errors import RayscreenError
from rayscreen.runs.options import PLAIN_SPACE, TuneOptions, resumed_options
from rayscreen.search import log
from rayscreen.system.files import write_atomically

FORMAT = 2
RUN = "run.json"
TRIALS = "trials.csv"
SUMMARY = "summary.json"
PREDICTIONS = "predictions.csv"
MODEL = FILE_NAME
COVERAGE = 0.9  # of the intervals in PREDICTIONS
REPORT = "report.html"
PROGRESS = "progress.json"
NESTED = "nested"  # holds a numbered folder for the search of each outer fold
TARGET = TARGET_FOLDER  # starts the name of each run folder of a command with several targets

DEFAULT_PARENT = Path("runs")
_RAY_JOB_COPY = "/runtime_resources/working_dir_files/"
_OURS = (
    *(RUN, SUMMARY, PREDICTIONS, MODEL, REPORT, PROGRESS, NESTED, f"{TARGET}*/{RUN}"),
    *(log.HEADER, log.LOG, log.TABLE),
)


@dataclass(frozen=True)
class RunInfo:
    """run.json: what is known before the first trial."""

    data: str
    target: str
    features: list[str]
    rows_used: int
    rows_dropped: int
    classification: bool
    metric: str  # as shown to people: "RMSE"
    lower_is_better: bool
    validation: str  # one sentence on the folds and the held-out rows
    sampler: str
    trials_planned: int
    notes: list[str]
    warnings: list[str]
    started: str
    version: str
    data_digest: str
    options: dict[str, Any]


@dataclass(frozen=True)
class Summary:
    """summary.json: the winner and its scores, all in `metric` with its usual sign."""

    best_params: dict[str, Any]
    cv_score: float
    test_score: float | None
    target: str
    features: list[str]
    rows_used: int
    rows_dropped: int
    model: str
    metric: str
    best_trial: int
    trials: dict[str, int]  # how many of each status
    stopped_by: str
    seconds: float
    rows_tested: int = 0
    test_scores: dict[str, float | None] = field(default_factory=dict)  # every metric of the task
    baselines: dict[str, float | None] = field(default_factory=dict)  # on the same test rows
    importance: list[dict[str, Any]] = field(default_factory=list)  # column, mean, std
    advice: list[str] = field(default_factory=list)
    # The saved model's parts, the best trial first: trial, weight, kind (in words), params
    members: list[dict[str, Any]] = field(default_factory=list)
    single_test_score: float | None = None  # of the best trial alone, beside a blend
    scales: list[dict[str, Any]] = field(default_factory=list)  # column, share; largest first
    constant_columns: list[str] = field(default_factory=list)  # so of no measurable importance
    responses: list[dict[str, Any]] = field(default_factory=list)  # column, values, curves by name
    worst: list[dict[str, Any]] = field(default_factory=list)  # row, part, actual, predicted, cells


@dataclass(frozen=True)
class RunState:
    """progress.json: how far a running command is. A killed one leaves it behind."""

    search: int  # from 1: the main search, then those of the outer folds
    searches: int
    done: int  # trials of this search
    total: int
    seconds_left: float | None  # of all searches
    written: float  # Unix time
    expires: float  # the time by which a running command will have written again


Record = TypeVar("Record")


def write_text(path: Path, text: str) -> None:
    """Replace the file in one step, so that a reader or a crash never meets half of it."""
    write_atomically(path, text.encode(errors="backslashreplace"))


def write_record(path: Path, record: RunInfo | Summary | RunState) -> None:
    content = {"format": FORMAT, **asdict(record)}
    write_text(path, json.dumps(content, indent=2, ensure_ascii=False, allow_nan=False) + "\n")


def read_info(folder: Path) -> RunInfo:
    if not (folder / RUN).is_file():
        raise RayscreenError(f"{folder} is not a run folder: it has no {RUN}")
    return _read_record(folder / RUN, RunInfo)


def read_summary(folder: Path) -> Summary | None:
    """None until the run has written a model."""
    return _read_record(folder / SUMMARY, Summary) if (folder / SUMMARY).exists() else None


def read_state(folder: Path) -> RunState | None:
    with suppress(FileNotFoundError):
        return _read_record(folder / PROGRESS, RunState)
    return None


def run_folders(folder: Path) -> list[Path]:
    """The folder itself or, after a command with several targets, its folder for each."""
    if (folder / RUN).is_file():
        return [folder]
    return sorted(path.parent for path in folder.glob(f"{TARGET}*/{RUN}"))


def _typed_record(kind: type[Record], content: dict[str, Any]) -> Record:
    """A dataclass from JSON. Raises TypeError for a field that is unknown, missing or mistyped."""
    for name, hint in get_type_hints(kind).items():
        expected = get_origin(hint) if isinstance(hint, GenericAlias) else hint
        if isinstance(0.0, expected):
            expected |= int  # JSON has one kind of number.
        if name in content and not isinstance(content[name], expected):
            raise TypeError(f"{name} cannot be {content[name]!r}")
    return kind(**content)


def _read_record(path: Path, kind: type[Record]) -> Record:
    try:
        content = dict(json.loads(path.read_text(encoding="utf-8")))
        version = content.pop("format", None)
        if version in range(1, FORMAT + 1):
            return _typed_record(kind, content)
    except (ValueError, TypeError) as error:
        raise RayscreenError(f"{path} is damaged: {error}") from error
    raise RayscreenError(
        f"{path} has format {version}, and this version of rayscreen reads up to {FORMAT}"
    )


def settle_options(given: Mapping[str, Any]) -> TuneOptions:
    """Complete the options that were typed: with defaults, or with those of the resumed run."""
    out = Path(given["out"]) if "out" in given else None
    if not given.get("resume"):
        if out is not None:
            refuse_an_earlier_run(out)
        return TuneOptions(**given)
    out = out or _latest_folder(given.get("data"))
    folders = run_folders(out)
    if not folders:
        raise RayscreenError(f"{out} holds no run to resume: leave out --resume to start one")
    written = read_info(folders[0]).options
    if "single" not in written:  # Format 1, whose default was the plain space.
        written = {**written, "space": written.get("space") or PLAIN_SPACE}
    try:
        saved = _typed_record(TuneOptions, written).saved()
    except (TypeError, ValueError) as error:
        raise RayscreenError(f"{folders[0] / RUN} is damaged: {error}") from error
    return resumed_options(saved, {**given, "out": str(out)})


def check_unchanged(root: Path, folders: list[Path], infos: list[RunInfo]) -> None:
    """A search checks the rows that it tunes on; this covers the test rows and the columns."""
    earlier = {folder: read_info(folder) for folder in run_folders(root)}
    targets = {folder: info.target for folder, info in zip(folders, infos, strict=True)}
    if any(targets.get(folder) != info.target for folder, info in earlier.items()):
        before = _names([info.target for info in earlier.values()])
        raise RayscreenError(
            f"cannot resume: the target changed from {before} to {_names(list(targets.values()))}"
        )
    for folder, info in zip(folders, infos, strict=True):
        _check_same_data(earlier.get(folder, info), info)


def _check_same_data(before: RunInfo, now: RunInfo) -> None:
    if differing := sorted(set(before.features) ^ set(now.features)):
        raise RayscreenError(f"cannot resume: the features changed ({_names(differing)})")
    if before.data_digest != now.data_digest:
        raise RayscreenError(
            f"cannot resume: the data changed (the {now.rows_used:,} rows of {now.data} differ "
            f"from the run's {before.rows_used:,} in their values, groups, times or weights)"
        )


def _names(names: list[str]) -> str:
    return listing(map(repr, names))


def target_folders(root: Path, targets: list[str]) -> list[Path]:
    if len(targets) == 1:
        return [root]
    return [root / f"{TARGET}{n}-{_slug(name)}" for n, name in enumerate(targets, 1)]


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
        refuse_an_earlier_run(root)
        try:
            yield root
        finally:
            if not has_trials(root):
                _remove(root, created if options.out else [root, *created])


def has_trials(root: Path) -> bool:
    logs = (folder / log.LOG for folder in run_folders(root))
    return any(path.is_file() and path.stat().st_size for path in logs)


def refuse_an_earlier_run(
    folder: Path, remedy: str = "add --resume to go on with it, or choose another --out"
) -> None:
    if folder.exists() and not folder.is_dir():
        raise RayscreenError(f"--out {folder} is a file, not a folder")
    for path in _our_files(folder):
        raise RayscreenError(
            f"{folder} holds an earlier run ({path.relative_to(folder)}): {remedy}"
        )


def _our_files(folder: Path) -> list[Path]:
    return [path for pattern in _OURS for path in folder.glob(pattern)]


def _remove(root: Path, created: list[Path]) -> None:
    with suppress(OSError):  # The error that ended the run is the one to report.
        for folder in run_folders(root):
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
        folder = DEFAULT_PARENT / (default_name(data) + (f"-{number}" if number > 1 else ""))
        with suppress(FileExistsError):  # Another command was quicker.
            folder.mkdir()
            break
    return folder


def _latest_folder(data: str | None) -> Path:
    folders = _numbered_folders(data)
    if not folders:
        raise RayscreenError(
            f"there is no run {DEFAULT_PARENT / default_name(data)} to resume: "
            "give its folder with --out"
        )
    return folders[max(folders)]


def _numbered_folders(data: str | None) -> dict[int, Path]:
    pattern = re.compile(re.escape(default_name(data)) + r"(?:-([0-9]+))?")
    matches = ((pattern.fullmatch(path.name), path) for path in DEFAULT_PARENT.glob("*"))
    return {int(match[1] or 1): path for match, path in matches if match}


def default_name(data: str | None) -> str:
    return "diabetes" if data is None else _slug(Path(data.removesuffix(".gz")).stem)


def _slug(name: str) -> str:
    """Safe as a file name and in a shell. It has no hyphen, which sets off a folder's number."""
    return re.sub(r"\W+", "_", name)[:48].strip("_") or "data"
