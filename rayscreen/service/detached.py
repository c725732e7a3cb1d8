"""The Ray job of a detached search: `rayscreen tune`, with a status file for a display."""

import json
import os
import shutil
import sys
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import TYPE_CHECKING

from rayscreen import __version__
from rayscreen.errors import RayscreenError
from rayscreen.runs.interrupts import interrupts
from rayscreen.search.engines.ray_tune import session
from rayscreen.search.records import Progress
from rayscreen.service import submission
from rayscreen.service.submission import REQUEST, STATUS, SearchStatus, State, Submission
from rayscreen.system.startup import lasting_objects

if TYPE_CHECKING:
    from rayscreen.runs.folder import Summary
    from rayscreen.runs.metrics import ScoringMetric

_JOB_CONFIG = "RAY_JOB_CONFIG_JSON_ENV_VAR"
_LOOK_SECONDS = 0.1
_LOOKS = 10  # between two writes


class Reporter:
    """The run's observer. Its lines go to the job's log, and its numbers to the status file."""

    def __init__(self, request: Submission, path: Path) -> None:
        self._status = SearchStatus(request.name)
        with suppress(FileNotFoundError, RayscreenError):
            self._status = SearchStatus.parse(path.read_bytes())
        self._status.sitting, self._status.concluded = request.sitting, False
        self._status.end("waiting", "preparing the data")
        self._path = path
        self._lock = threading.Lock()
        self._earlier = 0  # trials of the searches that are over: other targets, outer folds
        self._title: str | None = None  # of the search that is on
        self._wait = ""
        self._trials_seen = self._status.trials
        self._status.save(path)
        threading.Thread(target=self._keep_writing, daemon=True).start()

    def say(self, line: str) -> None:
        print(line)
        if line.startswith("Waiting for "):
            self._wait = line.removeprefix("Waiting ").rstrip(".")

    def warn(self, line: str) -> None:
        print(f"Warning: {line}")

    @contextmanager
    def searching(
        self, title: str, metric: "ScoringMetric"
    ) -> Iterator[Callable[[Progress], None]]:
        status = self._status

        def update(progress: Progress) -> None:
            status.trials = self._earlier + progress.done
            status.total = self._earlier + progress.total
            status.seconds_left = progress.seconds_left
            if progress.leaders:
                status.best_score = metric.sign * progress.leaders[0].score

        self._title, status.metric = title, metric.label
        try:
            yield update
        finally:
            with self._lock:
                self._title, self._earlier = None, status.trials
                status.end("running", "fitting the winner")
                status.save(self._path)

    def finished(self, folder: Path, summary: "Summary") -> None:
        self._status.best_score, self._status.concluded = summary.cv_score, True
        print(f"Winner: trial {summary.best_trial}, {summary.metric} {summary.cv_score:.5g}")

    def end(self, state: State, reason: str = "") -> None:
        with self._lock:
            # A later target may have trials but no model yet.
            self._status.concluded &= state == "finished"
            self._status.end(state, reason)
            self._status.save(self._path)

    def _keep_writing(self) -> None:
        while self._status.active:
            workers = 0
            for _ in range(_LOOKS):  # One look could fall between two batches.
                time.sleep(_LOOK_SECONDS)
                workers = max(workers, session.busy_workers())
            with self._lock, suppress(OSError):  # The search itself reports a full disk.
                if self._title is not None:
                    self._note(self._title, workers)
                    self._status.save(self._path)

    def _note(self, title: str, workers: int) -> None:
        status = self._status
        status.workers = workers or int(status.trials > self._trials_seen)
        self._trials_seen = status.trials
        if status.workers:
            self._wait = ""
            status.state, status.reason = "running", title if self._earlier else ""
        else:
            status.state, status.reason = "waiting", f"waiting {self._wait or 'for its workers'}"


def main() -> int:
    # Workers need neither the job's variables nor its copy of the data.
    os.environ[_JOB_CONFIG] = json.dumps(json.loads(os.environ[_JOB_CONFIG]) | {"runtime_env": {}})
    if folder := os.environ.pop(submission.FOLDER_VARIABLE, None):
        del os.environ["RAY_ADDRESS"]  # The service is joined by its record.
    with interrupts.handled(), session.ray_session():
        logs = Path(session.connected_node().get_logs_dir_path())
        return _run(Path(folder) if folder else _unpack(logs))


def _unpack(logs: Path) -> Path:
    """Move in from the job's working folder, which Ray deletes."""
    name = submission.checked_name(Submission.parse(Path(REQUEST).read_bytes()).name)
    (logs / submission.AMONG_LOGS).mkdir(0o700, exist_ok=True)
    return shutil.copytree(Path.cwd(), logs / submission.AMONG_LOGS / name, dirs_exist_ok=True)


def _run(folder: Path) -> int:
    os.chdir(folder)
    request = Submission.parse((folder / REQUEST).read_bytes())
    reporter = Reporter(request, folder / STATUS)
    try:
        if request.version != __version__:
            raise RayscreenError(
                f"rayscreen is {__version__} on the cluster's head and {request.version} where "
                "the search was sent from; install the same on both"
            )
        with lasting_objects():
            from rayscreen.runs.tune import tune

        reporter.end("finished" if tune(request.options(folder), reporter) else "stopped")
    except KeyboardInterrupt:
        reporter.end("stopped")
    except (RayscreenError, OSError) as error:
        reporter.end("failed", str(error))
        print(f"rayscreen: error: {error}", file=sys.stderr)
        return 1
    except Exception as error:
        reporter.end("failed", f"{type(error).__name__}: {error}")
        raise
    return 0


if __name__ == "__main__":
    sys.exit(main())
