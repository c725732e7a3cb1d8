"""What a search optimises: a score of an estimator, on data that is split into folds."""

import math
from collections.abc import Callable, Iterable
from contextlib import AbstractContextManager, suppress
from typing import Any

import numpy as np
from scipy.sparse import issparse
from sklearn import get_config
from sklearn.utils import _safe_indexing, check_consistent_length, indexable

from rayscreen.errors import RayscreenError
from rayscreen.qp.problem import Array
from rayscreen.search.candidate import Resolver
from rayscreen.search.records import Params
from rayscreen.search.scoring import Rows, Scoring

Task = tuple[int, int] | None  # a trial's number and a fold, or else the refit


class SplitData:
    """The rows as the user gave them, the arguments that go with them, and their folds."""

    def __init__(
        self,
        X: Any,
        y: Any,
        folds: Iterable[tuple[Any, Any]],
        fit_params: Params,
        score_params: Params,
    ) -> None:
        self.X, self.y = indexable(X, y)
        self.vector = _as_vector(y)
        self.n_rows = _length(self.X) or len(self.X)
        self.folds = _as_indices(folds, self.n_rows)
        self.test_rows = min(len(test) for _, test in self.folds)  # of the smallest fold
        self.fit_params = fit_params
        self.score_params = score_params

    @property
    def truth(self) -> Array:
        """The target, for whatever needs it to be one value for each row."""
        if self.y is None:
            raise RayscreenError("The search requires y to be passed, but the target y is None.")
        if self.vector is None:
            raise RayscreenError(
                f"y should be a 1d array, not one of shape {np.shape(self.y)}: search once for "
                "each target, or wrap the model in MultiOutputRegressor."
            )
        return self.vector

    @property
    def width(self) -> int:
        """The values stored for a row."""
        if issparse(self.X):
            return self.X.nnz // self.n_rows + 1
        if hasattr(self.X, "shape"):
            return math.prod(self.X.shape[1:])
        return _length(self.X[0]) or 1

    @property
    def tested(self) -> Array:
        """The test rows of all folds, fold after fold."""
        return np.concatenate([test for _, test in self.folds])

    def sample(self, rows: Array, count: int | None) -> Array:
        """At most `count` of the rows, the same each time, evenly spread over the target."""
        if count is None or count >= len(rows):
            return rows
        rows = np.random.default_rng(0).permutation(rows)
        rows = rows[np.argsort(self.truth[rows], kind="stable")]
        return np.sort(rows[np.linspace(0, len(rows) - 1, count).round().astype(np.intp)])

    def cut(self, params: Params, rows: Array) -> Params:
        """Cut those arguments that have an entry for each row."""
        return {
            name: take(value, rows) if _length(value) == self.n_rows else value
            for name, value in params.items()
        }

    def features(self, rows: Array, train: Array, pairwise: bool) -> Any:
        """Rows of X. A `pairwise` matrix keeps only the columns of the training rows."""
        if not pairwise:
            return take(self.X, rows)
        X = self.X if issparse(self.X) else np.asarray(self.X)
        if X.ndim != 2 or X.shape[0] != X.shape[1]:
            raise RayscreenError(f"A precomputed kernel must be a square matrix, not {X.shape}.")
        return X[rows][:, train] if issparse(X) else X[rows].take(train, axis=1)

    def for_scoring(self, rows: Array, X: Any, classifier: bool) -> Rows:
        """`X` is already cut to `rows`."""
        params = self.cut(self.score_params, rows)
        if "sample_weight" in params:
            params["sample_weight"] = np.asarray(params["sample_weight"], dtype=float)
        truth = self.truth[rows]
        return Rows(X, take(self.y, rows), truth if classifier else truth.astype(float), params)


class Objective:
    """Picklable, so that it reaches each worker once.

    `sample_weight` weighs both fitting and scoring. `pooled` takes one score on all folds'
    predictions together, which leave-one-out needs. `translate` turns a candidate's parameters
    into the estimator's. `primary` names the scorer that steers, if there are several.
    """

    def __init__(
        self,
        estimator: Any,
        X: Any,
        y: Any,
        folds: Iterable[tuple[Any, Any]],
        scoring: Any = None,
        sample_weight: Any = None,
        *,
        pooled: bool = False,
        translate: Callable[[Params], Params] | None = None,
        primary: str | None = None,
        fit_params: Params | None = None,
        score_params: Params | None = None,
        train_scores: bool = False,
        raise_errors: bool = False,
    ) -> None:
        check_consistent_length(X, y, sample_weight)
        weights = {} if sample_weight is None else {"sample_weight": sample_weight}
        fit_params = {**(fit_params or {}), **weights}
        score_params = {**(score_params or {}), **weights}
        self.estimator = estimator
        self.scoring = Scoring(estimator, scoring, primary, set(score_params))
        self.data = SplitData(X, y, folds, fit_params, score_params)
        self.resolver = Resolver(estimator, translate)
        self.pooled = pooled
        self.train_scores = train_scores
        self.raise_errors = raise_errors
        # Goes around each fit on the general route, given its estimator.
        self.watch: Callable[[Any, Task], AbstractContextManager[Any]] | None = None
        self.config = get_config()  # scikit-learn's, which threads and workers do not inherit


def take(values: Any, rows: Array) -> Any:
    """Rows of whatever scikit-learn can cut. The usual kinds are spared its checks."""
    if hasattr(values, "iloc"):
        return values.take(rows)
    if isinstance(values, np.ndarray):
        return values[rows]
    return None if values is None else _safe_indexing(values, rows)


def _length(value: Any) -> int | None:
    if getattr(value, "shape", ()):
        return value.shape[0]
    return len(value) if isinstance(value, list | tuple) or hasattr(value, "to_pylist") else None


def _as_vector(y: Any) -> Array | None:
    with suppress(ValueError):  # rows of different lengths
        values = np.asarray(y)
        if values.ndim and values.size == len(values):
            return values.ravel()
    return None


def _as_indices(folds: Iterable[tuple[Any, Any]], n_rows: int) -> list[tuple[Array, Array]]:
    rows = np.arange(n_rows)
    indices = []
    for number, (train, test) in enumerate(folds):
        try:
            indices.append((rows[np.asarray(train)], rows[np.asarray(test)]))
        except IndexError as error:
            raise RayscreenError(
                f"Fold {number} does not fit the {n_rows} rows: {error}"
            ) from error
        if not all(map(len, indices[-1])):
            raise RayscreenError(f"Fold {number} has no training rows or no test rows.")
    if not indices:
        raise RayscreenError(
            "No fits were performed. Was the CV iterator empty? Were there no candidates? "
            "There are no folds: an iterator serves only one `fit`."
        )
    return indices
