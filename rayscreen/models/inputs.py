"""From the arrays that a user passes to a validated `TrainingSet`."""

import copy
from typing import Any

import numpy as np
import scipy.sparse
from sklearn.base import BaseEstimator, is_classifier
from sklearn.utils.multiclass import check_classification_targets
from sklearn.utils.validation import check_array, validate_data

from rayscreen.deploy.kernel import Array, Points, dense, is_sparse
from rayscreen.errors import RayscreenError
from rayscreen.models.training import TrainingSet

ACCEPTED: dict[str, Any] = {"accept_sparse": "csr", "dtype": np.float64, "order": "C"}
# Squares and sums of such values stay finite in float64.
_LARGEST = 1e100


def training_set(
    estimator: BaseEstimator, X: Any, y: Any, sample_weight: Any, held_out: Any
) -> TrainingSet:
    classifier, probe = is_classifier(estimator), copy.copy(estimator)
    X, y = validate_data(probe, X, y, y_numeric=not classifier, **ACCEPTED)
    n_given, n_features = X.shape
    precomputed = estimator.kernel == "precomputed"
    if precomputed and n_given != n_features:
        raise RayscreenError(f"a precomputed kernel must be a square matrix, not {X.shape}")
    weights = _weights(sample_weight, n_given)
    rows = np.flatnonzero(weights)
    # Sparse arithmetic is slower than dense unless nine entries in ten are zero.
    keep_sparse = is_sparse(X) and not precomputed and X.nnz < 0.1 * n_given * n_features
    X = _stored(X if len(rows) == n_given else X[rows], keep_sparse)
    if held_out is not None:
        held_out = _stored(validate_data(probe, held_out, reset=False, **ACCEPTED), keep_sparse)
    if precomputed and len(rows) < n_given:
        X, held_out = X[:, rows], None if held_out is None else held_out[:, rows]
    y, classes = _labels(y, rows) if classifier else (y[rows].astype(np.float64), None)
    for name, values in (("X", X.data if keep_sparse else X), ("y", y)):
        if values.size and not -_LARGEST < values.min() <= values.max() < _LARGEST:
            raise RayscreenError(f"{name} has NaN or values beyond ±{_LARGEST:g}: rescale it")
    names = getattr(probe, "feature_names_in_", None)
    return TrainingSet(X, y, weights[rows], rows, n_given, n_features, classes, held_out, names)


def is_ready(estimator: BaseEstimator, X: Any) -> bool:
    """Whether validation would pass these rows unchanged. It takes longer than predicting one."""
    fitted = vars(estimator)
    return (
        type(X) is np.ndarray
        and X.dtype == np.float64
        and X.flags.c_contiguous
        and X.shape[1:] == (fitted.get("n_features_in_"),)
        and "feature_names_in_" not in fitted
        and X.size > 0
        and bool(np.isfinite(X).all())
    )


def _stored(X: Points, sparse: bool) -> Points:
    return scipy.sparse.csr_array(X) if sparse else np.ascontiguousarray(dense(X))


def _labels(y: Array, rows: Array) -> tuple[Array, Array]:
    check_classification_targets(y)
    classes, codes = np.unique(y[rows], return_inverse=True)
    if len(classes) < 2:
        raise RayscreenError("a classifier needs two classes or more, but the rows have 1 class")
    return codes, classes


def _weights(sample_weight: Any, size: int) -> Array:
    if sample_weight is None:
        return np.ones(size)
    if np.isscalar(sample_weight):
        sample_weight = np.full(size, sample_weight)
    weights = check_array(
        sample_weight, ensure_2d=False, dtype=np.float64, input_name="sample_weight"
    )
    if weights.shape != (size,):
        raise RayscreenError(f"sample_weight has shape {weights.shape}; expected {(size,)}")
    if weights.min() < 0:
        raise RayscreenError("sample_weight has negative values")
    if not weights.any():
        raise RayscreenError("sample_weight must contain at least one non-zero weight")
    return weights
