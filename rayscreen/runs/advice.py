"""What a result should make its user do next."""

from collections import Counter
from collections.abc import Iterator

import numpy as np

from rayscreen.deploy.predictor import Predictor
from rayscreen.runs.assessment import Assessment
from rayscreen.runs.job import Job
from rayscreen.search.records import SearchOutcome
from rayscreen.search.space import Edge

FLAT_SHARE = 0.01  # predictions that vary less than this share of the target are a constant
SAMPLE_ROWS = 500
FEW_TEST_ROWS = 50
FEW_TEST_GROUPS = 10
MANY_LOST_SHARE = 0.2


def advise(
    job: Job, outcome: SearchOutcome, model: Predictor, assessment: Assessment | None
) -> list[str]:
    advice = list(_about_lost_trials(outcome))
    if _is_constant(job, model):
        advice.append(_about_a_constant(job))
    elif assessment is not None:
        advice += _about_baselines(job, assessment)
    edges = job.space.edges(outcome.best.params)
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
    if unbeaten and unbeaten[0] != "ridge":
        yield (
            f"On the test rows the winner is no better than always predicting the {unbeaten[0]}. "
            "Do not rely on it: look for better features or more rows."
        )
    elif unbeaten:
        yield (
            "On the test rows a plain ridge model is at least as good as the winner. "
            "Try more trials or --space thorough, or use a linear model."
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
