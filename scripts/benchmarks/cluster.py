"""What Ray costs beside the local engine, and how a search on it scales.

The folder holds abalone.csv: numeric, with a column `target`. "search" is the time from the first
batch to the last result. "start-up" is the rest: starting Ray, where it says so, and its workers.
"""

import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from itertools import product
from pathlib import Path
from typing import Any

import numpy as np
import psutil
from scipy.stats import loguniform
from sklearn.model_selection import KFold
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler, scale

from benchmarks.common import MSE, Row, agreement, find, grid, load, ranges, say, timed
from rayscreen import SVR, ray_session
from rayscreen.search.engines.ray_tune.service_record import HOME_VARIABLE
from rayscreen.search.engines.ray_tune.settings import environment
from rayscreen.search.evaluation import n_model_features
from rayscreen.search.objective import Objective
from rayscreen.search.records import Progress, SearchSettings
from rayscreen.search.run import run_search
from rayscreen.search.space import make_space

CHEAP_ROWS = 60
MIB = 2**20


@dataclass(frozen=True)
class Workload:
    name: str
    objective: Objective
    spec: dict[str, Any]
    sampler: str
    trials: int | None = None


@dataclass(frozen=True)
class Timing:
    search: float
    start_up: float
    scores: list[float]


def ray_against_local(folder: Path) -> list[Row]:
    """The same searches on both engines, on every core."""
    rows = []
    for workload in abalone_workloads(folder):
        local, on_ray = measure(workload, "local"), measure(workload, "ray")
        agreement(workload.name, local.scores, on_ray.scores)
        rows.append(
            {
                "workload": workload.name,
                "local, s": local.search,
                "Ray, s": on_ray.search,
                "Ray / local": on_ray.search / local.search,
                "start-up of Ray and its workers, s": on_ray.start_up,
            }
        )
    return rows


def one_against_two_workers(folder: Path) -> Iterator[Row]:
    """The same searches with one worker, with two, and raced on two, on Ray and on threads."""
    with ray_session(announce=say):
        for workload, engine in product(abalone_workloads(folder), ("ray", "local")):
            one, two, raced = (
                _median([measure(workload, engine, workers, race=race) for _ in range(3)])
                for workers, race in ((1, False), (2, False), (2, True))
            )
            agreement(workload.name, one.scores, two.scores)
            winner = two.scores[int(np.nanargmax(raced.scores))]
            yield {
                "workload": workload.name,
                "engine": engine,
                "one worker, s": one.search,
                "two workers, s": two.search,
                "speed-up": one.search / two.search,
                "raced on two, s": raced.search,
                "gain of racing": two.search / raced.search,
                "raced winner's loss, %": 100 * (winner / max(two.scores) - 1),
            }


def _median(timings: list[Timing]) -> Timing:
    return sorted(timings, key=lambda timing: timing.search)[len(timings) // 2]


def service(folder: Path) -> Iterator[Row]:
    """Searches on a service of its own, beside the local engine."""

    def command(*words: str | Path) -> float:
        line = [sys.executable, "-m", "rayscreen", *words]
        return timed(lambda: subprocess.run(line, check=True, capture_output=True))[1]

    def row(name: str, local: float, served: float) -> Row:
        return {"workload": name, "local, s": local, "service, s": served, "ratio": served / local}

    with tempfile.TemporaryDirectory() as home, environment({HOME_VARIABLE: home}):
        tune = ("tune", find(folder, "abalone"), "--space", "plain", "--out")
        command("up")
        try:
            # The first also imports Ray.
            for workload in abalone_workloads(folder):
                local, seconds = timed(partial(measure, workload, "local"))
                starts = FirstBatch()
                served, served_seconds = timed(partial(measure, workload, "ray", None, starts))
                agreement(workload.name, local.scores, served.scores)
                yield row(workload.name, seconds, served_seconds) | {"first trial, s": starts.after}
            local_command = command(*tune, Path(home, "local"), "--engine", "local")
            yield row("abalone, command", local_command, command(*tune, Path(home, "served")))
        finally:
            command("down", "--force")


class FirstBatch:
    """Notes how long after a search's beginning its first batch went to a worker."""

    after = 0.0

    def __call__(self, progress: Progress) -> None:
        if progress.done == 0:
            self._began = time.perf_counter()
        self.after = time.perf_counter() - self._began - progress.elapsed


def many_candidates(folder: Path, trials: int = 5000) -> list[Row]:
    """Cheap candidates on Ray: a row for each fifth of the search, with a log as a run keeps."""
    objective = make_objective(folder, CHEAP_ROWS, folds=3)
    spec = {"svr__C": loguniform(0.1, 1), "svr__gamma": loguniform(0.01, 0.1)}
    workload = Workload("cheap", objective, spec, "random", trials)
    with ray_session(announce=say), tempfile.TemporaryDirectory() as log:
        gauge = Gauge(trials // 5, [Path(log), ray_folder()])
        measure(workload, "ray", on_progress=gauge, folder=log)
    return gauge.rows


class Gauge:
    """Notes the rate and the driver's costs each time another `step` candidates are done."""

    def __init__(self, step: int, folders: list[Path]) -> None:
        self.rows: list[Row] = []
        self._step = step
        self._folders = folders
        self._last = (0, 0.0, 0.0)

    def __call__(self, progress: Progress) -> None:
        done, elapsed, cpu = self._last
        if progress.done == 0:
            self._last = (0, 0.0, time.process_time())
        elif progress.done >= self._step * (len(self.rows) + 1):
            count = progress.done - done
            files = (path for folder in self._folders for path in folder.rglob("*"))
            self.rows.append(
                {
                    "candidates done": progress.done,
                    "candidates a second": count / (progress.elapsed - elapsed),
                    "driver CPU for each, ms": 1000 * (time.process_time() - cpu) / count,
                    "driver memory, MiB": psutil.Process().memory_info().rss / MIB,
                    "disk, MiB": sum(path.lstat().st_blocks for path in files) * 512 / MIB,
                }
            )
            self._last = (progress.done, progress.elapsed, time.process_time())


def ray_folder() -> Path:
    import ray  # Only after the session has imported it, under its safe settings.

    return Path(ray.get_runtime_context().get_temp_dir())


def abalone_workloads(folder: Path) -> list[Workload]:
    objective = make_objective(folder)
    features = n_model_features(objective)
    return [
        Workload("abalone, grid", objective, grid(features), "grid"),
        Workload("abalone, random", objective, ranges(features), "random", 50),
    ]


def make_objective(folder: Path, rows: int | None = None, folds: int = 5) -> Objective:
    X, y = load(folder, "abalone", rows)
    splits = KFold(folds, shuffle=True, random_state=0).split(X)
    return Objective(make_pipeline(StandardScaler(), SVR()), X, scale(y), splits, MSE)


def measure(
    workload: Workload,
    engine: str,
    workers: int | None = None,
    on_progress: Callable[[Progress], None] | None = None,
    **options: Any,
) -> Timing:
    space = make_space(workload.spec, n_features=workload.objective.data.X.shape[1])
    settings = SearchSettings(workload.sampler, workload.trials, 0, engine, workers, **options)
    began = time.perf_counter()
    results = run_search(workload.objective, space, settings, on_progress, say).results
    search = max(result.finished_at for result in results)
    return Timing(search, time.perf_counter() - began - search, [r.score for r in results])
