"""What a search optimises: an estimator, the data, its folds and a score."""

import copy
import math
import warnings
from collections.abc import Callable, Iterable
from typing import Any

import numpy as np
from scipy.sparse import issparse
from sklearn import get_config
from sklearn.exceptions import ConvergenceWarning
from sklearn.utils import check_consistent_length, indexable

from rayscreen.errors import RayscreenError
from rayscreen.models.training import TrainContext
from rayscreen.qp.problem import Array
from rayscreen.search import wrappers
from rayscreen.search.preprocessing import fit_preprocessing
from rayscreen.search.racing import FEWEST_TEST_ROWS
from rayscreen.search.records import Params
from rayscreen.search.scoring import Scoring
from rayscreen.search.setups import Resolver, Setup, restructure
from rayscreen.system.threads import own_threads


class Objective:
    """Picklable, so that it reaches each worker once.

    `sample_weight` weighs both fitting and scoring. `pooled` takes one score on all folds'
    predictions together, which leave-one-out needs. `implied` derives further parameters from a
    candidate's own. `primary` names the scorer that steers, if there are several.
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
        implied: Callable[[Params], Params] | None = None,
        primary: str | None = None,
        fit_params: Params | None = None,
        score_params: Params | None = None,
        train_scores: bool = False,
        raise_errors: bool = False,
    ) -> None:
        check_consistent_length(X, y, sample_weight)
        self.estimator = estimator
        self.X, self.y = indexable(X, y)
        self.truth = _as_vector(y)
        self.folds = _as_indices(folds, len(self.truth))
        self.test_rows = min(len(test) for _, test in self.folds)
        weights = {} if sample_weight is None else {"sample_weight": sample_weight}
        self.fit_params = {**(fit_params or {}), **weights}
        self.score_params = {**(score_params or {}), **weights}
        self.scoring = Scoring(estimator, scoring, primary, set(self.score_params))
        self.pooled = pooled
        self.implied = implied
        self.train_scores = train_scores
        self.raise_errors = raise_errors
        self.config = get_config()  # scikit-learn's, which threads and workers do not inherit
        self._resolver = Resolver(estimator)

    @property
    def n_rows(self) -> int:
        return len(self.truth)

    @property
    def can_race(self) -> bool:
        return not self.pooled and len(self.folds) > 1 and self.test_rows >= FEWEST_TEST_ROWS

    @property
    def width(self) -> int:
        """The values stored for a row."""
        if issparse(self.X):
            return self.X.nnz // self.n_rows + 1
        return math.prod((self.X.shape if hasattr(self.X, "shape") else np.shape(self.X[:1]))[1:])

    @property
    def greater_is_better(self) -> bool:
        """Of the metric as people state it; a score inside a search is always maximised."""
        return not self.scoring.metric.startswith("neg_")

    def shown(self, score: float) -> float:
        """A score with its metric's usual sign: an error is positive."""
        return score if self.greater_is_better else -score

    def resolve(self, params: Params) -> Setup:
        implied = {} if self.implied is None else self.implied(params)
        return self._resolver.resolve({**implied, **params})

    def settable(self, params: Params) -> Params:
        """Bare names, as a YAML space has them, in the form that `estimator.set_params` takes."""
        prefix = wrappers.parameter_prefix(self.estimator)
        settable = {prefix + name: value for name, value in params.items()}
        if prefix and (family := settable.pop(prefix + "model", None)):
            settable[prefix.removesuffix("__")] = self.resolve({"model": family}).model
        return settable

    def assemble(self, setup: Setup) -> Any:
        """A new, unfitted estimator."""
        if wrappers.inner(self.estimator) is None:
            return copy.copy(setup.model)
        around = restructure(self.estimator, setup.structure)
        return wrappers.with_final(around, copy.copy(setup.model))

    def build(self, params: Params) -> Any:
        """The unfitted estimator of a candidate."""
        return self.assemble(self.resolve(params))

    def refit(
        self,
        params: Params,
        X: Any = None,
        y: Any = None,
        sample_weight: Any = None,
        workers: int | None = None,
    ) -> Any:
        """A candidate fitted on the given rows, or on all of the objective's own."""
        fit_params = {} if sample_weight is None else {"sample_weight": sample_weight}
        if X is None:
            X, y, fit_params = self.X, self.y, self.fit_params
        setup = self.resolve(params)
        setup.model.check_params()
        with own_threads() as threads:
            preprocessing = fit_preprocessing(self.assemble(setup), X, y, fit_params)
            data = setup.model.prepare(*preprocessing.training)
            fit = setup.model.train(data, TrainContext(threads=workers or threads))
        if not fit.converged:
            message = "the refit on all rows stopped before it converged: raise max_iter"
            warnings.warn(message, ConvergenceWarning, stacklevel=2)
        return preprocessing.around(setup.model, data, fit)

    def usual_seconds(self) -> float:
        """A rough cost of one candidate, for use until one has been measured."""
        return len(self.folds) * (2e-4 + 5e-9 * self.n_rows**2 * (1 + self.width / 200))

    def default_time_limit(self) -> float:
        """A thousand times the cost of a usual candidate: only a hopeless one reaches it."""
        return 30 + 1000 * self.usual_seconds()

    def n_model_features(self) -> int:
        """The number of features that reach the final estimator, after the steps before it."""
        estimator = self.build({})
        fitted = fit_preprocessing(estimator, copy.deepcopy(self.X), self.y, self.fit_params)
        return np.shape(fitted.training[0])[-1]


def _as_vector(y: Any) -> Array:
    if y is None:
        raise RayscreenError("The search requires y to be passed, but the target y is None.")
    truth = np.asarray(y)
    if truth.ndim == 0 or truth.size != len(truth):
        raise RayscreenError(
            f"y should be a 1d array, not one of shape {truth.shape}: search once for each target."
        )
    return truth.ravel()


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
        raise RayscreenError("There are no folds: `cv` is empty, or an iterator that was used up.")
    return indices
