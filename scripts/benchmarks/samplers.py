"""The samplers' best score against the number of trials, over ten seeds.

Each sampler searches the default SVR space on one worker, so the rows repeat exactly.
"""

from pathlib import Path

import numpy as np
from joblib import Parallel, delayed
from sklearn.model_selection import KFold
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler, scale

from benchmarks.common import Row, load
from rayscreen import SVR, SearchCV

SETS = ("concrete", "airfoil", "qsar_fish")
SAMPLERS = ("random", "pso", "ga", "optuna")
CHECKPOINTS = (10, 20, 30, 45, 60)
ROWS = 300
FOLDS = 3
SEEDS = 10


def samplers(folder: Path) -> list[Row]:
    """A row for each set and sampler: the median best RMSE after each number of trials.

    RMSE is in standard deviations of the target.
    """
    rows = []
    with Parallel(n_jobs=-1) as parallel:
        for name in SETS:
            X, y = load(folder, name, ROWS)
            for sampler in SAMPLERS:
                curves = parallel(delayed(best_so_far)(X, y, sampler, s) for s in range(SEEDS))
                medians = np.median(curves, axis=0)
                scores = {f"{trials} trials": float(medians[trials - 1]) for trials in CHECKPOINTS}
                rows.append({"set": name, "sampler": sampler, **scores})
    return rows


def best_so_far(X: np.ndarray, y: np.ndarray, sampler: str, seed: int) -> np.ndarray:
    search = SearchCV(
        make_pipeline(StandardScaler(), SVR()),
        "svr",
        sampler=sampler,
        n_trials=CHECKPOINTS[-1],
        cv=KFold(FOLDS, shuffle=True, random_state=0),
        scoring="neg_root_mean_squared_error",
        engine="local",
        n_jobs=1,
        refit=False,
        random_state=seed,
    ).fit(X, scale(y))
    return np.fmin.accumulate(-search.cv_results_["mean_test_score"])
