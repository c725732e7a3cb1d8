"""Scoring a fitted candidate: by formula where there is one, else by calling the scorer.

The formulas are scikit-learn's common scorers in plain NumPy, without the checks that cost a
millisecond a call.
"""

import inspect
import math
import numbers
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from sklearn import get_config
from sklearn.base import BaseEstimator, is_classifier, is_regressor
from sklearn.metrics import check_scoring, get_scorer_names
from sklearn.pipeline import Pipeline
from sklearn.utils.metadata_routing import MetadataRouter, MethodMapping, get_routing_for_object

from rayscreen.errors import RayscreenError
from rayscreen.qp.problem import Array

SINGLE = "score"  # scikit-learn's name for the only scorer


# Of the true values, the predictions and the weights (or None), all of shape (n,).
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


@dataclass(frozen=True, eq=False)
class Rows:
    """The rows that a score is taken on, as the user gave them."""

    X: Any
    y: Any
    truth: Any  # y as a vector, for the formulas
    params: dict[str, Any] = field(default_factory=dict)  # for the scorers, cut to these rows


@dataclass(frozen=True)
class _Scorer:
    call: Callable[..., Any]
    formula: Formula | None
    takes: dict[str, str]  # for each of its arguments, the name in Rows.params
    weights: str | None  # the name in Rows.params of what weighs its rows


class Scoring:
    """Whatever GridSearchCV takes as `scoring`. `primary` names the score that steers a search."""

    def __init__(self, estimator: Any, scoring: Any, primary: str | None, params: set[str]) -> None:
        self.several = isinstance(scoring, list | tuple | set | Mapping)
        specs = _by_name(scoring) if self.several else {SINGLE: scoring}
        self._scorers = {
            name: _make_scorer(estimator, spec, params) for name, spec in specs.items()
        }
        self._primary = primary or SINGLE
        self.metric = _metric_name(estimator, specs[self.primary(specs)])
        self.by_formula = self._scorers[self.primary(specs)].formula is not None
        self.needs_estimator = any(scorer.formula is None for scorer in self._scorers.values())
        self.needs_predictions = any(scorer.formula for scorer in self._scorers.values())

    @property
    def scorers(self) -> dict[str, Callable[..., Any]]:
        return {name: scorer.call for name, scorer in self._scorers.items()}

    @property
    def greater_is_better(self) -> bool:
        """Of the metric as people state it; a score inside a search is always maximised."""
        return not self.metric.startswith("neg_")

    def shown(self, score: float) -> float:
        """A score with its metric's usual sign: an error is positive."""
        return score if self.greater_is_better else -score

    def ignoring(self, param: str) -> list[str]:
        """The scorers that cannot be given `param`."""
        return [name for name, scorer in self._scorers.items() if param not in scorer.takes]

    def row_losses(self, rows: Rows, predicted: Array, classifier: bool) -> Array:
        """What each row adds to the loss that steers, up to a factor.

        Squared errors stand in for a regression loss that has no formula here.
        """
        if classifier:
            losses = (rows.truth != predicted).astype(float)
        elif self.metric == "neg_mean_absolute_percentage_error":
            losses = _relative_errors(rows.truth, predicted)
        else:
            errors = rows.truth - predicted
            losses = np.abs(errors) if "absolute" in self.metric else errors**2
        weights = _weights(self._scorers[self.primary(self._scorers)], rows)
        return losses if weights is None else losses * weights

    def primary(self, names: Mapping[str, Any]) -> str:
        """Which of `names` steers. A callable's names are known only from what it returns."""
        return self._primary if self._primary in names else next(iter(names))

    def loss(self, score: float) -> float:
        """The scale of the sum of the rows' losses in a score: its distance from a perfect one."""
        if self.metric == "neg_root_mean_squared_error":
            return -score / 2  # a root halves every relative change
        from_one = self.metric in ("r2", "explained_variance", "accuracy") or 0 < score <= 1
        return 1 - score if from_one else abs(score)

    def score(
        self, rows: Rows, predicted: Any, fitted: Any
    ) -> tuple[dict[str, float], list[Exception]]:
        """The scores by name, and the errors of scorers that gave none.

        The formulas take `predicted`. Without it, every scorer is called with `fitted`.
        """
        scores: dict[str, float] = {}
        errors = []
        for name, scorer in self._scorers.items():
            try:
                if scorer.formula is not None and predicted is not None:
                    scores[name] = scorer.formula(rows.truth, predicted, _weights(scorer, rows))
                else:
                    params = {key: rows.params[given] for key, given in scorer.takes.items()}
                    given = (rows.X,) if rows.y is None else (rows.X, rows.y)
                    scores |= _as_scores(name, scorer.call(fitted, *given, **params))
            except Exception as error:
                errors.append(error)
                if self.several:
                    scores[name] = math.nan
        return scores, errors


class Answers(BaseEstimator):
    """Stands in for a fitted estimator, so that any scorer can judge pooled predictions."""

    def __init__(self, estimator: Any, predicted: Array, decisions: Any, classes: Any) -> None:
        self.estimator = estimator
        self.predicted = predicted
        self.decisions = decisions
        self.classes = classes

    @property
    def classes_(self) -> Any:
        return self.classes

    def predict(self, X: Any) -> Array:
        return self.predicted

    def decision_function(self, X: Any) -> Any:
        return self.decisions

    def __sklearn_tags__(self) -> Any:
        return self.estimator.__sklearn_tags__()


def _by_name(scoring: Any) -> dict[str, Any]:
    names = list(scoring)
    if not names or not all(isinstance(name, str) for name in names) or len({*names}) < len(names):
        raise RayscreenError(
            "Several scorers are given as a list of different names or as a dict from names to "
            f"scorers, not as {scoring!r}."
        )
    return dict(scoring) if isinstance(scoring, Mapping) else {name: name for name in names}


def _metric_name(estimator: Any, spec: Any) -> str:
    if spec is None:
        return (
            "accuracy" if is_classifier(estimator) else "r2" if is_regressor(estimator) else SINGLE
        )
    return spec if isinstance(spec, str) else SINGLE


def _make_scorer(estimator: Any, spec: Any, params: set[str]) -> _Scorer:
    if isinstance(spec, str) and spec not in get_scorer_names():
        raise RayscreenError(
            f"Unknown scoring {spec!r}. sklearn.metrics.get_scorer_names() lists the choices."
        )
    call = check_scoring(estimator, spec)
    known = CLASSIFICATION if is_classifier(estimator) else REGRESSION
    transformed = False
    if params and get_config()["enable_metadata_routing"]:
        takes = for_metric = _routed(call, params)
        # A Pipeline's own `score` routes once more: to its transformers, and to its last step.
        while spec is None and isinstance(estimator, Pipeline):
            *steps, estimator = (step for _, step in estimator.steps)
            routes = map(get_routing_for_object, steps)
            transformed |= any(route.consumes("transform", params) for route in routes)
            for_metric = _routed(estimator, params)
    else:
        takes = for_metric = {name: name for name in _accepted(call, params)}
    is_plain = for_metric.keys() <= {"sample_weight"} and not transformed
    formula = known.get(_metric_name(estimator, spec)) if is_plain else None
    return _Scorer(call, formula, takes, for_metric.get("sample_weight"))


def _weights(scorer: _Scorer, rows: Rows) -> Array | None:
    return None if scorer.weights is None else np.asarray(rows.params[scorer.weights], dtype=float)


def _routed(scorer: Any, params: set[str]) -> dict[str, str]:
    """The arguments that metadata routing gives to `score`, each with the caller's name for it."""
    mapping = MethodMapping().add(caller="score", callee="score")
    router = MetadataRouter(owner="SearchCV").add(scorer=scorer, method_mapping=mapping)
    return dict(router.route_params(caller="score", params={n: n for n in params}).scorer.score)


def _accepted(scorer: Any, params: set[str]) -> set[str]:
    if not params:
        return params
    if hasattr(scorer, "get_metadata_routing"):
        # One of scikit-learn's: its requests name the arguments of the metric inside it.
        requests = getattr(scorer.get_metadata_routing(), "score", None)
        return params if requests is None else params & requests.requests.keys()
    return params & inspect.signature(scorer).parameters.keys()


def _as_scores(name: str, value: Any) -> dict[str, float]:
    scores = value if isinstance(value, dict) else {name: value}
    for score in scores.values():
        if not isinstance(score, numbers.Real | np.ndarray) or np.asarray(score).size != 1:
            raise RayscreenError(f"A scorer must return a number, not {score!r}.")
    return {key: float(np.asarray(score).item()) for key, score in scores.items()}
