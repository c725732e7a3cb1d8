"""Read the run folder's two tables, which a running search may be writing to."""

import csv
import io
import math
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from rayscreen.errors import RayscreenError
from rayscreen.runs.folder import PREDICTIONS, TRIALS


@dataclass(frozen=True)
class Trial:
    number: int
    params: dict[str, float | str]
    status: str
    score: float  # NaN unless the trial finished
    seconds: float
    finished_at: float
    proved: float
    set_aside: float
    warm: bool
    error: str


@dataclass(frozen=True)
class Predictions:
    """Of the test rows if there are any, else of each tuning row while it was left out."""

    actual: NDArray
    predicted: NDArray
    tested: bool


def read_trials(folder: Path) -> list[Trial]:
    try:
        return [_trial(row) for row in _rows(folder / TRIALS)]
    except (KeyError, ValueError, csv.Error) as error:
        raise _damaged(folder / TRIALS, error) from error


def read_predictions(folder: Path, classification: bool) -> Predictions | None:
    try:
        rows = _rows(folder / PREDICTIONS)
        tested = [row for row in rows if row["part"] == "test"]
        pairs = [(row["actual"], row["predicted"]) for row in tested or rows]
        table = np.array(pairs, dtype=object if classification else float).reshape(-1, 2)
    except (KeyError, ValueError, csv.Error) as error:
        raise _damaged(folder / PREDICTIONS, error) from error
    if not classification:
        table = table[np.isfinite(table).all(axis=1)]
    return Predictions(table[:, 0], table[:, 1], bool(tested)) if len(table) else None


def _damaged(path: Path, error: Exception) -> RayscreenError:
    cause = f"it has no column {error}" if isinstance(error, KeyError) else error
    return RayscreenError(f"{path} is damaged: {cause}")


def _rows(path: Path) -> list[dict[str, str]]:
    if not path.exists():
        return []
    # The last line, or the last lines of a quoted cell, may be only half written.
    finished = path.read_bytes().rpartition(b"\n")[0].decode("utf-8-sig")
    rows = list(csv.DictReader(io.StringIO(finished, newline="")))
    if rows and None in rows[-1].values():
        rows.pop()
    if any(None in row or None in row.values() for row in rows):
        raise ValueError("its rows differ in length")
    return rows


def _trial(row: dict[str, str]) -> Trial:
    def number(column: str, missing: float = 0.0) -> float:
        value = float(row[column] or missing)
        return value if math.isfinite(value) else missing

    return Trial(
        number=int(row["trial"]),
        params={
            column.removeprefix("param_"): _value(cell)
            for column, cell in row.items()
            if column.startswith("param_") and cell
        },
        status=row["status"],
        score=number("score", math.nan) if row["status"] == "ok" else math.nan,
        seconds=number("seconds"),
        finished_at=number("finished_at"),
        proved=number("screened_proved"),
        set_aside=number("screened_set_aside"),
        warm=bool(row["source_trial"]),
        error=row["error"],
    )


def _value(cell: str) -> float | str:
    try:
        return float(cell) if math.isfinite(float(cell)) else cell
    except ValueError:
        return cell
