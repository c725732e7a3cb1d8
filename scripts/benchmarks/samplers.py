"""The samplers' best score against the number of trials, over ten seeds.

Each sampler searches the default SVR space on one worker, so the rows repeat exactly.
"""

import argparse
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
from joblib import Parallel, delayed
from sklearn.model_selection import KFold
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler, scale

from rayscreen import SVR, SearchCV

SETS = ("concrete", "airfoil", "qsar_fish")
SAMPLERS = ("random", "pso", "ga", "optuna")
CHECKPOINTS = (10, 20, 30, 45, 60)
ROWS = 300
FOLDS = 3


def compare_samplers(folder: Path, seeds: int = 10) -> list[dict[str, Any]]:
    """A row for each set and sampler: the median best RMSE after each number of trials.

    RMSE is in standard deviations of the target. The folder holds NAME.csv for each of SETS,
    numeric, with a column `target`.
    """
    rows = []
    with Parallel(n_jobs=-1) as parallel:
        for name in SETS:
            X, y = load(folder / f"{name}.csv")
            for sampler in SAMPLERS:
                curves = parallel(delayed(best_so_far)(X, y, sampler, s) for s in range(seeds))
                medians = np.median(curves, axis=0)
                scores = {f"{trials} trials": float(medians[trials - 1]) for trials in CHECKPOINTS}
                rows.append({"set": name, "sampler": sampler, **scores})
    return rows


def load(path: Path) -> tuple[np.ndarray, np.ndarray]:
    frame = pd.read_csv(path).sample(ROWS, random_state=0)
    return frame.drop(columns="target").to_numpy(float), scale(frame["target"])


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
    ).fit(X, y)
    return np.fmin.accumulate(-search.cv_results_["mean_test_score"])


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path, help="holds " + ", ".join(f"{n}.csv" for n in SETS))
    parser.add_argument("--seeds", type=int, default=10)
    arguments = parser.parse_args()
    table = pd.DataFrame(compare_samplers(arguments.folder, arguments.seeds))
    print(table.to_string(index=False, float_format="{:.4f}".format))
