"""Put the views of a run together as report.html."""

import math
from collections import Counter
from pathlib import Path
from typing import Any

import jinja2

from rayscreen.errors import RayscreenError
from rayscreen.runs.folder import REPORT, RunInfo, Summary, read_info, read_summary, write_text
from rayscreen.runs.report import model_views, plot, search_views, wording
from rayscreen.runs.report.inputs import Predictions, Trial, read_predictions, read_trials

MAX_LEADERS = 1000
MAX_IMPORTANCES = 20
MAX_PROBLEMS = 10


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
    environment.globals.update(frame=plot, words=wording)
    return environment


def _search_context(info: RunInfo, summary: Summary | None, trials: list[Trial]) -> dict[str, Any]:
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
        "families": search_views.families(ranked),
        "progress": search_views.progress_plot(ranked, info.metric),
        "maps": search_views.score_maps(ranked, info.metric),
        "screening": search_views.screening(ranked),
    }


def _model_context(
    info: RunInfo, summary: Summary, predictions: Predictions | None
) -> dict[str, Any]:
    baselines = {wording.BASELINES.get(name, name): s for name, s in summary.baselines.items()}
    important = sorted(summary.importance, key=lambda entry: -entry["mean"])[:MAX_IMPORTANCES]
    context = {
        "predictions": predictions,
        "comparison": model_views.bars({"This model": summary.test_score} | baselines),
        "importance": model_views.bars({entry["column"]: entry["mean"] for entry in important}),
        "spreads": {entry["column"]: entry["std"] for entry in important},
    }
    if predictions is None:
        return context
    if info.classification:
        return context | {"confusion": model_views.confusion(predictions)}
    return context | {
        "prediction_plots": model_views.prediction_plots(predictions, info.target),
        "typical_errors": model_views.typical_errors(predictions),
    }
