"""Training and scoring one candidate on one fold, and summing up its folds."""

import math
from dataclasses import dataclass, field
from statistics import fmean
from typing import Any

import numpy as np

from rayscreen.errors import RayscreenError
from rayscreen.models.training import Fit
from rayscreen.qp.problem import Array, Start
from rayscreen.search import formulas, racing, wrappers
from rayscreen.search.folds import Fold, scoring_rows, take
from rayscreen.search.objective import Objective
from rayscreen.search.records import Status, Task, TrialResult
from rayscreen.search.scoring import Answers
from rayscreen.system import clock


@dataclass(slots=True)
class FoldResult:
    """Not frozen, as making a frozen one is a visible share of a small fit."""

    status: Status = "ok"
    scores: dict[str, float] = field(default_factory=dict)
    train_scores: dict[str, float] = field(default_factory=dict)
    fit_time: float = 0.0
    solve_time: float = 0.0  # the part of fit_time that is not preprocessing
    score_time: float = 0.0
    loss_parts: list[float] = field(default_factory=list)  # in a race
    starts: tuple[Start, ...] = ()
    proved: float = 0.0
    set_aside: float = 0.0
    answers: Any = None  # for a pooled score: predictions, decision values and classes
    exception: Exception | None = None


def held_out(fit: Fit) -> Array:
    """The final estimator's predictions for the fold's test rows."""
    assert fit.held_out is not None
    return fit.machine.decide(fit.held_out)


def _decisions(fit: Fit) -> Array:
    assert fit.held_out is not None
    return fit.machine.decision_function(fit.held_out)


def score_fit(objective: Objective, model: Any, fold: Fold, fit: Fit) -> FoldResult:
    if fit.timed_out:
        return FoldResult("timed_out")
    began, scoring = clock.now(), objective.scoring
    status: Status = "ok" if fit.converged else "unconverged"
    result = FoldResult(status, starts=fit.starts, proved=fit.proved, set_aside=fit.set_aside)
    predicted = fitted = None
    if objective.train_scores or (scoring.needs_estimator and not objective.pooled):
        fitted = fold.preprocessing.around(model, fold.data, fit)
    if scoring.needs_predictions or objective.pooled:
        predicted = fold.preprocessing.restore(held_out(fit))
    errors: list[Exception] = []
    if objective.pooled:
        decisions = _decisions(fit) if fold.classifier else None
        result.answers = (predicted, decisions, fit.machine.classes)
    else:
        result.scores, errors = scoring.score(fold.test, predicted, fitted)
    result.score_time = clock.now() - began
    if objective.train_scores:
        if scoring.needs_predictions:
            final = wrappers.unwrap(fitted)[1]
            predicted = fold.preprocessing.restore(final.predict(fold.train_features))
        result.train_scores, more = scoring.score(fold.train, predicted, fitted)
        errors += more
    result.exception = errors[0] if errors else None
    return result


def loss_parts(objective: Objective, fold: Fold, fit: Fit, scores: dict[str, float]) -> list[float]:
    """What a race compares: the steering score's loss on this fold, by runs of rows."""
    scoring, truth = objective.scoring, fold.test.truth
    predicted = fold.preprocessing.restore(held_out(fit))
    if fold.classifier:
        losses = (truth != predicted).astype(float)
    else:
        losses = formulas.row_losses(scoring.metric, truth, predicted)
    if (weights := scoring.weights(fold.test)) is not None:
        losses *= weights
    loss = scoring.loss(scores[scoring.primary(scores)])
    return racing.split_loss(losses, loss, min(racing.PARTS, objective.test_rows))


def standing_of(objective: Objective, result: TrialResult) -> racing.Standing | None:
    scores = result.test_scores
    steering = scores[objective.scoring.primary(scores)] if scores else []
    return racing.make_standing(steering, result.loss_parts)


def sum_up(objective: Objective, task: Task, folds: list[FoldResult], **known: Any) -> TrialResult:
    """A trial's result. `known` gives fields of it, and may say that its status is "pruned"."""
    test_scores = _by_name([fold.scores for fold in folds])
    worst = known.pop("status", None) or _worst(folds)
    exception = next((fold.exception for fold in folds if fold.exception), None)
    means: dict[str, float] = {}
    if worst == "ok" and objective.pooled:
        means, errors = _pooled_scores(objective, task, folds)
        exception = errors[0] if errors else exception
    elif worst == "ok":
        means = {name: sum(scores) / len(scores) for name, scores in test_scores.items()}
    score = means.get(objective.scoring.primary(means), math.nan) if means else math.nan
    if worst == "ok" and not math.isfinite(score):
        worst, exception = "failed", exception or RayscreenError(f"the score is {score}")
    solved = [fold for fold in folds if fold.starts] or [FoldResult()]
    return TrialResult(
        task.candidate.number,
        task.candidate.params,
        worst,
        score if worst == "ok" else math.nan,
        means,
        test_scores,
        _by_name([fold.train_scores for fold in folds]),
        [fold.fit_time for fold in folds],
        [fold.score_time for fold in folds],
        loss_parts=[fold.loss_parts for fold in folds] if folds[0].loss_parts else [],
        screened_proved=fmean([fold.proved for fold in solved]),
        screened_set_aside=fmean([fold.set_aside for fold in solved]),
        error=_CAUSES.get(worst, "") if exception is None else describe(exception),
        **known,
    )


_CAUSES = {
    "timed_out": "stopped at the time limit for one trial (are the features scaled?)",
    "unconverged": "the solver stopped before it converged",
}


def describe(error: BaseException) -> str:
    """One line."""
    text = " ".join(str(error).split())
    return text if isinstance(error, RayscreenError) else f"{type(error).__name__}: {text}"


def _worst(folds: list[FoldResult]) -> Status:
    found = {fold.status for fold in folds}
    order: tuple[Status, ...] = ("failed", "timed_out", "unconverged")
    return next((status for status in order if status in found), "ok")


def _by_name(folds: list[dict[str, float]]) -> dict[str, list[float]]:
    names = dict.fromkeys(name for scores in folds for name in scores)
    return {name: [scores.get(name, math.nan) for scores in folds] for name in names}


def _pooled_scores(
    objective: Objective, task: Task, folds: list[FoldResult]
) -> tuple[dict[str, float], list[Exception]]:
    predictions, decisions, classes = zip(*(fold.answers for fold in folds), strict=True)
    predicted, classifier = np.concatenate(predictions), classes[0] is not None
    rows = np.concatenate([test for _, test in objective.folds])
    X = take(objective.X, rows) if objective.scoring.needs_estimator else None
    # A fold that lacks a class has other decision values, which cannot be pooled.
    alike = classifier and all(np.array_equal(classes[0], others) for others in classes)
    answers = Answers(
        task.setup.model,
        predicted,
        np.concatenate(decisions) if alike else None,
        np.unique(objective.truth) if classifier else None,
    )
    return objective.scoring.score(scoring_rows(objective, rows, X, classifier), predicted, answers)
