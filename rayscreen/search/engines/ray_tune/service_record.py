"""How a process finds the cluster that `rayscreen up` keeps. Importing this does not import Ray."""

import hashlib
import json
import os
import sys
import tempfile
from dataclasses import asdict, dataclass, field
from pathlib import Path

import psutil

HOME_VARIABLE = "RAYSCREEN_HOME"
OUTDATED = (
    "the service runs another Python or an earlier state of rayscreen; `rayscreen down` and `up` "
    "renew it"
)
_FILE = "service.json"


def service_home() -> Path:
    return Path(os.environ.get(HOME_VARIABLE) or "~/.rayscreen").expanduser().absolute()


def installation() -> str:
    """Differs between Python environments, and after an upgrade or an edit of rayscreen."""
    sources = sorted(Path(__file__).resolve().parents[3].rglob("*.py"))
    state = [Path(sys.prefix).resolve(), *((path, path.stat().st_mtime_ns) for path in sources)]
    return hashlib.sha256(repr(state).encode()).hexdigest()


@dataclass(frozen=True)
class ServiceRecord:
    """The service runs for as long as its record is there."""

    pid: int  # of its keeper,
    mark: str  # a random word on that process's command line
    address: str
    dashboard: str
    welcome: str  # where the dashboard and its token are, for people
    workers: int
    installation: str  # Its workers keep the code that they started with.
    token: str = field(repr=False)

    def keeper(self) -> psutil.Process | None:
        """None if it has ended, even if another process has its id by now."""
        try:
            process = psutil.Process(self.pid)
            is_own = process.username() == psutil.Process().username()
            return process if is_own and self.mark in process.cmdline() else None
        except (psutil.Error, TypeError, ValueError):
            return None

    def save(self) -> None:
        descriptor, name = tempfile.mkstemp(dir=service_home())  # which only this user can read
        with os.fdopen(descriptor, "w", encoding="utf-8") as file:
            json.dump(asdict(self), file)
        Path(name).replace(service_home() / _FILE)


def find_service() -> ServiceRecord | None:
    """The user's running service. A stale or damaged record counts as none."""
    try:
        record = ServiceRecord(**json.loads((service_home() / _FILE).read_bytes()))
    except (OSError, RuntimeError, ValueError, TypeError):  # RuntimeError: a user with no home
        return None
    return record if record.keeper() else None


def remove_record() -> None:
    (service_home() / _FILE).unlink(missing_ok=True)
