"""A search's progress: a live display on a terminal, and plain lines anywhere else."""

import math
import time
from collections.abc import Callable
from datetime import timedelta

from rich.console import Group, RenderableType
from rich.progress_bar import ProgressBar
from rich.table import Table
from rich.text import Text

from rayscreen.cli.terminal import printable, show_params, show_score
from rayscreen.runs.metrics import Metric
from rayscreen.search.records import Progress

LEADERS = 5
SECONDS_BETWEEN_LINES = 10


class PlainProgress:
    """A line for each tenth of the trials, and in between when they are slow."""

    def __init__(self, title: str, metric: Metric, say: Callable[[str], None]) -> None:
        self._title, self._metric, self._say = title, metric, say
        self._tenth, self._said_at = -1, -math.inf

    def update(self, progress: Progress) -> None:
        tenth = 10 * progress.done // max(progress.total, 1)
        if tenth > self._tenth or progress.elapsed >= self._said_at + SECONDS_BETWEEN_LINES:
            self._tenth, self._said_at = tenth, progress.elapsed
            self._say(f"{self._title}: {_status(progress, self._metric)}")


class LiveProgress:
    """Updates only store the state; rich's own thread draws it a few times a second."""

    def __init__(self, title: str, metric: Metric) -> None:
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
            table.add_row(str(leader.number), score, Text(printable(show_params(leader.params))))
        return table


def _status(progress: Progress, metric: Metric, age: float = 0.0) -> str:
    parts = [f"{progress.done:,}/{progress.total:,} trials", _clock(progress.elapsed + age)]
    if progress.seconds_left is not None and progress.done < progress.total:
        parts.append(f"{_clock(max(progress.seconds_left - age, 0))} left")
    if progress.leaders:
        parts.append(f"best {metric.label} {show_score(metric.sign * progress.leaders[0].score)}")
    return ", ".join(parts)


def _clock(seconds: float) -> str:
    return str(timedelta(seconds=round(seconds))).removeprefix("0:")
