"""One candidate on the data: preparing a fold, scoring a fit, summing up, and the final refit."""

import copy
import math
import threading
import warnings
from collections import OrderedDict
from collections.abc import Hashable
from contextlib import nullcontext, suppress
from dataclasses import dataclass, field
from statistics import fmean
from typing import Any

import numpy as np
from scipy.sparse import issparse
from sklearn.base import is_classifier
from sklearn.exceptions import ConvergenceWarning
from sklearn.svm import LinearSVC, LinearSVR
from sklearn.utils import get_tags

from rayscreen.errors import RayscreenError
from rayscreen.models.registry import is_convex, is_convex_on
from rayscreen.models.training import Fit, TrainContext, TrainingSet
from rayscreen.qp.problem import Array, Start
from rayscreen.search.candidate import Candidate
from rayscreen.search.objective import Objective, Task, take
from rayscreen.search.pipeline import addressed, fit_preprocessing, unwrap
from rayscreen.search.records import Params, Route, Status, TrialResult
from rayscreen.search.scoring import Answers, Rows
from rayscreen.system import clock
from rayscreen.system.lazy import cached_property
from rayscreen.system.threads import own_threads

NOT_FINITE = "the score is "  # begins the error of a trial whose fits and scorers all ran
CACHE_BYTES = 256 * 2**20
_COPIES_OF_X = 3  # as cut, as transformed and as the solver wants it
_FOLD_BYTES = 20_000  # the Python objects around the arrays
_ONE_GENERATOR = threading.Lock()


class Fold:
    """What all candidates with the same preprocessing share on one fold."""

    def __init__(self, objective: Objective, candidate: Candidate, index: int) -> None:
        data = self._all = objective.data
        train, test = data.folds[index]
        self._train = data.sample(train, candidate.sample)
        estimator = objective.resolver.assemble(candidate)
        self.classifier = is_classifier(candidate.model)
        self._pairwise = get_tags(estimator).input_tags.pairwise
        fit_params = data.cut(data.fit_params, self._train)
        X, y = self._cut(self._train), take(data.y, self._train)
        self.test = self._rows(test)
        self.preprocessing = fit_preprocessing(estimator, X, y, fit_params)
        # A copy of its own, as a step with copy=False overwrites what it is given.
        held_out = self.preprocessing.features(self._cut(test))
        self.data = _prepare(candidate, *self.preprocessing.training, held_out=held_out)
        self._convex: dict[Hashable, tuple[bool, Any]] = {}
        self.nbytes = _FOLD_BYTES + _COPIES_OF_X * _size(self.preprocessing.training[0])

    @cached_property
    def train(self) -> Rows:
        return self._rows(self._train)

    @cached_property
    def train_features(self) -> Any:
        """As `predict` would see them, which for some encoders is not as `fit` did."""
        return self.preprocessing.features(self._cut(self._train))

    def is_convex(self, model: Any) -> bool:
        if (key := model.kernel_key()) not in self._convex:
            # The key may be the kernel's id, which must stay its own.
            self._convex[key] = is_convex_on(model, self.data), model.kernel
        return self._convex[key][0]

    def _rows(self, rows: Array) -> Rows:
        return self._all.for_scoring(rows, self._cut(rows), self.classifier)

    def _cut(self, rows: Array) -> Any:
        return self._all.features(rows, self._train, self._pairwise)


def _prepare(
    candidate: Candidate, X: Any, y: Any, weights: Any, held_out: Any = None
) -> TrainingSet:
    data = candidate.model.prepare(X, y, weights, held_out)
    if candidate.converted and weights is not None:
        # scikit-learn's gamma="scale" takes no notice of weights.
        vars(data)["variance"] = candidate.model.prepare(X, y).variance
    return data


class FoldCache:
    """Prepares each fold once, whichever threads ask, and drops the longest unused."""

    def __init__(self, objective: Objective, max_bytes: int = CACHE_BYTES) -> None:
        self._objective = objective
        self._max_bytes = max_bytes
        self._nbytes = 0
        self._folds: OrderedDict[tuple[int, int], Fold] = OrderedDict()
        self._lock = threading.Lock()
        self._preparing: dict[tuple[int, int], threading.Lock] = {}

    def get(self, candidate: Candidate, index: int) -> Fold | None:
        """None if the candidate must take the general route on this fold."""
        if candidate.model is None:
            return None
        if not candidate.converted or is_convex(candidate.model):
            return self._prepared(candidate, index)
        # The user's kernel may want text or a frame. Any other fault recurs on the general route.
        with suppress(Exception):
            fold = self._prepared(candidate, index)
            return fold if fold.is_convex(candidate.model) else None
        return None

    def _prepared(self, candidate: Candidate, index: int) -> Fold:
        key = (candidate.preprocessing, index)
        with self._preparing.setdefault(key, threading.Lock()):
            with self._lock:
                if key in self._folds:
                    self._folds.move_to_end(key)
                    return self._folds[key]
            fold = Fold(self._objective, candidate, index)
            with self._lock:
                self._folds[key] = fold
                self._nbytes += fold.nbytes
                while self._nbytes > self._max_bytes and len(self._folds) > 1:
                    self._nbytes -= self._folds.popitem(last=False)[1].nbytes
            return fold


def _size(X: Any) -> int:
    return 12 * X.nnz if issparse(X) else 8 * int(np.prod(np.shape(X)))


@dataclass(slots=True)
class FoldResult:
    """Not frozen, as making a frozen one is a visible share of a small fit."""

    status: Status = "ok"
    scores: dict[str, float] = field(default_factory=dict)
    train_scores: dict[str, float] = field(default_factory=dict)
    fit_time: float = 0.0
    solve_time: float = 0.0  # the part of fit_time that is not preprocessing
    score_time: float = 0.0
    loss_parts: list[float] = field(default_factory=list)  # in a race
    starts: tuple[Start, ...] = ()
    proved: float = 0.0
    set_aside: float = 0.0
    answers: Any = None  # for a pooled score: predictions, decision values and classes
    exception: Exception | None = None
    route: Route = "fast"


def held_out(fit: Fit) -> Array:
    """The final estimator's predictions for the fold's test rows."""
    assert fit.held_out is not None
    return fit.machine.decide(fit.held_out)


def _decisions(fit: Fit) -> Array:
    assert fit.held_out is not None
    return fit.machine.decision_function(fit.held_out)


def score_fit(objective: Objective, model: Any, fold: Fold, fit: Fit) -> FoldResult:
    if fit.timed_out:
        return FoldResult("timed_out")
    began, scoring = clock.now(), objective.scoring
    status: Status = "ok" if fit.converged else "unconverged"
    result = FoldResult(status, starts=fit.starts, proved=fit.proved, set_aside=fit.set_aside)
    predicted = fitted = None
    if objective.train_scores or (scoring.needs_estimator and not objective.pooled):
        fitted = fold.preprocessing.around(model, fold.data, fit)
    if scoring.needs_predictions or objective.pooled:
        predicted = fold.preprocessing.restore(held_out(fit))
    errors: list[Exception] = []
    if objective.pooled:
        decisions = _decisions(fit) if fold.classifier else None
        result.answers = (predicted, decisions, fit.machine.classes)
    else:
        result.scores, errors = scoring.score(fold.test, predicted, fitted)
    result.score_time = clock.now() - began
    if objective.train_scores:
        if scoring.needs_predictions:
            final = unwrap(fitted)[1]
            predicted = fold.preprocessing.restore(final.predict(fold.train_features))
        result.train_scores, more = scoring.score(fold.train, predicted, fitted)
        errors += more
    result.exception = errors[0] if errors else None
    return result


def fit_and_score(objective: Objective, candidate: Candidate, index: int) -> FoldResult:
    """The general route: the whole estimator on one fold, as scikit-learn would take it."""
    data, began = objective.data, clock.now()
    train, test = data.folds[index]
    result = FoldResult(route="general")

    def rows_of(rows: Array) -> Rows:
        X, params = data.features(rows, train, pairwise), data.cut(data.score_params, rows)
        return Rows(X, take(data.y, rows), None, params)

    try:
        estimator = _whole(objective, candidate.params)
        pairwise = get_tags(estimator).input_tags.pairwise
        training = rows_of(train)
        with _watched(objective, estimator, (candidate.number, index)):
            _fit(estimator, training.X, training.y, data.cut(data.fit_params, train))
    except Exception as error:
        result.status, result.exception = "failed", error
    fitted = clock.now()
    result.fit_time = result.solve_time = fitted - began
    if result.exception is not None:
        return result
    if getattr(unwrap(estimator, subclasses=True)[1], "fit_status_", 0):
        result.status = "unconverged"
    errors: list[Exception] = []
    if objective.pooled:
        result.answers = (np.ravel(estimator.predict(rows_of(test).X)), None, None)
    else:
        result.scores, errors = objective.scoring.score(rows_of(test), None, estimator)
    result.score_time = clock.now() - fitted
    if objective.train_scores:
        result.train_scores, more = objective.scoring.score(rows_of(train), None, estimator)
        errors += more
    result.exception = errors[0] if errors else None
    return result


def _whole(objective: Objective, params: Params) -> Any:
    return objective.resolver.whole(params, weighted=bool(objective.data.fit_params))


def _watched(objective: Objective, estimator: Any, task: Task) -> Any:
    return nullcontext() if objective.watch is None else objective.watch(estimator, task)


def _fit(estimator: Any, X: Any, y: Any, params: Params) -> Any:
    parts = [estimator, *estimator.get_params(deep=True).values()]
    with _ONE_GENERATOR if any(map(_draws_from_one_generator, parts)) else nullcontext():
        estimator.fit(*((X,) if y is None else (X, y)), **addressed(estimator, params))
    return estimator


def _draws_from_one_generator(part: Any) -> bool:
    """LIBSVM and LIBLINEAR have one for the process, so threads would undo `random_state`."""
    return (
        isinstance(part, LinearSVC | LinearSVR)
        or getattr(part, "probability", None) is True
        or getattr(part, "solver", None) == "liblinear"
    )


def sum_up(
    objective: Objective, candidate: Candidate, folds: list[FoldResult], **known: Any
) -> TrialResult:
    """A trial's result. `known` gives fields of it, and may say that its status is "pruned"."""
    test_scores = _by_name([fold.scores for fold in folds])
    worst = known.pop("status", None) or _worst(folds)
    exception = next((fold.exception for fold in folds if fold.exception), None)
    means: dict[str, float] = {}
    if worst == "ok" and objective.pooled:
        means, errors = _pooled_scores(objective, candidate, folds)
        exception = errors[0] if errors else exception
    elif worst == "ok":
        means = {name: sum(scores) / len(scores) for name, scores in test_scores.items()}
    score = means.get(objective.scoring.primary(means), math.nan) if means else math.nan
    if worst == "ok" and not math.isfinite(score):
        worst, exception = "failed", exception or RayscreenError(f"{NOT_FINITE}{score}")
    solved = [fold for fold in folds if fold.scores or fold.answers] or [FoldResult()]
    general = any(fold.route == "general" for fold in folds)
    return TrialResult(
        candidate.number,
        candidate.params,
        worst,
        score if worst == "ok" else math.nan,
        means,
        test_scores,
        _by_name([fold.train_scores for fold in folds]),
        [fold.fit_time for fold in folds],
        [fold.score_time for fold in folds],
        loss_parts=[fold.loss_parts for fold in folds]
        if folds[0].loss_parts and not general
        else [],
        screened_proved=fmean([fold.proved for fold in solved]),
        screened_set_aside=fmean([fold.set_aside for fold in solved]),
        error=_CAUSES.get(worst, "") if exception is None else _describe(exception),
        route="general" if general else "fast",
        **known,
    )


_CAUSES = {
    "timed_out": "stopped at the time limit for one trial (are the features scaled?)",
    "unconverged": "the solver stopped before it converged",
}


def _describe(error: BaseException) -> str:
    """One line."""
    text = " ".join(str(error).split())
    return text if isinstance(error, RayscreenError) else f"{type(error).__name__}: {text}"


def _worst(folds: list[FoldResult]) -> Status:
    found = {fold.status for fold in folds}
    order: tuple[Status, ...] = ("failed", "timed_out", "unconverged")
    return next((status for status in order if status in found), "ok")


def _by_name(folds: list[dict[str, float]]) -> dict[str, list[float]]:
    names = dict.fromkeys(name for scores in folds for name in scores)
    return {name: [scores.get(name, math.nan) for scores in folds] for name in names}


def _pooled_scores(
    objective: Objective, candidate: Candidate, folds: list[FoldResult]
) -> tuple[dict[str, float], list[Exception]]:
    predictions, decisions, classes = zip(*(fold.answers for fold in folds), strict=True)
    predicted, classifier = np.concatenate(predictions), classes[0] is not None
    rows = objective.data.tested
    X = take(objective.data.X, rows) if objective.scoring.needs_estimator else None
    # A fold that lacks a class has other decision values, which cannot be pooled.
    alike = classifier and all(np.array_equal(classes[0], others) for others in classes)
    answers = Answers(
        objective.estimator if candidate.model is None else candidate.model,
        predicted,
        np.concatenate(decisions) if alike else None,
        np.unique(objective.data.truth) if classifier else None,
    )
    return objective.scoring.score(
        objective.data.for_scoring(rows, X, classifier), predicted, answers
    )


def refit(
    objective: Objective,
    params: Params,
    workers: int | None = None,
    route: Route = "fast",
    cancel: threading.Event | None = None,
) -> Any:
    """A candidate fitted on all the objective's rows."""
    X, y, fit_params = objective.data.X, objective.data.y, objective.data.fit_params
    if route == "general":
        with _watched(objective, estimator := _whole(objective, params), None):
            return _fit(estimator, X, y, fit_params)
    candidate = objective.resolver.resolve(params)
    model = candidate.model
    model.check_params()
    with own_threads() as threads:
        preprocessing = fit_preprocessing(objective.resolver.assemble(candidate), X, y, fit_params)
        data = _prepare(candidate, *preprocessing.training)
        fit = model.train(data, TrainContext(threads=workers or threads, cancel=cancel))
    if not (fit.converged or fit.timed_out):
        message = "the refit on all rows stopped before it converged: raise max_iter"
        warnings.warn(message, ConvergenceWarning, stacklevel=2)
    return preprocessing.around(model, data, fit)


def n_model_features(objective: Objective) -> int:
    """The number of features that reach the final estimator, after the steps before it."""
    data, estimator = objective.data, objective.resolver.assemble(objective.resolver.resolve({}))
    fitted = fit_preprocessing(estimator, copy.deepcopy(data.X), data.y, data.fit_params)
    return np.shape(fitted.training[0])[-1]
