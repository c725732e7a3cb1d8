"""The whole `tune` command beside the same search by `OptunaSearchCV`."""

import json
import subprocess
import sys
import tempfile
import warnings
from collections.abc import Iterator
from pathlib import Path

import optuna
import sklearn.svm
from joblib import cpu_count
from optuna.distributions import FloatDistribution
from optuna_integration import OptunaSearchCV
from sklearn.compose import TransformedTargetRegressor
from sklearn.model_selection import train_test_split
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

from benchmarks.common import FOLDS, Row, load, timed
from rayscreen.search.space import make_space
from rayscreen.search.space.dimensions import Range

TRIALS = 60


def whole_command(folder: Path) -> Iterator[Row]:
    """60 Optuna trials on abalone, from starting Python to the finished run folder."""
    ours = {engine: _ours(folder / "abalone.csv", engine) for engine in ("ray", "local")}
    score, theirs = timed(lambda: _peer(folder))
    yield {"search": "OptunaSearchCV(SVR())", "seconds": theirs, "best RMSE": score}
    for engine, (score, seconds) in ours.items():
        name = f"tune --engine {engine}"
        yield {"search": name, "seconds": seconds, "best RMSE": score, "ratio": theirs / seconds}


def _ours(table: Path, engine: str) -> tuple[float, float]:
    with tempfile.TemporaryDirectory() as scratch:
        out = Path(scratch, "run")
        command = [sys.executable, "-m", "rayscreen", "tune", str(table), "--out", str(out)]
        command += ["--sampler", "optuna", "--trials", str(TRIALS), "--engine", engine]
        _, seconds = timed(lambda: subprocess.run(command, check=True, capture_output=True))
        return json.loads((out / "summary.json").read_text())["cv_score"], seconds


def _peer(folder: Path) -> float:
    """As the command does: a fifth held out, scaling inside the folds, and the same ranges."""
    X, _, y, _ = train_test_split(*load(folder, "abalone"), test_size=0.2, random_state=0)
    model = make_pipeline(StandardScaler(), sklearn.svm.SVR())
    (branch,) = make_space(None, n_features=X.shape[1], models=["svr"]).branches
    space = {
        f"regressor__svr__{name}": FloatDistribution(each.low, each.high, log=each.log)
        for name, each in branch.dimensions.items()
        if isinstance(each, Range)
    }
    optuna.logging.set_verbosity(optuna.logging.WARNING)
    with warnings.catch_warnings(action="ignore", category=optuna.exceptions.ExperimentalWarning):
        search = OptunaSearchCV(
            TransformedTargetRegressor(model, transformer=StandardScaler()),
            space,
            cv=FOLDS,
            scoring="neg_root_mean_squared_error",
            n_trials=TRIALS,
            n_jobs=cpu_count(),
            random_state=0,
        )
        return -search.fit(X, y).best_score_
