"""Which columns cannot help a model, and which help it suspiciously well."""

import re
from typing import Literal

import numpy as np
import pandas as pd

from rayscreen.deploy.cells import listing
from rayscreen.runs.tables.table import MAX_CATEGORIES

# "Index" and "number" end the names of many real quantities, so they count only on their own.
ID_NAME = re.compile(
    r"(?i:(.*[\W_])?(id|uuid|guid)|id[\W_].*|(row|record|serial|sample|case|obs)[\W_]*(no|nr|num"
    r"|number|index|id)?\.?|#|nr\.?|idx|index|instant|unnamed: \d+|\.\.\.1)|[Nn]o\.?|.*[a-z](Id|ID)"
)
GROUP_NAME = re.compile(r"(?i:(subject|patient|participant)[\W_]*)|.+#")
QUANTITY_NAME = re.compile(
    r"x|(?i:(.*[\W_])?(t|time|date|year|yr|quarter|month|week|day|hour|minute|second|period|age|step"
    r"|cycle|epoch|dose|size|depth|length|distance|temp|temperature|count|rank)s?([\W_].*)?)"
)
LEAK_SHARE = 1e-3  # of the target's variance left unexplained
LEAK_ROWS = 5_000
LEAK_TERMS = 5

# "index" is a first column with a blank name, as R and pandas write their row names.
Place = Literal["index", "first", "later"]


def why_useless(name: str, column: pd.Series, place: Place) -> str | None:
    """The reason to leave a column out, if there is one."""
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
        if np.all(values == np.round(values)) and _is_id(name, values, place):
            return "row ids"
    return None


def _is_id(name: str, values: np.ndarray, place: Place) -> bool:
    if place == "index" or ID_NAME.fullmatch(name):
        return True
    if place != "first":
        return False
    is_year = values[0] >= 1800 and values[-1] <= 2200
    return bool(np.all(np.diff(values) == 1)) and not is_year and not QUANTITY_NAME.fullmatch(name)


def looks_like_groups(name: str, column: pd.Series) -> bool:
    """Whether a column seems to say whose row each is."""
    is_named = ID_NAME.fullmatch(name) or GROUP_NAME.fullmatch(name)
    return bool(is_named) and 5 <= column.nunique() <= len(column) / 2


def find_leak(features: pd.DataFrame, target: np.ndarray, classification: bool) -> str | None:
    """A warning that names the few columns, if any, which all but give the target away."""
    step = -(-len(target) // LEAK_ROWS)
    features, target = features.iloc[::step], target[::step]
    numbers = features.select_dtypes("number")
    if classification:
        target = pd.factorize(target)[0].astype(np.float64)
        names = _lookups(features, target)
    else:
        target = target / (np.abs(target).max() or 1)
        names = _linear_terms(numbers, target) or _monotone(numbers, target)
        names = names or _lookups(features.drop(columns=numbers.columns), target)
    if not names:
        return None
    verb, them = ("determines", "it is") if len(names) == 1 else ("determine", "they are")
    return (
        f"{listing(map(repr, names))} {verb} the target almost exactly. Unless {them} known "
        f"when you predict, the scores mean nothing: run again with --drop {','.join(names)!r}."
    )


def _unit_columns(frame: pd.DataFrame) -> np.ndarray:
    values = frame.to_numpy(np.float64)
    known = ~np.isnan(values)
    values = np.where(known, values, 0)
    values /= np.maximum(np.abs(values).max(axis=0), 1e-300)
    values = known * (values - values.sum(axis=0) / np.maximum(known.sum(axis=0), 1))
    return values / np.maximum(np.linalg.norm(values, axis=0), 1e-300)


def _linear_terms(numbers: pd.DataFrame, target: np.ndarray) -> list[str]:
    """Forward selection of a few columns whose weighted sum is the target."""
    columns, goal = _unit_columns(numbers), _unit_columns(pd.DataFrame(target))[:, 0]
    if not columns.size or not goal.any():
        return []
    rest, residual, chosen = columns.copy(), goal, []
    # With few rows, a handful of many columns would fit anything.
    for _ in range(min(LEAK_TERMS, len(goal) // 10)):
        norms = np.maximum(np.linalg.norm(rest, axis=0), 1e-6)
        chosen.append(int(np.argmax(np.abs(residual @ rest) / norms)))
        direction = rest[:, chosen[-1]] / norms[chosen[-1]]
        residual = residual - direction * (direction @ residual)
        rest -= np.outer(direction, direction @ rest)
        if residual @ residual < LEAK_SHARE:
            for at in chosen.copy():  # an early pick may have become needless
                others = [other for other in chosen if other != at]
                if others and _unexplained(columns[:, others], goal) < LEAK_SHARE:
                    chosen = others
            return list(numbers.columns[sorted(chosen)])
    return []


def _unexplained(columns: np.ndarray, goal: np.ndarray) -> float:
    residual = goal - columns @ np.linalg.lstsq(columns, goal)[0]
    return float(residual @ residual)


def _monotone(numbers: pd.DataFrame, target: np.ndarray) -> list[str]:
    """Columns in the same order as the target, such as its logarithm."""
    agreement = _unit_columns(pd.DataFrame(target).rank())[:, 0] @ _unit_columns(numbers.rank())
    return list(numbers.columns[1 - agreement**2 < LEAK_SHARE / 10])


def _lookups(features: pd.DataFrame, target: np.ndarray) -> list[str]:
    """Columns of few values, each of which comes with one value of the target."""
    names = []
    for name, column in features.items():
        codes, distinct = pd.factorize(column, use_na_sentinel=False)
        if len(distinct) <= len(target) / 5:
            means = np.bincount(codes, target) / np.bincount(codes)
            if np.var(target - means[codes]) < LEAK_SHARE * np.var(target):
                names.append(str(name))
    return names
