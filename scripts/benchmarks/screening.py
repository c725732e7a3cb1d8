"""What warm starts and each screening rule buy, on one fold and one core."""

import math
from collections.abc import Iterator, Sequence
from functools import partial
from graphlib import TopologicalSorter
from itertools import product
from pathlib import Path
from statistics import fmean
from typing import Any, NamedTuple

import numpy as np
from sklearn.base import is_classifier
from sklearn.preprocessing import scale

from benchmarks.common import MSE, Array, Row, agreement, load, ranges, timed
from rayscreen import SVR, TWSVR, SearchCV
from rayscreen.models.registry import MODELS
from rayscreen.models.training import Fit, TrainContext, TrainingSet, Workspace
from rayscreen.search.candidate import Resolver
from rayscreen.search.records import TrialResult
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
REUSE_STAGES = {
    "cold, ms": STAGES["cold"],
    "cold with screening, ms": Stage(False, True, False),
    "from the store, ms": STAGES["+ set aside"],
}
REUSE_ROWS, REUSE_CANDIDATES = 1000, 30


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


def reuse(folder: Path) -> Iterator[Row]:
    """What the store's warm starts buy each family and sampler, on the default spaces."""
    X, y = map(scale, load(folder, "abalone", REUSE_ROWS + 300))
    split = np.split(np.arange(len(y)), [REUSE_ROWS])
    for (name, family), sampler in product(MODELS.items(), ("random", "pso", "optuna")):
        target = y > 0 if is_classifier(family()) else y
        search = SearchCV(family(), name, sampler, REUSE_CANDIDATES, cv=[split], random_state=0)
        search.set_params(n_jobs=1, refit=False)
        trials = _sources_first(search.fit(X, target).trials_)
        places: dict[int | None, int] = {each.number: at for at, each in enumerate(trials)}
        steps = [Step(trial.params, places.get(trial.source_trial)) for trial in trials]
        resolve = Resolver(family()).resolve
        models = [resolve(step.params).model for step in steps]
        data = family().prepare(X[split[0]], target[split[0]], held_out=X[split[1]])
        times = dict.fromkeys(REUSE_STAGES, math.inf)
        with blas_threads(1):
            for _, (label, stage) in product(range(2), REUSE_STAGES.items()):
                seconds = timed(partial(_walk, models, steps, data, stage))[1]
                times[label] = min(times[label], 1000 * seconds)
        plain, screened, reused = times.values()
        row = {"model": family.__name__, "sampler": sampler, **times}
        yield row | {"× cold": plain / reused, "× cold with screening": screened / reused}


def _sources_first(trials: Sequence[TrialResult]) -> list[TrialResult]:
    by_number: dict[int | None, TrialResult] = {trial.number: trial for trial in trials}
    needs = {number: {trial.source_trial} - {None} for number, trial in by_number.items()}
    return [by_number[number] for number in TopologicalSorter(needs).static_order()]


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
