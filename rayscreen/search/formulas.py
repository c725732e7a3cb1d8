"""scikit-learn's common scorers in plain NumPy, without the checks that cost a millisecond a call.

Each takes the true values, the predictions and the weights (or None), all of shape (n,).
"""

import math
from collections.abc import Callable

import numpy as np

from rayscreen.qp.problem import Array

Formula = Callable[[Array, Array, Array | None], float]


def _mean(values: Array, weights: Array | None) -> float:
    if weights is None:
        return float(values.sum()) / len(values)
    return float(values @ weights) / float(weights.sum())


def _mean_square(values: Array, weights: Array | None) -> float:
    if weights is None:
        return float(values @ values) / len(values)
    return _mean(values * values, weights)


def _variance(values: Array, weights: Array | None) -> float:
    return _mean_square(values - _mean(values, weights), weights)


def _relative_errors(y: Array, predicted: Array) -> Array:
    return np.abs(y - predicted) / np.maximum(np.abs(y), np.finfo(float).eps)


def _share_explained(unexplained: float, total: float) -> float:
    if total == 0 and math.isfinite(unexplained):
        return float(unexplained == 0)
    return 1 - unexplained / total if total else math.nan


def r2(y: Array, predicted: Array, weights: Array | None) -> float:
    if len(y) < 2:
        return math.nan
    return _share_explained(_mean_square(y - predicted, weights), _variance(y, weights))


def explained_variance(y: Array, predicted: Array, weights: Array | None) -> float:
    return _share_explained(_variance(y - predicted, weights), _variance(y, weights))


def neg_mean_squared_error(y: Array, predicted: Array, weights: Array | None) -> float:
    return -_mean_square(y - predicted, weights)


def neg_root_mean_squared_error(y: Array, predicted: Array, weights: Array | None) -> float:
    return -math.sqrt(_mean_square(y - predicted, weights))


def neg_mean_absolute_error(y: Array, predicted: Array, weights: Array | None) -> float:
    return -_mean(np.abs(y - predicted), weights)


def neg_mean_absolute_percentage_error(y: Array, predicted: Array, weights: Array | None) -> float:
    return -_mean(_relative_errors(y, predicted), weights)


def accuracy(y: Array, predicted: Array, weights: Array | None) -> float:
    return _mean(y == predicted, weights)


def row_losses(metric: str, y: Array, predicted: Array) -> Array:
    """What each row adds to a regression loss, up to a factor. Squares stand in for any other."""
    if metric == "neg_mean_absolute_percentage_error":
        return _relative_errors(y, predicted)
    return np.abs(y - predicted) if "absolute" in metric else (y - predicted) ** 2


REGRESSION: dict[str, Formula] = {
    formula.__name__: formula
    for formula in (
        r2,
        explained_variance,
        neg_mean_squared_error,
        neg_root_mean_squared_error,
        neg_mean_absolute_error,
        neg_mean_absolute_percentage_error,
    )
}
CLASSIFICATION: dict[str, Formula] = {"accuracy": accuracy}
