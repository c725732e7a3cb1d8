"""From a fitted scikit-learn object to a `Predictor` and its file."""

import os
from dataclasses import replace
from typing import Any

import numpy as np
from sklearn.cluster import KMeans
from sklearn.compose import TransformedTargetRegressor
from sklearn.preprocessing import StandardScaler

from rayscreen.deploy import modelfile
from rayscreen.deploy.blend import Member, blend
from rayscreen.deploy.columns import NumberColumn
from rayscreen.deploy.conventions import Conventions
from rayscreen.deploy.encoding import Encoding
from rayscreen.deploy.kernel import dense
from rayscreen.deploy.predictor import Predictor
from rayscreen.deploy.region import Region, nearest_distance
from rayscreen.errors import RayscreenError
from rayscreen.models.base import ScreenedEstimator
from rayscreen.runs.encoder import TableEncoder, TargetScaler, numbered_names
from rayscreen.search.pipeline import feature_steps, unwrap

_SUPPORTED = (
    "a model file holds one of rayscreen's estimators, optionally after one StandardScaler or "
    "TableEncoder, and inside a TransformedTargetRegressor with a StandardScaler"
)

# The region that the training rows occupy
_MOST_ROWS = 6_000
_MOST_CELLS = 2**23
_MOST_CENTRES = 200
_ROWS_PER_CENTRE = 8
_INSIDE_SHARE = 0.99
_SLACK = 1.2
_LEAST_MARGIN = 0.2


def save(
    fitted: Any,
    path: str | os.PathLike[str],
    X: Any = None,
    y: Any = None,
    *,
    residuals: Any = None,
) -> None:
    """Write a fitted estimator, pipeline or search as a model file for `rayscreen.load`.

    The training rows `X` add the flag for far rows, and out-of-fold `residuals` add intervals.
    The training target `y` gives its name, and the spread by which an export is checked.
    """
    name = getattr(y, "name", None)
    target = "" if name is None else str(name)
    predictor = build_predictor(fitted, features=X, y=y, target=target, residuals=residuals)
    modelfile.save(predictor, path)


def build_predictor(
    fitted: Any,
    *,
    features: Any = None,
    y: Any = None,
    target: str = "",
    residuals: Any = None,
    predictions: Any = None,
    conventions: Conventions | None = None,
    metadata: dict[str, Any] | None = None,
) -> Predictor:
    """`fitted` is one model, or a list of (model, weight) whose encodings are equal.

    `features` and `y` are the training data. `residuals` are in the target's units, and belong to
    the out-of-fold `predictions`.
    """
    members = []
    for model, weight in fitted if isinstance(fitted, list) else [(fitted, 1.0)]:
        steps, member = _unwrap(model)
        encoding = _encoding(steps)
        members.append(replace(member, steps=getattr(steps[0], "steps_", ()), weight=float(weight)))
    machine = blend(members)
    encoding = replace(encoding, conventions=conventions or encoding.conventions)
    is_regression = machine.classes is None
    if residuals is not None and not is_regression:
        raise RayscreenError("a classifier has no prediction intervals, so it takes no residuals")
    return Predictor(
        encoding,
        machine,
        target,
        spread=float(np.std(np.asarray(y, float))) if is_regression and y is not None else None,
        errors=None if residuals is None else _sorted_errors(residuals),
        region=None if features is None else fit_region(encoding, features),
        metadata=metadata or {},
    )


def _sorted_errors(residuals: Any) -> np.ndarray | None:
    """NaN marks a row that no fold predicted."""
    errors = np.abs(np.asarray(residuals, dtype=np.float64)).ravel()
    errors = np.sort(errors[~np.isnan(errors)])
    return errors if len(errors) else None


def _unwrap(fitted: Any) -> tuple[list[Any], Member]:
    """The steps that the features pass, the estimator last, and its machine in target units."""
    wrappers, final = unwrap(fitted, subclasses=True)
    on_target = [each for each in wrappers if isinstance(each, TransformedTargetRegressor)]
    for wrapper in on_target:
        _fitted(wrapper, "regressor_")
    if isinstance(final, ScreenedEstimator):
        steps, machine = [final], Member(_fitted(final, "machine_"))
    elif not hasattr(final, "refit"):
        raise _unsupported(final)
    elif final.refit:
        steps, machine = _unwrap(_fitted(final, "best_estimator_"))
    else:
        raise RayscreenError("a search with refit=False has no model to save")
    for wrapper in reversed(on_target):
        machine = _in_target_units(machine, wrapper)
    return feature_steps(fitted, subclasses=True) + steps, machine


def _in_target_units(member: Member, wrapper: TransformedTargetRegressor) -> Member:
    if wrapper.transformer is None and wrapper.func is None:
        return member
    scaler, expansion = wrapper.transformer_, member.machine.expansion
    if member.machine.classes is not None or member.function != "plain":
        raise _unsupported(scaler)
    if type(scaler) is TargetScaler:
        centre, scale, function = scaler.mean_, scaler.scale_, scaler.function
    elif type(scaler) is StandardScaler:
        (centre, scale), function = _centre_and_scale(scaler), "plain"
    else:
        raise _unsupported(scaler)
    weights, intercepts = expansion.weights * scale, expansion.intercepts * scale + centre
    expansion = replace(expansion, weights=weights, intercepts=intercepts)
    return Member(replace(member.machine, expansion=expansion), function=function)


def _encoding(steps: list[Any]) -> Encoding:
    first, transformers = steps[0], steps[:-1]
    for step in transformers:
        if type(step) is not StandardScaler and not isinstance(step, TableEncoder):
            raise _unsupported(step)
    if len(transformers) > 1:
        chain = " then ".join(type(step).__name__ for step in transformers)
        raise RayscreenError(f"{chain} cannot be saved: {_SUPPORTED}")
    if isinstance(first, TableEncoder):
        return _fitted(first, "encoding_")
    width = _fitted(first, "n_features_in_")
    named = hasattr(first, "feature_names_in_")
    names = first.feature_names_in_ if named else numbered_names(width)
    centre, scale = _centre_and_scale(first) if transformers else (np.zeros(width), np.ones(width))
    columns = tuple(NumberColumn(str(name)) for name in names)
    return Encoding(columns, np.full(width, np.nan), centre, scale, named)


def _centre_and_scale(scaler: StandardScaler) -> tuple[np.ndarray, np.ndarray]:
    centre = scaler.mean_ if scaler.with_mean else np.zeros(scaler.n_features_in_)
    scale = scaler.scale_ if scaler.with_std else np.ones(scaler.n_features_in_)
    return np.array(centre, np.float64), np.array(scale, np.float64)


def _fitted(estimator: Any, attribute: str) -> Any:
    if not hasattr(estimator, attribute):
        raise RayscreenError(f"this {type(estimator).__name__} is not fitted yet: call fit first")
    return getattr(estimator, attribute)


def _unsupported(step: Any) -> RayscreenError:
    library = type(step).__module__.partition(".")[0]
    return RayscreenError(f"{library}'s {type(step).__name__} cannot be saved: {_SUPPORTED}")


def fit_region(encoding: Encoding, data: Any) -> Region:
    """Describe half of a sample, and see how far the other half strays, as new rows would."""
    values = encoding.read(data)
    size = max(min(_MOST_ROWS, _MOST_CELLS // encoding.width), 100)
    rows = np.random.default_rng(0).permutation(values.shape[0])[:size]
    sample = encoding.encode(dense(values[rows]))
    known, new = sample[::2], sample[1::2] if len(sample) > 1 else sample
    centres = _cluster(known)
    radius = _reach(nearest_distance(new, centres))
    low, high = _extremes(encoding, values)
    ranges = np.where(high > low, high - low, 1.0)
    overshoots = np.maximum(known.min(axis=0) - new, new - known.max(axis=0)) / ranges
    margins = max(_reach(overshoots.max(axis=1)), _LEAST_MARGIN) * ranges
    return Region(centres, radius, low - margins, high + margins)


def _reach(strays: np.ndarray) -> float:
    return _SLACK * float(np.quantile(strays, _INSIDE_SHARE, method="higher"))


def _cluster(rows: np.ndarray) -> np.ndarray:
    distinct = np.unique(rows, axis=0)
    count = min(_MOST_CENTRES, len(distinct) // _ROWS_PER_CENTRE or 1)
    clusters = KMeans(count, init="random", n_init=1, max_iter=10, random_state=0)
    return clusters.fit(distinct).cluster_centers_


def _extremes(encoding: Encoding, values: Any) -> tuple[np.ndarray, np.ndarray]:
    low, high = np.full(encoding.width, np.inf), np.full(encoding.width, -np.inf)
    for start, block in encoding.blocks(values):
        features = encoding.encode(block, start)
        low, high = np.minimum(low, features.min(axis=0)), np.maximum(high, features.max(axis=0))
    return low, high
