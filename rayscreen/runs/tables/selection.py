"""From a table to what a search needs: the target, the rows, and the features that can help."""

import re
from collections import defaultdict
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd

from rayscreen.deploy.cells import listing
from rayscreen.deploy.conventions import Conventions
from rayscreen.errors import RayscreenError
from rayscreen.runs.tables.leaks import find_leak
from rayscreen.runs.tables.table import (
    ID_NAME,
    MAX_CATEGORIES,
    MAX_CELLS,
    MAX_COLUMNS,
    MIN_ROWS,
    Table,
    find_column,
    find_columns,
)

MAX_CLASSES = 100
EXCEL_DAYS = (18_264, 73_051)  # 1950 to 2100

GROUP_NAME = re.compile(r"(?i:(subject|patient|participant)[\W_]*)|.+#")
QUANTITY_NAME = re.compile(
    r"x|(?i:(.*[\W_])?(t|time|date|year|yr|quarter|month|week|day|hour|minute|second|period|age|step"
    r"|cycle|epoch|dose|size|depth|length|distance|temp|temperature|count|rank)s?([\W_].*)?)"
)


@dataclass(frozen=True)
class Roles:
    """The columns as the user typed them: names in any letter case, or positions from 1."""

    target: str | None = None
    features: tuple[str, ...] = ()
    drop: tuple[str, ...] = ()
    group: str | None = None
    time: str | None = None
    weight: str | None = None
    classification: bool = False
    other_targets: tuple[str, ...] = ()


@dataclass(frozen=True)
class Dataset:
    """The usable rows, in the order of the file."""

    features: pd.DataFrame
    target: np.ndarray
    target_name: str
    groups: np.ndarray | None
    times: np.ndarray | None  # dates as days
    labels: dict[str, pd.Series]  # "time" and "group", as the file has them
    weights: np.ndarray | None
    duplicates: np.ndarray | None  # one number for the rows that are copies of each other
    rows: np.ndarray  # row numbers in the file
    rows_dropped: int
    notes: tuple[str, ...]
    warnings: tuple[str, ...]
    conventions: Conventions
    layout: dict[str, Any]  # JSON; lets `predict` read files shaped like this one

    @property
    def rows_used(self) -> int:
        return len(self.target)


def select(table: Table, roles: Roles) -> Dataset:
    """Apply the user's choices, leave out what is of no use, and refuse what cannot be learnt."""
    notes: list[str] = []
    roles = _resolve(table, roles, notes)
    name = str(roles.target)
    _check_readable(table, [name, roles.group, roles.time, roles.weight])
    weights = table.frame[roles.weight] if roles.weight else table.weights
    if weights is not None and not roles.weight:
        notes.append("The rows have the weights that the file gives them.")
    frame = _usable_rows(table.frame, roles, weights, notes)
    target = _labels(frame[name]) if roles.classification else _amounts(frame[name])
    features = frame[_choose_features(table, frame, roles, notes)].reset_index(drop=True)
    _check_width(features)
    notes += _describe(features, roles)
    if roles.time and _may_count_days(frame[roles.time]):
        notes.append(f"If {roles.time!r} holds Excel's day numbers, give --dates {roles.time!r}.")
    duplicates = _duplicates(features, target, notes)
    leak = find_leak(features, target, roles.classification)
    return Dataset(
        features=features,
        target=target,
        target_name=name,
        groups=pd.factorize(_complete(frame, roles.group))[0] if roles.group else None,
        times=_times(_complete(frame, roles.time)) if roles.time else None,
        labels={role: frame[own] for role in ("time", "group") if (own := getattr(roles, role))},
        weights=None if weights is None else weights[frame.index].to_numpy(np.float64),
        duplicates=duplicates,
        rows=frame.index.to_numpy(),
        rows_dropped=len(table.frame) - len(frame),
        notes=tuple(notes),
        warnings=(leak,) if leak else (),
        conventions=table.conventions,
        layout={
            "columns": list(frame.columns),
            "targets": [name, *roles.other_targets],
            "encoding": table.encoding,
            "ranges": _ranges(features),
        },
    )


def _resolve(table: Table, typed: Roles, notes: list[str]) -> Roles:
    """The same roles under the table's own names."""
    names = list(table.frame.columns)
    target = find_column(names, typed.target) if typed.target else table.target or names[-1]
    if not typed.target:
        which = "label" if table.target else "last column"
        notes.append(f"The target is the {which}, {target!r}; --target chooses another.")
    group, time, weight = (
        find_column(names, name) if name else None
        for name in (typed.group, typed.time, typed.weight)
    )
    features, drop, others = (
        tuple(find_columns(names, items))
        for items in (typed.features, typed.drop, typed.other_targets)
    )
    others = tuple(name for name in others if name != target)
    for name in (target, *others):
        if name in (*features, group, time, weight):
            raise RayscreenError(f"{name!r} is a target, so it cannot have another role")
    if target in drop:
        raise RayscreenError(f"{target!r} is the target, so it cannot be dropped; give --target")
    return Roles(target, features, drop, group, time, weight, typed.classification, others)


def _check_readable(table: Table, names: list[str | None] | list[str]) -> None:
    faults = [name for name in names if name in table.faults]
    if faults:
        others = f" (see also {listing(map(repr, faults[1:]))})" if faults[1:] else ""
        raise RayscreenError(table.faults[str(faults[0])] + others)


def _usable_rows(
    frame: pd.DataFrame, roles: Roles, given: pd.Series | None, notes: list[str]
) -> pd.DataFrame:
    unusable = {"without a target": frame[roles.target].isna()}
    if roles.weight:
        weights = _complete(frame[~unusable["without a target"]], roles.weight)
        if weights.dtype.kind not in "fiu" or (weights < 0).any():
            at = weights.idxmin() if weights.dtype.kind in "fiu" else weights.index[0]
            raise RayscreenError(
                f"column {roles.weight!r}, row {at}: {weights[at]} is not a weight of 0 or more"
            )
    if given is not None:
        unusable["of weight 0"] = given == 0
    for reason, rows in unusable.items():
        if rows.any():
            notes.append(f"Dropped {_rows(rows.sum())} {reason}: {listing(frame.index[rows], 5)}.")
    frame = frame[~np.any(list(unusable.values()), axis=0)]
    if len(frame) < MIN_ROWS:
        raise RayscreenError(
            f"too few rows: {len(frame)} can be used for the target {roles.target!r}, "
            f"and a search needs at least {MIN_ROWS}"
        )
    if frame[roles.target].nunique() == 1:
        value = frame[roles.target].iloc[0]
        raise RayscreenError(f"the target {roles.target!r} is constant: every row has {value}")
    return frame


def _amounts(column: pd.Series) -> np.ndarray:
    if column.dtype.kind in "fiu":
        return column.to_numpy(np.float64)
    numbers = pd.to_numeric(column.astype("str"), errors="coerce")  # ARFF's numeric labels
    if numbers.hasnans:
        at = numbers.isna().idxmax()
        raise RayscreenError(
            f"the target {column.name!r} is not numeric (row {at}: {str(column[at])[:40]!r}); "
            "choose another with --target, or give --model svc to predict classes"
        )
    return numbers.to_numpy(np.float64)


def _labels(column: pd.Series) -> np.ndarray:
    classes = column.nunique()
    if classes > min(MAX_CLASSES, len(column) / 2):
        raise RayscreenError(
            f"the target {column.name!r} has {classes:,} different values in {len(column):,} rows, "
            f"too many for classes (at most {MAX_CLASSES}, and half the rows); try --model svr"
        )
    if column.dtype.kind in "fiu" and (column == column.round()).all():
        return column.to_numpy(np.int64)
    return column.astype("str").to_numpy(str)


def _complete(frame: pd.DataFrame, name: str) -> pd.Series:
    column = frame[name]
    if column.hasnans:
        at = column.isna().idxmax()
        raise RayscreenError(f"column {name!r}, row {at}: no value; fill it in or remove the row")
    return column


def _ranges(features: pd.DataFrame) -> dict[str, list[float]]:
    numbers = features.select_dtypes("number")
    ends = zip(numbers.columns, numbers.min(), numbers.max(), strict=True)
    return {name: [float(low), float(high)] for name, low, high in ends if low < high}


def _may_count_days(column: pd.Series) -> bool:
    return column.dtype.kind in "fiu" and bool(column.between(*EXCEL_DAYS).all())


def _times(column: pd.Series) -> np.ndarray:
    if column.dtype.kind == "M":
        return (column.to_numpy() - np.datetime64("1970-01-01")) / np.timedelta64(1, "D")
    if column.dtype.kind not in "fiu":
        raise RayscreenError(
            f"--time needs dates or numbers, but column {column.name!r} has "
            f"{column.iloc[0]!r} in row {column.index[0]}; give --dates {column.name!r}, "
            "or write dates as 2024-01-31"
        )
    return column.to_numpy(np.float64)


def _choose_features(
    table: Table, frame: pd.DataFrame, roles: Roles, notes: list[str]
) -> list[str]:
    barred = {roles.target, *roles.other_targets, *roles.drop}
    if not roles.features:
        barred |= {roles.group, roles.weight}
        if roles.time and frame[roles.time].dtype.kind != "M":
            barred.add(roles.time)
    names = [name for name in roles.features or frame.columns if name not in barred]
    left_out = defaultdict(list, {"--drop": list(roles.drop)} if roles.drop else {})
    for name in () if roles.features else names:
        reason = _why_useless(table, name)
        is_sole = reason == "row ids" and len(names) == 1
        # An unreadable column is text for now, which says nothing about its use.
        is_doubtful = name in table.faults and not ID_NAME.fullmatch(name)
        if reason and not is_sole and not is_doubtful:
            left_out[reason].append(name)
    gone = {name for reasoned in left_out.values() for name in reasoned}
    names = [name for name in names if name not in gone]
    _check_readable(table, names)
    reasons = [f"{listing(map(repr, columns))} ({why})" for why, columns in left_out.items()]
    if not names:
        raise RayscreenError(
            f"no feature is left beside the target {roles.target!r}: "
            + (f"left out {'; '.join(reasons)}" if reasons else "is --delimiter needed?")
        )
    notes += [f"Left out {reason}." for reason in reasons]
    return names


def _check_width(features: pd.DataFrame) -> None:
    categories = features.select_dtypes(exclude=["number", "datetime"]).nunique()
    for name, count in categories[categories > MAX_CATEGORIES].items():
        raise RayscreenError(
            f"column {name!r} has {count:,} categories; the limit is {MAX_CATEGORIES:,}: "
            "merge the rare ones, or leave it out with --drop"
        )
    width = int(features.shape[1] + categories.sum() - len(categories))
    if len(categories) and (width > MAX_COLUMNS or width * len(features) > MAX_CELLS):
        raise RayscreenError(
            f"with a column for each category, {len(features):,} rows of {width:,} columns exceed "
            f"the limit of {MAX_COLUMNS:,} columns or {MAX_CELLS:,} cells; "
            f"--drop {categories.idxmax()!r} saves the most"
        )


def _describe(features: pd.DataFrame, roles: Roles) -> list[str]:
    notes = []
    dates = features.select_dtypes("datetime").columns
    text = features.select_dtypes(exclude=["number", "datetime"]).nunique()
    gaps = features.isna().sum()
    if len(text):
        notes.append(f"Categories: {listing(f'{name!r} ({n})' for name, n in text.items())}.")
    if len(dates):
        notes.append(f"Dates: {listing(map(repr, dates))}.")
    if gaps.any():
        counts = (f"{name!r} ({count:,})" for name, count in gaps[gaps > 0].items())
        notes.append(f"Missing values, filled in within each fold: {listing(counts)}.")
    for name in () if roles.group else features.columns:
        if _looks_like_groups(name, features[name]):
            notes.append(f"{name!r} repeats: to score on unseen ones, give --group {name!r}.")
    return notes


def _duplicates(features: pd.DataFrame, target: np.ndarray, notes: list[str]) -> np.ndarray | None:
    hashes = pd.util.hash_pandas_object(features.set_axis(target), index=True)
    ids, distinct = pd.factorize(hashes)
    if len(distinct) == len(ids):
        return None
    notes.append(f"Exact copies of an earlier row: {len(ids) - len(distinct):,}.")
    return ids


def _rows(count: int) -> str:
    return "1 row" if count == 1 else f"{count:,} rows"


def _why_useless(table: Table, name: str) -> str | None:
    """The reason to leave a column out, if there is one."""
    column = table.frame[name]  # All rows: dropping some would break a run of row numbers.
    present = column.dropna() if column.hasnans else column
    distinct = len(pd.unique(present.array))
    is_text = column.dtype.kind in "OU"
    if distinct == 0:
        return "empty"
    if distinct == 1 and not (is_text and column.hasnans):  # a mark or a blank is information
        return "constant"
    if is_text:
        is_prose = distinct > MAX_CATEGORIES and present.str.count(" ").mean() >= 3
        if is_prose or distinct == len(column) or distinct > max(30, len(present) / 2):
            return "names or free text"
    elif column.dtype.kind in "fiu" and distinct >= 0.9 * len(column):
        values = present.to_numpy()
        if np.all(values == np.round(values)) and _is_id(table, name, values):
            return "row ids"
    return None


def _is_id(table: Table, name: str, values: np.ndarray) -> bool:
    if ID_NAME.fullmatch(name):
        return True
    if name != table.frame.columns[0]:
        return False
    # R and pandas write their row names first, under a blank name.
    if name in table.unnamed and not table.unnamed.issuperset(table.frame.columns):
        return True
    is_year = values[0] >= 1800 and values[-1] <= 2200
    return bool(np.all(np.diff(values) == 1)) and not is_year and not QUANTITY_NAME.fullmatch(name)


def _looks_like_groups(name: str, column: pd.Series) -> bool:
    """Whether a column seems to say whose row each is."""
    is_named = ID_NAME.fullmatch(name) or GROUP_NAME.fullmatch(name)
    return bool(is_named) and 5 <= column.nunique() <= len(column) / 2
