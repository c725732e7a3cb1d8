"""From a fitted scikit-learn object to a `Predictor` and its file."""

import os
import warnings
from dataclasses import replace
from typing import Any

import numpy as np
import pandas as pd
from sklearn import svm
from sklearn.compose import TransformedTargetRegressor
from sklearn.preprocessing import FunctionTransformer
from sklearn.utils import _safe_indexing

from rayscreen.deploy import modelfile
from rayscreen.deploy.blend import TARGET_FUNCTIONS, Member, blend
from rayscreen.deploy.conventions import Conventions
from rayscreen.deploy.kernel import KERNELS, Kernel, dense
from rayscreen.deploy.machine import Expansion, Machine
from rayscreen.deploy.predictor import Predictor
from rayscreen.errors import RayscreenError
from rayscreen.models.base import ScreenedEstimator
from rayscreen.runs.calibration import fit_region, fit_widths
from rayscreen.runs.encoder import TargetScaler
from rayscreen.runs.probe import made_up_values
from rayscreen.runs.transformers import (
    SCALERS,
    Translation,
    centre_and_scale,
    fitted_part,
    flattened,
    refusal,
    translate,
)
from rayscreen.search.pipeline import feature_steps, unwrap

_LIBSVM = (svm.SVR, svm.NuSVR, svm.SVC, svm.NuSVC)
_OTHER_MODELS = (
    "end the pipeline in one of rayscreen's estimators, or in scikit-learn's SVR, NuSVR, SVC or "
    "NuSVC, with one target a file"
)
_OTHER_TARGETS = (
    "a target may pass func=np.log with inverse_func=np.exp, or np.log1p with np.expm1, and then "
    "a scaler"
)
_CHECKED_ROWS = 500
# As shares of the predictions' spread. A pipeline that is given float32 also computes in it.
_TOLERANCE, _SINGLE_TOLERANCE = 1e-6, 1e-3
_MOST_CORRELATION = 0.3  # between residuals and the predictions that they imply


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
    The training target `y` gives its name, and lets the intervals' width follow the prediction.
    """
    name = getattr(y, "name", None)
    predictor = build_predictor(
        fitted,
        features=X,
        y=y,
        target="" if name is None else str(name),
        residuals=residuals,
        predictions=_implied_predictions(y, residuals),
    )
    _check(predictor, fitted, X)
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

    `features` and `y` are the training data. `residuals` are in the target's units, NaN where no
    fold predicted a row, and belong to the out-of-fold `predictions`.
    """
    members = []
    for model, weight in fitted if isinstance(fitted, list) else [(fitted, 1.0)]:
        translation, member = _translated(model)
        members.append(replace(member, steps=translation.steps, weight=float(weight)))
    machine, encoding = blend(members), translation.encoding
    encoding = replace(encoding, conventions=conventions or encoding.conventions)
    is_regression = machine.classes is None
    if residuals is not None and not is_regression:
        raise RayscreenError("a classifier has no prediction intervals, so it takes no residuals")
    errors = np.abs(_flat([] if residuals is None else residuals))
    known, widths = ~np.isnan(errors), None
    if predictions is not None and known.any():
        widths = fit_widths(_flat(predictions)[known], errors[known])
    return Predictor(
        encoding,
        machine,
        target,
        spread=float(np.std(_flat(y))) if is_regression and y is not None else None,
        errors=np.sort(errors[known]) if known.any() else None,
        region=None if features is None else fit_region(encoding, features),
        metadata=metadata or {},
        widths=widths,
    )


def _flat(values: Any) -> np.ndarray:
    return np.asarray(values, dtype=np.float64).ravel()


def _implied_predictions(y: Any, residuals: Any) -> np.ndarray | None:
    """What the folds predicted, if the residuals have signs and are in the order of `y`."""
    if y is None or residuals is None or np.size(y) != np.size(residuals):
        return None
    if not pd.api.types.is_numeric_dtype(pd.Series(np.ravel(y)).infer_objects()):
        return None
    target, signed = pd.Series(_flat(y)), pd.Series(_flat(residuals))
    if not (signed.min() < 0 < signed.max() and target.std() > 0 and signed.std() < np.inf):
        return None
    # y − prediction rises with y, so the user may have subtracted either way.
    signed *= np.copysign(1, signed.cov(target))
    implied = target - signed
    is_unrelated = abs(signed.cov(implied)) < _MOST_CORRELATION * signed.std() * implied.std()
    return implied.to_numpy() if is_unrelated else None


def _translated(fitted: Any) -> tuple[Translation, Member]:
    transformers, final, on_target = _unwrap(fitted)
    member = Member(_machine(final))
    for transformer in reversed(flattened(on_target)):
        member = _in_target_units(member, transformer)
    return translate(transformers, final), member


def _unwrap(fitted: Any) -> tuple[list[Any], Any, list[Any]]:
    """The transformers of the features, the estimator, and the transformers of the target."""
    wrappers, final = unwrap(fitted, subclasses=True)
    on_target = [
        fitted_part(wrapper, "transformer_")
        for wrapper in wrappers
        if isinstance(wrapper, TransformedTargetRegressor)
    ]
    transformers = feature_steps(fitted, subclasses=True)
    if not hasattr(final, "refit"):
        return transformers, final, on_target
    if not final.refit:
        raise RayscreenError("a search with refit=False has no model to save")
    inner, final, inner_target = _unwrap(fitted_part(final, "best_estimator_"))
    return transformers + inner, final, on_target + inner_target


def _machine(estimator: Any) -> Machine:
    if not isinstance(estimator, ScreenedEstimator) and type(estimator) not in _LIBSVM:
        raise refusal(estimator, _OTHER_MODELS)
    if callable(estimator.kernel):
        raise RayscreenError("a callable kernel cannot be saved: a model file holds no code")
    if estimator.kernel not in KERNELS:
        raise refusal(estimator, f"choose a kernel other than {estimator.kernel!r}")
    if getattr(estimator, "break_ties", False) and len(fitted_part(estimator, "classes_")) > 2:
        raise refusal(estimator, "set break_ties=False")
    return (
        _from_libsvm(estimator)
        if type(estimator) in _LIBSVM
        else fitted_part(estimator, "machine_")
    )


def _from_libsvm(estimator: Any) -> Machine:
    duals, intercepts = dense(fitted_part(estimator, "dual_coef_")), estimator.intercept_
    classes, weights = getattr(estimator, "classes_", None), duals.T
    if classes is not None:
        # A vector has a row of `duals` for each class but its own.
        own = np.repeat(np.arange(len(classes)), estimator.n_support_)[:, None]
        first, second = np.triu_indices(len(classes), 1)
        weights = duals[second - 1].T * (own == first) + duals[first].T * (own == second)
        if len(classes) == 2:  # scikit-learn reverses LIBSVM's sign
            weights, intercepts = -weights, -intercepts
    # Only `_gamma` has the number that "scale" stood for.
    kernel = Kernel(estimator.kernel, float(estimator._gamma), estimator.degree, estimator.coef0)
    vectors = estimator.support_ if kernel.name == "precomputed" else estimator.support_vectors_
    if kernel.name == "linear":
        vectors, weights = None, estimator.support_vectors_.T @ weights
    expansion = Expansion(kernel, vectors, np.ascontiguousarray(weights), intercepts)
    return Machine(expansion, "mean" if classes is None else "sign", classes)


def _in_target_units(member: Member, transformer: Any) -> Member:
    """The member, with the transformer undone on its predictions."""
    kind, expansion = type(transformer), member.machine.expansion
    if kind is FunctionTransformer and transformer.inverse_func is None:
        return member
    if member.machine.classes is not None or member.function != "plain":
        raise refusal(transformer, _OTHER_TARGETS)
    if kind is FunctionTransformer:
        for name, function in TARGET_FUNCTIONS.items():
            if transformer.inverse_func is function.inverse:
                return replace(member, function=name)
    if kind is TargetScaler:
        centre, scale, name = transformer.mean_, transformer.scale_, transformer.function
    elif kind in SCALERS:
        (centre, scale), name = centre_and_scale(transformer), "plain"
    else:
        raise refusal(transformer, _OTHER_TARGETS)
    weights, intercepts = expansion.weights * scale, expansion.intercepts * scale + centre
    expansion = replace(expansion, weights=weights, intercepts=intercepts)
    return Member(replace(member.machine, expansion=expansion), function=name)


def _check(predictor: Predictor, fitted: Any, X: Any) -> None:
    """Compare with the original's predictions, on made-up rows and on some of `X`."""
    translation = _translated(fitted)[0]
    samples = [
        (_made_up_rows(predictor, translation, blanks), _TOLERANCE) for blanks in (False, True)
    ]
    if hasattr(X, "shape"):
        types = list(X.dtypes) if hasattr(X, "dtypes") else [getattr(X, "dtype", None)]
        some = _safe_indexing(X, np.arange(0, X.shape[0], 1 + X.shape[0] // _CHECKED_ROWS))
        samples.append((some, _SINGLE_TOLERANCE if np.float32 in types else _TOLERANCE))
    for position, (rows, tolerance) in enumerate(samples):
        try:
            with warnings.catch_warnings(action="ignore"):  # these rows are not the user's concern
                expected = fitted.predict(rows)
        except (ValueError, TypeError) as error:
            # The predictor takes blanks, and forms of table, that a pipeline may not.
            if position == 0:
                raise RayscreenError(f"nothing was saved, as the model fails: {error}") from error
        else:
            _compare(predictor, fitted, rows, expected, tolerance)


def _made_up_rows(predictor: Predictor, translation: Translation, blanks: bool) -> Any:
    values = made_up_values(predictor, blanks)
    encoding = predictor.encoding
    # A column that the model leaves unused holds 0 or its first category.
    table: dict[str, Any] = {
        name: [(*categories, 0.0)[0]] * len(values)
        for name, categories in translation.inputs.items()
    }
    used = np.bincount(encoding.owners, np.isfinite(encoding.scale)) > 0
    for column, cells, is_used in zip(encoding.columns, values.T, used, strict=True):
        if column.kind == "text":  # the pipeline may refuse an unseen one, so -1 is the last
            known = translation.inputs[column.name]
            categories = pd.Series(known, dtype=object if known[-1] is None else None)
            table[column.name] = categories.iloc[cells.astype(int)].reset_index(drop=True)
        elif column.kind == "date":
            table[column.name] = pd.to_datetime(cells, unit="s")
        elif is_used:
            table[column.name] = cells
    frame = pd.DataFrame(table)
    return frame if encoding.named else frame.to_numpy()


def _compare(predictor: Predictor, fitted: Any, rows: Any, expected: Any, tolerance: float) -> None:
    machine, expected = predictor.machine, np.ravel(expected)
    outputs = machine.expansion(predictor.encoding.transform(rows))
    found = machine.decide(outputs)
    if machine.classes is None:
        spread = max(predictor.spread or 0.0, expected.std(), 1e-3 * np.abs(expected).max())
        differs = ~np.isclose(
            found, expected, rtol=tolerance, atol=tolerance * spread, equal_nan=True
        )
    else:
        margins = np.abs(machine.margins(outputs))
        differs = (found != expected) & (margins > tolerance * margins.mean()).all(axis=1)
    if differs.any():
        at = differs.argmax()
        raise RayscreenError(
            f"nothing was saved, as the file would predict {found[at]} for a row where this "
            f"{type(fitted).__name__} predicts {expected[at]}: replace any subclass with "
            "scikit-learn's own class, and write every missing value as NaN"
        )
