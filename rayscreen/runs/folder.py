"""The files of a run folder: what they hold, and how they are written and read."""

import json
from dataclasses import asdict, dataclass, field
from pathlib import Path
from types import GenericAlias
from typing import Any, TypeVar, get_origin, get_type_hints

from rayscreen.deploy.modelfile import FILE_NAME
from rayscreen.errors import RayscreenError
from rayscreen.system.files import write_atomically

FORMAT = 1
RUN = "run.json"
TRIALS = "trials.csv"
SUMMARY = "summary.json"
PREDICTIONS = "predictions.csv"
MODEL = FILE_NAME
REPORT = "report.html"
NESTED = "nested"  # holds a numbered folder for the search of each outer fold
TARGET = "target-"  # starts the name of each run folder of a command with several targets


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


Record = TypeVar("Record")


def write_text(path: Path, text: str) -> None:
    """Replace the file in one step, so that a reader or a crash never meets half of it."""
    write_atomically(path, text.encode(errors="backslashreplace"))


def write_record(path: Path, record: RunInfo | Summary) -> None:
    content = {"format": FORMAT, **asdict(record)}
    write_text(path, json.dumps(content, indent=2, ensure_ascii=False, allow_nan=False) + "\n")


def read_info(folder: Path) -> RunInfo:
    if not (folder / RUN).is_file():
        raise RayscreenError(f"{folder} is not a run folder: it has no {RUN}")
    return _read_record(folder / RUN, RunInfo)


def read_summary(folder: Path) -> Summary | None:
    """None until the run has written a model."""
    return _read_record(folder / SUMMARY, Summary) if (folder / SUMMARY).exists() else None


def run_folders(folder: Path) -> list[Path]:
    """The folder itself or, after a command with several targets, its folder for each."""
    if (folder / RUN).is_file():
        return [folder]
    return sorted(path.parent for path in folder.glob(f"{TARGET}*/{RUN}"))


def typed_record(kind: type[Record], content: dict[str, Any]) -> Record:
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
        if version == FORMAT:
            return typed_record(kind, content)
    except (ValueError, TypeError) as error:
        raise RayscreenError(f"{path} is damaged: {error}") from error
    raise RayscreenError(
        f"{path} has format {version}, and this version of rayscreen reads format {FORMAT}"
    )
