"""Keeping the report of a running search current, on a thread of its own."""

import threading
import time
from contextlib import suppress
from pathlib import Path
from typing import Self

from rayscreen.runs import folder as files
from rayscreen.runs.report.page import write_report
from rayscreen.search.records import Progress

FIRST_PAUSE, SHORTEST_PAUSE = 3.0, 10.0  # seconds
CORE_SHARE = 0.01  # of one core, that writing may take in the long run
PATIENCE = 60.0  # seconds by which a page may be late before its search counts as stopped


class LiveReport:
    """While it is entered, progress.json and the report tell how far the run's searches are."""

    def __init__(self, folder: Path, searches: int, trials: int) -> None:
        self._folder, self._searches = folder, searches
        self._search, self._done, self._total, self._elapsed = 0, 0, trials, 0.0
        self._search_seconds: float | None = None  # of a whole search, by the latest estimate
        self._written = False
        self._ended = threading.Event()
        self._thread = threading.Thread(target=self._keep_current, name="report", daemon=True)

    def __enter__(self) -> Self:
        self._thread.start()
        return self

    def __exit__(self, failure: object, *_: object) -> None:
        self._ended.set()
        self._thread.join()
        (self._folder / files.PROGRESS).unlink(missing_ok=True)
        if failure is None:
            write_report(self._folder)
        elif self._written:
            with suppress(Exception):  # The error that ended the run is the one to report.
                write_report(self._folder)

    def begin_search(self) -> None:
        self._search, self._done, self._elapsed = self._search + 1, 0, 0.0

    def update(self, progress: Progress) -> None:
        self._done, self._total, self._elapsed = progress.done, progress.total, progress.elapsed
        if progress.seconds_left is not None:
            self._search_seconds = progress.elapsed + progress.seconds_left

    def _keep_current(self) -> None:
        # A resumed run's page still says that it has stopped.
        pause = 0.0 if (self._folder / files.REPORT).exists() else FIRST_PAUSE
        while not self._ended.wait(pause):
            started = time.thread_time()
            with suppress(Exception):  # A page is never worth a search.
                self._write(pause + 2 * PATIENCE)
            wanted = max((time.thread_time() - started) / CORE_SHARE, SHORTEST_PAUSE)
            pause = min(wanted, pause + PATIENCE)  # or the page just written would expire

    def _write(self, lifetime: float) -> None:
        search, left = max(self._search, 1), None
        if (whole := self._search_seconds) is not None:  # Those still to come will last as long.
            left = max(whole - self._elapsed, 0) + (self._searches - search) * whole
        counts, now = (search, self._searches, self._done, self._total), time.time()
        state = files.RunState(*counts, left, now, now + lifetime)
        files.write_record(self._folder / files.PROGRESS, state)
        self._written = True
        write_report(self._folder)
