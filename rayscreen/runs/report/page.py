"""report.html: the views of a run put together, with plain words for their terms."""

import math
from collections import Counter
from pathlib import Path
from typing import Any

import jinja2

from rayscreen.errors import RayscreenError
from rayscreen.runs.folder import REPORT, RunInfo, Summary, read_info, read_summary, write_text
from rayscreen.runs.report import plot, views
from rayscreen.runs.report.views import HeldOutRows, TrialRow, read_predictions, read_trials

MAX_LEADERS = 1000
MAX_IMPORTANCES = 20
MAX_PROBLEMS = 10

MODELS = {
    "svr": "support vector regression",
    "tsvr": "twin support vector regression (Peng's)",
    "twsvr": "twin support vector regression",
    "svc": "support vector classifier",
    "twsvm": "twin support vector classifier",
}
PARAMETERS = {
    "model": "The family of model.",
    "kernel": "How the likeness of two rows is measured.",
    "C": "The cost of an error. Larger follows the data more closely.",
    "gamma": "How local the model is. Larger allows finer detail.",
    "epsilon": "Errors below this, in standard deviations of the target, cost nothing.",
    "ridge": "Smoothing. Larger gives a simpler model.",
    "degree": "The degree of the polynomial.",
    "coef0": "The weight of the polynomial's lower powers.",
    "class_weight": "How much each class counts.",
}
METRICS = {
    "RMSE": "the typical error, in the target's units, with large errors counting more",
    "MAE": "the average error, in the target's units",
    "MSE": "the average squared error",
    "R²": "the share of the target's variation that is explained: 1 is perfect, 0 is no skill",
    "MAPE": "the average error as a share of the actual value",
    "accuracy": "the share of rows given the right class",
    "balanced accuracy": "the share of rows given the right class, averaged over the classes",
    "macro F1": "precision and recall together, averaged over the classes: 1 is perfect",
    "MCC": "the correlation of predicted and actual classes: 1 is perfect, 0 is no skill",
    "ROC AUC": "how well the two classes are told apart: 1 is perfect, 0.5 is no skill",
}
BASELINES = {
    "mean": "Always the average",
    "ridge": "A linear model (ridge)",
    "majority": "Always the commonest class",
}
STATUSES = {
    "failed": "Failed",
    "timed_out": "Ran out of time",
    "unconverged": "Did not converge",
    "pruned": "Dropped early as hopeless",
}
STOPS = {
    "interrupt": "The search was interrupted",
    "time_budget": "The search used up its time budget",
}


def write_report(folder: Path) -> Path:
    """Write the folder's report, for a finished, stopped or running search, and give its path."""
    folder = Path(folder)
    info, summary, trials = read_info(folder), read_summary(folder), read_trials(folder)
    predictions = read_predictions(folder, info.classification) if summary else None
    template = _environment().get_template("report.html")
    try:
        page = template.render(
            info=info,
            summary=summary,
            **_search_context(info, summary, trials),
            **(_model_context(info, summary, predictions) if summary else {}),
        )
    except (TypeError, KeyError, AttributeError, jinja2.UndefinedError) as error:
        raise RayscreenError(f"{folder} has a damaged run.json or summary.json: {error}") from error
    write_text(folder / REPORT, page)
    return folder / REPORT


def _environment() -> jinja2.Environment:
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader("rayscreen.runs.report"),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.filters.update(number=plot.number, percent="{:.0%}".format, count="{:,}".format)
    words = {"MODELS": MODELS, "PARAMETERS": PARAMETERS, "METRICS": METRICS}
    environment.globals.update(frame=plot, words=words | {"STATUSES": STATUSES, "STOPS": STOPS})
    return environment


def _search_context(
    info: RunInfo, summary: Summary | None, trials: list[TrialRow]
) -> dict[str, Any]:
    sign = 1 if info.lower_is_better else -1
    # A resumed search adds trials before it replaces the summary.
    outdated = summary is not None and sum(summary.trials.values()) < len(trials)
    winner = summary.best_trial if summary and not outdated else None
    ranked = sorted(
        (trial for trial in trials if not math.isnan(trial.score)),
        key=lambda trial: (trial.number != winner, sign * trial.score, trial.number),
    )
    problems = Counter((trial.status, trial.error) for trial in trials if trial.status != "ok")
    context = {
        "trials": trials,
        "ranked": ranked,
        "outdated": outdated,
        "problems": problems.most_common(MAX_PROBLEMS),
    }
    if not ranked:
        return context
    names = dict.fromkeys(name for trial in ranked for name in trial.params)
    return context | {
        "leaders": ranked[:MAX_LEADERS],
        "parameters": sorted(names, key=lambda name: (name != "model", name != "kernel", name)),
        "families": views.families(ranked),
        "progress": views.progress_plot(ranked, info.metric),
        "maps": views.score_maps(ranked, info.metric),
        "screening": views.screening(ranked),
    }


def _model_context(
    info: RunInfo, summary: Summary, predictions: HeldOutRows | None
) -> dict[str, Any]:
    baselines = {BASELINES.get(name, name): s for name, s in summary.baselines.items()}
    important = sorted(summary.importance, key=lambda entry: -entry["mean"])[:MAX_IMPORTANCES]
    context = {
        "predictions": predictions,
        "comparison": views.bars({"This model": summary.test_score} | baselines),
        "importance": views.bars({entry["column"]: entry["mean"] for entry in important}),
        "spreads": {entry["column"]: entry["std"] for entry in important},
    }
    if predictions is None:
        return context
    if info.classification:
        return context | {"confusion": views.confusion(predictions)}
    return context | {
        "prediction_plots": views.prediction_plots(predictions, info.target),
        "typical_errors": views.typical_errors(predictions),
    }
