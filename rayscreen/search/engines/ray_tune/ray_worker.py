"""What a Ray worker does with a batch: fetch its sources, run it, publish and log."""

import os
import pickle
import platform
import sys
from collections.abc import Callable
from pathlib import Path
from threading import Event
from typing import Any

import ray
from filelock import FileLock

from rayscreen.models.warmup import compile_solver
from rayscreen.search.batch import Batch, TrialRunner
from rayscreen.search.records import Params, Solutions, TrialResult, format_params
from rayscreen.system.threads import blas_threads

_STORE_SECONDS = 5.0  # Beyond this, solving from cold is quicker than waiting.


class RayWorker:
    def __init__(self, config: dict[str, Any], objective: bytes, session: Path, code: Path) -> None:
        self._search = config["search"]
        self._owner: Any = None
        self._objective = pickle.loads(objective)
        node = ray.get_runtime_context().get_node_id()
        name = f"{platform.node()}:{node[:8]}:{os.getpid()}"
        self._runner = TrialRunner(self._objective, name)
        # The dashboard opens an actor's stderr first. But a user's own session may copy that to
        # the terminal, so there the lines get their own file.
        own_file = session / "logs" / f"{self._search}-{os.getpid()}.log"
        self._log = sys.stderr if config["log_to_stderr"] else own_file.open("a", encoding="utf-8")
        if node != config["driver_node"]:
            _compile_once_per_node(code, self._say)
        compile_solver(self._say)

    def run(self, config: dict[str, Any], news: dict[str, Any], cancel: Event) -> dict[str, Any]:
        """Run the batch in `config`. In a race, `news` holds what giving up now would report."""
        batch, sources = pickle.loads(config["batch"].getvalue())
        self._say(f"solving {_title(batch)}")
        solutions = self._fetch(sources)
        run = batch.start(self._runner, solutions, cancel)
        with blas_threads(config["cpus"]):
            run.solve_all(config["cpus"], lambda report: news.update(if_pruned=report))
        if cancel.is_set():
            self._say(f"stopped {_title(batch)}")
            return {}
        report = run.report()
        self._say("\n".join(map(self._line, report.results)))
        stored = self._publish(batch.number, run.solutions())
        return {"report": report, "stored": stored, "sources_lost": len(solutions) < len(sources)}

    def _fetch(self, batches: list[int]) -> list[Solutions]:
        if not batches:
            return []
        try:
            pickles = ray.get(self._ask("find", batches), timeout=_STORE_SECONDS)
        except (ray.exceptions.RayError, ValueError):
            return []
        # Unpickling gives writable arrays, as numba would compile again for read-only ones.
        return [pickle.loads(each) for each in pickles]

    def _publish(self, batch: int, solutions: Solutions) -> bool:
        try:
            self._ask("keep", batch, pickle.dumps(solutions, pickle.HIGHEST_PROTOCOL))
        except (ray.exceptions.RayError, ValueError):
            return False
        return True

    def _ask(self, method: str, *arguments: Any) -> Any:
        """Call the solutions' owner. After a failure it is looked up anew: it may be replaced."""
        owner, self._owner = self._owner or ray.get_actor(self._search), None
        answer = ray.get(getattr(owner, method).remote(*arguments), timeout=_STORE_SECONDS)
        self._owner = owner
        return answer

    def _line(self, result: TrialResult) -> str:
        line = f"trial {result.number} {result.status} in {result.seconds:.3g} s"
        if result.status == "ok":
            line += f", score {self._objective.scoring.shown(result.score):.6g}"
        if result.source_trial is not None:
            line += (
                f", from trial {result.source_trial} ({result.screened_proved:.0%} proved,"
                f" {result.screened_set_aside:.0%} set aside)"
            )
        return f"{line}: {_one_line(result.params)} {result.error}".rstrip()

    def _say(self, text: str) -> None:
        print(text, file=self._log, flush=True)


def _title(batch: Batch) -> str:
    first, more = batch.candidates[0], len(batch.candidates) - 1
    return f"trial {first.number} ({_one_line(first.params)})" + (
        f" and {more} more" if more else ""
    )


def _one_line(params: Params) -> str:
    return " ".join(format_params(params).split())


def _compile_once_per_node(folder: Path, say: Callable[[str], None]) -> None:
    folder.mkdir(parents=True, exist_ok=True)
    compiled = folder / "compiled"
    with FileLock(folder / "compile.lock"):
        if not compiled.exists():
            compile_solver(say)
            compiled.touch()
