"""The twin models, the linear path and SVC beside their peers, and the regressors' accuracy.

Each function takes a folder that holds NAME.csv for the sets it uses: numeric, with a column
`target`. Both sides get the same candidates and folds, and every core.
"""

import warnings
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from statistics import geometric_mean
from typing import Any

import numpy as np
import pandas as pd
import sklearn.svm
from sklearn.base import clone, is_classifier
from sklearn.datasets import make_blobs
from sklearn.exceptions import ConvergenceWarning
from sklearn.metrics.pairwise import rbf_kernel
from sklearn.model_selection import (
    GridSearchCV,
    StratifiedKFold,
    train_test_split,
)
from sklearn.preprocessing import StandardScaler, scale

from benchmarks.common import FOLDS, MSE, Row, agreement, load, timed
from rayscreen import SVC, SVR, TSVR, TWSVM, TWSVR, SearchCV

TWIN_SETS = {"kin8nm": 2500, "power_plant": 3000, "abalone": 4000}
ACCURACY_SETS = ("qsar_fish", "concrete", "airfoil", "abalone", "wine_white")


def comparison(workload: str, peer: str, ours: float, theirs: float, difference: float) -> Row:
    return {
        "workload": workload,
        "peer": peer,
        "rayscreen, s": ours,
        "peer, s": theirs,
        "ratio": theirs / ours,
        "score difference, %": 100 * difference,
    }


def twin_against_svr(folder: Path) -> Iterator[Row]:
    """Each twin family's default space against SVR's or SVC's: 8 random trials on five folds.

    A classifier gets the target cut at its median. The difference from the exact model is the
    largest on one fold's test rows, for the winner and the trial of least γ, in deviations of
    the target or of the decision function.
    """
    ratios: dict[str, list[float]] = {}
    for name, size in TWIN_SETS.items():
        X, y = map(scale, load(folder, name, size))
        for peer, twins, target in ((SVR, (TWSVR, TSVR), y), (SVC, (TWSVM,), y > np.median(y))):
            theirs = min(_default_search(peer, X, target)[1] for _ in range(2))
            for family in twins:
                search, ours = _default_search(family, X, target)
                smoothest = min(search.cv_results_["params"], key=lambda params: params["gamma"])
                models = (family(**params) for params in (search.best_params_, smoothest))
                ratios.setdefault(family.__name__, []).append(ours / theirs)
                yield {
                    "model": family.__name__,
                    "set": f"{name}, {len(X):,} rows",
                    "twin, s": ours,
                    "SVR or SVC, s": theirs,
                    "ratio": ours / theirs,
                    "difference": max(_from_exact(model, X, target) for model in models),
                }
    for name, each in ratios.items():
        yield {"model": name, "set": "geometric mean", "ratio": geometric_mean(each)}


def _default_search(family: type, X: np.ndarray, y: np.ndarray) -> tuple[SearchCV, float]:
    options = {"cv": FOLDS, "engine": "local", "refit": False, "random_state": 0}
    search = SearchCV(family(), family.__name__.lower(), "random", 8, **options)
    return timed(partial(search.fit, X, y))


def _from_exact(model: Any, X: np.ndarray, y: np.ndarray) -> float:
    """A kernel given as a function keeps every column, and a fit without screening forms Q."""
    train, test = next(FOLDS.split(X))
    exact = clone(model).set_params(kernel=partial(rbf_kernel, gamma=model.gamma), screening=False)
    method = "decision_function" if is_classifier(model) else "predict"
    ours, theirs = (getattr(m.fit(X[train], y[train]), method)(X[test]) for m in (model, exact))
    return float(np.abs(ours - theirs).max() / (theirs if is_classifier(model) else y).std())


def linear_svr(folder: Path) -> list[Row]:
    """One cold fit for each C on california, against LinearSVR at the same tolerance.

    LinearSVR penalises the intercept, so its problem differs slightly. It gets 20,000 passes, 20
    times its default; where it stops unconverged, the ratio is a lower bound.
    """
    X, y = map(scale, load(folder, "california"))
    rows = []
    for C in (0.01, 0.1, 1, 10, 100):
        ours = SVR(kernel="linear", C=C)
        theirs = sklearn.svm.LinearSVR(C=C, epsilon=0.1, tol=1e-3, max_iter=20_000, random_state=0)
        with warnings.catch_warnings(action="ignore", category=ConvergenceWarning):
            seconds = [timed(partial(model.fit, X, y))[1] for model in (ours, theirs)]
        if not ours.converged_:
            raise RuntimeError(f"linear SVR did not converge at C = {C}")
        converged = theirs.n_iter_ < theirs.max_iter
        excess = _primal(ours, X, y) / _primal(theirs, X, y) - 1
        peer = "LinearSVR" if converged else f"LinearSVR, unconverged, objective {-excess:+.2%}"
        difference = agreement(peer, 1 + (excess if converged else max(excess, 0)), 1)
        rows.append(comparison(f"linear SVR, C = {C}", peer, seconds[0], seconds[1], difference))
    our_total, their_total, worst = (
        total(row[key] for row in rows)
        for total, key in ((sum, "rayscreen, s"), (sum, "peer, s"), (max, "score difference, %"))
    )
    peer = "LinearSVR, which penalises the intercept"
    return [*rows, comparison("linear SVR, all five", peer, our_total, their_total, worst / 100)]


def _primal(model: Any, X: np.ndarray, y: np.ndarray) -> float:
    loss = np.maximum(np.abs(y - model.predict(X)) - model.epsilon, 0).sum()
    return float(np.sum(model.coef_**2) / 2 + model.C * loss)


def svc_search(folder: Path) -> list[Row]:
    """A 28-candidate grid on five folds: targets cut at their quantiles, and overlapping blobs."""
    rows, sets = [], []
    for name, size, classes in (("abalone", 3000, 2), ("kin8nm", 3000, 3)):
        X, y = load(folder, name, size)
        sets.append((name, classes, X, pd.qcut(y, classes, labels=False)))
    for classes in (10, 30, 100):
        X, y = make_blobs(1500, 10, centers=classes, cluster_std=4, random_state=0)
        sets.append(("blobs", classes, X, y))
    for name, classes, features, labels in sets:
        X = scale(features)
        grid = {"C": 2.0 ** np.arange(-3, 10, 2), "gamma": 4.0 ** np.arange(-2, 2) / X.shape[1]}
        folds = StratifiedKFold(5, shuffle=True, random_state=0)
        searches = (
            SearchCV(SVC(), grid, cv=folds, engine="local", refit=False),
            GridSearchCV(sklearn.svm.SVC(), grid, cv=folds, n_jobs=-1, refit=False),
        )
        ours, theirs = (timed(partial(search.fit, X, labels))[1] for search in searches)
        scores, expected = (search.cv_results_["mean_test_score"] for search in searches)
        workload = f"SVC grid, {name}, {len(X):,} rows, {classes} classes"
        difference = agreement(workload, scores, expected)
        rows.append(comparison(workload, "GridSearchCV(SVC())", ours, theirs, difference))
    return rows


def regressors(folder: Path) -> list[Row]:
    """SVR, TSVR and TWSVR, each tuned on a grid and scored on 30% of at most 1,500 rows."""
    splits = {"sinc": _noisy_sinc()}
    for name in ACCURACY_SETS:
        splits[name] = train_test_split(*load(folder, name, 1500), test_size=0.3, random_state=0)
    return [
        {"set": name, "model": family.__name__, **_tuned_accuracy(family, *split)}
        for name, split in splits.items()
        for family in (SVR, TSVR, TWSVR)
    ]


def _noisy_sinc() -> list[np.ndarray]:
    """sin(x)/x on [−4π, 4π]: 300 rows with noise of deviation 0.2, and 500 test rows without."""
    rng = np.random.default_rng(0)
    train, test = (rng.uniform(-4, 4, (size, 1)) for size in (300, 500))
    noisy = np.sinc(train[:, 0]) + rng.normal(0, 0.2, len(train))
    return [np.pi * train, np.pi * test, noisy, np.sinc(test[:, 0])]


def _tuned_accuracy(
    family: type, X: np.ndarray, X_test: np.ndarray, y: np.ndarray, y_test: np.ndarray
) -> Row:
    scaler, mean, spread = StandardScaler().fit(X), y.mean(), y.std()
    grid = {"gamma": 4.0 ** np.arange(-2, 3) / X.shape[1]}
    if family is SVR:
        grid |= {"C": np.logspace(-1, 2, 4), "epsilon": np.array([0.05, 0.15, 0.4])}
    else:
        grid |= {"C": np.logspace(-2, 0, 3), "ridge": np.logspace(-3, 0, 4)}
    search = SearchCV(family(), grid, cv=FOLDS, scoring=MSE, engine="local")
    _, seconds = timed(lambda: search.fit(scaler.transform(X), (y - mean) / spread))
    error = np.mean((mean + spread * search.predict(scaler.transform(X_test)) - y_test) ** 2)
    return {
        "test RMSE": np.sqrt(error),
        "SSE/SST": error / y_test.var(),
        "search of 60, s": seconds,
        "one fit, s": search.refit_time_,
    }
