"""What a Ray worker does with a batch: fetch its sources, run it, publish and log."""

import os
import pickle
import platform
import sys
from collections.abc import Callable, Iterator
from pathlib import Path
from threading import Event
from typing import Any

import ray
from filelock import FileLock

from rayscreen.models.warmup import compile_solver
from rayscreen.search.batch import Batch, BatchReport, Solutions, TrialRunner
from rayscreen.search.records import Params, format_params
from rayscreen.system.threads import blas_threads

_STORE_SECONDS = 60.0  # A cold start changes the last digits, so give up only on a hung store.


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

    def run(self, config: dict[str, Any], cancel: Event) -> dict[str, Any]:
        """Run the batch in `config`."""
        batch, sources = pickle.loads(config["batch"].getvalue())
        self._say(f"solving {_title(batch)}")
        stored = self._fetch(sources)
        with blas_threads(config["cpus"]):
            report, solutions = self._runner.run(batch, stored, cancel, config["cpus"])
        if cancel.is_set():
            self._say(f"stopped {_title(batch)}")
            return {}
        self._say("\n".join(self._lines(batch, report)))
        kept = self._publish(batch.number, solutions)
        return {"report": report, "stored": kept, "sources_lost": len(stored) < len(sources)}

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

    def _lines(self, batch: Batch, report: BatchReport) -> Iterator[str]:
        scoring = self._objective.scoring
        for sweep, outcomes in zip(batch.sweeps, report.sweeps, strict=True):
            for task, (result, warm, _) in zip(sweep.tasks, outcomes, strict=False):
                line = f"trial {task.candidate.number}, fold {sweep.fold}: {result.status}"
                line += f" in {result.fit_time:.3g} s"
                if scores := result.scores:
                    line += f", score {scoring.shown(scores[scoring.primary(scores)]):.6g}"
                if warm:
                    line += (
                        f", from trial {task.source} ({result.proved:.0%} proved,"
                        f" {result.set_aside:.0%} set aside)"
                    )
                line += f": {_one_line(task.candidate.params)} {result.exception or ''}"
                yield line.rstrip()

    def _say(self, text: str) -> None:
        print(text, file=self._log, flush=True)


def _title(batch: Batch) -> str:
    first = batch.sweeps[0].tasks[0].candidate
    return f"trial {first.number} ({_one_line(first.params)}) on fold {batch.sweeps[0].fold}"


def _one_line(params: Params) -> str:
    return " ".join(format_params(params).split())


def _compile_once_per_node(folder: Path, say: Callable[[str], None]) -> None:
    folder.mkdir(parents=True, exist_ok=True)
    compiled = folder / "compiled"
    with FileLock(folder / "compile.lock"):
        if not compiled.exists():
            compile_solver(say)
            compiled.touch()
