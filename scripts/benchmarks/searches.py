"""`SearchCV` beside `GridSearchCV` and its faster variants, exact and raced, on the same folds."""

from collections.abc import Iterator
from functools import partial
from importlib.util import find_spec
from itertools import product
from pathlib import Path
from statistics import geometric_mean
from typing import Any

import numpy as np
import sklearn.svm
from joblib import Parallel, delayed
from sklearn.metrics.pairwise import rbf_kernel
from sklearn.model_selection import GridSearchCV, KFold
from sklearn.pipeline import Pipeline
from sklearn.preprocessing import StandardScaler, scale

from benchmarks.common import FOLDS, MSE, Array, Row, agreement, drawn, grid, load, ranges, timed
from rayscreen import SearchCV

SETS = {"concrete": None, "airfoil": None, "abalone": None, "wine_white": None, "kin8nm": 4000}
QUICK_SETS = {"concrete": None, "airfoil": None}
UNTUNED_SETS = {"qsar_fish": None, "power_plant": 1000, "cpu_act": 1000}
LARGER_SETS = {"cpu_act": 3000, "california": 3000}
SMALL_SETS = {"concrete": 200, "qsar_fish": 200, "power_plant": 200}
RATIOS = ("× GridSearchCV", "× fastest peer", "raced, × GridSearchCV")

Folds = list[tuple[Array, Array]]


def headline(folder: Path) -> Iterator[Row]:
    """The grid and the random workload on five sets."""
    return compare(folder, SETS)


def quick(folder: Path) -> Iterator[Row]:
    """The headline's two smallest sets."""
    return compare(folder, QUICK_SETS)


def untuned(folder: Path) -> Iterator[Row]:
    """The same workloads on sets that the search was not tuned on."""
    return compare(folder, UNTUNED_SETS)


def untuned_larger(folder: Path) -> Iterator[Row]:
    """As untuned, on 3,000 rows, where a search no longer keeps every kernel matrix whole."""
    return compare(folder, LARGER_SETS)


def small(folder: Path) -> Iterator[Row]:
    """The same workloads on 200 rows, where the cost of a candidate is mostly overhead."""
    return compare(folder, SMALL_SETS)


def compare(folder: Path, sets: dict[str, Any]) -> Iterator[Row]:
    peers = _peers()
    for model in peers.values():
        _start_workers(model)
    rows = []
    for name, size in sets.items():
        X, y = load(folder, name, size)
        folds = list(FOLDS.split(X))
        for kind, space in _spaces(X).items():
            rows.append(_workload(f"{name}, {kind}", space, X, scale(y), folds, peers))
            yield rows[-1]
    means = {ratio: geometric_mean(row[ratio] for row in rows) for ratio in RATIOS}
    yield {"workload": "geometric mean", **means}


def racing_losses(folder: Path) -> Iterator[Row]:
    """What a race's winner loses over ten other shuffles of the folds, on at most 1,000 rows."""
    for name in SETS | UNTUNED_SETS:
        X, y = load(folder, name, 1000)
        losses = []
        for space, seed in product(_spaces(X).values(), range(1, 11)):
            folds = KFold(5, shuffle=True, random_state=seed)
            exact, raced = (_ours(space, folds, race).fit(X, scale(y)) for race in (False, True))
            losses.append(_loss(exact.cv_results_["mean_test_score"], raced))
        yield {
            "set": name,
            "races": len(losses),
            "other winner": np.count_nonzero(losses),
            "worst loss, %": max(losses),
        }


def _loss(scores: Array, raced: SearchCV) -> float:
    """By how much the race's winner misses the best of a full search's `scores`."""
    return float(100 * (scores[raced.best_index_] / scores.max() - 1))


def _spaces(X: Array) -> dict[str, Any]:
    return {"grid": grid(X.shape[1]), "random": drawn(ranges(X.shape[1]))}


def _ours(space: Any, cv: Any, race: bool = False) -> SearchCV:
    model = _pipeline(sklearn.svm.SVR())
    return SearchCV(model, space, cv=cv, scoring=MSE, engine="local", refit=False, race=race)


def _peers() -> dict[str, Any]:
    peers = {"GridSearchCV": sklearn.svm.SVR()}
    if find_spec("sklearnex"):
        from sklearnex.svm import SVR

        peers["intelex"] = SVR()
    return peers


def _pipeline(model: Any) -> Pipeline:
    return Pipeline([("scale", StandardScaler()), ("svr", model)])


def _start_workers(model: Any) -> None:
    """So that no side is charged for starting processes or importing."""
    X = np.random.default_rng(0).normal(size=(200, 2))
    for search in (GridSearchCV, SearchCV) if type(model) is sklearn.svm.SVR else (GridSearchCV,):
        search(_pipeline(model), {"svr__C": np.linspace(1, 2, 60)}, n_jobs=-1).fit(X, X[:, 0])


def _workload(
    name: str, space: Any, X: Array, y: Array, folds: Folds, peers: dict[str, Any]
) -> Row:
    exact, seconds = timed(lambda: _ours(space, folds).fit(X, y))
    raced, raced_seconds = timed(lambda: _ours(space, folds, race=True).fit(X, y))
    scores, times = exact.cv_results_["mean_test_score"], {}
    for peer, model in peers.items():
        search = GridSearchCV(
            _pipeline(model), space, cv=folds, scoring=MSE, n_jobs=-1, refit=False
        )
        _, times[peer] = timed(partial(search.fit, X, y))
        if peer == "GridSearchCV":
            expected = search.cv_results_["mean_test_score"]
    if isinstance(space, dict):
        errors, times["precomputed"] = timed(lambda: _precomputed(space, X, y, folds))
        agreement(f"{name}, precomputed", np.sort(errors), np.sort(-expected))
    return {
        "workload": name,
        "rows": len(X),
        "rayscreen, s": seconds,
        **{f"{peer}, s": times.get(peer) for peer in (*peers, "precomputed")},
        "× GridSearchCV": times["GridSearchCV"] / seconds,
        "× fastest peer": min(times.values()) / seconds,
        "worst MSE difference, %": 100 * agreement(name, scores, expected),
        "raced, s": raced_seconds,
        "raced, × GridSearchCV": times["GridSearchCV"] / raced_seconds,
        "raced winner's loss, %": _loss(expected, raced),
    }


def _precomputed(space: dict[str, list[float]], X: Array, y: Array, folds: Folds) -> Array:
    """LIBSVM with one kernel matrix for each fold and γ. The costliest jobs go first."""
    gammas = sorted(space["svr__gamma"], reverse=True)
    jobs = (delayed(_one_kernel)(space, g, X, y, *fold) for g in gammas for fold in folds)
    errors = Parallel(n_jobs=-1)(jobs)
    return np.reshape(errors, (len(gammas), len(folds), -1)).mean(axis=1).ravel()


def _one_kernel(
    space: dict[str, list[float]], gamma: float, X: Array, y: Array, train: Array, test: Array
) -> list[float]:
    X = StandardScaler().fit(X[train]).transform(X)
    K, K_test = (rbf_kernel(X[rows], X[train], gamma=gamma) for rows in (train, test))
    models = (
        sklearn.svm.SVR(kernel="precomputed", C=C, epsilon=epsilon).fit(K, y[train])
        for C in space["svr__C"]
        for epsilon in space["svr__epsilon"]
    )
    return [float(np.mean((model.predict(K_test) - y[test]) ** 2)) for model in models]
