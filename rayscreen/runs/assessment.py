"""Testing a winner on rows that no search has seen: its scores, baselines and column importance."""

from dataclasses import dataclass
from typing import Any

import numpy as np
from sklearn.dummy import DummyClassifier, DummyRegressor
from sklearn.linear_model import RidgeClassifierCV, RidgeCV

from rayscreen.deploy.machine import Expansion, Machine
from rayscreen.deploy.predictor import Predictor
from rayscreen.runs.encoder import TableEncoder
from rayscreen.runs.job import Job
from rayscreen.runs.metrics import Predictions
from rayscreen.runs.package import build_predictor
from rayscreen.runs.splits import MIN_ROWS_FOR_A_SCORE, Rows, Split, Stage
from rayscreen.search.evaluation import refit
from rayscreen.search.records import Params

RIDGE_PENALTIES = np.logspace(-3, 5, 17)

# Permutation importance
SHUFFLES_PER_COLUMN = 3
MAX_COLUMNS = 50
FEWEST_ROWS, MOST_ROWS = 200, 2000
OPERATIONS = 2e9  # between those limits, as many rows are used as this much arithmetic allows
KERNEL_OPERATIONS = 10  # what one kernel value costs, besides its distance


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
    return refit(job.objective(Stage(rows, rows[:0], [(rows, rows)], pooled=False)), params)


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


def _predict_encoded(machine: Machine, features: np.ndarray, rows: Rows) -> Predictions:
    outputs = machine.expansion(features)
    is_binary = machine.classes is not None and len(machine.classes) == 2
    margins = machine.decision_function(outputs) if is_binary else None
    return Predictions(rows, machine.decide(outputs), margins)


def _predict_test_rows(job: Job, winner: Trained) -> Predictions:
    rows = winner.split[1]
    features = winner.predictor.encoding.transform(job.rows(rows)[0])
    return _predict_encoded(winner.predictor.machine, features, rows)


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


def permutation_importance(job: Job, winner: Trained) -> list[dict[str, Any]]:
    """The columns with their mean loss of score and its deviation, most important first.

    scikit-learn's version would encode the whole table again for every shuffle, and has no limit on
    the number of columns. Here the rows are encoded once and a column's features move together.
    """
    encoding, machine = winner.predictor.encoding, winner.predictor.machine
    random = np.random.default_rng(0)
    shuffles = SHUFFLES_PER_COLUMN * min(len(encoding.names), MAX_COLUMNS)
    affordable = OPERATIONS / (shuffles * _operations_per_row(machine.expansion))
    rows = random.permutation(winner.split[1])[: int(np.clip(affordable, FEWEST_ROWS, MOST_ROWS))]
    features = encoding.transform(job.rows(rows)[0])
    intact = _predict_encoded(machine, features, rows)
    reference = job.score(intact)
    if reference is None or len(rows) < MIN_ROWS_FOR_A_SCORE:
        return []

    def loss(block: np.ndarray) -> float:
        shuffled = features.copy()
        shuffled[:, block] = random.permutation(features[:, block])
        score = job.score(_predict_encoded(machine, shuffled, rows))
        return np.nan if score is None else job.metric.sign * (reference - score)

    owners = np.asarray(encoding.owners)
    found: list[dict[str, Any]] = []
    for column in _likeliest_columns(features, owners, machine.expansion(features)):
        losses = np.array([loss(owners == column) for _ in range(SHUFFLES_PER_COLUMN)])
        if np.isfinite(losses).all():
            mean, std = float(losses.mean()), float(losses.std())
            found.append({"column": encoding.names[column], "mean": mean, "std": std})
    return sorted(found, key=lambda entry: -entry["mean"])


def _operations_per_row(expansion: Expansion) -> int:
    vectors = expansion.vectors
    kernel = 0 if vectors is None else vectors.size + KERNEL_OPERATIONS * vectors.shape[0]
    return 1 + kernel + expansion.weights.size


def _likeliest_columns(features: np.ndarray, owners: np.ndarray, outputs: np.ndarray) -> np.ndarray:
    """The MAX_COLUMNS columns that correlate most with the model's outputs."""
    deviations = features.std(axis=0)
    covariances = np.abs(features.T @ (outputs - outputs.mean(axis=0))).max(axis=1)
    strength = np.zeros(owners.max() + 1)
    np.maximum.at(strength, owners, covariances / np.where(deviations > 0, deviations, np.inf))
    return np.sort(np.argsort(-strength, kind="stable")[:MAX_COLUMNS])
