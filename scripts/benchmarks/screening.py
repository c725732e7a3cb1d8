"""What warm starts and each screening rule buy, on one fold and one core."""

from collections.abc import Iterator
from functools import partial
from itertools import product
from pathlib import Path
from statistics import fmean
from typing import Any, NamedTuple

import numpy as np
from sklearn.preprocessing import scale

from benchmarks.common import MSE, Array, Row, agreement, load, ranges, timed
from rayscreen import SVR, TWSVR, SearchCV
from rayscreen.models.training import Fit, TrainContext, TrainingSet, Workspace
from rayscreen.system.threads import blas_threads


class Stage(NamedTuple):
    warm: bool
    screening: bool | str
    first_step: bool


class Step(NamedTuple):
    params: dict[str, float]
    source: int | None  # the earlier step whose solution it starts from


STAGES = {
    "cold": Stage(False, False, False),
    "warm": Stage(True, False, False),
    "+ proved": Stage(True, "proved", False),
    "+ set aside": Stage(True, True, False),
    "+ first step": Stage(True, True, True),
}
# Training rows, and how often each time is measured to take the least.
SOLVERS = {"auto": (1000, 5), "cvxopt": (160, 1)}
CANDIDATES = 16


def screening(folder: Path) -> Iterator[Row]:
    """Milliseconds for 16 candidates on abalone as each part is added, and the shares removed."""
    for solver, family, kernel in product(SOLVERS, (SVR, TWSVR), ("linear", "rbf")):
        size, repeats = SOLVERS[solver]
        X, y = map(scale, load(folder, "abalone", size + 300))
        data = family().prepare(X[:size], y[:size], held_out=X[size:])
        for walk, steps in _walks(family(kernel=kernel), X[:size], y[:size]).items():
            models = [family(kernel=kernel, solver=solver, **step.params) for step in steps]
            row = {"solver": solver, "model": family.__name__, "kernel": kernel, "walk": walk}
            yield row | _stages(models, steps, data, y[size:], repeats)


def _walks(model: Any, X: Array, y: Array) -> dict[str, list[Step]]:
    space = ranges(X.shape[1], prefix="")
    if model.kernel == "linear":
        del space["gamma"]
    search = SearchCV(model, space, sampler="pso", n_trials=CANDIDATES, scoring=MSE, cv=2)
    results = search.set_params(n_jobs=1, refit=False, random_state=0).fit(X, y).cv_results_
    sources = results["source_trial"].tolist()
    fine = 0.02 * 1.1 ** np.arange(CANDIDATES)
    return {
        "C × 1.1": [Step({"C": C}, i - 1 if i else None) for i, C in enumerate(fine)],
        "PSO": [Step(*pair) for pair in zip(results["params"], sources, strict=True)],
    }


def _stages(
    models: list[Any], steps: list[Step], data: TrainingSet, truth: Array, repeats: int
) -> Row:
    times: dict[str, list[float]] = {name: [] for name in STAGES}
    errors = {}
    with blas_threads(1):
        for _, (name, stage) in product(range(repeats), STAGES.items()):
            fits, seconds = timed(partial(_walk, models, steps, data, stage))
            times[name].append(1000 * seconds)
            errors[name] = [
                np.mean((fit.machine.decide(fit.held_out) - truth) ** 2) for fit in fits
            ]
            agreement(name, errors[name], errors["cold"])
    return {
        **{name: min(measured) for name, measured in times.items()},
        "proved, %": 100 * fmean(fit.proved for fit in fits),
        "set aside, %": 100 * fmean(fit.set_aside for fit in fits),
    }


def _walk(models: list[Any], steps: list[Step], data: TrainingSet, stage: Stage) -> list[Fit]:
    fits: list[Fit] = []
    workspace = Workspace()
    is_path = all(step.params.keys() == {"C"} for step in steps)
    path_end = models[-1].C if stage.first_step and is_path else None
    for model, step in zip(models, steps, strict=True):
        model.screening = stage.screening
        starts = fits[step.source].starts if stage.warm and step.source is not None else ()
        fits.append(model.train(data, TrainContext(starts, workspace=workspace, path_end=path_end)))
    return fits
