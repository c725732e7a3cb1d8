"""What the benchmarks share: data, timing, the accuracy rule and the standard workloads."""

import gc
import sys
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
from scipy.stats import loguniform
from sklearn.model_selection import KFold, ParameterSampler

Row = dict[str, Any]
Array = np.ndarray

FOLDS = KFold(5, shuffle=True, random_state=0)
MSE = "neg_mean_squared_error"
AGREEMENT = 0.005
say = partial(print, file=sys.stderr, flush=True)


def find(folder: Path, name: str) -> Path:
    """NAME.csv, in the folder or below it."""
    return next(folder.rglob(f"{name}.csv"), folder / f"{name}.csv")


def load(folder: Path, name: str, rows: int | None = None) -> tuple[Array, Array]:
    """The features and the column `target` of NAME.csv, or of a seeded sample of its rows."""
    frame = pd.read_csv(find(folder, name))
    if rows is not None and rows < len(frame):
        frame = frame.sample(rows, random_state=0)
    return frame.drop(columns="target").to_numpy(float), frame["target"].to_numpy(float)


def simulated(rows: int, features: int) -> tuple[Array, Array]:
    """Normal features, and a smooth function of them with noise of deviation 0.2."""
    random = np.random.default_rng(0)
    X = random.normal(size=(rows, features))
    wave = np.sin(X @ random.normal(size=features) / features**0.5)
    return X, wave + 0.3 * X[:, 0] * X[:, 1] + 0.2 * random.normal(size=rows)


def timed(work: Callable[[], Any]) -> tuple[Any, float]:
    gc.collect()  # or one side could pay for the garbage of another
    start = time.perf_counter()
    return work(), time.perf_counter() - start


def agreement(workload: str, scores: Any, expected: Any) -> float:
    """The largest relative difference of two sets of scores. A time counts only if it is small."""
    difference = float(np.abs(np.divide(scores, expected) - 1).max())
    if not difference <= AGREEMENT:
        raise RuntimeError(f"{workload}: the scores differ by {difference:.2%}")
    return difference


def grid(features: int, prefix: str = "svr__") -> dict[str, list[float]]:
    return {
        f"{prefix}C": (2.0 ** np.arange(-3, 10, 2)).tolist(),
        f"{prefix}gamma": (4.0 ** np.arange(-2, 2) / features).tolist(),
        f"{prefix}epsilon": [0.05, 0.2],
    }


def ranges(features: int, prefix: str = "svr__") -> dict[str, Any]:
    return {
        f"{prefix}C": loguniform(0.1, 1000),
        f"{prefix}gamma": loguniform(0.03 / features, 10 / features),
        f"{prefix}epsilon": loguniform(0.01, 0.5),
    }


def drawn(distributions: dict[str, Any], count: int = 50) -> list[dict[str, list[float]]]:
    """Seeded random candidates as a `param_grid`, so that every side gets the same ones."""
    candidates = ParameterSampler(distributions, count, random_state=0)
    return [{name: [value] for name, value in params.items()} for params in candidates]
