"""Testing a winner on rows that no search has seen: its scores and baselines."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from sklearn.compose import TransformedTargetRegressor
from sklearn.dummy import DummyClassifier, DummyRegressor
from sklearn.ensemble import HistGradientBoostingClassifier, HistGradientBoostingRegressor
from sklearn.linear_model import RidgeClassifierCV, RidgeCV
from threadpoolctl import threadpool_limits

from rayscreen.deploy.blend import Blend, blend, members_of
from rayscreen.deploy.machine import Machine
from rayscreen.deploy.predictor import Predictor
from rayscreen.runs.blending import Choice
from rayscreen.runs.encoder import TableEncoder
from rayscreen.runs.job import Job
from rayscreen.runs.metrics import Predictions
from rayscreen.runs.package import build_predictor
from rayscreen.runs.preparation import learn_scales
from rayscreen.runs.splits import Rows, Split, Stage
from rayscreen.search.evaluation import refit
from rayscreen.search.objective import Objective
from rayscreen.search.records import SAMPLE, Params
from rayscreen.system.threads import available_cores, side_by_side

RIDGE_PENALTIES = np.logspace(-3, 5, 17)
MOST_ROWS_SIDE_BY_SIDE = 50_000  # beyond it, each fit may take its whole budget of memory
BOOSTING = "gradient boosting"
MOST_BOOSTED_CELLS = 25_000_000  # times classes; beyond it, that baseline would take minutes


@dataclass(frozen=True)
class Trained:
    """A winner fitted on one side of a split."""

    predictor: Predictor
    split: Split


@dataclass(frozen=True)
class Assessment:
    predictions: Predictions
    score: float | None
    single_score: float | None  # of the best trial without the rest of its blend
    scores: dict[str, float | None]
    baselines: dict[str, float | None]


def train(job: Job, choice: Choice, split: Split) -> Trained:
    return Trained(build_predictor(fit(job, choice, split[0])), split)


def fit(job: Job, choice: Choice, rows: Rows) -> list[tuple[Any, float]]:
    """Each member fitted on these rows, with its weight."""
    objective = job.objective(Stage(rows, rows[:0], [(rows, rows[:1])], pooled=False))
    whole = [{k: v for k, v in trial.params.items() if k != SAMPLE} for trial, _ in choice.members]
    learn_scales(objective, whole)
    weights = (weight for _, weight in choice.members)
    return list(zip(_refit_all(objective, whole), weights, strict=True))


def _refit_all(objective: Objective, members: list[Params]) -> list[Any]:
    """Side by side, as one fit keeps a second core only partly busy."""
    if len(members) == 1 or objective.data.n_rows > MOST_ROWS_SIDE_BY_SIDE:
        return [refit(objective, params) for params in members]
    threads = max(available_cores() // len(members), 1)
    return side_by_side(
        lambda params, cancel: refit(objective, params, threads, cancel=cancel),
        members,
        min(available_cores(), len(members)),
    )


def assess(job: Job, winners: list[Trained]) -> Assessment:
    """Score the predictions of all the winners together, each on its own test rows."""
    together, alone = zip(*(_predict_test_rows(job, winner) for winner in winners), strict=True)
    predictions = _pooled(together)
    baselines = [_baseline_predictions(job, winner.split) for winner in winners]
    names = [name for name in baselines[0] if all(name in each for each in baselines)]
    return Assessment(
        predictions,
        job.score(predictions),
        job.score(_pooled(alone)),
        {metric.label: job.score(predictions, metric) for metric in job.metrics.values()},
        {name: job.score(_pooled([each[name] for each in baselines])) for name in names},
    )


def predict_encoded(machine: Machine | Blend, features: np.ndarray, rows: Rows) -> Predictions:
    return Predictions.decided(machine, machine.expansion(features), rows)


def _predict_test_rows(job: Job, winner: Trained) -> tuple[Predictions, Predictions]:
    """Those of the winner, and of its first member alone."""
    rows, machine = winner.split[1], winner.predictor.machine
    features = winner.predictor.encoding.transform(job.rows(rows)[0])
    first = blend([replace(members_of(machine)[0], weight=1.0)])
    return predict_encoded(machine, features, rows), predict_encoded(first, features, rows)


def _baseline_predictions(job: Job, split: Split) -> dict[str, Predictions]:
    fitted, scored = split
    frame, target, weights = job.rows(fitted)
    encoder = TableEncoder().fit(frame)
    known, new = encoder.transform(frame), encoder.transform(job.rows(scored)[0])
    models: dict[str, Any] = {"mean": DummyRegressor(), "ridge": RidgeCV(RIDGE_PENALTIES)}
    boosting, classes = HistGradientBoostingRegressor, 0
    if job.classification:
        models = {"majority": DummyClassifier(), "ridge": RidgeClassifierCV(RIDGE_PENALTIES)}
        boosting, classes = HistGradientBoostingClassifier, len(np.unique(target))
    if known.size * max(classes - 1, 1) <= MOST_BOOSTED_CELLS:
        trees = boosting(early_stopping=False, random_state=0)
        models[BOOSTING] = trees if job.classification else _near_one(trees, target)

    def predict(model: Any) -> Predictions:
        model.fit(known, target, sample_weight=weights)
        decide = getattr(model, "decision_function", lambda rows: np.zeros(len(rows)))
        return Predictions(scored, model.predict(new), decide(new) if classes == 2 else None)

    # OpenMP's threads spin while they wait, which on a busy machine is far slower than one.
    with threadpool_limits(1, "openmp"):
        return {name: predict(model) for name, model in models.items()}


def _near_one(model: Any, target: np.ndarray) -> TransformedTargetRegressor:
    """Boosting's gradients are float32, which a target may outrange. Powers of two lose nothing."""
    _, power = np.frexp(np.abs(target).max())
    return TransformedTargetRegressor(
        model, func=lambda y: np.ldexp(y, -power), inverse_func=lambda y: np.ldexp(y, power)
    )


def _pooled(parts: Sequence[Predictions]) -> Predictions:
    margins = [part.margins for part in parts if part.margins is not None]
    return Predictions(
        np.concatenate([part.rows for part in parts]),
        np.concatenate([part.values for part in parts]),
        np.concatenate(margins) if len(margins) == len(parts) else None,
    )
