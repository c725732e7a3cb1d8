"""The scores that the command can tune for and report."""

import math
import warnings
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Self

import numpy as np
from numpy.typing import NDArray
from sklearn import metrics

from rayscreen.deploy.machine import Decider
from rayscreen.errors import RayscreenError


@dataclass(frozen=True)
class Predictions:
    rows: NDArray[np.intp]
    values: NDArray
    margins: NDArray[np.float64] | None = None  # with two classes: larger favours the second

    @classmethod
    def decided(cls, decider: Decider, outputs: NDArray, rows: NDArray[np.intp]) -> Self:
        is_binary = decider.classes is not None and len(decider.classes) == 2
        margins = decider.decision_function(outputs) if is_binary else None
        return cls(rows, decider.decide(outputs), margins)


@dataclass(frozen=True)
class ScoringMetric:
    label: str
    scorer: str  # scikit-learn's name, for the search
    function: Callable[..., float]
    uses_margins: bool = False

    @property
    def lower_is_better(self) -> bool:
        return self.scorer.startswith("neg_")

    @property
    def sign(self) -> int:
        """Turns the search's greater-is-better score into the usual one, and back."""
        return -1 if self.lower_is_better else 1

    def score(
        self, predictions: Predictions, target: NDArray, weights: NDArray | None
    ) -> float | None:
        """None where the metric is undefined, such as R² of one row."""
        guesses = predictions.margins if self.uses_margins else predictions.values
        if guesses is None:
            return None
        rows = predictions.rows
        with warnings.catch_warnings(action="ignore"):
            score = self.function(
                target[rows], guesses, sample_weight=None if weights is None else weights[rows]
            )
        return float(score) if math.isfinite(score) else None


REGRESSION_METRICS = {
    "rmse": ScoringMetric("RMSE", "neg_root_mean_squared_error", metrics.root_mean_squared_error),
    "mae": ScoringMetric("MAE", "neg_mean_absolute_error", metrics.mean_absolute_error),
    "mse": ScoringMetric("MSE", "neg_mean_squared_error", metrics.mean_squared_error),
    "r2": ScoringMetric("R²", "r2", partial(metrics.r2_score, force_finite=False)),
    "mape": ScoringMetric(
        "MAPE", "neg_mean_absolute_percentage_error", metrics.mean_absolute_percentage_error
    ),
}
CLASSIFICATION_METRICS = {
    "accuracy": ScoringMetric("accuracy", "accuracy", metrics.accuracy_score),
    "balanced_accuracy": ScoringMetric(
        "balanced accuracy", "balanced_accuracy", metrics.balanced_accuracy_score
    ),
    "f1_macro": ScoringMetric("macro F1", "f1_macro", partial(metrics.f1_score, average="macro")),
    "mcc": ScoringMetric("MCC", "matthews_corrcoef", metrics.matthews_corrcoef),
    "roc_auc": ScoringMetric("ROC AUC", "roc_auc", metrics.roc_auc_score, uses_margins=True),
}


def metrics_for(target: NDArray, classification: bool) -> dict[str, ScoringMetric]:
    """The metrics that make sense for this target, the default first."""
    family = CLASSIFICATION_METRICS if classification else REGRESSION_METRICS
    return {name: metric for name, metric in family.items() if not _obstacle(name, target)}


def choose_metric(name: str | None, target: NDArray, classification: bool) -> str:
    """The metric's key, given a key or scikit-learn's name for it."""
    family = CLASSIFICATION_METRICS if classification else REGRESSION_METRICS
    if name is None:
        return next(iter(family))
    for key, metric in family.items():
        if name in (key, metric.scorer):
            if obstacle := _obstacle(key, target):
                raise RayscreenError(f"--metric {name} {obstacle}")
            return key
    task = "classification" if classification else "regression"
    raise RayscreenError(f"unknown --metric {name!r} for {task}: choose from {', '.join(family)}")


def _obstacle(name: str, target: NDArray) -> str | None:
    if name == "mape" and (target == 0).any():
        return "divides by the target, which has zeros"
    if name == "roc_auc" and len(np.unique(target)) != 2:
        return "needs exactly two classes"
    return None
