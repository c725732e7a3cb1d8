"""The worker's side of a search: running a batch of candidates, fold by fold.

Both engines use it. All candidates of a batch take a fold before any takes the next, so that one
kernel matrix serves a whole path.
"""

import math
import threading
import time
from collections.abc import Iterable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass

import numpy as np
import psutil
from sklearn import config_context

from rayscreen.deploy.threads import available_cores, blas_threads
from rayscreen.models.training import TrainContext, Workspace
from rayscreen.qp.buffers import DEFAULT_BUDGET
from rayscreen.qp.problem import Array, Start
from rayscreen.search import racing
from rayscreen.search.evaluation import FoldResult, held_out, loss_parts, score_fit, sum_up
from rayscreen.search.folds import Fold, FoldCache
from rayscreen.search.objective import Objective
from rayscreen.search.records import Batch, BatchReport, Params, Solutions, Task

_LONGEST_BATCH = 30.0  # seconds; several times what the coordinator aims at


def workspace_bytes(workers: int) -> int:
    """Each worker's memory for kernel matrices: together, at most half of the machine's."""
    return min(DEFAULT_BUDGET, psutil.virtual_memory().total // (2 * workers))


class TrialRunner:
    """What a worker keeps between batches: prepared folds, and a Workspace for each thread."""

    def __init__(self, objective: Objective, worker: str = "", budget: int | None = None) -> None:
        self.objective = objective
        self.worker = worker
        self.folds = FoldCache(objective)
        self._budget = budget or workspace_bytes(1)
        self._workspaces: dict[int, Workspace] = {}

    def workspace(self) -> Workspace:
        thread = threading.get_ident()
        if thread not in self._workspaces:
            self._workspaces[thread] = Workspace(self._budget)
        return self._workspaces[thread]

    def start(
        self, batch: Batch, solutions: Iterable[Solutions], cancel: threading.Event | None = None
    ) -> "BatchRun":
        """`solutions` holds the batch's sources. One that is missing costs only time."""
        stored = {trial: starts for parcel in solutions for trial, starts in parcel.items()}
        return BatchRun(self, batch, stored, cancel or threading.Event())


@dataclass(eq=False)
class _Trial:
    task: Task
    folds: list[FoldResult]
    source: int | None = None
    left: int = 0  # folds to go; threads on different folds count it down under the run's lock
    spent: float = 0.0
    dropped: bool = False  # timed out, pruned or shed: it takes no more folds
    pruned: bool = False
    shed: bool = False


@dataclass
class _Walk:
    """One pass over a batch's trials, on one fold."""

    index: int
    threads: int
    deadline: float = math.inf
    previous: _Trial | None = None


class BatchRun:
    """A batch in progress. Call `step` until `done`, or, unless racing, `solve` on each fold."""

    def __init__(
        self, runner: TrialRunner, batch: Batch, stored: Solutions, cancel: threading.Event
    ) -> None:
        self.batch = batch
        self.leader = batch.leader
        self._runner = runner
        self._objective = runner.objective
        self._stored = stored
        self._cancel = cancel
        self._end = time.monotonic() + batch.seconds_left
        self._n_folds = len(self._objective.folds)
        self._steps = 0
        self._lock = threading.Lock()
        self._trials = {
            task.candidate.number: _Trial(task, [_UNSOLVED] * self._n_folds, left=self._n_folds)
            for task in batch.tasks
        }

    @property
    def done(self) -> bool:
        return self._steps == self._n_folds or self._stopped() or not self._live()

    def step(self, threads: int = 1) -> None:
        """The next fold of every live candidate, after which a race prunes."""
        self.solve(self._steps, threads)
        self._steps += 1
        if self.leader is not None and not self.done:
            self._prune(self.leader)

    def solve(self, index: int, threads: int = 1) -> None:
        """Threads may call this at the same time for different folds."""
        walk = _Walk(index, threads)
        overdue = time.monotonic() + self._allowance(index)
        with config_context(**self._objective.config):
            for position, trial in enumerate(self._trials.values()):
                if position and not trial.task.attached:
                    walk.deadline = overdue
                if not trial.dropped and not self._advance(trial, walk):
                    self._shed(position)
                    return

    def report(self) -> BatchReport:
        return self._report([trial for trial in self._trials.values() if _is_over(trial)])

    def forfeit(self) -> BatchReport:
        """The report if every candidate still running were pruned now."""
        return self._report([trial for trial in self._trials.values() if not trial.shed])

    def solutions(self) -> Solutions:
        return {
            number: [fold.starts for fold in trial.folds]
            for number, trial in self._trials.items()
            if _is_over(trial)
        }

    def _stopped(self) -> bool:
        return self._cancel.is_set() or time.monotonic() >= self._end

    def _live(self) -> list[_Trial]:
        return [trial for trial in self._trials.values() if not trial.dropped]

    def _allowance(self, index: int) -> float:
        """The seconds for a fold after which the batch has proved far too long.

        Later folds get more, as there is more work to lose.
        """
        return min(_LONGEST_BATCH, self.batch.seconds_left / 2) * (index + 1) / self._n_folds

    def _shed(self, position: int) -> None:
        """Leave the rest to a later batch, so that the trials before them finish in good time."""
        with self._lock:
            for trial in list(self._trials.values())[position:]:
                if not _is_over(trial):
                    trial.dropped = trial.shed = True

    def _advance(self, trial: _Trial, walk: _Walk) -> bool:
        """Solve the trial on the walk's fold. False if the batch ran out of time instead."""
        began = time.monotonic()
        if self._stopped() or began >= walk.deadline:
            return False
        try:
            result = self._evaluate(trial, walk)
        except Exception as error:
            result = FoldResult("failed", fit_time=time.monotonic() - began, exception=error)
        if result.status == "timed_out" and (self._stopped() or time.monotonic() >= walk.deadline):
            return False
        self._keep(trial, walk.index, result)
        if result.starts:
            walk.previous = trial
        return True

    def _starts(self, trial: _Trial, index: int, previous: _Trial | None) -> tuple[Start, ...]:
        """Its source's solution or, if that is lost, the last one found here."""
        source = trial.task.source
        starts: tuple[Start, ...] = ()
        if source in self._trials:
            starts = self._trials[source].folds[index].starts
        elif source in self._stored:
            starts = self._stored[source][index]
        if not starts and source is not None and previous is not None:
            source, starts = previous.task.candidate.number, previous.folds[index].starts
        if starts and trial.source is None:
            trial.source = source
        return starts

    def _evaluate(self, trial: _Trial, walk: _Walk) -> FoldResult:
        task, model, began = trial.task, trial.task.setup.model, time.monotonic()
        if task.fault is not None:
            return FoldResult("failed", exception=task.fault)
        fold = self._runner.folds.get(task.setup, walk.index)
        # Shared preprocessing is not held against the candidate that happens to come first.
        prepared = time.monotonic()
        time_left = self.batch.trial_time_limit - trial.spent
        context = TrainContext(
            starts=self._starts(trial, walk.index, walk.previous),
            deadline=min(self._end, walk.deadline, prepared + time_left),
            threads=walk.threads,
            workspace=self._runner.workspace(),
            path_end=task.path_end,
            cancel=self._cancel,
        )
        fit = model.train(fold.data, context)
        trained = time.monotonic()
        result = score_fit(self._objective, model, fold, fit)
        result.fit_time, result.solve_time = trained - began, trained - prepared
        if self.batch.race and result.status == "ok" and result.scores:
            result.loss_parts = loss_parts(self._objective, fold, fit, result.scores)
        return result

    def _keep(self, trial: _Trial, index: int, result: FoldResult) -> None:
        with self._lock:
            trial.spent += result.solve_time
            trial.folds[index] = result
            trial.left -= 1
            trial.dropped |= result.status == "timed_out"

    def _prune(self, leader: racing.Leader) -> None:
        standings = {trial: own for trial in self._live() if (own := self._standing(trial))}
        front = max(standings.values(), key=lambda own: own.scores.sum(), default=None)
        for trial, own in standings.items():
            if leader.beats(own) or leader.beats(own, front):
                trial.dropped = trial.pruned = True

    def _standing(self, trial: _Trial) -> racing.Standing | None:
        folds, primary = trial.folds[: self._steps], self._objective.scoring.primary
        if not all(fold.loss_parts for fold in folds):
            return None
        scores = [fold.scores[primary(fold.scores)] for fold in folds]
        return racing.make_standing(scores, [fold.loss_parts for fold in folds])

    def _report(self, trials: list[_Trial]) -> BatchReport:
        results = tuple(
            sum_up(
                self._objective,
                trial.task,
                trial.folds,
                status="pruned" if trial.pruned or not _is_over(trial) else None,
                source_trial=trial.source,
                worker=self._runner.worker,
            )
            for trial in trials
        )
        folds = [fold for trial in trials for fold in trial.folds]
        errors = (fold.exception for fold in folds if self._objective.raise_errors)
        nbytes = sum(start.nbytes for fold in folds for start in fold.starts)
        return BatchReport(self.batch.number, results, nbytes, next(filter(None, errors), None))


_UNSOLVED = FoldResult()


def _is_over(trial: _Trial) -> bool:
    return not trial.shed and (trial.dropped or trial.left == 0)


def out_of_fold(
    objective: Objective, params: Params, workers: int | None = None
) -> tuple[Array, Array]:
    """The test rows of all folds, fold after fold, and a candidate's predictions for them."""
    setup, cores = objective.resolve(params), workers or available_cores()
    workers = min(cores, len(objective.folds))
    runner, cancel = TrialRunner(objective, budget=workspace_bytes(workers)), threading.Event()

    def predict(index: int) -> Array:
        context = TrainContext(
            threads=cores // workers, workspace=runner.workspace(), cancel=cancel
        )
        with config_context(**objective.config):
            fold = Fold(objective, setup, index)
            fit = setup.model.train(fold.data, context)
            return fold.preprocessing.restore(held_out(fit))

    with blas_threads(1), ThreadPoolExecutor(workers) as pool:
        try:
            predictions = list(pool.map(predict, range(len(objective.folds))))
        finally:
            cancel.set()
    return np.concatenate([test for _, test in objective.folds]), np.concatenate(predictions)
