"""Permutation importance: how much worse the score gets when one column is shuffled.

scikit-learn's version would encode the whole table again for every shuffle, and has no limit on
the number of columns. Here the rows are encoded once and a column's features move together.
"""

from typing import Any

import numpy as np

from rayscreen.deploy.machine import Expansion
from rayscreen.runs.assessment import Trained, predict_encoded
from rayscreen.runs.job import Job
from rayscreen.runs.plan import MIN_ROWS_FOR_A_SCORE

REPEATS = 3
MAX_COLUMNS = 50
FEWEST_ROWS, MOST_ROWS = 200, 2000
OPERATIONS = 2e9  # between those limits, as many rows are used as this much arithmetic allows
KERNEL_OPERATIONS = 10  # what one kernel value costs, besides its distance


def permutation_importance(job: Job, winner: Trained) -> list[dict[str, Any]]:
    """The columns with their mean loss of score and its deviation, most important first."""
    encoding, machine = winner.predictor.encoding, winner.predictor.machine
    random = np.random.default_rng(0)
    shuffles = REPEATS * min(len(encoding.names), MAX_COLUMNS)
    affordable = OPERATIONS / (shuffles * _operations_per_row(machine.expansion))
    rows = random.permutation(winner.split[1])[: int(np.clip(affordable, FEWEST_ROWS, MOST_ROWS))]
    features = encoding.transform(job.rows(rows)[0])
    intact = predict_encoded(machine, features, rows)
    reference = job.score(intact)
    if reference is None or len(rows) < MIN_ROWS_FOR_A_SCORE:
        return []

    def loss(block: np.ndarray) -> float:
        shuffled = features.copy()
        shuffled[:, block] = random.permutation(features[:, block])
        score = job.score(predict_encoded(machine, shuffled, rows))
        return np.nan if score is None else job.metric.sign * (reference - score)

    owners = np.asarray(encoding.owners)
    found: list[dict[str, Any]] = []
    for column in _likeliest_columns(features, owners, machine.expansion(features)):
        losses = np.array([loss(owners == column) for _ in range(REPEATS)])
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
