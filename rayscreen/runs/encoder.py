"""Learning an `Encoding` from a fold's training rows, and a scale for its target."""

from collections import Counter
from dataclasses import replace
from typing import Any, Self

import numpy as np
import pandas as pd
from sklearn.base import BaseEstimator, TransformerMixin
from sklearn.preprocessing import StandardScaler
from sklearn.utils import Tags, check_array
from sklearn.utils.validation import check_is_fitted

from rayscreen.deploy.blend import TARGET_FUNCTIONS
from rayscreen.deploy.cells import as_seen, as_text, cell_error, fold, in_hours, is_rival, loosen
from rayscreen.deploy.columns import PERIODS, Column, DateColumn, NumberColumn, TextColumn
from rayscreen.deploy.conventions import Conventions
from rayscreen.deploy.encoding import BLOCK_CELLS, Encoding
from rayscreen.deploy.kernel import kernel_type
from rayscreen.errors import RayscreenError

MAX_ONE_HOT = 10_000  # features from one column; the command has a lower limit of its own
# A cycle that the training dates cover less than this would be extrapolated in use.
_LEAST_COVER = 0.85


def needs_scaling(kernel: Any) -> bool:
    """Tanimoto compares raw counts, and a precomputed kernel's columns are not features."""
    return not kernel_type(kernel).raw_features


class TableEncoder(TransformerMixin, BaseEstimator):
    """Turns a typed frame, or a numeric array, into float64 features.

    Numbers get their median where missing and are standardised as by `StandardScaler`. Text is
    one-hot encoded, and dates become a trend and cycles. Indicators and cycles are centred but
    not stretched: a rare category would otherwise put its rows far from every other.
    With `scale=False` nothing is centred or standardised.
    """

    def __init__(self, scale: bool = True) -> None:
        self.scale = scale

    def fit(self, X: Any, y: Any = None) -> Self:
        frame = X if isinstance(X, pd.DataFrame) else _numbered_frame(X)
        if frame.empty:
            raise RayscreenError(f"cannot encode {len(frame)} rows of {frame.shape[1]} columns")
        durations = [name for name, dtype in frame.dtypes.items() if dtype.kind == "m"]
        if durations:
            frame = frame.copy(deep=False)
            frame[durations] = frame[durations].apply(in_hours)
        columns = _describe(frame)
        fill, centre, scale = _statistics(frame, columns)
        if not self.scale:
            centre, scale = np.zeros_like(centre), np.where(np.isinf(scale), np.inf, 1.0)
        conventions = Conventions(durations=tuple(map(str, durations)))
        named = isinstance(X, pd.DataFrame)
        self.encoding_ = Encoding(columns, fill, centre, scale, named, conventions)
        self.n_features_in_ = len(columns)
        return self

    def transform(self, X: Any) -> np.ndarray:
        check_is_fitted(self)
        return self.encoding_.transform(X)

    def get_feature_names_out(self, input_features: Any = None) -> np.ndarray:
        check_is_fitted(self)
        names = [name for column in self.encoding_.columns for name in column.feature_names]
        return np.array(names, dtype=object)

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        tags.input_tags.allow_nan = True
        return tags


class TargetScaler(TransformerMixin, BaseEstimator):
    """Standardises a target after its `function`: "plain", "sqrt", "log" or "log1p"."""

    def __init__(self, function: str = "plain") -> None:
        self.function = function

    def fit(self, X: Any, y: Any = None) -> Self:
        scaler = StandardScaler().fit(self._forward(X))
        self.mean_, self.scale_ = scaler.mean_, scaler.scale_
        return self

    def transform(self, X: Any) -> np.ndarray:
        return (self._forward(X) - self.mean_) / self.scale_

    def inverse_transform(self, X: Any) -> np.ndarray:
        return TARGET_FUNCTIONS[self.function].inverse(np.asarray(X) * self.scale_ + self.mean_)

    def _forward(self, target: Any) -> np.ndarray:
        target = np.asarray(target, np.float64)
        with np.errstate(divide="ignore", invalid="ignore"):
            values = TARGET_FUNCTIONS[self.function].forward(target)
        if len(outside := target[np.isfinite(target) & ~np.isfinite(values)]):
            raise RayscreenError(f"the target holds {outside[0]:g}, which has no {self.function}")
        return values


def numbered_names(count: int) -> list[str]:
    """scikit-learn's names for the columns of an array."""
    return [f"x{position}" for position in range(count)]


def _numbered_frame(X: Any) -> pd.DataFrame:
    array = check_array(X, ensure_all_finite=False)
    return pd.DataFrame(array, columns=numbered_names(array.shape[1]), copy=False)


def _describe(frame: pd.DataFrame) -> tuple[Column, ...]:
    names = [str(name) for name in frame.columns]
    name, count = Counter(names).most_common(1)[0]
    if count > 1:
        raise RayscreenError(f"{count} columns are named {name!r}")
    columns: list[Column] = []
    for position, (name, dtype) in enumerate(zip(names, frame.dtypes, strict=True)):
        if dtype.kind in "fiub":
            columns.append(NumberColumn(name))
        elif dtype.kind == "M":
            columns.append(_date_column(name, frame.iloc[:, position]))
        else:
            columns.append(_text_column(name, frame.iloc[:, position]))
    return tuple(columns)


def _text_column(name: str, cells: pd.Series) -> TextColumn:
    # Later entries win, so each category keeps its commonest spelling.
    counts = cells.value_counts(dropna=False, ascending=True)
    exact = _case_matters(counts)
    spell = as_seen if exact else fold
    spellings = {spell(text): text for text in map(as_text, counts.index[counts > 0])}
    if len(spellings) > MAX_ONE_HOT:
        raise RayscreenError(
            f"column {name!r} has {len(spellings):,} categories; the limit is {MAX_ONE_HOT:,}"
        )
    return TextColumn(name, tuple(spellings[key] for key in sorted(spellings)), exact)


def _case_matters(counts: pd.Series) -> bool:
    """Whether two spellings of a word are both common, or are categories of the column's type."""
    seen = Counter[str]()
    for cell, count in counts.items():
        seen[as_seen(as_text(cell))] += count
    is_declared = isinstance(counts.index, pd.CategoricalIndex)
    usual: dict[str, str] = {}
    for text, count in seen.most_common():
        first = usual.setdefault(loosen(text), text)
        if first != text and loosen(text) and (is_declared or is_rival(text, count, seen[first])):
            return True
    return False


def _date_column(name: str, cells: pd.Series) -> DateColumn:
    """Keeps the cycles that the dates go round, in steps fine enough to see them."""
    column = DateColumn(name, 0.0, 0.0, ())
    seconds = np.unique(column.read(cells.dropna()))
    if len(seconds) == 0:
        return column
    first, last = float(seconds[0]), float(seconds[-1])
    step = np.diff(seconds).min(initial=np.inf)
    cycles = tuple(
        cycle
        for cycle, period in PERIODS.items()
        if step <= 0.6 * period and last - first + step >= _LEAST_COVER * period
    )
    return replace(column, first=first, last=last, cycles=cycles)


def _statistics(frame: pd.DataFrame, columns: tuple[Column, ...]) -> np.ndarray:
    """(3, width): each feature's fill, centre and scale."""
    parts: dict[int, np.ndarray] = {}
    numbers = [position for position, column in enumerate(columns) if column.kind == "number"]
    step = BLOCK_CELLS // len(frame) or 1
    for start in range(0, len(numbers), step):
        positions = numbers[start : start + step]
        values = frame.iloc[:, positions].to_numpy(dtype=np.float64)
        found = _number_statistics(values, [columns[position].name for position in positions])
        parts.update(zip(positions, found.T[:, :, None], strict=True))
    for position, column in enumerate(columns):
        if column.kind != "number":
            parts[position] = _derived_statistics(column, column.read(frame.iloc[:, position]))
    return np.concatenate([parts[position] for position in range(len(columns))], axis=1).copy("C")


def _derived_statistics(column: Column, values: np.ndarray) -> np.ndarray:
    if isinstance(column, TextColumn):
        shares = np.bincount(values.astype(np.intp)) / len(values)
        return np.array([np.zeros_like(shares), shares, np.ones_like(shares)])
    statistics = _number_statistics(column.expand(values), column.feature_names)
    statistics[2, 1:] = 1.0  # Only the trend is standardised.
    return statistics


def _number_statistics(values: np.ndarray, names: list[str]) -> np.ndarray:
    if np.isinf(values).any():
        row, position = np.argwhere(np.isinf(values))[0]
        raise cell_error(names[position], int(row), "the value is infinite")
    missing = np.isnan(values)
    present = len(values) - missing.sum(axis=0)
    with np.errstate(over="ignore", invalid="ignore"):
        fill = _medians(values, present)
        scaler = StandardScaler().fit(np.where(missing, fill, values) if missing.any() else values)
    if not np.isfinite(scaler.var_).all():
        name = names[np.isfinite(scaler.var_).argmin()]
        raise RayscreenError(f"column {name!r} holds numbers too large to standardise")
    flat = np.flatnonzero(scaler.var_ == 0)
    for position in flat[(np.abs(values[:, flat] - fill[flat]) > 0).any(axis=0)]:
        raise RayscreenError(f"column {names[position]!r} holds numbers too small to standardise")
    # Nothing can be learnt from an empty column, so values met there later must not count.
    return np.array([fill, scaler.mean_, np.where(present > 0, scaler.scale_, np.inf)])


def _medians(values: np.ndarray, present: np.ndarray) -> np.ndarray:
    """The lower median, which is a value that occurs: a missing bit never becomes one half.

    One vectorised sort, which puts NaN last, is several times faster than `np.nanmedian`.
    """
    ordered = values.T.copy("C")
    ordered.sort()
    return np.nan_to_num(ordered[np.arange(len(ordered)), (present - 1) // 2])
