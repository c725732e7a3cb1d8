"""Reading a run folder's two tables, to which a running search may be writing."""

import csv
import io
import math
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from rayscreen.errors import RayscreenError
from rayscreen.runs.folder import PREDICTIONS, TRIALS
from rayscreen.runs.preparation import describe_kind
from rayscreen.search.records import SAMPLE
from rayscreen.system.files import safe_cell
from rayscreen.system.lazy import cached_property

_KIND = ("model", "kernel", "scales", "snv", "derivative", "target")


@dataclass(frozen=True)
class TrialRow:
    number: int
    params: dict[str, Any]
    status: str
    score: float  # NaN unless the trial finished
    seconds: float
    finished_at: float
    proved: float
    set_aside: float
    warm: bool
    error: str

    @property
    def scored(self) -> bool:
        return not math.isnan(self.score)

    @property
    def sampled(self) -> bool:
        """Whether it was fitted on fewer rows, so that its score is poorer than it could be."""
        return SAMPLE in self.params

    @cached_property
    def kind(self) -> str:
        return kind_of(self.params)


def kind_of(params: dict[str, Any]) -> str:
    return (f"{params['model']}, " if "model" in params else "") + describe_kind(params)


def settings_of(params: dict[str, Any]) -> dict[str, Any]:
    """The parameters that the kind's name does not tell."""
    return {name: value for name, value in params.items() if name not in (*_KIND, SAMPLE)}


def read_trials(folder: Path) -> list[TrialRow]:
    try:
        return [_trial(row) for row in _rows(folder / TRIALS)]
    except (KeyError, ValueError, csv.Error) as error:
        raise _damaged(folder / TRIALS, error) from error


def read_predictions(folder: Path, classification: bool) -> pd.DataFrame | None:
    """Those of the test rows if there are any, else of each tuning row while it was left out."""
    try:
        rows = _rows(folder / PREDICTIONS)
        table = pd.DataFrame([row for row in rows if row["part"] == "test"] or rows)
        if table.empty:
            return None
        numeric = [name for name in ("lower", "upper", "weight") if name in table]
        numeric += [] if classification else ["actual", "predicted"]
        table = table.astype(dict.fromkeys(numeric, float) | {"row": int})
        for name in ["group"] * ("group" in table) + ["actual", "predicted"] * classification:
            table[name] = table[name].map(_as_typed)
        table = table[np.isfinite(table[numeric].to_numpy(float)).all(axis=1)]
    except (KeyError, ValueError, csv.Error) as error:
        raise _damaged(folder / PREDICTIONS, error) from error
    return table if len(table) else None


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


def _trial(row: dict[str, str]) -> TrialRow:
    def number(column: str, missing: float = 0.0) -> float:
        value = float(row[column] or missing)
        return value if math.isfinite(value) else missing

    return TrialRow(
        number=int(row["trial"]),
        params={
            column.removeprefix("param_"): parsed(_as_typed(cell))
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
        error=_as_typed(row["error"]),
    )


def _as_typed(cell: str) -> str:
    """Without the apostrophe that guards it in a spreadsheet."""
    return cell[1:] if safe_cell(cell[1:]) == cell else cell


def parsed(cell: str) -> float | bool | str:
    try:
        return float(cell) if math.isfinite(float(cell)) else cell
    except ValueError:
        return {"True": True, "False": False}.get(cell, cell)
