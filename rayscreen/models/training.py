"""What goes into and comes out of training, for one fit or for the many of a search.

A user's arrays are validated once, into a `TrainingSet`. With a `TrainContext` it gives a `Fit`.
"""

import copy
import math
from collections.abc import Callable, Hashable
from dataclasses import dataclass, field, replace
from threading import Event
from typing import Any, NamedTuple, TypeVar

import numpy as np
import scipy.sparse
from sklearn.base import BaseEstimator, is_classifier
from sklearn.utils.multiclass import check_classification_targets
from sklearn.utils.validation import check_array, validate_data

from rayscreen.deploy.kernel import Array, Kernel, Points, dense, is_sparse
from rayscreen.deploy.machine import Expansion, Machine
from rayscreen.errors import RayscreenError
from rayscreen.qp.gram import DEFAULT_BUDGET, Buffers, Sample
from rayscreen.qp.problem import Solution, Start
from rayscreen.qp.screening import Constants
from rayscreen.qp.thresholds import TINY
from rayscreen.system.lazy import cached_property

T = TypeVar("T")

ACCEPTED: dict[str, Any] = {"accept_sparse": "csr", "dtype": np.float64, "order": "C"}
# Squares and sums of such values stay finite in float64.
_LARGEST = 1e100
_MOST_DISTINCT = 0.97  # of the rows, for merging the equal ones to pay


@dataclass(frozen=True, eq=False)
class TrainingSet:
    """Validated rows with a positive weight. For a classifier `y` indexes `classes`.

    `rows` are their numbers among the `n_given` rows that the user passed. With a precomputed
    kernel, `X` and `held_out` keep only those columns.
    """

    X: Points
    y: Array
    weights: Array
    rows: Array
    n_given: int
    n_features: int
    classes: Array | None = None
    held_out: Points | None = None
    feature_names: Array | None = None
    given_sparse: bool = False  # however `X` is stored here

    def vectors(self, kernel: Kernel, index: Array) -> Points:
        """These rows as an `Expansion` holds them."""
        points = self.rows if kernel.name == "precomputed" else self.X
        return points[index] if is_sparse(points) else points.take(index, axis=0)

    @cached_property
    def sample(self) -> Sample:
        return stacked(self.X, self.held_out)

    @cached_property
    def distinct(self) -> tuple["TrainingSet", Array] | None:
        """The set with equal rows merged and their weights added, and each row's place in it.

        None if there are few. A solve's cost grows with up to the cube of the rows.
        """
        if is_sparse(self.X) or len(self.y) <= TINY:
            return None
        rows = np.column_stack([self.X, self.y])
        most = _MOST_DISTINCT * len(rows)
        # Equal rows have equal sums, which sort far faster than the rows do.
        if np.count_nonzero(np.diff(np.sort(rows.sum(axis=1)))) >= most:
            return None
        keys = rows.view(f"V{rows.strides[0]}").ravel()
        _, first, place = np.unique(keys, return_index=True, return_inverse=True)
        if len(first) > most:
            return None
        weights = np.bincount(place, self.weights)
        merged = replace(self, X=self.X[first], y=self.y[first], rows=self.rows[first])
        return replace(merged, weights=weights), place

    @cached_property
    def weight_norm(self) -> float:
        return math.sqrt(self.weights @ self.weights)

    @cached_property
    def spread(self) -> float:
        """The target's standard deviation; its size, or 1, if it is constant up to rounding."""
        share, size = self.weights / self.weights.sum(), float(np.abs(self.y).max())
        deviation = math.sqrt(share @ (self.y - share @ self.y) ** 2)
        return deviation if deviation > 1e-12 * size else size or 1.0

    @cached_property
    def variance(self) -> float:
        """Of all entries of X, as gamma="scale" defines it.

        scikit-learn's SVR ignores the weights here, yet its checks want whole-number weights to
        equal repeated rows. So those count, and others do not.
        """
        counts = np.ones(len(self.y)) if (self.weights % 1).any() else self.weights
        share = counts / (counts.sum() * self.X.shape[1])
        mean = float((share @ self.X).sum())
        if is_sparse(self.X):
            return max(float((share @ self.X.multiply(self.X)).sum()) - mean**2, 0.0)
        return 0.0 if np.ptp(self.X) == 0 else float((share @ (self.X - mean) ** 2).sum())


def stacked(X: Points, held_out: Points | None) -> Sample:
    if held_out is None:
        return Sample(X, X.shape[0])
    parts = [X, held_out]
    points = scipy.sparse.vstack(parts, format="csr") if is_sparse(X) else np.vstack(parts)
    return Sample(points, X.shape[0])


def training_set(
    estimator: BaseEstimator, X: Any, y: Any, sample_weight: Any, held_out: Any
) -> TrainingSet:
    classifier, probe = is_classifier(estimator), copy.copy(estimator)
    if not classifier and _is_clean(X, 2) and _is_clean(y, 1) and len(X) == len(y):
        vars(probe).pop("feature_names_in_", None)
        probe.n_features_in_ = X.shape[1]
    else:
        X, y = validate_data(probe, X, y, y_numeric=not classifier, **ACCEPTED)
    n_given, n_features = X.shape
    precomputed = estimator.kernel == "precomputed"
    if precomputed and n_given != n_features:
        raise RayscreenError(f"a precomputed kernel must be a square matrix, not {X.shape}")
    weights = check_sample_weight(sample_weight, n_given)
    rows = np.flatnonzero(weights)
    # Sparse arithmetic is slower than dense unless nine entries in ten are zero.
    sparse = is_sparse(X) and not precomputed
    keep_sparse = sparse and X.nnz < 0.1 * n_given * n_features
    X = _stored(X if len(rows) == n_given else X[rows], keep_sparse)
    if held_out is not None:
        if not is_ready(probe, held_out):
            held_out = validate_data(probe, held_out, reset=False, **ACCEPTED)
        held_out = _stored(held_out, keep_sparse)
    if precomputed and len(rows) < n_given:
        X, held_out = X[:, rows], None if held_out is None else held_out[:, rows]
    y, classes = _labels(y, rows) if classifier else (y[rows].astype(np.float64), None)
    for name, values in (("X", X.data if keep_sparse else X), ("y", y)):
        if values.size and not -_LARGEST < values.min() <= values.max() < _LARGEST:
            raise RayscreenError(f"{name} has NaN or values beyond ±{_LARGEST:g}: rescale it")
    names = getattr(probe, "feature_names_in_", None)
    return TrainingSet(
        X, y, weights[rows], rows, n_given, n_features, classes, held_out, names, sparse
    )


def is_ready(estimator: BaseEstimator, X: Any) -> bool:
    """Whether validation would pass these rows unchanged. It takes longer than predicting one."""
    fitted = vars(estimator)
    is_alike = _is_clean(X, 2) and X.shape[1] == fitted.get("n_features_in_")
    return is_alike and "feature_names_in_" not in fitted


def _is_clean(values: Any, dimensions: int) -> bool:
    return (
        type(values) is np.ndarray
        and values.dtype == np.float64
        and values.flags.c_contiguous
        and values.ndim == dimensions
        and values.size > 0
        and bool(np.isfinite(values).all())
    )


def _stored(X: Points, sparse: bool) -> Points:
    return scipy.sparse.csr_array(X) if sparse else np.ascontiguousarray(dense(X))


def _labels(y: Array, rows: Array) -> tuple[Array, Array]:
    check_classification_targets(y)
    classes, codes = np.unique(y[rows], return_inverse=True)
    if len(classes) < 2:
        raise RayscreenError("a classifier needs two classes or more, but the rows have 1 class")
    return codes, classes


def check_sample_weight(sample_weight: Any, size: int) -> Array:
    """`size` finite weights from 0, not all zero. None gives ones, and a number is repeated."""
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


class Workspace:
    """One thread's memory between fits: the last matrix or factorisation, and its buffers."""

    def __init__(self, budget_bytes: int = DEFAULT_BUDGET) -> None:
        self.buffers = Buffers(budget_bytes)
        self.constants: dict[int, Constants] = {}  # on the current C path, by problem number
        self._held: dict[Hashable, tuple[Hashable, Any]] = {}

    def get(self, key: Hashable, build: Callable[[], T], slot: Hashable = "matrix") -> T:
        """What `build` made for `key`. A slot holds one thing, so a new key drops the old."""
        if slot not in self._held or self._held[slot][0] != key:
            self._held.pop(slot, None)
            self.constants.clear()
            self._held[slot] = key, build()
        return self._held[slot][1]


@dataclass(frozen=True)
class TrainContext:
    """What a search knows and a lone fit does not. None of it changes the answer."""

    starts: tuple[Start, ...] = ()
    deadline: float = math.inf
    cancel: Event | None = None
    threads: int = 1
    workspace: Workspace = field(default_factory=Workspace)
    path_end: float | None = None


def usable_start(starts: tuple[Start, ...], index: int, p: Array) -> Start | None:
    """The neighbour's solution of a model's `index`-th problem, if it has the size of `p`."""
    return starts[index] if index < len(starts) and starts[index].a.shape == p.shape else None


class Step(NamedTuple):
    """One of the fits that a search has ahead of it on a fold."""

    model: Any
    source: int | tuple[Start, ...]  # an earlier step's index, or the starts themselves
    path_end: float | None
    deadline: float
    seconds: float  # the most that it may take


class LazyMachine(Machine):
    """Builds its expansion on demand, as a search reads only the rule."""

    _build: Callable[[], Expansion]

    def __init__(
        self, build: Callable[[], Expansion], rule: str, classes: Array | None = None
    ) -> None:
        vars(self).update(_build=build, rule=rule, classes=classes)

    @cached_property
    def expansion(self) -> Expansion:
        return self._build()


@dataclass(frozen=True, eq=False)
class Fit:
    """A trained machine, its expansion's outputs on the held-out rows, and how the solves went."""

    machine: Machine
    solutions: tuple[Solution, ...]
    held_out: Array | None = None

    @property
    def starts(self) -> tuple[Start, ...]:
        return tuple(solution.as_start() for solution in self.solutions)

    @property
    def converged(self) -> bool:
        return all(solution.converged for solution in self.solutions)

    @property
    def timed_out(self) -> bool:
        return any(solution.timed_out for solution in self.solutions)

    @property
    def proved(self) -> float:
        return sum(solution.proved for solution in self.solutions) / len(self.solutions)

    @property
    def set_aside(self) -> float:
        return sum(solution.set_aside for solution in self.solutions) / len(self.solutions)
