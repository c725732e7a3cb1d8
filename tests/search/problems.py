"""Small problems for the search's tests."""

import random
import time

import numpy as np
from sklearn.datasets import make_classification, make_friedman1
from sklearn.model_selection import KFold
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

from rayscreen import SVR
from rayscreen.search.objective import Objective
from rayscreen.search.records import SearchSettings
from rayscreen.search.run import run_search
from rayscreen.search.space import make_space

FOLDS = KFold(3, shuffle=True, random_state=0)
GRID = {"C": [0.1, 1.0, 10.0, 100.0], "gamma": [0.02, 0.2], "epsilon": [0.05, 0.2]}


def regression(n_rows=90, seed=0):
    X, y = make_friedman1(n_rows, n_features=5, noise=1.0, random_state=seed)
    return X * np.arange(1, 6), (y - y.mean()) / y.std()


def classification(n_classes=2):
    X, y = make_classification(90, 6, n_informative=4, n_classes=n_classes, random_state=0)
    return X, np.array(["no", "yes", "maybe"])[y]


def objective(n_rows=90, scoring="neg_mean_squared_error", seed=0, cv=FOLDS, **options):
    X, y = regression(n_rows, seed)
    estimator = make_pipeline(StandardScaler(), SVR())
    return Objective(estimator, X, y, cv.split(X), scoring, **options)


def dawdling(estimator, X, y):
    """A scorer that takes another time at each call."""
    time.sleep(random.SystemRandom().choice([0, 0, 0, 0.002, 0.025]))
    return -np.mean((estimator.predict(X) - y) ** 2)


def story(results):
    """All that a repeat of a search must have alike, to the last digit."""
    ordered = sorted(results, key=lambda result: result.number)
    return [repr((r.params, r.status, r.test_scores, r.source_trial)) for r in ordered]


def space(spec=GRID):
    return make_space(spec, n_features=5)


def search(problem=None, spec=GRID, on_progress=None, **settings):
    return run_search(problem or objective(), space(spec), SearchSettings(**settings), on_progress)
