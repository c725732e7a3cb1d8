"""Fitting everything but the final estimator, once for all the candidates that share it."""

import copy
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Self

import numpy as np
from sklearn import get_config
from sklearn.base import BaseEstimator
from sklearn.preprocessing import StandardScaler

from rayscreen.errors import RayscreenError
from rayscreen.qp.problem import Array
from rayscreen.search import wrappers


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
        for step in wrappers.feature_steps(self.wrapped):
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
        return wrappers.with_final(self.wrapped, fitted, model)


def fit_preprocessing(estimator: Any, X: Any, y: Any, params: dict[str, Any]) -> Preprocessing:
    """Fit the wrappers of `estimator` in place. A bare `sample_weight` is for its final step."""
    wrapped = wrappers.with_final(estimator, _Recorder(wrappers.unwrap(estimator)[1]))
    if "sample_weight" in params and not get_config()["enable_metadata_routing"]:
        params = dict(params)
        params.setdefault(
            wrappers.fit_prefix(wrapped) + "sample_weight", params.pop("sample_weight")
        )
    wrapped.fit(X, y, **params)
    inverses = tuple(_inverse(step) for step in wrappers.target_steps(wrapped))
    return Preprocessing(wrapped, wrappers.unwrap(wrapped)[1].given_, inverses)


def _inverse(step: Any) -> Callable[[Array], Array]:
    if type(step) is StandardScaler:
        scale = float(step.scale_[0]) if step.with_std else 1.0
        mean = float(step.mean_[0]) if step.with_mean else 0.0
        return lambda values: values * scale + mean
    return lambda values: np.asarray(step.inverse_transform(values.reshape(-1, 1))).ravel()
