"""The detached searches of one cluster, from the user's side: sending, listing and stopping."""

import itertools
import os
import secrets
import shlex
import shutil
import subprocess
import sys
import tempfile
import time
from abc import ABC, abstractmethod
from collections.abc import Collection
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING, Any

from rayscreen.errors import RayscreenError
from rayscreen.search.engines.ray_tune import settings
from rayscreen.search.engines.ray_tune.service_record import (
    HOME_VARIABLE,
    OUTDATED,
    find_service,
    installation,
    service_home,
)
from rayscreen.service import submission
from rayscreen.service.dashboard import ACTIVE, Dashboard
from rayscreen.service.submission import INPUT, REQUEST, RUN, STATUS, SearchStatus, Submission

if TYPE_CHECKING:
    from rayscreen.runs.folder import RunInfo

Job = dict[str, Any]

_JOB_COMMAND = ("-P", "-m", "rayscreen.service.detached")  # Nothing of the user's is on it.
_NAME, _SITTING = "rayscreen_search", "rayscreen_sitting"  # in a job's metadata
_NOT_INHERITED = ("workers", "time_budget")
_STOP_SECONDS = 120
_TRIAL_LOG = "trials.jsonl"  # search.log names it too, but is slow to import


def searches_at(address: str | None) -> "Searches":
    """Those of the cluster at `address` or RAY_ADDRESS, or else those of the service."""
    address = address or os.environ.get("RAY_ADDRESS")
    return ClusterSearches(address) if address and address != "local" else ServiceSearches()


class Searches(ABC):
    """Ray knows whether a search's job lives. All else is in the search's folder."""

    @property
    @abstractmethod
    def dashboard(self) -> Dashboard | None:
        """None while the cluster is down."""

    @abstractmethod
    def _files(self, pattern: str) -> list[str]:
        """Paths that start with a search's name."""

    @abstractmethod
    def _read(self, path: str) -> bytes: ...

    @abstractmethod
    def _deliver(self, staged: Path, name: str, is_new: bool) -> Job:
        """Hand over the request and its input. Returns the job's command and environment."""

    def statuses(self) -> list[SearchStatus]:
        jobs = self._jobs()  # first, as a job writes its last status before it ends
        saved = {path.partition("/")[0]: path for path in self._files(f"*/{STATUS}")}
        statuses = []
        for name in sorted(self._names(jobs)):
            status = SearchStatus(name)
            if name in saved:
                with suppress(RayscreenError):  # One damaged file must not hide the others.
                    status = SearchStatus.parse(self._read(saved[name]))
            was_active = status.active
            _reconcile(status, jobs[name][-1] if name in jobs else None)
            if was_active and not status.active:  # Its last trials came after its last status.
                logs = self._files(f"{name}/{RUN}/**/{_TRIAL_LOG}")
                status.trials = sum(self._read(path).count(b"\n") for path in logs)
            statuses.append(status)
        return statuses

    def status(self, name: str) -> SearchStatus:
        statuses = {status.name: status for status in self.statuses()}
        if name not in statuses:
            raise RayscreenError(f"there is no search {name!r}: `rayscreen status` lists them")
        return statuses[name]

    def download(self, name: str, folder: Path, parts: Collection[str]) -> Submission:
        """Copy the search's `parts`, INPUT or RUN, as they are now."""
        if not self._files(f"{submission.checked_name(name)}/{REQUEST}"):
            raise RayscreenError(f"the job of the search {name!r} has not started")
        for path in (path for part in parts for path in self._files(f"{name}/{part}/**/*")):
            target = submission.inside(folder, path.partition("/")[2])
            if not (target.name.startswith(".") and path.startswith(f"{name}/{RUN}/")):
                target.parent.mkdir(parents=True, exist_ok=True)
                target.write_bytes(self._read(path))
        return Submission.parse(self._read(f"{name}/{REQUEST}"))

    def submit(self, given: dict[str, Any], name: str | None) -> tuple[str, list["RunInfo"]]:
        """Check what was typed and start it as a job. Returns its name, and what was read."""
        from rayscreen.runs.folder import default_name
        from rayscreen.runs.tune import check

        if (dashboard := self.dashboard) is None:
            raise RayscreenError("--detach needs the service (`rayscreen up`) or an --address")
        given = {key: value for key, value in given.items() if key not in ("address", "engine")}
        is_new, jobs = not given.pop("resume", False), self._jobs()
        name = self._settle_name(name, default_name(given.get("data")), is_new, self._names(jobs))
        with tempfile.TemporaryDirectory() as temporary:
            staged = Path(temporary, "search")
            staged.mkdir()
            earlier = Submission(name) if is_new else self.download(name, staged, (INPUT, RUN))
            request = _updated(earlier, given)
            typed: dict[str, str] = {
                kind: given[kind] for kind in ("data", "space") if kind in given
            }
            files = _files_among(typed)
            infos = check(request.options(staged, **typed))
            for part in (RUN, INPUT):  # The cluster has them.
                shutil.rmtree(staged / part, ignore_errors=True)
            _stage(request, files, staged)
            job = self._deliver(staged, name, is_new)
        # Ray refuses the second of two jobs with one id, so a search never runs twice at once.
        job["submission_id"] = f"rayscreen-{name}-{len(jobs.get(name, ())) + 1}"
        dashboard.submit(job | {"metadata": {_NAME: name, _SITTING: request.sitting}})
        return name, infos

    def stop(self, names: Collection[str]) -> None:
        """Returns when their jobs have ended."""
        deadline = time.monotonic() + _STOP_SECONDS
        told: set[str] = set()
        while (dashboard := self.dashboard) is not None:
            latest = {name: jobs[-1] for name, jobs in self._jobs().items() if name in names}
            active = {name: job for name, job in latest.items() if job["status"] in ACTIVE}
            if not active:
                return
            if time.monotonic() > deadline:
                raise RayscreenError(f"Ray has not stopped {', '.join(active)}; try again")
            for name, job in active.items():
                if name not in told:
                    dashboard.stop(job)
                if job["status"] == "RUNNING":  # Before that, there may be nobody to tell.
                    told.add(name)
            time.sleep(0.2)

    def _jobs(self) -> dict[str, list[Job]]:
        """Each search's jobs, oldest first."""
        jobs: dict[str, list[Job]] = {}
        dashboard = self.dashboard
        for job in dashboard.jobs() if dashboard else ():
            if job["submission_id"] and (name := (job["metadata"] or {}).get(_NAME)):
                jobs.setdefault(name, []).append(job)
        return jobs

    def _names(self, jobs: Collection[str]) -> set[str]:
        return {path.partition("/")[0] for path in self._files(f"*/{REQUEST}")}

    def _settle_name(self, name: str | None, stem: str, is_new: bool, taken: set[str]) -> str:
        if name is None:
            if not is_new:
                raise RayscreenError("--resume with --detach needs the search's --name")
            numbered = (f"{stem}-{number}" for number in itertools.count(2))
            return next(each for each in itertools.chain([stem], numbered) if each not in taken)
        submission.checked_name(name)
        if is_new and name in taken:
            raise RayscreenError(
                f"there is a search {name!r} already: add --resume to go on with it, or choose "
                "another --name"
            )
        if not is_new and (status := self.status(name)).active:
            raise RayscreenError(f"the search {name!r} is {status.state}: stop it first")
        return name


class ServiceSearches(Searches):
    """Their folders are on this machine, so they can be listed and fetched while it is down."""

    def __init__(self) -> None:
        self._root = service_home() / "searches"

    @property
    def dashboard(self) -> Dashboard | None:
        record = find_service()
        return Dashboard.of(record) if record else None

    def _files(self, pattern: str) -> list[str]:
        paths = (path for path in self._root.glob(pattern) if path.is_file())
        return [path.relative_to(self._root).as_posix() for path in paths]

    def _read(self, path: str) -> bytes:
        return (self._root / path).read_bytes()

    def _deliver(self, staged: Path, name: str, is_new: bool) -> Job:
        if (record := find_service()) and record.installation != installation():
            raise RayscreenError(OUTDATED)
        self._root.mkdir(0o700, exist_ok=True)
        shutil.copytree(staged, self._root / name, dirs_exist_ok=not is_new)
        variables = settings.worker_home(str(Path.home())) | {
            HOME_VARIABLE: str(service_home()),
            submission.FOLDER_VARIABLE: str(self._root / name),
        }
        join = subprocess.list2cmdline if os.name == "nt" else shlex.join
        command = join([sys.executable, *_JOB_COMMAND])
        return {"entrypoint": command, "runtime_env": {"env_vars": variables}}


class ClusterSearches(Searches):
    """On a cluster that the user started. Everything passes through its dashboard."""

    def __init__(self, address: str) -> None:
        self._dashboard = Dashboard.at(address)

    @property
    def dashboard(self) -> Dashboard:
        return self._dashboard

    def _files(self, pattern: str) -> list[str]:
        paths = self.dashboard.log_files(f"{submission.AMONG_LOGS}/{pattern}")
        return [path.partition("/")[2] for path in paths]

    def _read(self, path: str) -> bytes:
        return self.dashboard.log_file(f"{submission.AMONG_LOGS}/{path}")

    def _names(self, jobs: Collection[str]) -> set[str]:
        return super()._names(jobs) | set(jobs)  # A folder appears only when its job starts.

    def _deliver(self, staged: Path, name: str, is_new: bool) -> Job:
        archive = Path(shutil.make_archive(str(staged), "zip", staged)).read_bytes()
        # This Python, if the head has it: that finds an environment which nobody activated there.
        python = f'"$(command -v {shlex.quote(sys.executable)} || echo python)"'
        return {
            "entrypoint": f"{python} {shlex.join(_JOB_COMMAND)}",
            "runtime_env": {"working_dir": self.dashboard.upload(archive)},
        }


def _reconcile(status: SearchStatus, job: Job | None) -> None:
    """Correct a status that its job has not written yet, or could not."""
    if job is not None and job["metadata"][_SITTING] != status.sitting:
        status.end("waiting", "Ray is starting its job")
    if not status.active or (job is not None and job["status"] in ACTIVE):
        return
    status.concluded = False
    if job is None:
        status.end("stopped", "the service went down")
    elif job["status"] == "FAILED":
        lines = (job["message"] or "").strip().splitlines() or [""]
        was_killed = not 0 <= (job["driver_exit_code"] or 0) < 128
        status.end("failed", "its process was killed (out of memory?)" if was_killed else lines[-1])
    else:
        status.end("stopped")


def _updated(earlier: Submission, given: dict[str, Any]) -> Submission:
    inherited = {key: value for key, value in earlier.given.items() if key not in _NOT_INHERITED}
    reading = inherited.get("reading", {}) | given.get("reading", {})
    copies, originals = (
        {kind: path for kind, path in paths.items() if kind not in given}
        for paths in (earlier.copies, earlier.originals)
    )
    options = inherited | given | {"reading": reading}
    return Submission(earlier.name, secrets.token_hex(8), options, copies, originals)


def _files_among(typed: dict[str, str]) -> dict[str, Path]:
    """A space may be a packaged one's name instead. A missing table is refused by the check."""
    paths = {kind: os.path.expanduser(path) for kind, path in typed.items()}  # noqa: PTH111
    files = {kind: Path(path) for kind, path in paths.items() if os.path.isfile(path)}  # noqa: PTH113
    if "data" in paths and "data" not in files and os.path.exists(paths["data"]):  # noqa: PTH110
        raise RayscreenError(f"--detach sends a copy of {paths['data']}, so it must be a file")
    return files


def _stage(request: Submission, files: dict[str, Path], folder: Path) -> None:
    for kind, path in files.items():
        request.copies[kind] = f"{INPUT}/{kind}/{path.name}"  # The name tells a table's format.
        request.originals[kind] = str(path.absolute())
        (folder / INPUT / kind).mkdir(parents=True)
        shutil.copyfile(path, folder / request.copies[kind])
    request.save(folder / REQUEST)
