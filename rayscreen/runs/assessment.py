"""Scoring a winner, and two simple baselines, on rows that no search has seen."""

from dataclasses import dataclass
from typing import Any

import numpy as np
from sklearn.dummy import DummyClassifier, DummyRegressor
from sklearn.linear_model import RidgeClassifierCV, RidgeCV

from rayscreen.deploy.machine import Machine
from rayscreen.deploy.predictor import Predictor
from rayscreen.runs.encoder import TableEncoder
from rayscreen.runs.job import Job
from rayscreen.runs.metrics import Predictions
from rayscreen.runs.package import build_predictor
from rayscreen.runs.splits import Rows, Split
from rayscreen.search.records import Params

RIDGE_PENALTIES = np.logspace(-3, 5, 17)


@dataclass(frozen=True)
class Trained:
    """A winner fitted on one side of a split."""

    predictor: Predictor
    split: Split


@dataclass(frozen=True)
class Assessment:
    predictions: Predictions
    score: float | None
    scores: dict[str, float | None]
    baselines: dict[str, float | None]


def train(job: Job, params: Params, split: Split) -> Trained:
    return Trained(build_predictor(fit(job, params, split[0])), split)


def fit(job: Job, params: Params, rows: Rows) -> Any:
    return job.objective(job.plan.main).refit(params, *job.rows(rows))


def assess(job: Job, winners: list[Trained]) -> Assessment:
    """Score the predictions of all the winners together, each on its own test rows."""
    predictions = _pooled([_predict_test_rows(job, winner) for winner in winners])
    baselines = [_baseline_predictions(job, winner.split) for winner in winners]
    return Assessment(
        predictions,
        job.score(predictions),
        {metric.label: job.score(predictions, metric) for metric in job.metrics.values()},
        {name: job.score(_pooled([each[name] for each in baselines])) for name in baselines[0]},
    )


def predict_encoded(machine: Machine, features: np.ndarray, rows: Rows) -> Predictions:
    outputs = machine.expansion(features)
    is_binary = machine.classes is not None and len(machine.classes) == 2
    margins = machine.decision_function(outputs) if is_binary else None
    return Predictions(rows, machine.decide(outputs), margins)


def _predict_test_rows(job: Job, winner: Trained) -> Predictions:
    rows = winner.split[1]
    features = winner.predictor.encoding.transform(job.rows(rows)[0])
    return predict_encoded(winner.predictor.machine, features, rows)


def _baseline_predictions(job: Job, split: Split) -> dict[str, Predictions]:
    fitted, scored = split
    frame, target, weights = job.rows(fitted)
    encoder = TableEncoder().fit(frame)
    known, new = encoder.transform(frame), encoder.transform(job.rows(scored)[0])
    if not job.classification:
        regressors = {"mean": DummyRegressor(), "ridge": RidgeCV(RIDGE_PENALTIES)}
        return {
            name: Predictions(scored, model.fit(known, target, weights).predict(new))
            for name, model in regressors.items()
        }
    majority = DummyClassifier().fit(known, target, weights)
    ridge = RidgeClassifierCV(RIDGE_PENALTIES).fit(known, target, weights)
    margins = ridge.decision_function(new) if len(ridge.classes_) == 2 else None
    return {
        "majority": Predictions(scored, majority.predict(new), np.zeros(len(scored))),
        "ridge": Predictions(scored, ridge.predict(new), margins),
    }


def _pooled(parts: list[Predictions]) -> Predictions:
    margins = [part.margins for part in parts if part.margins is not None]
    return Predictions(
        np.concatenate([part.rows for part in parts]),
        np.concatenate([part.values for part in parts]),
        np.concatenate(margins) if len(margins) == len(parts) else None,
    )
