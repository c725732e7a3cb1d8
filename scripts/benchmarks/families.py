"""The twin regressors, the linear path and SVC beside their peers, and the regressors' accuracy.

Each function takes a folder that holds NAME.csv for the sets it uses: numeric, with a column
`target`. Both sides get the same candidates and folds, and every core.
"""

import time
import warnings
from collections.abc import Sequence
from functools import partial
from pathlib import Path
from typing import Any

import cvxopt
import numpy as np
import pandas as pd
import sklearn.svm
from joblib import Parallel, delayed, effective_n_jobs
from scipy.stats import loguniform
from sklearn.exceptions import ConvergenceWarning
from sklearn.metrics.pairwise import rbf_kernel
from sklearn.model_selection import (
    GridSearchCV,
    ParameterGrid,
    ParameterSampler,
    StratifiedKFold,
    train_test_split,
)
from sklearn.preprocessing import StandardScaler, scale

from benchmarks.common import FOLDS, MSE, Row, agreement, load, timed
from rayscreen import SVC, SVR, TSVR, TWSVR, SearchCV

Params = dict[str, float]

TEXTBOOK_SAMPLE = 5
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


def twin_search(folder: Path) -> list[Row]:
    """TWSVR, 50 candidates and five folds on 1,000 rows of concrete, against the textbook way."""
    X, y = map(scale, load(folder, "concrete", 1000))
    d = X.shape[1]
    grid = {
        "gamma": 2.0 ** np.arange(-2, 3) / d,
        "C": np.logspace(-2, 2, 5),
        "epsilon": [0.05, 0.2],
    }
    ranges = {
        "gamma": loguniform(0.25 / d, 4 / d),
        "C": loguniform(0.01, 100),
        "epsilon": loguniform(0.05, 0.2),
    }
    workloads = {
        "TWSVR grid, 5 values of γ": list(ParameterGrid(grid)),
        "TWSVR random, 50 values of γ": list(ParameterSampler(ranges, 50, random_state=0)),
    }
    return [row for name, listed in workloads.items() for row in _twin_rows(name, listed, X, y)]


def _twin_rows(name: str, candidates: Sequence[Params], X: np.ndarray, y: np.ndarray) -> list[Row]:
    space = [{key: [value] for key, value in params.items()} for params in candidates]
    search = SearchCV(TWSVR(), space, cv=FOLDS, scoring=MSE, engine="local", refit=False)
    _, ours = timed(lambda: search.fit(X, y))
    chosen = np.linspace(0, len(candidates) - 1, TEXTBOOK_SAMPLE).astype(int)
    scores = -search.cv_results_["mean_test_score"][chosen]
    rows = []
    with Parallel(n_jobs=-1) as parallel:
        parallel(delayed(time.sleep)(0.2) for _ in range(effective_n_jobs(-1)))
        for box in ("dense", "sparse"):
            job = delayed(textbook_error)
            jobs = [job(X, y, fold, candidates[i], box) for i in chosen for fold in FOLDS.split(X)]
            errors, seconds = timed(partial(parallel, jobs))
            difference = agreement(name, scores, np.reshape(errors, (len(chosen), -1)).mean(axis=1))
            peer = f"cvxopt, {box} constraints, timed on {len(chosen)} candidates and scaled"
            theirs = seconds * len(candidates) / len(chosen)
            rows.append(comparison(name, peer, ours, theirs, difference))
    return rows


def textbook_error(
    X: np.ndarray, y: np.ndarray, fold: tuple[np.ndarray, np.ndarray], params: Params, box: str
) -> float:
    """Form TWSVR's two duals and solve them with cvxopt. Returns the fold's mean squared error."""
    train, test = fold
    n, epsilon = len(train), params["epsilon"]
    G = np.column_stack([rbf_kernel(X, X[train], gamma=params["gamma"]), np.ones(len(X))])
    H = G[train]
    solver = np.linalg.solve(H.T @ H + np.diag([TWSVR().ridge] * n + [0]), H.T)
    Q = H @ solver
    sides = cvxopt.spmatrix([-1.0] * n + [1.0] * n, range(2 * n), [*range(n)] * 2)
    sides = cvxopt.matrix(sides) if box == "dense" else sides
    limits = cvxopt.matrix(np.repeat([0.0, params["C"]], n))
    prediction = np.zeros(len(test))
    for sign in (1, -1):
        fitted, limit = y[train] + sign * epsilon, y[train] - sign * epsilon
        linear = cvxopt.matrix(sign * (Q @ fitted - limit))
        dual = cvxopt.solvers.qp(
            cvxopt.matrix(Q), linear, sides, limits, options={"show_progress": False}
        )
        prediction += G[test] @ (solver @ (fitted + sign * np.ravel(dual["x"]))) / 2
    return float(np.mean((prediction - y[test]) ** 2))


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
    """A 28-candidate grid on five folds, with the target cut at its quantiles into classes."""
    rows = []
    for name, size, classes in (("abalone", None, 2), ("kin8nm", 3000, 3)):
        X, y = load(folder, name, size)
        X, labels = scale(X), pd.qcut(y, classes, labels=False)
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
