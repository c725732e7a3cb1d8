"""A search's trials as others show them: GridSearchCV's `cv_results_`, and an Optuna study."""

import math
from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import replace
from datetime import timedelta
from typing import TYPE_CHECKING, Any

import numpy as np

from rayscreen.errors import RayscreenError
from rayscreen.qp.problem import Array
from rayscreen.search.records import TrialResult
from rayscreen.search.samplers.optuna import new_study
from rayscreen.search.space import Space
from rayscreen.search.space.dimensions import describe_value, is_number, spans_decades

if TYPE_CHECKING:
    from optuna import Study
    from optuna.distributions import BaseDistribution
    from optuna.trial import FrozenTrial


def grid_rows(trials: tuple[TrialResult, ...], space: Space) -> tuple[TrialResult, ...]:
    """A row for every cell of a finished grid: one that is listed twice was solved only once."""
    grids = [branch.grid for branch in space.branches]
    if sum(grid.size for grid in grids) == len(trials):
        return trials
    solved, rows = {space.key(trial.params): trial for trial in trials}, []
    for params in (grid.at(index) for grid in grids for index in range(grid.size)):
        if (trial := solved.get(space.key(params))) is None:
            return trials
        rows.append(replace(trial, params=params))
    return tuple(rows)


def cv_results(
    trials: Sequence[TrialResult], n_folds: int, error_score: float, train_scores: bool
) -> dict[str, Any]:
    """GridSearchCV's keys in its order, then ours. Only an "ok" trial can rank above another."""
    results: dict[str, Any] = {}
    no_times = [0.0] * n_folds
    _summarise(results, "fit_time", np.array([t.fit_times or no_times for t in trials]))
    _summarise(results, "score_time", np.array([t.score_times or no_times for t in trials]))
    for name in dict.fromkeys(name for trial in trials for name in trial.params):
        results[f"param_{name}"] = _masked([trial.params for trial in trials], name)
    results["params"] = [trial.params for trial in trials]
    ok = np.array([trial.status == "ok" for trial in trials])
    failed = np.array([trial.status == "failed" for trial in trials])
    unfinished = np.array([trial.status in ("timed_out", "pruned") for trial in trials])
    erred = np.array([bool(trial.error) for trial in trials]) & (ok | failed)
    unscored = [math.nan] * n_folds

    def add(key: str, rows: list[list[float]]) -> None:
        scores = np.array(rows)
        scores[erred[:, None] & np.isnan(scores)] = error_score
        results.update({f"split{fold}_{key}": scores[:, fold] for fold in range(n_folds)})
        _summarise(results, key, np.where(unfinished[:, None], math.nan, scores))

    for name in dict.fromkeys(name for trial in trials for name in trial.means):
        add(f"test_{name}", [trial.test_scores.get(name, unscored) for trial in trials])
        means = np.array([trial.means.get(name, math.nan) for trial in trials])
        known = ok & ~np.isnan(means)  # a pooled score is not the mean of the folds'
        results[f"mean_test_{name}"][known] = means[known]
        results[f"rank_test_{name}"] = _ranks(np.where(ok, means, math.nan))
        if train_scores:
            add(f"train_{name}", [trial.train_scores.get(name, unscored) for trial in trials])
    results["status"] = np.array([trial.status for trial in trials], dtype=object)
    results["route"] = np.array([trial.route for trial in trials], dtype=object)
    sources = [-1 if trial.source_trial is None else trial.source_trial for trial in trials]
    results["source_trial"] = np.ma.masked_equal(sources, -1)
    results["screened_proved"] = np.array([trial.screened_proved for trial in trials])
    results["screened_set_aside"] = np.array([trial.screened_set_aside for trial in trials])
    return results


def without_unconverged(results: dict[str, Any]) -> dict[str, Any]:
    """For a `refit` callable, which must not choose by the mean of an unconverged trial."""
    inexact = results["status"] == "unconverged"
    summaries = ("mean_test_", "std_test_", "mean_train_", "std_train_")
    return {
        key: np.where(inexact, math.nan, values) if key.startswith(summaries) else values
        for key, values in results.items()
    }


def _summarise(results: dict[str, Any], key: str, values: Array) -> None:
    with np.errstate(invalid="ignore"):
        results[f"mean_{key}"], results[f"std_{key}"] = values.mean(axis=1), values.std(axis=1)


def _ranks(means: Array) -> Array:
    """Ties share the better rank, and NaN comes last."""
    losses = -np.where(np.isnan(means), -math.inf, means)
    return (np.searchsorted(np.sort(losses), losses) + 1).astype(np.int32)


def _masked(candidates: list[dict[str, Any]], name: str) -> Array:
    values = [params[name] for params in candidates if name in params]
    numeric = all(isinstance(value, int | float | np.number | np.bool_) for value in values)
    column = np.empty(len(candidates), np.array(values).dtype if numeric else object)
    for index, params in enumerate(candidates):
        column[index] = params.get(name, 0 if numeric else None)
    return np.ma.MaskedArray(column, mask=[name not in params for params in candidates])


def to_study(
    trials: Iterable[TrialResult],
    *,
    storage: Any = None,
    name: str = "rayscreen",
) -> "Study":
    """A new study of the trials: in memory, or in `storage`, such as "sqlite:///study.db"."""
    from optuna.exceptions import DuplicatedStudyError

    results = list(trials)
    values = defaultdict(list)
    for result in results:
        for parameter, value in result.params.items():
            values[parameter].append(describe_value(value))
    distributions = {parameter: _distribution(seen) for parameter, seen in values.items()}
    try:
        study = new_study(storage=storage, study_name=name)
    except DuplicatedStudyError:
        raise RayscreenError(f"the storage already has a study named {name!r}") from None
    study.add_trials(_trial(result, distributions) for result in results)
    return study


def _distribution(values: list[Any]) -> "BaseDistribution":
    from optuna.distributions import CategoricalDistribution, FloatDistribution, IntDistribution

    if not all(map(is_number, values)):
        return CategoricalDistribution(list(dict.fromkeys(values)))
    low, high = min(values), max(values)
    if all(isinstance(value, int) for value in values):
        return IntDistribution(low, high, log=spans_decades(low, high))
    return FloatDistribution(low, high, log=spans_decades(low, high))


def _trial(result: TrialResult, distributions: dict[str, "BaseDistribution"]) -> "FrozenTrial":
    from optuna.trial import TrialState, create_trial

    states = {"ok": TrialState.COMPLETE, "pruned": TrialState.PRUNED}
    trial = create_trial(
        state=states.get(result.status, TrialState.FAIL),
        value=result.score if result.status == "ok" else None,
        params={name: describe_value(value) for name, value in result.params.items()},
        distributions={name: distributions[name] for name in result.params},
        user_attrs={
            "trial": result.number,
            "status": result.status,
            "source_trial": result.source_trial,
            "screened_proved": result.screened_proved,
            "screened_set_aside": result.screened_set_aside,
        },
    )
    if trial.datetime_complete is not None:
        trial.datetime_start = trial.datetime_complete - timedelta(seconds=result.seconds)
    return trial
