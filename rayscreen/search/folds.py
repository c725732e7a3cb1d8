"""A fold with its preprocessing fitted and its data validated, and a worker's cache of them."""

import threading
from collections import OrderedDict
from functools import cached_property
from typing import Any

import numpy as np
from scipy.sparse import issparse
from sklearn.base import is_classifier
from sklearn.utils import get_tags

from rayscreen.errors import RayscreenError
from rayscreen.qp.problem import Array
from rayscreen.search.objective import Objective
from rayscreen.search.preprocessing import fit_preprocessing
from rayscreen.search.records import Params
from rayscreen.search.scoring import Rows
from rayscreen.search.setups import Setup

CACHE_BYTES = 256 * 2**20
_COPIES_OF_X = 3  # as cut, as transformed and as the solver wants it
_FOLD_BYTES = 20_000  # the Python objects around the arrays


class Fold:
    """What all candidates with the same preprocessing share on one fold."""

    def __init__(self, objective: Objective, setup: Setup, index: int) -> None:
        self._objective = objective
        self._train, test = objective.folds[index]
        estimator = objective.assemble(setup)
        self.classifier = is_classifier(setup.model)
        self._pairwise = get_tags(estimator).input_tags.pairwise
        fit_params = cut_params(objective.fit_params, self._train, objective.n_rows)
        X, y = self._cut(self._train), take(objective.y, self._train)
        self.preprocessing = fit_preprocessing(estimator, X, y, fit_params)
        self.test = self._rows(test)
        # A copy of its own, as a step with copy=False overwrites what it is given.
        held_out = self.preprocessing.features(self._cut(test))
        self.data = setup.model.prepare(*self.preprocessing.training, held_out=held_out)
        self.nbytes = _FOLD_BYTES + _COPIES_OF_X * _size(self.preprocessing.training[0])

    @cached_property
    def train(self) -> Rows:
        return self._rows(self._train)

    @cached_property
    def train_features(self) -> Any:
        """As `predict` would see them, which for some encoders is not as `fit` did."""
        return self.preprocessing.features(self._cut(self._train))

    def _rows(self, rows: Array) -> Rows:
        return scoring_rows(self._objective, rows, self._cut(rows), self.classifier)

    def _cut(self, rows: Array) -> Any:
        X = self._objective.X
        if not self._pairwise:
            return take(X, rows)
        X = X if issparse(X) else np.asarray(X)
        if X.ndim != 2 or X.shape[0] != X.shape[1]:
            raise RayscreenError(f"A precomputed kernel must be a square matrix, not {X.shape}.")
        return X[rows][:, self._train] if issparse(X) else X[rows].take(self._train, axis=1)


class FoldCache:
    """Prepares each fold once, whichever threads ask, and drops the longest unused."""

    def __init__(self, objective: Objective, max_bytes: int = CACHE_BYTES) -> None:
        self._objective = objective
        self._max_bytes = max_bytes
        self._nbytes = 0
        self._folds: OrderedDict[tuple[int, int], Fold] = OrderedDict()
        self._lock = threading.Lock()
        self._preparing = [threading.Lock() for _ in objective.folds]

    def get(self, setup: Setup, index: int) -> Fold:
        key = (setup.preprocessing, index)
        with self._preparing[index]:
            with self._lock:
                if key in self._folds:
                    self._folds.move_to_end(key)
                    return self._folds[key]
            fold = Fold(self._objective, setup, index)
            with self._lock:
                self._folds[key] = fold
                self._nbytes += fold.nbytes
                while self._nbytes > self._max_bytes and len(self._folds) > 1:
                    self._nbytes -= self._folds.popitem(last=False)[1].nbytes
            return fold


def scoring_rows(objective: Objective, rows: Array, X: Any, classifier: bool) -> Rows:
    params = cut_params(objective.score_params, rows, objective.n_rows)
    if "sample_weight" in params:
        params["sample_weight"] = np.asarray(params["sample_weight"], dtype=float)
    truth = objective.truth[rows]
    return Rows(X, take(objective.y, rows), truth if classifier else truth.astype(float), params)


def take(values: Any, rows: Array) -> Any:
    """Rows of a frame, a series, an array, a sparse matrix or a list."""
    if hasattr(values, "iloc"):
        return values.take(rows)
    if hasattr(values, "shape"):
        return values[rows]
    return [values[row] for row in rows]


def cut_params(params: Params, rows: Array, n_rows: int) -> Params:
    """Cut those arguments that have an entry for each row."""
    return {
        name: take(value, rows) if _length(value) == n_rows else value
        for name, value in params.items()
    }


def _length(value: Any) -> int | None:
    if getattr(value, "shape", ()):
        return value.shape[0]
    return len(value) if isinstance(value, list | tuple) else None


def _size(X: Any) -> int:
    return 12 * X.nnz if issparse(X) else 8 * int(np.prod(np.shape(X)))
