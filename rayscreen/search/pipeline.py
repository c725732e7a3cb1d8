"""The Pipelines and TransformedTargetRegressors around the final estimator.

They are walked here and nowhere else, and fitted once for all the candidates that share them.
"""

import copy
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Self

import numpy as np
from sklearn import get_config
from sklearn.base import BaseEstimator
from sklearn.compose import TransformedTargetRegressor
from sklearn.pipeline import Pipeline
from sklearn.preprocessing import StandardScaler

from rayscreen.errors import RayscreenError
from rayscreen.qp.problem import Array


def inner(estimator: Any, subclasses: bool = False) -> tuple[str, Any] | None:
    """The name and value of what a wrapper ends in, fitted if it is; None for anything else.

    Subclasses count only if asked for, as they may treat the data in ways of their own.
    """
    kinds = type(estimator).__mro__ if subclasses else (type(estimator),)
    if Pipeline in kinds:
        return estimator.steps[-1]
    if TransformedTargetRegressor in kinds:
        return "regressor", getattr(estimator, "regressor_", estimator.regressor)
    return None


def unwrap(estimator: Any, subclasses: bool = False) -> tuple[list[Any], Any]:
    """The wrappers, outermost first, and the final estimator."""
    layers = []
    while (step := inner(estimator, subclasses)) is not None:
        layers.append(estimator)
        estimator = step[1]
    return layers, estimator


def parameter_prefix(estimator: Any) -> str:
    """What `set_params` wants before a parameter of the final estimator."""
    step = inner(estimator)
    return "" if step is None else f"{step[0]}__{parameter_prefix(step[1])}"


def fit_prefix(estimator: Any) -> str:
    """What `fit` wants before an argument for the final estimator: only Pipelines add to it."""
    layers, _ = unwrap(estimator)
    return "".join(f"{layer.steps[-1][0]}__" for layer in layers if isinstance(layer, Pipeline))


def own_names(estimator: Any) -> set[str]:
    """The undivided names that a wrapper's `set_params` takes."""
    if inner(estimator) is None:
        return set()
    return {*estimator.get_params(deep=False), *getattr(estimator, "named_steps", ())}


def with_final(estimator: Any, final: Any, unfitted: Any = None) -> Any:
    """Shallow copies of the wrappers around another final estimator.

    Fitted wrappers also need it `unfitted`, as a TransformedTargetRegressor holds both.
    """
    step = inner(estimator)
    if step is None:
        return final
    wrapper, content = copy.copy(estimator), with_final(step[1], final, unfitted)
    if type(wrapper) is Pipeline:
        wrapper.steps = [*wrapper.steps[:-1], (step[0], content)]
    elif hasattr(wrapper, "regressor_"):
        wrapper.regressor_ = content
        wrapper.regressor = with_final(wrapper.regressor, unfitted)
    else:
        wrapper.regressor = content
    return wrapper


def feature_steps(fitted: Any, subclasses: bool = False) -> list[Any]:
    """The transformers that the features pass through, in order."""
    layers, _ = unwrap(fitted, subclasses)
    steps = [
        step for layer in layers if isinstance(layer, Pipeline) for _, step in layer.steps[:-1]
    ]
    return [step for step in steps if step is not None and not isinstance(step, str)]


def target_steps(fitted: Any, subclasses: bool = False) -> list[Any]:
    """The transformers that a prediction passes back through, in order."""
    layers, _ = unwrap(fitted, subclasses)
    return [layer.transformer_ for layer in reversed(layers) if not isinstance(layer, Pipeline)]


class _Recorder(BaseEstimator):
    """Takes the final estimator's place and keeps what the wrappers would have trained it on."""

    def __init__(self, model: Any) -> None:
        self.model = model

    def fit(self, X: Any, y: Any, sample_weight: Any = None, **unknown: Any) -> Self:
        if unknown:
            name = type(self.model).__name__
            raise RayscreenError(f"{name}.fit takes no argument {next(iter(unknown))!r}.")
        self.given_ = (X, y, sample_weight)
        return self

    def predict(self, X: Any) -> Any:
        """A TransformedTargetRegressor insists on this method, but fitting never calls it."""
        return self.model.predict(X)

    def get_metadata_routing(self) -> Any:
        return self.model.get_metadata_routing()

    def __sklearn_clone__(self) -> Self:
        return type(self)(self.model)

    def __sklearn_tags__(self) -> Any:
        return self.model.__sklearn_tags__()


@dataclass(frozen=True, eq=False)
class Preprocessing:
    """Fitted wrappers, and the X, y and sample weights that come out of them."""

    wrapped: Any
    training: tuple[Any, Any, Any]
    inverses: tuple[Callable[[Array], Array], ...]

    def features(self, X: Any) -> Any:
        for step in feature_steps(self.wrapped):
            X = step.transform(X)
        return X

    def restore(self, predicted: Array) -> Array:
        """The final estimator's predictions in the target's units."""
        for inverse in self.inverses:
            predicted = inverse(predicted)
        return predicted

    def around(self, model: Any, data: Any, fit: Any) -> Any:
        """The whole estimator, as its own `fit` would have left it."""
        fitted = copy.copy(model)
        fitted.adopt(data, fit)
        return with_final(self.wrapped, fitted, model)


def fit_preprocessing(estimator: Any, X: Any, y: Any, params: dict[str, Any]) -> Preprocessing:
    """Fit the wrappers of `estimator` in place."""
    wrapped = with_final(estimator, _Recorder(unwrap(estimator)[1]))
    wrapped.fit(X, y, **addressed(wrapped, params))
    inverses = tuple(_inverse(step) for step in target_steps(wrapped))
    return Preprocessing(wrapped, unwrap(wrapped)[1].given_, inverses)


def addressed(estimator: Any, params: dict[str, Any]) -> dict[str, Any]:
    """The arguments for `estimator.fit`, where a bare `sample_weight` is for its final step."""
    if "sample_weight" in params and not get_config()["enable_metadata_routing"]:
        params = dict(params)
        params.setdefault(fit_prefix(estimator) + "sample_weight", params.pop("sample_weight"))
    return params


def _inverse(step: Any) -> Callable[[Array], Array]:
    if type(step) is StandardScaler:
        scale = float(step.scale_[0]) if step.with_std else 1.0
        mean = float(step.mean_[0]) if step.with_mean else 0.0
        return lambda values: values * scale + mean
    return lambda values: np.asarray(step.inverse_transform(values.reshape(-1, 1))).ravel()
