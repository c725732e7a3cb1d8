"""The report's charts, as the traces and layouts that plotly.js draws.

They are plain dicts: Plotly's Python classes would add most of a second to every command.
Plotly reads tags in labels and hover text, so all of users' text passes through `_text`.
The colours suit a light and a dark page alike.
"""

import html
import textwrap
from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd

from rayscreen.runs.report.saved import TrialRow, parsed, settings_of
from rayscreen.runs.report.views import KindOfModel
from rayscreen.runs.report.wording import PERCENTAGES, STATUSES, number, score
from rayscreen.search.records import SAMPLE
from rayscreen.search.space.dimensions import spans_decades

BLUE, ORANGE, GREY, PALE_ORANGE = "#3b82e0", "#e8590c", "#8a94a4", "rgba(232,89,12,0.22)"
# The colours of all score maps, best first: each ends at this share of the ranking.
BANDS = (0.05, 0.15, 0.3, 0.5, 0.75, 1.0)
BAND_COLOURS = ("#4a2f96", "#3768b0", "#23909a", "#4cbb78", "#b0d84a", "#f8e98c")
CLASS_COLOURS = (
    *(BLUE, ORANGE, "#2f9e44", "#d6336c", "#9c6ade"),
    *("#a87850", "#e599c8", GREY, "#b5b520", "#15aabf"),
)
MAX_MAPS = 12
SHOWN_SHARE = 0.9  # the poorest trials would squeeze all the others into one line
MAX_ROW_DOTS, MAX_TRIAL_DOTS = 3000, 5000  # beyond these a browser is slow
LINE_LETTERS, TICK_LETTERS = 34, 14

Part = dict[str, Any]


@dataclass(frozen=True)
class Chart:
    title: str
    traces: list[Part]
    layout: Part


def _text(value: object, letters: int = LINE_LETTERS) -> str:
    text = str(value)
    return html.escape(text if len(text) <= letters else f"{text[: letters - 1]}…", quote=False)


def _axis(title: str, **others: Any) -> Part:
    return {"title": {"text": _text(title)}, "type": "linear", **others}


def _trace(x: Iterable[Any], y: Iterable[Any], mode: str, **others: Any) -> Part:
    hover = "text" if "hovertext" in others else "skip"
    return {"x": list(x), "y": list(y), "mode": mode, "hoverinfo": hover, **others}


def _guide(ends: Sequence[float], heights: Sequence[float]) -> Part:
    return _trace(ends, heights, "lines", line={"color": GREY, "dash": "dash", "width": 1.5})


def _evenly(count: int, most: int) -> np.ndarray:
    """Positions that include the first and the last."""
    return np.linspace(0, count - 1, min(count, most)).round().astype(int)


def prediction_charts(rows: pd.DataFrame, target: str) -> list[Chart]:
    """Predicted against actual, the residuals and, if the rows have times, both against those."""
    # Evenly spaced in the order of the residuals, so the largest either way are always drawn.
    order = np.argsort((rows.actual - rows.predicted).to_numpy())
    rows = rows.iloc[np.sort(order[_evenly(len(rows), MAX_ROW_DOTS)])]
    rows = rows.assign(label=[_name_row(row) for row in rows.to_dict("records")])
    marker: Part = {"color": BLUE, "opacity": 0.6, "size": 7 if len(rows) < 500 else 5}
    if "weight" in rows:
        sizes = np.maximum(13 * np.sqrt(rows.weight / rows.weight.max()), 3)
        marker |= {"size": sizes.round(1).tolist(), "line": {"width": 0}}
    dots: Part = {"mode": "markers", "marker": marker, "hovertext": list(rows.label)}
    both, span = pd.concat([rows.actual, rows.predicted]), rows.predicted.agg(["min", "max"])
    ends = [both.min(), both.max()]
    return [
        Chart(
            "Predicted against actual",
            [_trace(rows.actual, rows.predicted, **dots), _guide(ends, ends)],
            {"xaxis": _axis(f"actual {target}"), "yaxis": _axis("predicted")},
        ),
        Chart(
            "Residuals",
            [_trace(rows.predicted, rows.actual - rows.predicted, **dots), _guide(span, [0, 0])],
            {"xaxis": _axis(f"predicted {target}"), "yaxis": _axis("actual − predicted")},
        ),
        *([_time_chart(rows, target)] if "time" in rows else []),
    ]


def _name_row(row: Part) -> str:
    names = [name for name in ("time", "group", "actual", "predicted", "weight") if name in row]
    lines = [f"{name} {_text(number(row[name]))}" for name in names]
    if "lower" in row:
        lines.append(f"interval {number(row['lower'])} to {number(row['upper'])}")
    return "<br>".join([f"<b>Row {row['row']}</b>", *lines])


def _time_chart(rows: pd.DataFrame, target: str) -> Chart:
    times = rows.time.map(parsed)  # Dates are in ISO's form, which sorts as text.
    rows = rows.assign(time=times).sort_values("time", kind="stable")
    named: Part = {"hovertext": list(rows.label)}
    traces = []
    if rows.time.is_unique:
        if "lower" in rows:
            outline = [*rows.time, *rows.time[::-1]], [*rows.upper, *rows.lower[::-1]]
            band = {"fill": "toself", "fillcolor": PALE_ORANGE, "name": "interval"}
            traces.append(_trace(*outline, "none", **band))
        style: Part = {"mode": "lines", "line": {"color": ORANGE, "width": 1.5}}
    else:  # A line through several rows of one time would be a scribble.
        style = {"mode": "markers", "marker": {"color": ORANGE, "size": 4}}
        if "lower" in rows:
            reach = list(rows.upper - rows.predicted)
            style["error_y"] = {"array": reach, "color": PALE_ORANGE, "width": 0}
    marker = {"color": BLUE, "size": 5}
    traces += [
        _trace(rows.time, rows.predicted, name="predicted", **style, **named),
        _trace(rows.time, rows.actual, "markers", name="actual", marker=marker, **named),
    ]
    time = _axis("time", type="date" if isinstance(times.iloc[0], str) else "linear")
    layout = {"xaxis": time, "yaxis": _axis(target), "showlegend": True}
    return Chart("Actual and predicted over time", traces, layout)


def class_colours(responses: list[Part]) -> dict[str, str]:
    """For the classes whose shares move most."""
    moves: Counter[str] = Counter()
    for each in responses:
        moves.update({name: np.ptp(curve) for name, curve in each["curves"].items()})
    moving = (name for name, move in moves.most_common() if move > 0)
    return dict(zip(moving, CLASS_COLOURS, strict=False))


def response_charts(responses: list[Part], target: str, classification: bool) -> list[Chart]:
    """All on one scale, so that a weak column looks weak."""
    colours = class_colours(responses) if classification else {"mean": BLUE}
    heights = [y for each in responses for name in colours for y in each["curves"][name]]
    if not heights:
        return []
    low, high = min(heights), max(heights)
    margin = 0.08 * (high - low or abs(high) or 1)
    outcome = _axis("share of rows", tickformat=".0%") if classification else _axis(target)
    outcome["range"] = [low - margin, high + margin]
    return [_response_chart(each, outcome, colours, classification) for each in responses]


def _response_chart(
    response: Part, outcome: Part, colours: dict[str, str], classification: bool
) -> Chart:
    """Categories are listed down the side, where their names have room."""
    values, traces = response["values"], []
    is_text, places = isinstance(values[0], str), list(range(len(values)))
    for name, colour in colours.items():
        curve = response["curves"][name]
        said = (f"{y:.0%} are given {name}" if classification else number(y) for y in curve)
        labels = [f"at {_text(number(x))}<br>{_text(y)}" for x, y in zip(values, said, strict=True)]
        marker = {"size": 10 if is_text else 5, "color": colour}
        dots = (curve, places, "markers") if is_text else (values, curve, "lines+markers")
        traces.append(_trace(*dots, marker=marker, hovertext=labels))
    layout = {"xaxis": _axis(""), "yaxis": outcome}
    if is_text:
        names = [_text(value, TICK_LETTERS) for value in values]
        side = _axis("", tickvals=places, ticktext=names, range=[len(values) - 0.5, -0.5])
        layout = {"xaxis": outcome, "yaxis": side}
    return Chart(response["column"], traces, layout)


def _name_trial(trial: TrialRow, metric: str) -> str:
    result = f"{metric} {score(trial.score, metric)}"
    lines = [
        result if trial.scored else STATUSES.get(trial.status, trial.status),
        *([f"fitted on {number(trial.params[SAMPLE])} rows"] if trial.sampled else []),
        *textwrap.wrap(trial.kind, LINE_LETTERS),
        *(f"{name} {number(value)}" for name, value in settings_of(trial.params).items()),
    ]
    return "<br>".join([f"<b>Trial {trial.number}</b>", *map(_text, lines)])


def _trial_dots(trials: Sequence[TrialRow], metric: str) -> Part:
    return {"mode": "markers", "hovertext": [_name_trial(trial, metric) for trial in trials]}


def _ring(x: float, y: float) -> Part:
    marker = {"symbol": "circle-open", "size": 19, "color": ORANGE, "line": {"width": 2.5}}
    return _trace([x], [y], "markers", marker=marker, showlegend=False, name="best")


def _score_axis(metric: str) -> Part:
    return _axis(metric, **({"tickformat": ".3~%"} if metric in PERCENTAGES else {}))


def progress_chart(scored: Sequence[TrialRow], metric: str, lower_is_better: bool) -> Chart:
    """Trials on a sample have their own dots and their own record."""
    sign, end = 1 if lower_is_better else -1, max(trial.finished_at for trial in scored)
    groups = [[trial for trial in scored if trial.sampled == own] for own in (True, False)]
    records = [_records(group) for group in groups]
    usual = sorted(sign * trial.score for trial in scored)[int(SHOWN_SHARE * len(scored))]
    edge = max(usual, *(sign * own[-1].score for own in records if own))
    beyond = "triangle-up" if lower_is_better else "triangle-down"

    def height(trial: TrialRow) -> float:
        return sign * min(sign * trial.score, edge)

    traces = []
    styles = [("on a sample", GREY), ("on all rows", BLUE)]
    for group, own, (name, colour) in zip(groups, records, styles, strict=True):
        if not group:
            continue
        shown = [group[at] for at in _evenly(len(group), MAX_TRIAL_DOTS)]
        symbols = [beyond if sign * trial.score > edge else "circle" for trial in shown]
        marker = {"color": colour, "size": 8, "opacity": 0.8, "symbol": symbols}
        dots: Part = _trial_dots(shown, metric) | {"marker": marker, "name": name}
        steps = [*(trial.finished_at for trial in own), end], map(height, [*own, own[-1]])
        line = {"color": colour, "shape": "hv", "width": 1.5}
        traces += [
            _trace((trial.finished_at for trial in shown), map(height, shown), **dots),
            _trace(*steps, "lines", line=line, showlegend=False, name="record"),
        ]
    layout = {
        "xaxis": _axis("seconds into the search", rangemode="tozero"),
        "yaxis": _score_axis(metric),
        "showlegend": bool(groups[0]),
    }
    ring = _ring(scored[0].finished_at, height(scored[0]))
    return Chart("Best score over time", [*traces, ring], layout)


def _records(ranked: Sequence[TrialRow]) -> list[TrialRow]:
    """The trials that were the best when they finished, the earliest first."""
    records: list[TrialRow] = []
    for trial in ranked:
        if not records or trial.finished_at < records[-1].finished_at:
            records.append(trial)
    return records[::-1]


def score_bands(scored: Sequence[TrialRow], lower_is_better: bool) -> list[tuple[float, str]]:
    """The poorest score of each colour, and that colour."""
    scores = sorted((trial.score for trial in scored), reverse=not lower_is_better)
    limits = dict.fromkeys(scores[int(share * (len(scores) - 1))] for share in BANDS)
    return list(zip(limits, BAND_COLOURS, strict=False))


def score_maps(
    kinds: Sequence[KindOfModel], bands: list[tuple[float, str]], metric: str
) -> list[Chart]:
    """For each kind, the score over C and gamma, or over whatever it varied instead."""
    mapped = [kind for kind in kinds if _varied(kind.trials)][:MAX_MAPS]
    return [_score_map(kind, bands, metric, kind is kinds[0]) for kind in mapped]


def _score_map(
    kind: KindOfModel, bands: list[tuple[float, str]], metric: str, has_winner: bool
) -> Chart:
    axes = _varied(kind.trials)[:2]
    trials = [kind.trials[at] for at in _evenly(len(kind.trials), MAX_TRIAL_DOTS)]
    sign = 1 if not bands or bands[0][0] <= bands[-1][0] else -1
    poorest = bands[-1][0] if bands else 0.0

    def place(trial: TrialRow) -> list[float]:
        return [*(trial.params[name] for name in axes), trial.score if trial.scored else poorest]

    def colour(trial: TrialRow) -> str:
        return next((own for limit, own in bands if sign * trial.score <= sign * limit), GREY)

    def symbol(trial: TrialRow) -> str:
        return "x" if not trial.scored else "square" if trial.sampled else "circle"

    shown = trials[::-1]  # The better of two that overlap is on top.
    x, y, *_ = zip(*map(place, shown), strict=True)
    marker = {
        "color": list(map(colour, shown)),
        "symbol": list(map(symbol, shown)),
        "size": 11 if len(shown) < 200 else 7,
        "line": {"color": GREY, "width": 0.8},
    }
    traces = [_trace(x, y, marker=marker, **_trial_dots(shown, metric))]
    if has_winner and trials[0].scored:
        traces.append(_ring(x[-1], y[-1]))
    vertical = _parameter_axis(axes[1], y) if len(axes) > 1 else _score_axis(metric)
    return Chart(kind.name, traces, {"xaxis": _parameter_axis(axes[0], x), "yaxis": vertical})


def _varied(trials: Sequence[TrialRow]) -> list[str]:
    """The numeric parameters that took several values, C and gamma first."""
    varied = []
    for name in dict.fromkeys(["C", "gamma", *settings_of(trials[0].params)]):
        values = {trial.params.get(name) for trial in trials}
        if len(values) > 1 and all(isinstance(value, float) for value in values):
            varied.append(name)
    return varied


def _parameter_axis(name: str, values: Sequence[float]) -> Part:
    low, high = min(values), max(values)
    if not spans_decades(low, high):
        return _axis(name)
    return _axis(name, type="log", tickformat=",~g", dtick="D2" if high < 100 * low else 1)
