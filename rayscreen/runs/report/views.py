"""The numbers in the report's tables. `ranked` always holds trials in the order of `rank`."""

import math
from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from statistics import fmean

import numpy as np
import pandas as pd

from rayscreen.runs.folder import COVERAGE
from rayscreen.runs.metrics import CLASSIFICATION_METRICS, REGRESSION_METRICS, Predictions
from rayscreen.runs.report.saved import TrialRow, parsed

MAX_CLASSES = 20
MAX_SIZE_GROUPS, FEWEST_IN_A_GROUP = 5, 25  # of the intervals' coverage
LEAST_SHORTFALL = 0.05  # of coverage, that is worth a warning


def rank(trials: Sequence[TrialRow], lower_is_better: bool, winner: int | None) -> list[TrialRow]:
    """The winner, the scores on all rows, the scores on a sample, and the trials without one."""
    sign = 1 if lower_is_better else -1

    def place(trial: TrialRow) -> tuple[float, ...]:
        if not trial.scored:
            return (2, trial.number)
        return (trial.number != winner, trial.sampled, sign * trial.score, trial.number)

    return sorted(trials, key=place)


@dataclass(frozen=True)
class KindOfModel:
    name: str
    trials: list[TrialRow]  # ranked

    def best(self, sampled: bool) -> TrialRow | None:
        return next((t for t in self.trials if t.scored and t.sampled == sampled), None)


def kinds(ranked: Sequence[TrialRow]) -> list[KindOfModel]:
    groups = defaultdict(list)
    for trial in ranked:
        groups[trial.kind].append(trial)
    return [KindOfModel(*group) for group in groups.items()]


@dataclass(frozen=True)
class Screening:
    """Mean shares of the training rows, over some trials."""

    label: str
    trials: int
    proved: float
    set_aside: float


def screening(scored: Sequence[TrialRow]) -> list[Screening]:
    groups = {
        "All trials": scored,
        "Started from an earlier trial": [trial for trial in scored if trial.warm],
        "Started from scratch": [trial for trial in scored if not trial.warm],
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


@dataclass(frozen=True)
class Bar:
    label: str
    value: float
    length: float  # from 0 to 1


def bars(values: Mapping[str, float | None]) -> list[Bar]:
    known = {label: value for label, value in values.items() if value is not None}
    longest = max(known.values(), default=0.0)
    return [
        Bar(label, value, value / longest if value > 0 else 0.0) for label, value in known.items()
    ]


def unweighted_score(rows: pd.DataFrame, label: str) -> float | None:
    metrics = (REGRESSION_METRICS | CLASSIFICATION_METRICS).values()
    predictions = Predictions(np.arange(len(rows)), rows.predicted.to_numpy())
    metric = {metric.label: metric for metric in metrics}[label]
    return metric.score(predictions, rows.actual.to_numpy(), None)


def typical_errors(rows: pd.DataFrame) -> list[float]:
    """The errors that half, and nine tenths, of the predictions stay within."""
    errors = np.abs(rows.actual - rows.predicted)
    return np.quantile(errors, [0.5, 0.9], method="inverted_cdf").tolist()


@dataclass(frozen=True)
class Coverage:
    """Of the intervals of the predictions from `low` to `high`."""

    low: float
    high: float
    rows: int
    half_width: float  # the median
    inside: float

    @property
    def chance(self) -> float:
        """Two standard errors of `inside`, if the intervals hold what they aim at."""
        return 2 * math.sqrt(COVERAGE * (1 - COVERAGE) / self.rows)

    @property
    def falls_short(self) -> bool:
        return self.inside < COVERAGE - max(self.chance, LEAST_SHORTFALL)

    @classmethod
    def of(cls, rows: pd.DataFrame) -> "Coverage":
        return cls(
            rows.predicted.min(),
            rows.predicted.max(),
            len(rows),
            (rows.upper - rows.lower).median() / 2,
            rows.actual.between(rows.lower, rows.upper).mean(),
        )


def coverage_by_size(rows: pd.DataFrame) -> list[Coverage]:
    count = min(max(len(rows) // FEWEST_IN_A_GROUP, 1), MAX_SIZE_GROUPS)
    groups = np.array_split(np.argsort(rows.predicted.to_numpy(), kind="stable"), count)
    return [Coverage.of(rows.iloc[group]) for group in groups]


@dataclass(frozen=True)
class Confusion:
    """Counts by actual class (rows) and predicted class, for the most frequent classes."""

    classes: list[str]
    counts: list[list[int]]
    totals: list[int]
    classes_left_out: int


def confusion(rows: pd.DataFrame) -> Confusion:
    totals = Counter(rows.actual)
    present = totals + Counter(rows.predicted)
    classes = sorted(
        (label for label, _ in present.most_common(MAX_CLASSES)),
        key=lambda label: (isinstance(parsed(label), str), parsed(label)),
    )
    pairs = Counter(zip(rows.actual, rows.predicted, strict=True))
    return Confusion(
        classes,
        [[pairs[actual, predicted] for predicted in classes] for actual in classes],
        [totals[label] for label in classes],
        len(present) - len(classes),
    )
