"""The worker's side of a search, in both engines: running a batch of sweeps.

A sweep takes candidates through one fold, one after another, so that one kernel matrix serves a
whole path. What it gives depends on nothing that the worker has done before.
"""

import math
import threading
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np
import psutil
from sklearn import config_context

from rayscreen.errors import RayscreenError
from rayscreen.models.training import Fit, TrainContext, Workspace
from rayscreen.qp.gram import DEFAULT_BUDGET, Buffers
from rayscreen.qp.problem import Array, Start
from rayscreen.search.candidate import Candidate
from rayscreen.search.evaluation import (
    Fold,
    FoldCache,
    FoldResult,
    fit_and_score,
    held_out,
    score_fit,
)
from rayscreen.search.objective import Objective
from rayscreen.search.records import Params
from rayscreen.system import clock
from rayscreen.system.threads import available_cores, worker_pool

Solutions = dict[tuple[int, int], tuple[Start, ...]]  # by trial number and fold


def workspace_bytes(workers: int) -> int:
    """Each worker's memory for kernel matrices: together, at most half of the machine's."""
    return min(DEFAULT_BUDGET, psutil.virtual_memory().total // (2 * workers))


class Task(NamedTuple):
    """A candidate's place in a sweep."""

    candidate: Candidate
    source: int | None  # the trial to warm start from: earlier in the sweep, or stored
    path_end: float | None  # the largest C to come with all else equal
    new_kernel: bool  # it starts on an empty workspace, so a cut before it changes no result
    attached: bool  # it shares a costly factorisation with the candidate before it


class Sweep(NamedTuple):
    fold: int
    tasks: list[Task]


@dataclass(frozen=True)
class Batch:
    """What one worker takes at a time."""

    number: int
    sweeps: list[Sweep]
    threads: int  # for each fit, where the engine has them to give
    seconds: float  # after which the worker hands back the kernels that it has not begun
    seconds_left: float  # of the search's time budget
    allowed: dict[int, float]  # by trial: what is left of its time limit
    loss_parts: int  # for a race: among how many runs of rows to share a fold's loss


class Solved(NamedTuple):
    """A task's outcome. Its solutions travel apart."""

    result: FoldResult
    warm: bool
    nbytes: int


@dataclass(frozen=True)
class BatchReport:
    batch: int
    worker: str
    sweeps: list[list[Solved]] = field(default_factory=list)  # as far as each of them got


class TrialRunner:
    """What a worker keeps between batches: prepared folds, and scratch space for each thread."""

    def __init__(self, objective: Objective, worker: str = "", budget: int | None = None) -> None:
        self.objective = objective
        self.worker = worker
        self.folds = FoldCache(objective)
        self._budget = budget or workspace_bytes(1)
        self._buffers: dict[int, Buffers] = {}

    def workspace(self) -> Workspace:
        """An empty one, as a matrix that has served other fits rounds differently."""
        workspace = Workspace(self._budget)
        workspace.buffers = self._buffers.setdefault(threading.get_ident(), workspace.buffers)
        return workspace

    def run(
        self,
        batch: Batch,
        stored: Iterable[Solutions],
        cancel: threading.Event | None = None,
        threads: int = 1,
    ) -> tuple[BatchReport, Solutions]:
        """`stored` holds the warm starts. Without its own, a candidate starts cold."""
        run = _BatchRun(self, batch, stored, cancel or threading.Event(), threads)
        with config_context(**self.objective.config):
            sweeps = [run.solve(sweep) for sweep in batch.sweeps]
        return BatchReport(batch.number, self.worker, sweeps), run.solutions


class _BatchRun:
    _fold: Fold | None
    _workspace: Workspace

    def __init__(
        self,
        runner: TrialRunner,
        batch: Batch,
        stored: Iterable[Solutions],
        cancel: threading.Event,
        threads: int,
    ) -> None:
        self.solutions: Solutions = {}
        self._runner = runner
        self._objective = runner.objective
        self._batch = batch
        self._known = [self.solutions, *stored]
        self._cancel = cancel
        self._threads = threads
        self._allowed = dict(batch.allowed)
        self._began = clock.now()
        self._end = self._began + batch.seconds_left
        self._is_first = True

    def solve(self, sweep: Sweep) -> list[Solved]:
        """As many of its tasks as there is time for."""
        done: list[Solved] = []
        # Near the end of a time budget, one slow candidate must leave time for the other folds.
        overdue = clock.now() + self._batch.seconds_left / (2 * len(self._objective.data.folds))
        deadline = self._end
        for task in sweep.tasks:
            if task.new_kernel or not done:
                if not self._is_first and clock.now() - self._began >= self._batch.seconds:
                    break
                self._fold, self._workspace = None, self._runner.workspace()
            if done and not task.attached:
                deadline = min(overdue, self._end)
            self._is_first = False
            if (solved := self._attempt(task, sweep.fold, deadline)) is None:
                break
            done.append(solved)
        return done

    def _attempt(self, task: Task, index: int, deadline: float) -> Solved | None:
        """None if the batch ran out of time, and not the trial."""
        began, number = clock.now(), task.candidate.number
        if self._cancel.is_set() or began >= deadline:
            return None
        starts = self._starts(task.source, index)
        try:
            result = self._evaluate(task, index, starts, deadline)
        except Exception as error:
            result = FoldResult("failed", fit_time=clock.now() - began, exception=error)
        if result.status == "timed_out":
            if self._cancel.is_set() or clock.now() >= deadline:
                return None
            self._allowed[number] = -math.inf
        self._allowed[number] -= result.solve_time
        if result.exception is not None and not self._objective.raise_errors:
            result.exception = _plain(result.exception)
        found = self.solutions[number, index] = result.starts
        result.starts = ()
        return Solved(result, bool(starts), sum(start.nbytes for start in found))

    def _starts(self, source: int | None, index: int) -> tuple[Start, ...]:
        if source is None:
            return ()
        return next((each[source, index] for each in self._known if (source, index) in each), ())

    def _evaluate(
        self, task: Task, index: int, starts: tuple[Start, ...], deadline: float
    ) -> FoldResult:
        candidate, began = task.candidate, clock.now()
        if candidate.fault is not None:
            return FoldResult("failed", exception=candidate.fault)
        if self._allowed[candidate.number] == -math.inf:
            return FoldResult("timed_out")
        # Held here, since a fold that the cache dropped meanwhile would cost the matrix too.
        fold = self._fold = self._fold or self._runner.folds.get(candidate, index)
        if fold is None:
            return fit_and_score(self._objective, candidate, index)
        # Shared preprocessing is not held against the candidate that happens to come first.
        prepared = clock.now()
        context = TrainContext(
            starts=starts,
            deadline=min(deadline, prepared + self._allowed[candidate.number]),
            threads=self._threads,
            workspace=self._workspace,
            path_end=task.path_end,
            cancel=self._cancel,
        )
        fit = candidate.model.train(fold.data, context)
        trained = clock.now()
        result = self._score(candidate, fold, fit)
        result.fit_time, result.solve_time = trained - began, trained - prepared
        return result

    def _score(self, candidate: Candidate, fold: Fold, fit: Fit) -> FoldResult:
        result = score_fit(self._objective, candidate.model, fold, fit)
        if self._batch.loss_parts and result.status == "ok" and result.scores:
            scoring, predicted = self._objective.scoring, fold.preprocessing.restore(held_out(fit))
            losses = scoring.row_losses(fold.test, predicted, fold.classifier)
            loss = scoring.loss(result.scores[scoring.primary(result.scores)])
            result.loss_parts = _split_loss(losses, loss, self._batch.loss_parts)
        return result


def _plain(error: Exception) -> RayscreenError:
    """Its message alone, as not every exception can be pickled."""
    kind = "" if isinstance(error, RayscreenError) else f"{type(error).__name__}: "
    return RayscreenError(f"{kind}{error}")


def _split_loss(row_losses: Array, loss: float, count: int) -> list[float]:
    """Share `loss` among `count` runs of rows, in proportion to the rows' own losses."""
    parts = np.add.reduceat(row_losses, np.arange(count) * len(row_losses) // count)
    total = parts.sum()
    return (parts * (loss / total) if total > 0 else parts).tolist()


def out_of_fold(objective: Objective, chosen: list[Params]) -> list[list[tuple[Any, Array]]]:
    """For each candidate and fold, its classes and its margins or predictions for the test rows."""
    candidates = [objective.resolver.resolve(params) for params in chosen]
    folds, cores = range(len(objective.data.folds)), available_cores()
    workers = min(cores, len(candidates) * len(folds))
    runner, cancel = TrialRunner(objective, budget=workspace_bytes(workers)), threading.Event()

    def predict(candidate: Candidate, index: int) -> tuple[Any, Array]:
        context = TrainContext(
            threads=cores // workers, workspace=runner.workspace(), cancel=cancel
        )
        with config_context(**objective.config):
            fold = Fold(objective, candidate, index)
            fit = candidate.model.train(fold.data, context)
            assert fit.held_out is not None
            if fold.classifier:
                return fit.machine.classes, fit.machine.margins(fit.held_out)
            return None, fold.preprocessing.restore(held_out(fit))[:, None]

    with worker_pool(workers) as pool:
        try:
            jobs = [[pool.submit(predict, each, index) for index in folds] for each in candidates]
            return [[job.result() for job in own] for own in jobs]
        finally:
            cancel.set()
