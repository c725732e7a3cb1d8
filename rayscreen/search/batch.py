"""The worker's side of a search, in both engines: running a batch of sweeps.

A sweep takes candidates through one fold, one after another, so that one kernel matrix serves a
whole path. What it gives depends on nothing that the worker has done before.
"""

import math
import threading
from collections import deque
from collections.abc import Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np
import psutil
from sklearn import config_context

from rayscreen.errors import RayscreenError
from rayscreen.models.training import Fit, Step, TrainContext, Workspace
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
from rayscreen.system import clock

_SCORING_SECONDS = 0.05  # of fits that are solved ahead, before the limits count again
_AHEAD_SECONDS = 0.03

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
    in_series: bool  # whether its model may take several at once, which rounds differently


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

    def prepare_ahead(self, candidate: Candidate) -> None:
        """Its folds, if that is quick. A fault is left for the trial that meets it."""
        end = clock.now() + _AHEAD_SECONDS
        with config_context(**self.objective.config), suppress(Exception):
            for index in range(len(self.objective.data.folds)):
                if clock.now() < end:
                    self.folds.get(candidate, index)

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
    _sweep: Sweep
    _deadlines: list[float]  # of its tasks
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
        began = clock.now()
        self._pause, self._end = began + batch.seconds, began + batch.seconds_left
        self._is_first = True
        self._ahead: deque[tuple[Fit, float]] = deque()  # the next tasks' fits, and their seconds
        self._trained = began  # when those were solved

    def solve(self, sweep: Sweep) -> list[Solved]:
        """As many of its tasks as there is time for."""
        done: list[Solved] = []
        # Near the end of a time budget, one slow candidate must leave time for the other folds.
        overdue = clock.now() + self._batch.seconds_left / (2 * len(self._objective.data.folds))
        self._sweep, self._deadlines = sweep, [self._end]
        for task in sweep.tasks[1:]:
            self._deadlines.append(
                self._deadlines[-1] if task.attached else min(overdue, self._end)
            )
        for position, task in enumerate(sweep.tasks):
            begins = task.new_kernel or not done
            # Solved fits are given up only if scoring them proves slow.
            if not (self._ahead and clock.now() < self._trained + _SCORING_SECONDS):
                is_late = begins and not self._is_first and clock.now() >= self._pause
                if is_late or self._must_stop(position):
                    break
            if begins and not self._ahead:
                self._fold, self._workspace = None, self._runner.workspace()
            self._is_first = False
            if (solved := self._attempt(position)) is None:
                break
            done.append(solved)
        self._ahead.clear()
        return done

    def _must_stop(self, position: int) -> bool:
        return self._cancel.is_set() or clock.now() >= self._deadlines[position]

    def _attempt(self, position: int) -> Solved | None:
        """None if the batch ran out of time, and not the trial."""
        task, index = self._sweep.tasks[position], self._sweep.fold
        began, number, starts = clock.now(), task.candidate.number, self._starts(task.source)
        try:
            result = self._evaluate(position, starts, began)
        except Exception as error:
            result = FoldResult("failed", fit_time=clock.now() - began, exception=error)
        if result.status == "timed_out":
            if self._must_stop(position):
                return None
            self._allowed[number] = -math.inf
        self._allowed[number] -= result.solve_time
        if result.exception is not None and not self._objective.raise_errors:
            result.exception = _plain(result.exception)
        found = self.solutions[number, index] = result.starts
        result.starts = ()
        return Solved(result, bool(starts), sum(start.nbytes for start in found))

    def _starts(self, source: int | None) -> tuple[Start, ...]:
        if source is not None:
            for solutions in self._known:
                if (starts := solutions.get((source, self._sweep.fold))) is not None:
                    return starts
        return ()

    def _evaluate(self, position: int, starts: tuple[Start, ...], began: float) -> FoldResult:
        candidate, index = self._sweep.tasks[position].candidate, self._sweep.fold
        if candidate.fault is not None:
            return FoldResult("failed", exception=candidate.fault)
        if self._allowed[candidate.number] == -math.inf:
            return FoldResult("timed_out")
        # Held here, since a fold that the cache dropped meanwhile would cost the matrix too.
        fold = self._fold = self._fold or self._runner.folds.get(candidate, index)
        if fold is None:
            return fit_and_score(self._objective, candidate, index)
        # Shared preprocessing is not held against the candidate that happens to come first.
        preparing = clock.now() - began
        if not self._ahead:
            self._ahead.extend(self._train(position, fold, starts))
        fit, seconds = self._ahead.popleft()
        result = self._score(candidate, fold, fit)
        result.fit_time, result.solve_time = preparing + seconds, seconds
        return result

    def _train(
        self, position: int, fold: Fold, starts: tuple[Start, ...]
    ) -> list[tuple[Fit, float]]:
        """This task's fit and its seconds, and those of any that the model can take along."""
        task, began = self._sweep.tasks[position], clock.now()
        model, allowed = task.candidate.model, self._allowed[task.candidate.number]
        context = TrainContext(
            starts=starts,
            deadline=min(self._deadlines[position], began + allowed),
            threads=self._threads,
            workspace=self._workspace,
            path_end=task.path_end,
            cancel=self._cancel,
        )
        fits = []
        if self._sweep.in_series:
            fits = model.train_series(fold.data, context, self._steps(position), self._pause)
        fits = fits or [(model.train(fold.data, context), 1.0)]
        self._trained = clock.now()
        return [(fit, share * (self._trained - began)) for fit, share in fits]

    def _steps(self, first: int) -> Iterator[Step]:
        """The tasks from `first` on, for as long as they need nothing but this prepared fold."""
        tasks, earlier = self._sweep.tasks, dict[int | None, int]()
        for position in range(first, len(tasks)):
            candidate, source, path_end, _, _ = tasks[position]
            allowed = self._allowed[candidate.number]
            is_apart = candidate.preprocessing != tasks[first].candidate.preprocessing
            if is_apart or candidate.fault is not None or allowed <= 0:
                return
            start = earlier[source] if source in earlier else self._starts(source)
            yield Step(candidate.model, start, path_end, self._deadlines[position], allowed)
            earlier[candidate.number] = position - first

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
