"""What `rayscreen tune` prints: its notes, each search's progress and each run's result.

Progress is a live display on a terminal, and plain lines anywhere else.
"""

import math
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path

from rich.console import Console, Group, RenderableType
from rich.live import Live
from rich.progress_bar import ProgressBar
from rich.table import Table
from rich.text import Text

from rayscreen.cli.terminal import printable, show_score, show_time
from rayscreen.runs import folder as files
from rayscreen.runs.folder import Summary
from rayscreen.runs.metrics import ScoringMetric
from rayscreen.search.records import Progress, format_params

TOP_COLUMNS = 5
LEAST_SHARE = 0.03
STOPS = {"interrupt": "Interrupted", "time_budget": "Out of time"}

LEADERS = 5
SECONDS_BETWEEN_LINES = 10


class Display:
    """Users' text reaches rich only as `Text`, so it is never read as markup."""

    def __init__(self) -> None:
        self._console = Console()

    def say(self, line: str, style: str = "") -> None:
        self._console.print(Text(printable(line), style), soft_wrap=True)

    def warn(self, line: str) -> None:
        self.say(f"Warning: {line}", "yellow")

    @contextmanager
    def searching(self, title: str, metric: ScoringMetric) -> Iterator[Callable[[Progress], None]]:
        if not self._console.is_interactive:
            yield PlainProgress(title, metric, self.say).update
            return
        view = LiveProgress(title, metric)
        with Live(console=self._console, get_renderable=view.render, refresh_per_second=4):
            yield view.update

    def finished(self, folder: Path, summary: Summary) -> None:
        counts = ", ".join(f"{count:,} {status}" for status, count in summary.trials.items())
        self.say("")
        if summary.stopped_by in STOPS:
            self.say(f"{STOPS[summary.stopped_by]}: this is the best model so far.", "yellow")
        params = format_params({"model": summary.model, **summary.best_params}, " ")
        self.say(f"Winner: trial {summary.best_trial}, {params}", "bold")
        self.say(f"Trials: {counts}")
        for line in _model_lines(summary):
            self.say(line)
        for line, style in _score_lines(summary):
            self.say(line, style)
        columns = [entry["column"] for entry in summary.importance if entry["mean"] > 0]
        if columns:
            self.say(f"Most important columns: {', '.join(columns[:TOP_COLUMNS])}")
        for advice in summary.advice:
            self.say(f"Advice: {advice}", "yellow")
        self.say(f"Model:  {folder / files.MODEL} (fitted on all {summary.rows_used:,} rows)")
        self.say(f"Report: {folder / files.REPORT}")


def _model_lines(summary: Summary) -> Iterator[str]:
    """What won, in plain words."""
    members = summary.members
    if len(members) > 1:
        yield "The model is a blend of the winner and the best of other kinds:"
        families = {each["params"].get("model") for each in members}
        for each in members:
            family = f"{each['params']['model']}, " if len(families) > 1 else ""
            yield f"  {each['weight']:>4.0%} trial {each['trial']}: {family}{each['kind']}"
    elif members:
        yield f"The model: {members[0]['kind']}."
    leading = [each for each in summary.scales[:TOP_COLUMNS] if each["share"] >= LEAST_SHARE]
    if leading:
        shares = ", ".join(f"{each['column']} ({each['share']:.0%})" for each in leading)
        rest = [each["share"] for each in summary.scales[len(leading) :]]
        others = f"; the other {len(rest):,} get {sum(rest):.0%} together" if len(rest) > 1 else ""
        yield f"Its learnt scales lean on {shares}{others}."


def _score_lines(summary: Summary) -> list[tuple[str, str]]:
    metric = summary.metric
    rows = [(f"Tuning {metric}", summary.cv_score, "optimistic, as it chose the winner", "")]
    if summary.test_score is not None:
        remark = f"on {summary.rows_tested:,} rows that the search never saw"
        rows.append((f"Test {metric}", summary.test_score, remark, "bold"))
        if summary.single_test_score is not None:
            rows.append(
                ("  winner alone", summary.single_test_score, "--single keeps only that", "")
            )
        rows += [
            (f"  {name} baseline", score, "", "")
            for name, score in summary.baselines.items()
            if score is not None
        ]
    width = max(len(name) for name, *_ in rows)
    lines = [
        (f"{name:<{width}}  {show_score(score):<9} {remark}".rstrip(), style)
        for name, score, remark, style in rows
    ]
    if summary.test_score is None and summary.rows_tested:
        lines.append((f"The test {metric} is undefined: the test rows are too few or alike.", ""))
    others = [
        f"{name} {show_score(score)}"
        for name, score in summary.test_scores.items()
        if name != metric and score is not None
    ]
    return [*lines, (f"Other test scores: {', '.join(others)}", "")] if others else lines


class PlainProgress:
    """A line for each tenth of the trials, and in between when they are slow."""

    def __init__(self, title: str, metric: ScoringMetric, say: Callable[[str], None]) -> None:
        self._title, self._metric, self._say = title, metric, say
        self._tenth, self._said_at = -1, -math.inf

    def update(self, progress: Progress) -> None:
        tenth = 10 * progress.done // max(progress.total, 1)
        if tenth > self._tenth or progress.elapsed >= self._said_at + SECONDS_BETWEEN_LINES:
            self._tenth, self._said_at = tenth, progress.elapsed
            self._say(f"{self._title}: {_status(progress, self._metric)}")


class LiveProgress:
    """Updates only store the state; rich's own thread draws it a few times a second."""

    def __init__(self, title: str, metric: ScoringMetric) -> None:
        self._title, self._metric = title, metric
        self._latest: tuple[Progress, float] | None = None

    def update(self, progress: Progress) -> None:
        self._latest = progress, time.monotonic()

    def render(self) -> RenderableType:
        if self._latest is None:
            return Text(f"{self._title}: starting")
        progress, received = self._latest
        bar = Table.grid(padding=(0, 1))
        bar.add_row(
            Text(self._title, "bold"),
            ProgressBar(progress.total, progress.done, width=16),
            Text(_status(progress, self._metric, time.monotonic() - received)),
        )
        return Group(bar, self._leaders(progress)) if progress.leaders else bar

    def _leaders(self, progress: Progress) -> Table:
        table = Table(box=None, header_style="dim")
        table.add_column("trial", justify="right")
        table.add_column(self._metric.label, justify="right")
        table.add_column("parameters", overflow="fold")
        for leader in progress.leaders[:LEADERS]:
            score = show_score(self._metric.sign * leader.score)
            params = printable(format_params(leader.params, " "))
            table.add_row(str(leader.number), score, Text(params))
        return table


def _status(progress: Progress, metric: ScoringMetric, age: float = 0.0) -> str:
    parts = [f"{progress.done:,}/{progress.total:,} trials", show_time(progress.elapsed + age)]
    if progress.seconds_left is not None and progress.done < progress.total:
        parts.append(f"{show_time(max(progress.seconds_left - age, 0))} left")
    if progress.leaders:
        parts.append(f"best {metric.label} {show_score(metric.sign * progress.leaders[0].score)}")
    return ", ".join(parts)
