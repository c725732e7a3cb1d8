"""What `status` and `compare` print: one table of searches, or of finished runs."""

import json
import time
from collections.abc import Callable, Iterable
from dataclasses import asdict
from typing import TYPE_CHECKING

from rich.console import Console, RenderableType
from rich.live import Live
from rich.table import Table
from rich.text import Text

from rayscreen.cli.terminal import printable, show_score, show_time
from rayscreen.search.records import format_params
from rayscreen.service.submission import SearchStatus

if TYPE_CHECKING:
    from rayscreen.runs.comparison import Ranking

WATCH_SECONDS = 1.0
_INTERNAL = ("concluded", "sitting")
_UNLIMITED = 10_000  # columns, so that a file or a pipe gets one line for each row


def show_statuses(read: Callable[[], list[SearchStatus]], as_json: bool, watch: bool) -> None:
    """Watching ends when no search is waiting or running."""
    console, shown = _console(), None
    live = Live(console=console, auto_refresh=False)
    try:
        while True:
            statuses = read()
            if watch and console.is_interactive and not as_json:
                live.start()
                live.update(_status_table(statuses), refresh=True)
            elif statuses != shown and as_json:
                print(json.dumps(list(map(_public, statuses))), flush=True)
            elif statuses != shown:
                console.print(_status_table(statuses))
            if not watch or not any(status.active for status in statuses):
                return
            shown = statuses
            time.sleep(WATCH_SECONDS)
    finally:
        live.stop()


def _public(status: SearchStatus) -> dict[str, object]:
    return {name: value for name, value in asdict(status).items() if name not in _INTERNAL}


def _status_table(statuses: list[SearchStatus]) -> RenderableType:
    if not statuses:
        return Text("No searches. Send one with `rayscreen tune DATA --detach`.")
    rows = (
        (
            each.name,
            each.state,
            f"{each.trials:,}" + (f"/{each.total:,}" if each.total else ""),
            _scored(each.metric, each.best_score),
            str(each.workers or ""),
            "" if each.seconds_left is None else show_time(each.seconds_left),
            each.reason,
        )
        for each in statuses
    )
    return _table(("name", "state", "trials", "best", "workers", "left", "note"), rows)


def show_ranking(ranking: "Ranking") -> None:
    console = _console()
    rows = (
        (
            str(rank),
            str(run.folder),
            _scored(ranking.metric, run.test_score(ranking.metric)),
            _scored(run.summary.metric, run.summary.cv_score),
            f"{sum(run.summary.trials.values()):,}",
            format_params({"model": run.summary.model, **run.summary.best_params}, " "),
        )
        for rank, run in enumerate(ranking.runs, 1)
    )
    console.print(_table(("rank", "run", "test", "tuning", "trials", "winner"), rows))
    by = "test score" if ranking.by_test else "tuning score, as not every run has a test score"
    console.print(Text(f"Ranked by the {by}."), soft_wrap=True)
    for caution in ranking.cautions:
        console.print(Text(printable(caution), "yellow"), soft_wrap=True)


def _scored(metric: str | None, score: float | None) -> str:
    return "" if score is None else f"{metric} {show_score(score)}"


def _console() -> Console:
    console = Console()
    return console if console.is_terminal else Console(width=_UNLIMITED)


def _table(names: Iterable[str], rows: Iterable[Iterable[str]]) -> Table:
    table = Table(box=None, header_style="dim", pad_edge=False)
    for name in names:
        table.add_column(name, overflow="fold")
    for row in rows:
        table.add_row(*(Text(printable(cell)) for cell in row))
    return table
