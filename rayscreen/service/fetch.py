"""A detached search's best model so far, as a run folder on the user's machine.

Unless the search has finished, the model is made here, from a copy of its trials. So it does not
matter how a search ended, and one that is running is not disturbed.
"""

import shutil
import tempfile
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from dataclasses import replace
from pathlib import Path

from rayscreen.errors import RayscreenError
from rayscreen.runs import folder as files
from rayscreen.runs.metrics import ScoringMetric
from rayscreen.runs.report.page import write_report
from rayscreen.runs.tune import tune
from rayscreen.search import log
from rayscreen.search.records import Progress
from rayscreen.service.searches import Searches
from rayscreen.service.submission import INPUT, RUN, SearchStatus
from rayscreen.system.files import replacing


class _Unwatched:
    def say(self, line: str) -> None: ...

    def warn(self, line: str) -> None: ...

    def searching(
        self, title: str, metric: ScoringMetric
    ) -> AbstractContextManager[Callable[[Progress], None]]:
        return nullcontext(lambda progress: None)

    def finished(self, folder: Path, summary: files.Summary) -> None: ...


def fetch(searches: Searches, name: str, out: Path) -> SearchStatus:
    status = searches.status(name)
    is_ready = status.concluded and not status.active
    with tempfile.TemporaryDirectory() as temporary:
        copy = Path(temporary)
        run = copy / RUN
        request = searches.download(name, copy, [RUN] if is_ready else [RUN, INPUT])
        if not files.has_trials(run):
            raise _no_model(status)
        if not _is_earlier_fetch(out, run):
            files.refuse_an_earlier_run(out, "choose another --out")
        infos = {folder: files.read_info(folder) for folder in files.run_folders(run)}
        if not is_ready:
            for folder in infos:  # of an earlier sitting
                (folder / files.SUMMARY).unlink(missing_ok=True)
            tune(request.options(copy, engine="local"), _Unwatched(), so_far=True)
            if not any(map(files.read_summary, infos)):
                raise _no_model(status)
        for folder, info in infos.items():  # A resume here reads the user's own files.
            options = info.options | request.originals
            files.write_record(folder / files.RUN, replace(info, options=options))
        with log.lock_folder(out):
            for path in run.rglob("[!.]*"):
                if path.is_file():
                    (out / path.relative_to(run)).parent.mkdir(parents=True, exist_ok=True)
                    with path.open("rb") as source, replacing(out / path.relative_to(run)) as file:
                        shutil.copyfileobj(source, file)
            for folder in files.run_folders(out):
                write_report(folder)  # It names the model by its path.
    return status


def _is_earlier_fetch(out: Path, run: Path) -> bool:
    """Whether `out` has trials and all of them are in `run`, so that replacing it loses nothing."""
    if not files.has_trials(out):
        return False
    pairs = ((path, run / path.relative_to(out)) for path in out.rglob(log.LOG))
    return all(
        new.is_file() and new.read_bytes().startswith(old.read_bytes()) for old, new in pairs
    )


def _no_model(status: SearchStatus) -> RayscreenError:
    state = f"{status.state}: {status.reason}" if status.reason else status.state
    return RayscreenError(f"the search {status.name!r} has no scored trial to fetch ({state})")
