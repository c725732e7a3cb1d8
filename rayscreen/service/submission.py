"""A detached search's folder on its cluster: what was asked, how it stands, and its run.

request.json    the options as typed
input/          copies of the data and the space
status.json     written by the job about once a second
run/            an ordinary run folder
"""

import json
import re
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any, Literal, Self

from rayscreen import __version__
from rayscreen.errors import RayscreenError
from rayscreen.runs.options import TuneOptions
from rayscreen.system.files import write_atomically

REQUEST, INPUT, STATUS, RUN = "request.json", "input", "status.json", "run"
# On a cluster that the user started they lie among the head's logs, which the state API serves.
AMONG_LOGS = "rayscreen"
FOLDER_VARIABLE = "RAYSCREEN_SEARCH_FOLDER"  # tells a job of the service where its search is

State = Literal["waiting", "running", "finished", "stopped", "failed"]


def checked_name(name: str) -> str:
    """It becomes part of paths and patterns, so it holds nothing that means anything there."""
    if not re.fullmatch(r"\w([\w.-]{0,54}\w)?", name):
        raise RayscreenError(
            f"{name!r} cannot name a search: use at most 56 letters, digits and '_', with '.' or "
            "'-' only between them"
        )
    return name


@dataclass
class _JsonFile:
    def save(self, path: Path) -> None:
        write_atomically(path, json.dumps(asdict(self), indent=2).encode())

    @classmethod
    def parse(cls, content: bytes) -> Self:
        try:
            return cls(**json.loads(content))
        except (ValueError, TypeError) as error:
            raise RayscreenError(f"a file of the search is damaged: {error}") from error


@dataclass
class Submission(_JsonFile):
    name: str
    sitting: str = ""  # a random word for each submission, the first or a resume
    given: dict[str, Any] = field(default_factory=dict)
    # For "data" and "space", if they are files: the copy's place in the folder, and the original.
    copies: dict[str, str] = field(default_factory=dict)
    originals: dict[str, str] = field(default_factory=dict)
    version: str = __version__

    def options(self, folder: Path, **changes: Any) -> TuneOptions:
        """For the search in `folder`, which goes on with its run if it has one."""
        from rayscreen.runs.folder import run_folders, settle_options  # slow, for `status`

        copies = {kind: str(inside(folder, path)) for kind, path in self.copies.items()}
        where = {"out": str(folder / RUN), "resume": bool(run_folders(folder / RUN))}
        return settle_options(self.given | copies | where | changes)


@dataclass
class SearchStatus(_JsonFile):
    name: str
    state: State = "waiting"
    trials: int = 0
    total: int | None = None
    metric: str | None = None
    best_score: float | None = None
    workers: int = 0
    seconds_left: float | None = None
    reason: str = ""  # why it waits, stopped or failed, or what it is busy with
    concluded: bool = False  # whether its run folder holds the model of all its trials
    sitting: str = ""

    @property
    def active(self) -> bool:
        return self.state in ("waiting", "running")

    def end(self, state: State, reason: str = "") -> None:
        self.state, self.reason, self.workers, self.seconds_left = state, reason, 0, None


def inside(folder: Path, relative: str) -> Path:
    """For a path that came from another machine."""
    if not (folder / relative).resolve().is_relative_to(folder.resolve()):
        raise RayscreenError(f"{relative!r} leads out of the search's folder")
    return folder / relative
