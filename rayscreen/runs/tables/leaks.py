"""Columns that give the target away."""

import numpy as np
import pandas as pd

from rayscreen.deploy.cells import listing

LEAK_SHARE = 1e-3  # of the target's variance left unexplained
LEAK_ROWS = 5_000
LEAK_TERMS = 5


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
