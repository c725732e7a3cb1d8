"""report.html: the charts and tables of a run put together."""

import shlex
import time
from collections import Counter
from datetime import datetime
from functools import cache
from importlib.resources import files
from pathlib import Path
from typing import Any

import jinja2
import pandas as pd

from rayscreen.errors import RayscreenError
from rayscreen.runs.folder import (
    COVERAGE,
    MODEL,
    REPORT,
    RunInfo,
    Summary,
    read_info,
    read_state,
    read_summary,
    write_text,
)
from rayscreen.runs.report import charts, saved, views, wording
from rayscreen.runs.report.saved import TrialRow

MAX_LEADERS = 1000  # with a score, and as many without
MAX_COLUMNS = 20
MAX_PROBLEMS = 10


def write_report(folder: Path) -> Path:
    """Write the folder's report, for a finished, stopped or running search, and give its path."""
    folder = Path(folder)
    info, summary, trials = read_info(folder), read_summary(folder), saved.read_trials(folder)
    rows = saved.read_predictions(folder, info.classification) if summary else None
    state = read_state(folder)
    command = ["rayscreen", "predict", str(folder / MODEL), "NEW_DATA", "--out", "predicted.csv"]
    try:
        page = _template().render(
            info=info,
            summary=summary,
            state=state if state and time.time() < state.expires else None,
            written=datetime.now().astimezone(),
            state_time=state and datetime.fromtimestamp(state.written).astimezone(),
            command=shlex.join(command),
            weighted=bool(info.options.get("weight")) or (rows is not None and "weight" in rows),
            **_search_context(info, summary, trials),
            **(_model_context(info, summary) if summary else {}),
            **_rows_context(info, rows),
        )
    except (TypeError, KeyError, AttributeError, IndexError, jinja2.UndefinedError) as error:
        raise RayscreenError(f"{folder} has a damaged run.json or summary.json: {error}") from error
    write_text(folder / REPORT, page)
    return folder / REPORT


@cache
def _template() -> jinja2.Template:
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader("rayscreen.runs.report"),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.filters.update(
        {word.__name__: word for word in (wording.number, wording.score, wording.counted)},
        duration=wording.duration,
        breakable=wording.breakable,
        percent="{:.0%}".format,
        count="{:,}".format,
        kind=saved.kind_of,
        settings=saved.settings_of,
    )
    # What plotly.offline.get_plotlyjs reads; importing that would load IPython where it exists.
    script = files("plotly").joinpath("package_data", "plotly.min.js").read_text(encoding="utf-8")
    environment.globals.update(words=wording, charts=charts, plotly=script, COVERAGE=COVERAGE)
    return environment.get_template("report.html")


def _search_context(
    info: RunInfo, summary: Summary | None, trials: list[TrialRow]
) -> dict[str, Any]:
    # A resumed search adds trials before it replaces the summary.
    outdated = summary is not None and sum(summary.trials.values()) < len(trials)
    winner = summary.best_trial if summary and not outdated else None
    ranked = views.rank(trials, info.lower_is_better, winner)
    scored = [trial for trial in ranked if trial.scored]
    unscored, kinds = ranked[len(scored) :], views.kinds(ranked)
    bands = charts.score_bands(scored, info.lower_is_better) if scored else []
    return {
        "trials": trials,
        "scored": scored,
        "unscored": unscored,
        "outdated": outdated,
        "samples": any(trial.sampled for trial in trials),
        "problems": Counter((t.status, t.error) for t in unscored).most_common(MAX_PROBLEMS),
        "leaders": scored[:MAX_LEADERS] + unscored[:MAX_LEADERS],
        "parameters": sorted({name for t in trials for name in saved.settings_of(t.params)}),
        "kinds": kinds,
        "progress": scored and charts.progress_chart(scored, info.metric, info.lower_is_better),
        "bands": bands,
        "maps": charts.score_maps(kinds, bands, info.metric),
        "screening": views.screening(scored),
    }


def _model_context(info: RunInfo, summary: Summary) -> dict[str, Any]:
    scores = {"This model": summary.test_score, "Its best part alone": summary.single_test_score}
    scores |= {label: summary.baselines.get(name) for name, label in wording.BASELINES.items()}
    important = sorted(summary.importance, key=lambda entry: -entry["mean"])[:MAX_COLUMNS]
    alone = {"trial": summary.best_trial, "weight": 1.0, "params": summary.best_params}
    members = summary.members or [alone]
    return {
        "members": [
            each | {"params": {"model": summary.model} | each["params"]} for each in members
        ],
        "comparison": views.bars(scores),
        "importance": views.bars({entry["column"]: entry["mean"] for entry in important}),
        "spreads": {entry["column"]: entry["std"] for entry in important},
        "skipped": len(info.features) - len(summary.importance) - len(summary.constant_columns),
        "scales": views.bars({e["column"]: e["share"] for e in summary.scales[:MAX_COLUMNS]}),
        "class_colours": charts.class_colours(summary.responses) if info.classification else {},
        "responses": charts.response_charts(summary.responses, info.target, info.classification),
    }


def _rows_context(info: RunInfo, rows: pd.DataFrame | None) -> dict[str, Any]:
    if rows is None:
        return {"rows": None, "coverage": None, "unweighted": None}
    context = {
        "rows": len(rows),
        "tested": rows.part.iloc[0] == "test",
        "unweighted": views.unweighted_score(rows, info.metric),
        "sized": "weight" in rows,
        "coverage": views.Coverage.of(rows) if "lower" in rows else None,
        "coverages": views.coverage_by_size(rows) if "lower" in rows else [],
    }
    if info.classification:
        return context | {"confusion": views.confusion(rows)}
    return context | {
        "prediction_charts": charts.prediction_charts(rows, info.target),
        "typical_errors": views.typical_errors(rows),
    }
