"""Walking the Pipelines and TransformedTargetRegressors around the final estimator."""

import copy
from typing import Any

from sklearn.compose import TransformedTargetRegressor
from sklearn.pipeline import Pipeline


def inner(estimator: Any) -> tuple[str, Any] | None:
    """The name and value of what a wrapper ends in, fitted if it is; None for anything else.

    Subclasses do not count, as they may treat the data in ways of their own.
    """
    if type(estimator) is Pipeline:
        return estimator.steps[-1]
    if type(estimator) is TransformedTargetRegressor:
        return "regressor", getattr(estimator, "regressor_", estimator.regressor)
    return None


def unwrap(estimator: Any) -> tuple[list[Any], Any]:
    """The wrappers, outermost first, and the final estimator."""
    layers = []
    while (step := inner(estimator)) is not None:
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
    return "".join(f"{layer.steps[-1][0]}__" for layer in layers if type(layer) is Pipeline)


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


def feature_steps(fitted: Any) -> list[Any]:
    """The transformers that the features pass through, in order."""
    layers, _ = unwrap(fitted)
    steps = [step for layer in layers if type(layer) is Pipeline for _, step in layer.steps[:-1]]
    return [step for step in steps if step is not None and not isinstance(step, str)]


def target_steps(fitted: Any) -> list[Any]:
    """The transformers that a prediction passes back through, in order."""
    layers, _ = unwrap(fitted)
    return [layer.transformer_ for layer in reversed(layers) if type(layer) is not Pipeline]
