"""After the search: fit the winner on all rows, test it, advise, and write the run's results."""

import time
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from rayscreen.deploy import modelfile
from rayscreen.deploy.predictor import Predictor
from rayscreen.runs import folder as files
from rayscreen.runs.assessment import (
    BOOSTING,
    Assessment,
    Trained,
    assess,
    fit,
    train,
)
from rayscreen.runs.blending import Choice, choose
from rayscreen.runs.explanation import (
    Importance,
    leading_columns,
    permutation_importance,
    response_curves,
    worst_rows,
)
from rayscreen.runs.folder import COVERAGE, Summary
from rayscreen.runs.interrupts import interrupts
from rayscreen.runs.job import Job
from rayscreen.runs.metrics import Predictions
from rayscreen.runs.package import build_predictor
from rayscreen.runs.preparation import describe_kind
from rayscreen.search.pipeline import feature_steps, unwrap
from rayscreen.search.records import SearchOutcome
from rayscreen.search.space import Edge
from rayscreen.system.files import safe_cell

GRACE_SECONDS = 2.0  # of optional work after Ctrl-C

# When to advise
FLAT_SHARE = 0.01  # predictions that vary less than this share of the target are a constant
SAMPLE_ROWS = 500
FEW_TEST_ROWS = 50
LOW_COVERAGE = 0.75
FEW_TEST_GROUPS = 10
MANY_LOST_SHARE = 0.2


@dataclass
class Findings:
    """Filled in step by step, so that Ctrl-C keeps whatever is known by then."""

    interrupted: bool
    choice: Choice
    fitted: list[tuple[Any, float]] = field(default_factory=list)
    assessment: Assessment | None = None
    importance: Importance = field(default_factory=Importance)

    @property
    def predictions(self) -> dict[str, Predictions]:
        """By part of the table, each by a model that was fitted without its row."""
        tested = self.assessment.predictions if self.assessment else None
        parts = {"test": tested, "tuning": self.choice.out_of_fold}
        return {part: each for part, each in parts.items() if each is not None}


def conclude(job: Job, outcome: SearchOutcome, nested: list[Trained], folder: Path) -> Summary:
    """`nested` holds the winner of each outer fold. The model file is written first."""
    interrupted = outcome.stopped_by == "interrupt" or interrupts.received
    findings = Findings(interrupted, Choice([(outcome.best, 1.0)]))
    if job.blends and not interrupted:
        with _until_interrupted(findings):
            findings.choice = choose(job, job.plan.main, outcome, blend=True)
    started = time.monotonic()
    findings.fitted = fit(job, findings.choice, job.all_rows)
    findings.interrupted |= interrupts.received
    with _until_interrupted(findings):
        _investigate(job, outcome, nested, findings, time.monotonic() - started)
    model = _package(job, outcome, findings)
    modelfile.save(model, folder / files.MODEL)
    files.write_text(folder / files.PREDICTIONS, _predictions_table(job, findings, model))
    summary = _summarise(job, outcome, findings, model)
    files.write_record(folder / files.SUMMARY, summary)
    return summary


@contextmanager
def _until_interrupted(findings: Findings) -> Iterator[None]:
    try:
        with interrupts.allowed():
            yield
    except KeyboardInterrupt:
        findings.interrupted = interrupts.received = True


def _investigate(
    job: Job, outcome: SearchOutcome, nested: list[Trained], found: Findings, fit_seconds: float
) -> None:
    main = job.plan.main

    def has_time_for(fits: int) -> bool:
        return not found.interrupted or fits * fit_seconds <= GRACE_SECONDS

    tested = nested
    if len(main.test) and has_time_for(1):
        tested = [train(job, found.choice, (main.tuning, main.test))]
    if tested:
        found.assessment = assess(job, tested)
    if not has_time_for(2 + len(main.one_round)):
        return
    if found.choice.out_of_fold is None:
        found.choice = choose(job, main, outcome, blend=False)
    probed = tested[-1] if tested else train(job, found.choice, main.folds[-1])
    found.importance = permutation_importance(job, probed)


def _package(job: Job, outcome: SearchOutcome, findings: Findings) -> Predictor:
    dataset, known = job.dataset, findings.choice.out_of_fold
    residuals = None
    if known is not None and not job.classification:
        residuals = dataset.target[known.rows] - known.values
    metadata = {
        "model": _model_name(job, outcome),
        "best_params": outcome.best.params,
        "members": _members(findings.choice),
        "metric": job.metric.label,
        "cv_score": job.metric.sign * outcome.best.score,
        "test_score": findings.assessment.score if findings.assessment else None,
        "rows_used": dataset.rows_used,
        "layout": dataset.layout,
    }
    return build_predictor(
        findings.fitted,
        features=dataset.features,
        y=dataset.target,
        target=dataset.target_name,
        residuals=residuals,
        predictions=None if known is None or job.classification else known.values,
        conventions=dataset.conventions,
        metadata=metadata,
    )


def _model_name(job: Job, outcome: SearchOutcome) -> str:
    return outcome.best.params.get("model", job.space.models[0])


def _predictions_table(job: Job, findings: Findings, model: Predictor) -> str:
    dataset, tables = job.dataset, []
    for part, predictions in findings.predictions.items():
        rows, values = predictions.rows, predictions.values
        columns = {"row": dataset.rows[rows], "part": part}
        columns |= {"actual": dataset.target[rows], "predicted": values}
        if model.max_coverage >= files.COVERAGE:
            columns["lower"], columns["upper"] = model.bounds(values, files.COVERAGE)
        columns |= {role: labels.array[rows] for role, labels in dataset.labels.items()}
        if dataset.weights is not None:
            columns["weight"] = dataset.weights[rows]
        tables.append(pd.DataFrame(columns).sort_values("row"))
    empty = pd.DataFrame(columns=["row", "part", "actual", "predicted"])
    table = pd.concat(tables or [empty], ignore_index=True)
    for name in table.select_dtypes(exclude=["number", "datetime"]):
        table[name] = table[name].map(safe_cell)
    return table.to_csv(index=False, lineterminator="\n")


def _summarise(job: Job, outcome: SearchOutcome, findings: Findings, model: Predictor) -> Summary:
    dataset, assessment = job.dataset, findings.assessment
    is_blend = len(findings.fitted) > 1
    leading = leading_columns(job, findings.importance)
    advice = _advise(job, outcome, model, assessment)
    if not all(unwrap(fitted)[1].converged_ for fitted, _ in findings.fitted):
        advice.append("The fit on all rows stopped short of its tolerance: try a lower range of C.")
    return Summary(
        best_params=outcome.best.params,
        cv_score=job.metric.sign * outcome.best.score,
        test_score=assessment.score if assessment else None,
        target=dataset.target_name,
        features=list(dataset.features.columns),
        rows_used=dataset.rows_used,
        rows_dropped=dataset.rows_dropped,
        model=_model_name(job, outcome),
        metric=job.metric.label,
        best_trial=outcome.best.number,
        trials=dict(Counter(result.status for result in outcome.results).most_common()),
        stopped_by="interrupt" if findings.interrupted else outcome.stopped_by,
        seconds=round(outcome.seconds, 3),
        rows_tested=len(assessment.predictions.rows) if assessment else 0,
        test_scores=assessment.scores if assessment else {},
        baselines=assessment.baselines if assessment else {},
        importance=findings.importance.measured,
        advice=advice,
        members=_members(findings.choice),
        single_test_score=assessment.single_score if assessment and is_blend else None,
        scales=_scales(job, findings.fitted),
        constant_columns=findings.importance.constant,
        responses=response_curves(job, model, leading),
        worst=worst_rows(job, findings.predictions, leading),
    )


def _members(choice: Choice) -> list[dict[str, Any]]:
    return [
        {
            "trial": trial.number,
            "weight": weight,
            "kind": describe_kind(trial.params),
            "params": trial.params,
        }
        for trial, weight in choice.members
    ]


def _scales(job: Job, fitted: list[tuple[Any, float]]) -> list[dict[str, Any]]:
    """Each column's share of the learnt scales, over the members that have any."""
    own = ((getattr(feature_steps(model)[0], "shares_", None), weight) for model, weight in fitted)
    if not (learnt := [(shares, weight) for shares, weight in own if shares is not None]):
        return []
    shares, weights = zip(*learnt, strict=True)
    columns = zip(job.dataset.features.columns, np.average(shares, 0, weights), strict=True)
    ranked = sorted(columns, key=lambda pair: -pair[1])
    return [{"column": name, "share": float(share)} for name, share in ranked]


def _advise(
    job: Job, outcome: SearchOutcome, model: Predictor, assessment: Assessment | None
) -> list[str]:
    """What the result should make its user do next."""
    advice = list(_about_lost_trials(outcome))
    if _is_constant(job, model):
        advice.append(_about_a_constant(job))
    elif assessment is not None:
        advice += _about_baselines(job, assessment)
        advice += _about_intervals(job, model, assessment.predictions)
    is_steered = outcome.sampler != "grid" and job.space.widens
    edges = [] if is_steered else job.space.edges(outcome.best.params)
    advice += [_about_an_edge(edge, job.dimension) for edge in edges]
    if assessment is not None and not job.plan.outer:
        advice += _about_a_small_test(job, assessment.predictions.rows)
    return advice


def _is_constant(job: Job, model: Predictor) -> bool:
    rows = np.random.default_rng(0).permutation(job.dataset.rows_used)[:SAMPLE_ROWS]
    features, target, _ = job.rows(rows)
    predicted = model.predict(features)
    if job.classification:
        return len(np.unique(predicted)) == 1
    return bool(predicted.std() <= FLAT_SHARE * target.std())


def _about_a_constant(job: Job) -> str:
    remedy = "--metric balanced_accuracy" if job.classification else "a smaller epsilon"
    return (
        "The winner predicts a constant. Check that the features can explain the target; if they "
        f"can, try more trials, {remedy}, or a space with larger C and a wider range of gamma."
    )


def _about_baselines(job: Job, assessment: Assessment) -> Iterator[str]:
    score, sign = assessment.score, job.metric.sign
    unbeaten = [
        name
        for name, baseline in assessment.baselines.items()
        if score is not None and baseline is not None and sign * score <= sign * baseline
    ]
    if unbeaten and unbeaten[0] not in ("ridge", BOOSTING):
        yield (
            f"On the test rows the winner is no better than always predicting the {unbeaten[0]}. "
            "Do not rely on it: look for better features or more rows."
        )
    elif "ridge" in unbeaten:
        yield (
            "On the test rows a plain ridge model is at least as good as the winner. "
            "Try more trials, or use a linear model."
        )
    if BOOSTING in unbeaten:
        yield (
            "On the test rows scikit-learn's gradient boosting is at least as good as the winner. "
            "Try more trials, or use a model of trees."
        )


def _about_intervals(job: Job, model: Predictor, tested: Predictions) -> Iterator[str]:
    if model.max_coverage < COVERAGE or len(tested.rows) < FEW_TEST_ROWS:
        return
    (lower, upper), actual = model.bounds(tested.values, COVERAGE), job.dataset.target[tested.rows]
    if (covered := np.mean((lower <= actual) & (actual <= upper))) < LOW_COVERAGE:
        yield (
            f"The {COVERAGE:.0%} intervals hold only {covered:.0%} of the test rows. Those differ "
            "from the tuning rows, as after a trend, so new rows may too."
        )


def _about_an_edge(edge: Edge, dimension: int) -> str:
    direction = "lower" if edge.side == "lowest" else "higher"
    span = f"{edge.low:.4g} to {edge.high:.4g}"
    if edge.name == "gamma":
        written = f"{edge.low * dimension:.4g} to {edge.high * dimension:.4g}"
        span = f"the space's {written}, divided by {dimension} features"
    return (
        f"The winner's {edge.name}, {edge.value:.4g}, is at the edge of its range ({span}), so a "
        f"{direction} one may be better. Widen the range in a copy of the space, and pass that to "
        "--space."
    )


def _about_a_small_test(job: Job, rows: np.ndarray) -> Iterator[str]:
    groups = job.dataset.groups
    remedy = "--nested 5 tests on many more."
    if groups is not None and (count := len(np.unique(groups[rows]))) < FEW_TEST_GROUPS:
        yield f"The test score rests on few groups ({count}). {remedy}"
    elif len(rows) < FEW_TEST_ROWS:
        yield f"The test score rests on few rows ({len(rows)}). {remedy}"


def _about_lost_trials(outcome: SearchOutcome) -> Iterator[str]:
    lost = [result for result in outcome.results if result.status not in ("ok", "pruned")]
    if len(lost) >= MANY_LOST_SHARE * len(outcome.results):
        status, _ = Counter(result.status for result in lost).most_common(1)[0]
        remedy = "raise --trial-time-limit" if status == "timed_out" else "narrow the space"
        yield (
            f"{len(lost)} of {len(outcome.results)} trials gave no score (most often: {status}). "
            f"See the column 'error' of trials.csv, and {remedy}."
        )
