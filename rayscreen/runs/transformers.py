"""A pipeline's fitted transformers as an `Encoding` and a few general steps.

What treats each column alone (imputing, one-hot encoding, scaling, selecting) goes into the
encoding, until a transformer mixes the columns. From there on, each one becomes steps.
"""

from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import pandas as pd
from sklearn.compose import ColumnTransformer
from sklearn.decomposition import PCA, TruncatedSVD
from sklearn.feature_selection import SelectorMixin
from sklearn.impute import SimpleImputer
from sklearn.pipeline import FeatureUnion, Pipeline
from sklearn.preprocessing import (
    FunctionTransformer,
    MaxAbsScaler,
    MinMaxScaler,
    Normalizer,
    OneHotEncoder,
    RobustScaler,
    StandardScaler,
)
from sklearn.utils import _safe_indexing

from rayscreen.deploy.cells import as_seen, as_text, fold
from rayscreen.deploy.columns import Column, NumberColumn, TextColumn
from rayscreen.deploy.encoding import Encoding
from rayscreen.deploy.steps import Affine, Linear, Normalise, Split, Step, Warp
from rayscreen.errors import RayscreenError
from rayscreen.models.scaling import LearntScaler
from rayscreen.models.spectra import SpectraTransformer
from rayscreen.runs.encoder import TableEncoder, numbered_names

SCALERS = (StandardScaler, RobustScaler, MinMaxScaler, MaxAbsScaler)
_OTHER_STEPS = (
    "replace it with StandardScaler, RobustScaler, MinMaxScaler, MaxAbsScaler, LearntScaler (which "
    "also tames skew), SpectraTransformer, Normalizer, PCA, a selector, SimpleImputer or "
    "OneHotEncoder, or apply it to the data before the pipeline"
)
_FIRST = "move it before any step that mixes columns"


@dataclass(frozen=True)
class Translation:
    encoding: Encoding
    steps: tuple[Step, ...]
    inputs: dict[str, tuple[Any, ...]]  # all that the pipeline takes, each with its own categories


@dataclass(frozen=True)
class _Feature:
    """(an input column, or the indicator of one of its categories, − centre) / scale."""

    column: int
    fill: Any = None
    categories: tuple[Any, ...] = ()
    category: int = 0
    centre: float = 0.0
    scale: float = 1.0


@dataclass(frozen=True)
class _Flow:
    """`features` pass through `steps`.

    All branches note in `texts` the categories of each input column that is one-hot encoded, as a
    selector may drop its features. It is None if the features are encoded already.
    """

    features: list[_Feature]
    texts: dict[int, tuple[Any, ...]] | None
    steps: tuple[Step, ...] = ()

    def then(self, *steps: Step) -> "_Flow":
        return replace(self, steps=self.steps + steps)


def translate(transformers: list[Any], final: Any) -> Translation:
    transformers = flattened(transformers)
    first = [*transformers, final][0]
    if isinstance(first, TableEncoder):
        encoding = fitted_part(first, "encoding_")
        steps = (*getattr(first, "steps_", ()), *_as_steps(transformers[1:], encoding.width))
        inputs = {c.name: getattr(c, "categories", ()) for c in encoding.columns}
        return Translation(encoding, steps, inputs)
    width, named = fitted_part(first, "n_features_in_"), hasattr(first, "feature_names_in_")
    names = [str(name) for name in first.feature_names_in_] if named else numbered_names(width)
    texts: dict[int, tuple[Any, ...]] = {}
    flow = _through(transformers, _Flow([_Feature(column) for column in range(width)], texts))
    return _encoded(flow, names, named, texts)


def flattened(transformers: list[Any]) -> list[Any]:
    """With nested pipelines opened, and without what does nothing to rows that are predicted."""
    flat = []
    for each in transformers:
        is_sampler = hasattr(each, "fit_resample") and not hasattr(each, "transform")
        if isinstance(each, Pipeline):
            flat += flattened([step for _, step in each.steps])
        elif not (each is None or isinstance(each, str) or is_sampler):
            flat.append(each)
    return flat


def fitted_part(estimator: Any, attribute: str) -> Any:
    if not hasattr(estimator, attribute):
        raise RayscreenError(f"this {type(estimator).__name__} is not fitted yet: call fit first")
    return getattr(estimator, attribute)


def refusal(step: Any, way_out: str) -> RayscreenError:
    library = type(step).__module__.partition(".")[0]
    return RayscreenError(f"{library}'s {type(step).__name__} cannot be saved: {way_out}")


def centre_and_scale(scaler: Any) -> np.ndarray:
    """Shape (2, features): one of `SCALERS` computes (x − centre) / scale."""
    both = np.array([[0.0], [1.0]]).repeat(fitted_part(scaler, "n_features_in_"), axis=1)
    if type(scaler) is MinMaxScaler:
        return np.array([-scaler.min_ / scaler.scale_, 1 / scaler.scale_], np.float64)
    if getattr(scaler, "with_mean", False):
        both[0] = scaler.mean_
    elif getattr(scaler, "center_", None) is not None:
        both[0] = scaler.center_
    if scaler.scale_ is not None:
        both[1] = scaler.scale_
    return both


def _through(transformers: list[Any], flow: _Flow) -> _Flow:
    for each in flattened(transformers):
        kind = type(each)
        if kind is FunctionTransformer and each.func is None:
            continue
        if kind in SCALERS:
            flow = _scaled(each, flow)
        elif kind is SimpleImputer:
            flow = _imputed(each, flow)
        elif kind is OneHotEncoder:
            flow = _one_hot(each, flow)
        elif kind in (ColumnTransformer, FeatureUnion):
            flow = _branched(each, flow)
        elif isinstance(each, SelectorMixin):
            flow = _selected(flow, each.get_support(indices=True))
        else:
            flow = flow.then(*_mixing_steps(each))
    return flow


def _mixing_steps(transformer: Any) -> tuple[Step, ...]:
    kind = type(transformer)
    if kind in (LearntScaler, SpectraTransformer):
        return fitted_part(transformer, "steps_")
    if kind is Normalizer:
        return (Normalise(transformer.norm),)
    if kind not in (PCA, TruncatedSVD):
        raise refusal(
            transformer, "make it the first step" if kind is TableEncoder else _OTHER_STEPS
        )
    matrix = np.array(fitted_part(transformer, "components_").T, np.float64)
    if kind is TruncatedSVD:
        return (Linear(matrix),)
    if transformer.whiten:
        matrix /= np.maximum(np.sqrt(transformer.explained_variance_), np.finfo(float).eps)
    return Affine(np.ones(len(matrix)), -transformer.mean_.astype(np.float64)), Linear(matrix)


def _scaled(scaler: Any, flow: _Flow) -> _Flow:
    centres, scales = centre_and_scale(scaler)
    if flow.steps:
        flow = flow.then(Affine(1 / scales, -centres / scales))
    else:
        features = [
            replace(f, centre=f.centre + centre * f.scale, scale=f.scale * scale)
            for f, centre, scale in zip(flow.features, centres, scales, strict=True)
        ]
        flow = replace(flow, features=features)
    if not getattr(scaler, "clip", False):
        return flow
    ones = np.ones((1, len(scales)))
    low, high = getattr(scaler, "feature_range", (-1, 1))
    return flow.then(Warp(low * ones, high * ones, ones, np.zeros(len(scales))))


def _selected(flow: _Flow, positions: Any) -> _Flow:
    if flow.steps:
        return flow.then(Split(((np.asarray(positions), ()),)))
    return replace(flow, features=[flow.features[at] for at in positions])


def _imputed(imputer: SimpleImputer, flow: _Flow) -> _Flow:
    fills = fitted_part(imputer, "statistics_")
    if flow.steps or flow.texts is None:
        raise refusal(imputer, _FIRST)
    if imputer.add_indicator:
        raise refusal(imputer, "set add_indicator=False, and add such columns to the data")
    if not pd.isna(imputer.missing_values):
        raise refusal(imputer, f"leave out missing_values, and make {imputer.missing_values!r} NaN")
    features = []
    for feature, fill in zip(flow.features, fills, strict=True):
        if fill is not None and pd.isna(fill):  # it drops a column that was empty
            continue
        if feature.fill is None and not feature.categories:
            is_scaled = (feature.centre, feature.scale) != (0, 1)
            feature = replace(
                feature, fill=fill * feature.scale + feature.centre if is_scaled else fill
            )
        features.append(feature)
    return replace(flow, features=features)


def _one_hot(encoder: OneHotEncoder, flow: _Flow) -> _Flow:
    known = fitted_part(encoder, "categories_")
    is_changed = any(f.categories or (f.centre, f.scale) != (0, 1) for f in flow.features)
    if flow.steps or flow.texts is None or is_changed:
        raise refusal(encoder, "let only a SimpleImputer or a choice of columns come before it")
    parts = []
    for at, (feature, found) in enumerate(zip(flow.features, known, strict=True)):
        if found.dtype.kind in "mM":
            raise refusal(encoder, "give dates and durations to rayscreen.TableEncoder instead")
        categories = flow.texts[feature.column] = tuple(found)
        indicators = [
            replace(feature, categories=categories, category=k) for k in range(len(found))
        ]
        part = replace(flow, features=indicators)
        rare = getattr(encoder, "infrequent_categories_", [None] * len(known))[at]
        width = len(found)
        if rare is not None:
            is_rare, pools_unseen = pd.Index(found).isin(rare), encoder.handle_unknown != "ignore"
            part, width = _pooled(part, is_rare, pools_unseen), width - len(rare) + 1
        if encoder.drop_idx_ is not None and encoder.drop_idx_[at] is not None:
            part = _selected(part, np.delete(np.arange(width), encoder.drop_idx_[at]))
        parts.append(part)
    return _joined(flow, parts)


def _pooled(flow: _Flow, is_rare: np.ndarray, pools_unseen: bool) -> _Flow:
    """The indicators of the common categories, and then one for all the others."""
    common = np.flatnonzero(~is_rare)
    pool = Linear((is_rare - float(pools_unseen))[:, None])
    rest = np.arange(len(is_rare)), (pool, Affine(np.ones(1), np.full(1, float(pools_unseen))))
    return flow.then(Split(((common, ()), rest) if len(common) else (rest,)))


def _branched(union: ColumnTransformer | FeatureUnion, flow: _Flow) -> _Flow:
    width = fitted_part(union, "n_features_in_")
    if flow.steps:
        return flow.then(*_as_steps([union], width))
    if isinstance(union, FeatureUnion):
        branches = [(name, each, slice(None)) for name, each in union.transformer_list]
    else:
        outputs = union.output_indices_
        branches = [b for b in union.transformers_ if outputs[b[0]].stop > outputs[b[0]].start]
    positions = pd.DataFrame([range(width)], columns=getattr(union, "feature_names_in_", None))
    parts = []
    for name, transformer, columns in branches:
        if (union.transformer_weights or {}).get(name, 1) != 1:
            raise refusal(union, "leave out transformer_weights, or learn them with LearntScaler")
        if transformer != "drop":
            chosen = np.ravel(_safe_indexing(positions, columns, axis=1))
            parts.append(_through([transformer], _selected(flow, chosen)))
    return _joined(flow, parts)


def _joined(trunk: _Flow, flows: list[_Flow]) -> _Flow:
    features: list[_Feature] = []
    parts = []
    for flow in flows:
        if flow.features:
            parts.append((len(features) + np.arange(len(flow.features)), flow.steps))
            features += flow.features
    return _Flow(
        features, trunk.texts, (Split(tuple(parts)),) if any(steps for _, steps in parts) else ()
    )


def _as_steps(transformers: list[Any], width: int) -> tuple[Step, ...]:
    """For transformers of features that are encoded already."""
    flow = _through(transformers, _Flow([_Feature(column) for column in range(width)], None))
    positions = np.array([feature.column for feature in flow.features])
    return _steps_from(flow, positions, np.zeros(width), np.ones(width))


def _steps_from(
    flow: _Flow, positions: np.ndarray, centre: np.ndarray, scale: np.ndarray
) -> tuple[Step, ...]:
    """The flow's steps, for rows that hold its features at `positions`, scaled as given."""
    steps: list[Step] = []
    if not np.array_equal(positions, np.arange(len(centre))):
        steps.append(Split(((positions, ()),)))
    centres, scales = np.array([(feature.centre, feature.scale) for feature in flow.features]).T
    if (centres != centre[positions]).any() or (scales != scale[positions]).any():
        steps.append(Affine(scale[positions] / scales, (centre[positions] - centres) / scales))
    return (*steps, *flow.steps)


def _encoded(
    flow: _Flow, names: list[str], named: bool, texts: dict[int, tuple[Any, ...]]
) -> Translation:
    uses: dict[int, _Feature] = {}
    for feature in flow.features:
        first = uses.setdefault(feature.column, feature)
        if (first.fill, first.categories) != (feature.fill, feature.categories):
            raise RayscreenError(
                f"column {names[feature.column]!r} is imputed or encoded in two ways, which cannot "
                "be saved: give the data a copy of it under another name"
            )
    # Columns that go by position must all be there, so the unused ones are silenced.
    unused = (_Feature(at, 0.0, texts.get(at, ()), scale=np.inf) for at in range(len(names)))
    kept = {feature.column: feature for feature in unused} | uses
    kept = {at: use for at, use in kept.items() if at in uses or not named}
    columns = tuple(_column(names[at], use) for at, use in kept.items())
    widths = [len(use.categories) or 1 for use in kept.values()]
    starts = dict(zip(kept, np.cumsum([0, *widths[:-1]]), strict=True))
    fill, centre, scale = np.zeros(sum(widths)), np.zeros(sum(widths)), np.ones(sum(widths))
    for feature in (*kept.values(), *flow.features):
        at = starts[feature.column] + feature.category
        centre[at], scale[at] = feature.centre, feature.scale
        if not feature.categories:
            fill[at] = np.nan if feature.fill is None else feature.fill
    positions = np.array([starts[feature.column] + feature.category for feature in flow.features])
    inputs = {name: texts.get(at, ()) for at, name in enumerate(names)}
    encoding = Encoding(columns, fill, centre, scale, named)
    return Translation(encoding, _steps_from(flow, positions, centre, scale), inputs)


def _column(name: str, use: _Feature) -> Column:
    if not use.categories:
        return NumberColumn(name)
    texts = tuple(map(as_text, use.categories))
    if len(set(map(as_seen, texts))) < len(texts):
        raise RayscreenError(
            f"column {name!r} has categories that differ only in spacing, or several kinds of "
            "blank, which cannot be saved: merge them, or use rayscreen.TableEncoder"
        )
    exact = len(set(map(fold, texts))) < len(texts)
    return TextColumn(name, texts, exact, None if use.fill is None else as_text(use.fill))
