"""Small searches with an independent oracle, and scorers that act from inside a worker."""

import os
import signal
import threading
import time
import urllib.request
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import psutil
import pytest
from sklearn import svm
from sklearn.metrics import mean_squared_error
from sklearn.model_selection import GridSearchCV, KFold

from rayscreen import SVR, RayscreenError, SearchCV
from rayscreen.search.objective import Objective
from rayscreen.search.records import SearchSettings
from rayscreen.search.run import run_search
from rayscreen.search.space import make_space

PATIENCE = 180  # seconds; only a failing test waits this long
GRID = {"C": np.geomspace(0.5, 10, 12).tolist(), "gamma": [0.1, 0.2, 0.4, 0.8]}


def data(seed=0, rows=90):
    random = np.random.default_rng(seed)
    X = random.normal(size=(rows, 3))
    return X, np.sin(2 * X[:, 0]) + X[:, 1] + 0.1 * random.normal(size=rows)


def search(
    scoring="neg_mean_squared_error",
    on_progress=None,
    space=GRID,
    seed=0,
    announce=print,
    **settings,
):
    X, y = data(seed)
    objective = Objective(SVR(tol=1e-6), X, y, KFold(3).split(X), scoring)
    settings = SearchSettings(**{"engine": "ray", "seed": 0, **settings})
    return run_search(objective, make_space(space, n_features=3), settings, on_progress, announce)


def searches_with_each_engine():
    """The workers and the number of threads that "auto" uses, and how "ray" is refused."""
    threads, space = set(), {"gamma": [0.1, 0.2, 0.4, 0.8]}

    def scorer(estimator, X, y):
        threads.add(threading.get_ident())
        return score(estimator, X, y)

    auto = SearchCV(SVR(), space, scoring=scorer).fit(*data())
    with pytest.raises(RayscreenError, match="local engine") as refusal:
        SearchCV(SVR(), space, engine="ray").fit(*data())
    return {trial.worker for trial in auto.trials_}, len(threads), str(refusal.value)


def assert_matches_libsvm(outcome):
    """Every candidate of GRID is there once, with scikit-learn's score."""
    oracle = GridSearchCV(svm.SVR(tol=1e-6), GRID, cv=3, scoring="neg_mean_squared_error")
    expected = oracle.fit(*data()).cv_results_
    results = sorted(outcome.results, key=lambda r: (r.params["C"], r.params["gamma"]))
    assert [result.params for result in results] == expected["params"]
    scores = [result.score for result in results]
    np.testing.assert_allclose(scores, expected["mean_test_score"], rtol=1e-3)


def wait_for(condition):
    deadline = time.monotonic() + PATIENCE
    while not (value := condition()):
        assert time.monotonic() < deadline, "waited in vain"
        time.sleep(0.05)
    return value


def score(estimator, X, y):
    return -mean_squared_error(y, estimator.predict(X))


@dataclass
class Meeting:
    """A scorer that holds each worker until `size` of them have come, however slow they start."""

    folder: Path
    size: int = 2

    def __call__(self, estimator, X, y):
        (self.folder / f"worker-{os.getpid()}").touch()
        wait_for(lambda: len(list(self.folder.glob("worker-*"))) >= self.size)
        return score(estimator, X, y)


@dataclass
class DiesOnce:
    """A scorer that kills the first worker to call it."""

    marker: Path

    def __call__(self, estimator, X, y):
        try:
            self.marker.touch(exist_ok=False)
        except FileExistsError:
            return score(estimator, X, y)
        os.kill(os.getpid(), signal.SIGKILL)


@dataclass
class Dawdles:
    """A scorer that takes another time at each call."""

    scorer: object

    def __call__(self, estimator, X, y):
        time.sleep(np.random.default_rng().choice([0, 0, 0.005, 0.05]))
        return self.scorer(estimator, X, y)


def node_of(result):
    return result.worker.split(":")[1]


def fetch(url, token=None):
    headers = {"Authorization": f"Bearer {token}"} if token else {}
    opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    with opener.open(urllib.request.Request(url, headers=headers), timeout=PATIENCE) as response:
        return response.read().decode()


def survivors(processes):
    def alive(process):
        try:
            return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
        except psutil.NoSuchProcess:
            return False

    return list(filter(alive, processes))
