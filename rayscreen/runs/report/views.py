"""What the report shows of the search and of its winner, from the run folder's two tables.

A running search may be writing to those. `ranked` always holds the finished trials, best first.
"""

import csv
import io
import math
from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from statistics import fmean

import numpy as np
from numpy.typing import NDArray

from rayscreen.errors import RayscreenError
from rayscreen.runs.folder import PREDICTIONS, TRIALS
from rayscreen.runs.report.plot import AxisScale, Plot, number
from rayscreen.search.space.dimensions import spans_decades

# The colours of the score maps, best first: each ends at this share of the ranking.
BANDS = (0.05, 0.15, 0.3, 0.5, 0.75, 1.0)
MAX_MAPS = 12
# The poorest trials would squeeze all the others into one line.
SHOWN_SHARE = 0.9

MAX_DOTS = 3000
MAX_CLASSES = 12


@dataclass(frozen=True)
class TrialRow:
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
class HeldOutRows:
    """Of the test rows if there are any, else of each tuning row while it was left out."""

    actual: NDArray
    predicted: NDArray
    tested: bool


def read_trials(folder: Path) -> list[TrialRow]:
    try:
        return [_trial(row) for row in _rows(folder / TRIALS)]
    except (KeyError, ValueError, csv.Error) as error:
        raise _damaged(folder / TRIALS, error) from error


def read_predictions(folder: Path, classification: bool) -> HeldOutRows | None:
    try:
        rows = _rows(folder / PREDICTIONS)
        tested = [row for row in rows if row["part"] == "test"]
        pairs = [(row["actual"], row["predicted"]) for row in tested or rows]
        table = np.array(pairs, dtype=object if classification else float).reshape(-1, 2)
    except (KeyError, ValueError, csv.Error) as error:
        raise _damaged(folder / PREDICTIONS, error) from error
    if not classification:
        table = table[np.isfinite(table).all(axis=1)]
    return HeldOutRows(table[:, 0], table[:, 1], bool(tested)) if len(table) else None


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


@dataclass(frozen=True)
class Screening:
    """Mean shares of the training rows, over some trials."""

    label: str
    trials: int
    proved: float
    set_aside: float


@dataclass(frozen=True)
class ScoreMap:
    plot: Plot
    bands: list[float]  # the poorest score of each colour


def describe(trial: TrialRow, metric: str) -> str:
    params = ", ".join(f"{name} {number(value)}" for name, value in trial.params.items())
    return f"Trial {trial.number}: {metric} {number(trial.score)}; {params}"


def families(ranked: Sequence[TrialRow]) -> dict[str, list[TrialRow]]:
    """The trials of each model and kernel, the best family first."""
    groups = defaultdict(list)
    for trial in ranked:
        names = (str(trial.params[name]) for name in ("model", "kernel") if name in trial.params)
        groups[", ".join(names)].append(trial)
    return dict(groups)


def progress_plot(ranked: Sequence[TrialRow], metric: str) -> Plot:
    records: list[TrialRow] = []
    for trial in ranked:
        if not records or trial.finished_at < records[-1].finished_at:
            records.append(trial)
    records.reverse()
    shown = [*ranked[: int(SHOWN_SHARE * len(ranked)) + 1], *records]
    end = max(trial.finished_at for trial in ranked)
    plot = Plot(
        "Best score over time",
        AxisScale.around("seconds into the search", [0, end]),
        AxisScale.around(metric, [trial.score for trial in shown]),
    )
    for trial in reversed(shown):
        plot.add_dot(trial.finished_at, trial.score, "point", describe(trial, metric))
    plot.add_dot(ranked[0].finished_at, ranked[0].score, "winner", describe(ranked[0], metric))
    until = [trial.finished_at for trial in records[1:]] + [end]
    steps = zip(records, until, strict=True)
    plot.add_line(((x, t.score) for t, stop in steps for x in (t.finished_at, stop)), "record")
    return plot


def score_maps(ranked: Sequence[TrialRow], metric: str) -> list[ScoreMap]:
    """For each family, the score over C and gamma, or over whatever it varied instead."""
    varied = [(name, trials) for name, trials in families(ranked).items() if _varied(trials)]
    return [_score_map(name, trials, metric) for name, trials in varied[:MAX_MAPS]]


def screening(ranked: Sequence[TrialRow]) -> list[Screening]:
    groups = {
        "All trials": ranked,
        "Started from an earlier trial": [trial for trial in ranked if trial.warm],
        "Started from scratch": [trial for trial in ranked if not trial.warm],
    }
    return [
        Screening(
            label,
            len(trials),
            fmean(trial.proved for trial in trials),
            fmean(trial.set_aside for trial in trials),
        )
        for label, trials in groups.items()
        if trials
    ]


def _score_map(family: str, ranked: Sequence[TrialRow], metric: str) -> ScoreMap:
    axes = _varied(ranked)[:2]
    points = [[float(trial.params[name]) for name in axes] + [trial.score] for trial in ranked]
    plot = Plot(
        f"Score over {' and '.join(axes)}" + (f" ({family})" if family else ""),
        _scale(axes[0], [point[0] for point in points]),
        _scale([*axes, metric][1], [point[1] for point in points]),
    )
    bands = list(dict.fromkeys(ranked[int(share * (len(ranked) - 1))].score for share in BANDS))
    direction = 1 if ranked[0].score <= ranked[-1].score else -1
    for trial, point in reversed(list(zip(ranked, points, strict=True))):
        band = sum(direction * trial.score > direction * limit for limit in bands)
        style = f"band band{band}" + (" winner" if trial is ranked[0] else "")
        plot.add_dot(point[0], point[1], style, describe(trial, metric), cell=8)
    return ScoreMap(plot, bands)


def _varied(trials: Sequence[TrialRow]) -> list[str]:
    """The numeric parameters that took several values, C and gamma first."""
    varied = []
    for name in dict.fromkeys(["C", "gamma", *trials[0].params]):
        values = {trial.params.get(name) for trial in trials}
        if len(values) > 1 and all(isinstance(value, float) for value in values):
            varied.append(name)
    return varied


def _scale(label: str, values: Sequence[float]) -> AxisScale:
    return AxisScale.around(label, values, log=spans_decades(min(values), max(values)))


@dataclass(frozen=True)
class Bar:
    label: str
    value: float
    length: float  # from 0 to 1


@dataclass(frozen=True)
class Confusion:
    """Counts by actual class (rows) and predicted class, for the most frequent classes."""

    classes: list[str]
    counts: list[list[int]]
    totals: list[int]
    classes_left_out: int


def bars(values: Mapping[str, float | None]) -> list[Bar]:
    known = {label: value for label, value in values.items() if value is not None}
    longest = max(known.values(), default=0.0)
    return [
        Bar(label, value, value / longest if value > 0 else 0.0) for label, value in known.items()
    ]


def prediction_plots(predictions: HeldOutRows, target: str) -> list[Plot]:
    actual, predicted = predictions.actual, predictions.predicted
    residuals = actual - predicted
    ends = [min(actual.min(), predicted.min()), max(actual.max(), predicted.max())]
    widest = np.abs(residuals).max()
    fit = Plot(
        "Predicted against actual",
        AxisScale.around(f"actual {target}", ends),
        AxisScale.around("predicted", ends),
    )
    fit.add_line(((end, end) for end in (fit.x.low, fit.x.high)), "ideal")
    errors = Plot(
        "Residuals",
        AxisScale.around(f"predicted {target}", [predicted.min(), predicted.max()]),
        AxisScale.around("actual − predicted", [-widest, widest]),
    )
    errors.add_line(((end, 0) for end in (errors.x.low, errors.x.high)), "ideal")
    # Evenly spaced in the order of the residuals, so the largest either way are always drawn.
    picks = np.linspace(0, len(actual) - 1, min(len(actual), MAX_DOTS)).round().astype(int)
    for row in np.argsort(residuals)[picks]:
        fit.add_dot(actual[row], predicted[row], "point", cell=1)
        errors.add_dot(predicted[row], residuals[row], "point", cell=1)
    return [fit, errors]


def typical_errors(predictions: HeldOutRows) -> list[float]:
    """The errors that half, and nine tenths, of the predictions stay within."""
    errors = np.abs(predictions.actual - predictions.predicted)
    return np.quantile(errors, [0.5, 0.9], method="inverted_cdf").tolist()


def confusion(predictions: HeldOutRows) -> Confusion:
    totals = Counter(predictions.actual)
    present = totals + Counter(predictions.predicted)
    classes = sorted(label for label, _ in present.most_common(MAX_CLASSES))
    pairs = Counter(zip(predictions.actual, predictions.predicted, strict=True))
    return Confusion(
        classes,
        [[pairs[actual, predicted] for predicted in classes] for actual in classes],
        [totals[label] for label in classes],
        len(present) - len(classes),
    )
