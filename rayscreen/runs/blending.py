"""Choosing what to fit in the end: the best trial, or a small blend of the best of each kind."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from rayscreen.deploy.machine import Decider
from rayscreen.runs.job import Job
from rayscreen.runs.metrics import Predictions
from rayscreen.runs.preparation import best_of_each_kind
from rayscreen.runs.splits import Stage
from rayscreen.search.out_of_fold import out_of_fold
from rayscreen.search.records import SearchOutcome, TrialResult

MOST_KINDS = 7  # that are tried: each costs a fit on every fold
MOST_MEMBERS = 4  # each costs its own prediction time
PICKS = 12  # so the weights are twelfths, or coarser
LEAST_GAIN = 0.002  # the share of the error that a member must remove to keep its place


@dataclass(frozen=True)
class Choice:
    """The members with their weights, the best trial first, and their out-of-fold predictions."""

    members: list[tuple[TrialResult, float]]
    out_of_fold: Predictions | None = None


@dataclass(frozen=True)
class _Margins(Decider):
    """Reads summed outputs as a blend does."""

    classes: np.ndarray | None
    rule = "sign"


def choose(job: Job, stage: Stage, outcome: SearchOutcome, blend: bool) -> Choice:
    trials = best_of_each_kind(outcome.results)[:MOST_KINDS] if blend else [outcome.best]
    folds = out_of_fold(job.objective(stage, stage.one_round), [trial.params for trial in trials])
    rows = np.concatenate([scored for _, scored in stage.one_round])
    classes = [own for own, _ in folds[0]]
    if not all(np.array_equal(own, classes[0]) for each in folds for own, _ in each):
        # A fold that lacks a class has other margins.
        values = [_Margins(own).decide(outputs) for own, outputs in folds[0]]
        return Choice([(trials[0], 1.0)], Predictions(rows, np.concatenate(values)))
    outputs = np.array([np.concatenate([values for _, values in each]) for each in folds])

    def predictions(weights: np.ndarray) -> Predictions:
        return Predictions.decided(_Margins(classes[0]), np.tensordot(weights, outputs, 1), rows)

    def error(weights: np.ndarray) -> float:
        score = job.score(predictions(weights))
        return np.inf if score is None else score if job.metric.lower_is_better else 1 - score

    weights = blend_weights(error, len(trials))
    members = [(trial, float(w)) for trial, w in zip(trials, weights, strict=True) if w]
    return Choice(members, predictions(weights))


def blend_weights(error: Callable[[np.ndarray], float], count: int) -> np.ndarray:
    """Greedy picks with repeats, from the first model on, less those that earn too little."""
    weights, least = _greedy(error, np.ones(count, bool))
    while len(others := np.flatnonzero(weights[1:]) + 1):
        without = (_greedy(error, (weights > 0) & (np.arange(count) != each)) for each in others)
        smaller, its_error = min(without, key=lambda pair: pair[1])
        if len(others) < MOST_MEMBERS and its_error > least * (1 + LEAST_GAIN):
            break
        weights, least = smaller, its_error
    return weights


def _greedy(error: Callable[[np.ndarray], float], allowed: np.ndarray) -> tuple[np.ndarray, float]:
    """The best weights on the way, and their error."""
    one_each = np.eye(len(allowed))
    picked = one_each[0]
    best = picked, error(picked)
    for count in range(2, PICKS + 1 if allowed[1:].any() else 0):
        errors = [error((picked + pick) / count) for pick in one_each[allowed]]
        picked = picked + one_each[allowed][np.argmin(errors)]
        if min(errors) < best[1]:
            best = picked / count, min(errors)
    return best
