"""What the report shows of the search. `ranked` always holds the finished trials, best first."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from statistics import fmean

from rayscreen.runs.report.inputs import Trial
from rayscreen.runs.report.plot import Plot, Scale, number
from rayscreen.search.space.dimensions import spans_decades

# The colours of the score maps, best first: each ends at this share of the ranking.
BANDS = (0.05, 0.15, 0.3, 0.5, 0.75, 1.0)
MAX_MAPS = 12
# The poorest trials would squeeze all the others into one line.
SHOWN_SHARE = 0.9


@dataclass(frozen=True)
class Screening:
    """Mean shares of the training rows, over some trials."""

    label: str
    trials: int
    proved: float
    set_aside: float


@dataclass(frozen=True)
class ScoreMap:
    plot: Plot
    bands: list[float]  # the poorest score of each colour


def describe(trial: Trial, metric: str) -> str:
    params = ", ".join(f"{name} {number(value)}" for name, value in trial.params.items())
    return f"Trial {trial.number}: {metric} {number(trial.score)}; {params}"


def families(ranked: Sequence[Trial]) -> dict[str, list[Trial]]:
    """The trials of each model and kernel, the best family first."""
    groups = defaultdict(list)
    for trial in ranked:
        names = (str(trial.params[name]) for name in ("model", "kernel") if name in trial.params)
        groups[", ".join(names)].append(trial)
    return dict(groups)


def progress_plot(ranked: Sequence[Trial], metric: str) -> Plot:
    records: list[Trial] = []
    for trial in ranked:
        if not records or trial.finished_at < records[-1].finished_at:
            records.append(trial)
    records.reverse()
    shown = [*ranked[: int(SHOWN_SHARE * len(ranked)) + 1], *records]
    end = max(trial.finished_at for trial in ranked)
    plot = Plot(
        "Best score over time",
        Scale.around("seconds into the search", [0, end]),
        Scale.around(metric, [trial.score for trial in shown]),
    )
    for trial in reversed(shown):
        plot.add_dot(trial.finished_at, trial.score, "point", describe(trial, metric))
    plot.add_dot(ranked[0].finished_at, ranked[0].score, "winner", describe(ranked[0], metric))
    until = [trial.finished_at for trial in records[1:]] + [end]
    steps = zip(records, until, strict=True)
    plot.add_line(((x, t.score) for t, stop in steps for x in (t.finished_at, stop)), "record")
    return plot


def score_maps(ranked: Sequence[Trial], metric: str) -> list[ScoreMap]:
    """For each family, the score over C and gamma, or over whatever it varied instead."""
    varied = [(name, trials) for name, trials in families(ranked).items() if _varied(trials)]
    return [_score_map(name, trials, metric) for name, trials in varied[:MAX_MAPS]]


def screening(ranked: Sequence[Trial]) -> list[Screening]:
    groups = {
        "All trials": ranked,
        "Started from an earlier trial": [trial for trial in ranked if trial.warm],
        "Started from scratch": [trial for trial in ranked if not trial.warm],
    }
    return [
        Screening(
            label,
            len(trials),
            fmean(trial.proved for trial in trials),
            fmean(trial.set_aside for trial in trials),
        )
        for label, trials in groups.items()
        if trials
    ]


def _score_map(family: str, ranked: Sequence[Trial], metric: str) -> ScoreMap:
    axes = _varied(ranked)[:2]
    points = [[float(trial.params[name]) for name in axes] + [trial.score] for trial in ranked]
    plot = Plot(
        f"Score over {' and '.join(axes)}" + (f" ({family})" if family else ""),
        _scale(axes[0], [point[0] for point in points]),
        _scale([*axes, metric][1], [point[1] for point in points]),
    )
    bands = list(dict.fromkeys(ranked[int(share * (len(ranked) - 1))].score for share in BANDS))
    direction = 1 if ranked[0].score <= ranked[-1].score else -1
    for trial, point in reversed(list(zip(ranked, points, strict=True))):
        band = sum(direction * trial.score > direction * limit for limit in bands)
        style = f"band band{band}" + (" winner" if trial is ranked[0] else "")
        plot.add_dot(point[0], point[1], style, describe(trial, metric), cell=8)
    return ScoreMap(plot, bands)


def _varied(trials: Sequence[Trial]) -> list[str]:
    """The numeric parameters that took several values, C and gamma first."""
    varied = []
    for name in dict.fromkeys(["C", "gamma", *trials[0].params]):
        values = {trial.params.get(name) for trial in trials}
        if len(values) > 1 and all(isinstance(value, float) for value in values):
            varied.append(name)
    return varied


def _scale(label: str, values: Sequence[float]) -> Scale:
    return Scale.around(label, values, log=spans_decades(min(values), max(values)))
