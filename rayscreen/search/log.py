"""A search's files: what it is run on, the log that a resume replays, and the table of trials."""

import csv
import io
import json
import os
import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout

from rayscreen.errors import RayscreenError
from rayscreen.search.identity import function_digests
from rayscreen.search.objective import Objective
from rayscreen.search.records import TrialResult
from rayscreen.search.space import Space
from rayscreen.search.space.dimensions import describe_value
from rayscreen.system.files import safe_cell, write_atomically

HEADER, LOG, TABLE, LOCK = "search.json", "trials.jsonl", "trials.csv", ".lock"
FORMAT = 1

_SYNC_SECONDS = 1.0  # what a power cut can lose; a killed process loses nothing that was written
_COLUMNS = (
    "seconds",
    "status",
    "source_trial",
    "screened_proved",
    "screened_set_aside",
    "finished_at",
    "worker",
    "error",
)


@contextmanager
def lock_folder(folder: str | os.PathLike[str]) -> Iterator[None]:
    """Make the folder and keep other searches out. Re-entrant, and freed if the process dies."""
    path = Path(folder).resolve()
    path.mkdir(parents=True, exist_ok=True)
    try:
        held = FileLock(path / LOCK, is_singleton=True).acquire(blocking=False)
    except Timeout:
        raise RayscreenError(f"another search is writing to {os.fspath(folder)}") from None
    with held:
        yield


class TrialLog:
    """The log is the record, a JSON line for each trial. The table is made from it for people."""

    def __init__(self, folder: str | os.PathLike[str], objective: Objective, space: Space) -> None:
        self._folder = Path(folder)
        self._objective = objective
        self._space = space
        self._names = space.names
        self._synced = time.monotonic()
        self._header: dict[str, Any] = {}
        self._functions: dict[str, str] | None = None  # the digests that a resume must match
        self._appends = 0
        self._unwritten: list[TrialResult] = []  # to the table

    def check(self, identity: dict[str, str], resume: bool) -> int | None:
        """Refuse to overwrite trials, or to add others to them. Returns their search's seed."""
        if not self._whole_lines():
            if self._has_foreign_table():
                raise RayscreenError(
                    f"{self._folder} has a {TABLE} but no {LOG} to resume from: use another folder"
                )
            return None
        if not resume:
            raise RayscreenError(
                f"{self._folder} holds an earlier search: resume it, or use another folder"
            )
        earlier, self._functions, seed = self._read_header()
        changed = [name for name in identity if earlier.get(name) != identity[name]]
        if changed := changed or self._changed_functions():
            raise RayscreenError(
                f"cannot resume the search in {self._folder}, as this changed: {', '.join(changed)}"
            )
        return seed

    def read(self) -> list[TrialResult]:
        """The trials in the order in which they finished. One that ran again counts once."""
        results: dict[int, TrialResult] = {}
        for number, line in enumerate(self._whole_lines().splitlines(), 1):
            try:
                fields = json.loads(line)
                params = self._space.params_of(fields.pop("params"))
                result = _checked(TrialResult(params=params, **fields))
            except (ValueError, TypeError, KeyError, AttributeError) as error:
                raise RayscreenError(
                    f"line {number} of {self._folder / LOG} is damaged: delete that line, and a "
                    "resume runs its trial again"
                ) from error
            results.pop(result.number, None)
            results[result.number] = result
        return list(results.values())

    def begin(self, header: dict[str, Any], earlier: Iterable[TrialResult]) -> None:
        """Write the header, cut a half-written line off the log, and bring the table into line."""
        if self._functions is None:
            self._functions = function_digests(self._objective, self._space)
        self._header = {"format": FORMAT, **header, "functions": self._functions}
        self._write_header()
        size = len(self._whole_lines())
        with (self._folder / LOG).open("ab") as file:
            file.truncate(size)
        names = ["trial", *(f"param_{name}" for name in self._names), "score", *_COLUMNS]
        write_atomically(self._folder / TABLE, _as_csv([names, *map(self._row, earlier)]))

    def append(self, results: tuple[TrialResult, ...]) -> None:
        self._appends += 1
        if self._appends.bit_count() == 1:  # ever more rarely, as a function may hold large arrays
            self._forget_state()
        records = ({**vars(r), "params": self._space.key(r.params)} for r in results)
        lines = "".join(json.dumps(record) + "\n" for record in records)
        sync = time.monotonic() - self._synced > _SYNC_SECONDS
        _append(self._folder / LOG, lines.encode(), sync)
        if sync:
            self._synced = time.monotonic()
        is_held_up = bool(self._unwritten)
        self._unwritten += results
        if sync or not is_held_up:
            self._add_to_table()

    def end(self, announce: Callable[[str], None]) -> None:
        if self._unwritten:
            self._add_to_table()
        if self._unwritten:
            announce(
                f"{self._folder / TABLE} is locked, as by Excel, so it and the report lack the "
                f"last {len(self._unwritten):,} trials. Close it and resume to add them."
            )

    def _add_to_table(self) -> None:
        """On Windows, a spreadsheet locks a file that it shows. The rows then wait."""
        try:
            _append(self._folder / TABLE, _as_csv(map(self._row, self._unwritten)), sync=False)
            self._unwritten.clear()
        except RayscreenError as error:
            if not isinstance(error.__cause__, PermissionError):
                raise

    def _changed_functions(self) -> list[str]:
        if not self._functions:
            return []
        present = function_digests(self._objective, self._space)
        return [name for name, digest in self._functions.items() if present.get(name) != digest]

    def _forget_state(self) -> None:
        """What changes while the search runs, such as a count of calls or a cache, is no edit."""
        if state := self._changed_functions():
            for name in state:
                del self._header["functions"][name]
            self._write_header()

    def _write_header(self) -> None:
        write_atomically(self._folder / HEADER, json.dumps(self._header, indent=2).encode())

    def _row(self, result: TrialResult) -> list[Any]:
        params = result.params
        return [
            result.number,
            *(_as_cell(params[name]) if name in params else "" for name in self._names),
            self._objective.scoring.shown(result.score) if result.status == "ok" else "",
            *(getattr(result, name) for name in _COLUMNS),
        ]

    def _whole_lines(self) -> bytes:
        path = self._folder / LOG
        content = path.read_bytes() if path.is_file() else b""
        return content[: content.rfind(b"\n") + 1]

    def _has_foreign_table(self) -> bool:
        return (self._folder / TABLE).exists() and not (self._folder / LOG).exists()

    def _read_header(self) -> tuple[dict[str, str], dict[str, str] | None, int]:
        path = self._folder / HEADER
        try:
            header = json.loads(path.read_bytes())
            found, identity, seed = header["format"], dict(header["identity"]), int(header["seed"])
            functions = dict(header["functions"]) if "functions" in header else None
        except (FileNotFoundError, ValueError, TypeError, KeyError) as error:
            raise RayscreenError(f"cannot resume, as {path} is missing or damaged") from error
        if found != FORMAT:
            raise RayscreenError(f"{path} has format {found}; this rayscreen reads {FORMAT}")
        return identity, functions, seed


def _checked(result: TrialResult) -> TrialResult:
    numbers = (result.score, result.seconds, result.finished_at, result.time_limit)
    if not isinstance(result.number, int) or not all(isinstance(n, int | float) for n in numbers):
        raise TypeError("a number is expected")
    return result


def _as_cell(value: Any) -> Any:
    return "None" if value is None else describe_value(value)


def _as_csv(rows: Iterable[list[Any]]) -> bytes:
    text = io.StringIO()
    csv.writer(text, lineterminator="\n").writerows(map(safe_cell, row) for row in rows)
    return text.getvalue().encode(errors="replace")


def _append(path: Path, content: bytes, sync: bool) -> None:
    try:
        with path.open("ab") as file:
            file.write(content)
            file.flush()
            if sync:
                os.fsync(file.fileno())
    except OSError as error:
        raise RayscreenError(
            f"cannot write {path}: {error.strerror}. Mend that and resume: the trials written so "
            "far are kept"
        ) from error
