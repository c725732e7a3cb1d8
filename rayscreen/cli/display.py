"""What `rayscreen tune` prints: its notes, and each run's result."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path

from rich.console import Console
from rich.live import Live
from rich.text import Text

from rayscreen.cli.progress import LiveProgress, PlainProgress
from rayscreen.cli.terminal import printable, show_params, show_score
from rayscreen.runs import folder as files
from rayscreen.runs.folder import Summary
from rayscreen.runs.metrics import Metric
from rayscreen.search.records import Progress

TOP_COLUMNS = 5
STOPS = {"interrupt": "Interrupted", "time_budget": "Out of time"}


class Display:
    """Users' text reaches rich only as `Text`, so it is never read as markup."""

    def __init__(self) -> None:
        self._console = Console()

    def say(self, line: str, style: str = "") -> None:
        self._console.print(Text(printable(line), style), soft_wrap=True)

    def warn(self, line: str) -> None:
        self.say(f"Warning: {line}", "yellow")

    @contextmanager
    def searching(self, title: str, metric: Metric) -> Iterator[Callable[[Progress], None]]:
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
        params = show_params({"model": summary.model, **summary.best_params})
        self.say(f"Winner: trial {summary.best_trial}, {params}", "bold")
        self.say(f"Trials: {counts}")
        for line, style in _score_lines(summary):
            self.say(line, style)
        columns = [entry["column"] for entry in summary.importance if entry["mean"] > 0]
        if columns:
            self.say(f"Most important columns: {', '.join(columns[:TOP_COLUMNS])}")
        for advice in summary.advice:
            self.say(f"Advice: {advice}", "yellow")
        self.say(f"Model:  {folder / files.MODEL} (fitted on all {summary.rows_used:,} rows)")
        self.say(f"Report: {folder / files.REPORT}")


def _score_lines(summary: Summary) -> list[tuple[str, str]]:
    metric = summary.metric
    rows = [(f"Tuning {metric}", summary.cv_score, "optimistic, as it chose the winner", "")]
    if summary.test_score is not None:
        remark = f"on {summary.rows_tested:,} rows that the search never saw"
        rows.append((f"Test {metric}", summary.test_score, remark, "bold"))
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
