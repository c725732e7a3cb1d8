"""What explains a model: which columns it relies on, which way they act, and where it fails."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import pandas as pd

from rayscreen.deploy.predictor import Predictor
from rayscreen.runs.assessment import Trained, predict_encoded
from rayscreen.runs.job import Job
from rayscreen.runs.metrics import Predictions
from rayscreen.runs.splits import MIN_ROWS_FOR_A_SCORE

# Permutation importance
SHUFFLES_PER_COLUMN = 3
MAX_COLUMNS = 50
FEWEST_ROWS, MOST_ROWS = 200, 2000
OPERATIONS = 2e9  # between those limits, as many rows are used as this much arithmetic allows

# Response curves
LEADING_COLUMNS = 6
CURVE_QUANTILES = np.linspace(0.02, 0.98, 13)  # the tails hold too few rows to trust a curve
CURVE_ROWS = 10, 100  # the fewest and the most that a curve averages over
CURVE_OPERATIONS = 3e8

WORST_ROWS = 10


@dataclass(frozen=True)
class Importance:
    measured: list[dict[str, Any]] = field(default_factory=list)  # most important first
    constant: list[str] = field(default_factory=list)  # among the rows, so no shuffle changes them


def permutation_importance(job: Job, winner: Trained) -> Importance:
    """The columns with their mean loss of score and its deviation.

    scikit-learn's version would encode the whole table again for every shuffle, and has no limit on
    the number of columns. Here the rows are encoded once and a column's features move together.
    """
    encoding, machine = winner.predictor.encoding, winner.predictor.machine
    random = np.random.default_rng(0)
    shuffles = SHUFFLES_PER_COLUMN * min(len(encoding.names), MAX_COLUMNS)
    affordable = OPERATIONS / (shuffles * machine.operations)
    rows = random.permutation(winner.split[1])[: int(np.clip(affordable, FEWEST_ROWS, MOST_ROWS))]
    features = encoding.transform(job.rows(rows)[0])
    reference = job.score(predict_encoded(machine, features, rows))
    if reference is None or len(rows) < MIN_ROWS_FOR_A_SCORE:
        return Importance()

    def loss(block: np.ndarray) -> float:
        shuffled = features.copy()
        shuffled[:, block] = random.permutation(features[:, block])
        score = job.score(predict_encoded(machine, shuffled, rows))
        return np.nan if score is None else job.metric.sign * (reference - score)

    owners = np.asarray(encoding.owners)
    varies = np.bincount(owners, np.ptp(features, axis=0) > 0, len(encoding.names)) > 0
    found: list[dict[str, Any]] = []
    likeliest = _likeliest_columns(features, owners, machine.expansion(features))
    for column in np.sort(likeliest[varies[likeliest]][:MAX_COLUMNS]):
        losses = np.array([loss(owners == column) for _ in range(SHUFFLES_PER_COLUMN)])
        if np.isfinite(losses).all():
            mean, std = float(losses.mean()), float(losses.std())
            found.append({"column": encoding.names[column], "mean": mean, "std": std})
    return Importance(
        sorted(found, key=lambda entry: -entry["mean"]),
        [encoding.names[column] for column in np.flatnonzero(~varies)],
    )


def _likeliest_columns(features: np.ndarray, owners: np.ndarray, outputs: np.ndarray) -> np.ndarray:
    """The columns, by how much they correlate with the model's outputs."""
    deviations = features.std(axis=0)
    covariances = np.abs(features.T @ (outputs - outputs.mean(axis=0))).max(axis=1)
    strength = np.zeros(owners.max() + 1)
    np.maximum.at(strength, owners, covariances / np.where(deviations > 0, deviations, np.inf))
    return np.argsort(-strength, kind="stable")


def leading_columns(job: Job, importance: Importance) -> list[str]:
    measured = [entry["column"] for entry in importance.measured]
    return list(dict.fromkeys([*measured, *job.dataset.features.columns]))[:LEADING_COLUMNS]


def response_curves(job: Job, model: Predictor, columns: Sequence[str]) -> list[dict[str, Any]]:
    """Partial dependence: the mean prediction, or each class's share, with one column set.

    A date has none, as a few of its values would fall anywhere on its cycles.
    """
    table, encoding, machine = job.dataset.features, model.encoding, model.machine
    affordable = CURVE_OPERATIONS / (LEADING_COLUMNS * len(CURVE_QUANTILES) * machine.operations)
    rows = np.random.default_rng(0).permutation(len(table))[: int(np.clip(affordable, *CURVE_ROWS))]
    background, responses = encoding.transform(table.iloc[rows]), []
    for name in columns:
        kind = model.kinds[name]
        if kind == "date" or len(examples := _examples(table[name], kind == "text")) < 2:
            continue
        block = np.asarray(encoding.owners) == encoding.names.index(name)
        features = np.tile(background, (len(examples), 1))
        settings = encoding.transform(table.iloc[examples])[:, block]
        features[:, block] = np.repeat(settings, len(rows), axis=0)
        predicted = machine.decide(machine.expansion(features)).reshape(len(examples), -1)
        curves = {"mean": predicted}
        if model.classes is not None:
            curves = {str(label): predicted == label for label in model.classes}
        means = {label: each.mean(axis=1).tolist() for label, each in curves.items()}
        if np.isfinite(list(means.values())).all():
            values = table[name].iloc[examples].map(str if kind == "text" else float).tolist()
            responses.append({"column": name, "values": values, "curves": means})
    return responses


def _examples(column: pd.Series, is_text: bool) -> np.ndarray:
    """A row for each value to try: the commonest categories, or numbers in rising order."""
    known = column.reset_index(drop=True).dropna()
    if is_text:
        known = known[known.isin(known.value_counts().index[: len(CURVE_QUANTILES)])].astype(str)
    elif known.nunique() > len(CURVE_QUANTILES):
        known = known[known.isin(known.quantile(CURVE_QUANTILES, interpolation="nearest"))]
    return known.drop_duplicates().sort_values().index.to_numpy()


def worst_rows(
    job: Job, parts: dict[str, Predictions], columns: Sequence[str]
) -> list[dict[str, Any]]:
    """The largest errors or, of wrong classes, the surest. A row counts in its first part."""
    dataset, tables = job.dataset, []
    for part, each in parts.items():
        actual = dataset.target[each.rows]
        if job.classification:
            error = (actual != each.values) * (1 if each.margins is None else np.abs(each.margins))
        else:
            error = np.abs(actual - each.values)
        own = {"part": part, "actual": actual, "predicted": each.values, "error": error}
        tables.append(pd.DataFrame({"row": dataset.rows[each.rows], **own}, each.rows))
    if not tables:
        return []
    table = pd.concat(tables).drop_duplicates("row")
    worst = table[table.error.between(0, np.inf, "neither")].nlargest(WORST_ROWS, "error")
    cells = dataset.features.iloc[worst.index][list(columns)]
    dates = cells.select_dtypes(["datetime", "datetimetz"]).columns
    cells = cells.astype(dict.fromkeys(dates, "str")).astype(object).where(cells.notna(), None)
    records = zip(
        worst.drop(columns="error").to_dict("records"), cells.to_dict("records"), strict=True
    )
    return [record | {"cells": own} for record, own in records]
