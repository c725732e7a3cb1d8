"""The worker's side of a search, in both engines: running a batch of candidates, fold by fold.

All candidates of a batch take a fold before any takes the next, so that one kernel matrix serves a
whole path.
"""

import math
import threading
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any

import psutil
from sklearn import config_context

from rayscreen.models.training import Fit, TrainContext, Workspace
from rayscreen.qp.gram import DEFAULT_BUDGET
from rayscreen.qp.problem import Array, Start
from rayscreen.search.candidate import Candidate
from rayscreen.search.evaluation import (
    Fold,
    FoldCache,
    FoldResult,
    fit_and_score,
    held_out,
    score_fit,
    sum_up,
)
from rayscreen.search.objective import Objective
from rayscreen.search.records import BatchReport, Params, Solutions
from rayscreen.system import clock
from rayscreen.system.threads import available_cores, worker_pool

_LONGEST_BATCH = 30.0  # seconds; several times what the schedule aims at
_UNSOLVED = FoldResult()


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


@dataclass(frozen=True)
class Batch:
    """Candidates that one worker takes together, in the order in which to solve them."""

    number: int
    candidates: tuple[Candidate, ...]
    trial_time_limit: float
    seconds_left: float  # of the search's time budget

    def start(
        self,
        runner: TrialRunner,
        solutions: Iterable[Solutions],
        cancel: threading.Event | None = None,
    ) -> "BatchRun":
        """`solutions` holds the warm starts. One that is missing costs only time."""
        return BatchRun(runner, self, solutions, cancel)


@dataclass(eq=False)
class Trial:
    """A candidate while a worker runs it."""

    candidate: Candidate
    folds: list[FoldResult]
    left: int  # folds to go; threads on different folds count it down under the run's lock
    source: int | None = None  # the trial that gave it its first warm start
    spent: float = 0.0
    dropped: bool = False  # timed out, pruned or deferred: it takes no more folds
    pruned: bool = False
    deferred: bool = False  # to a later batch

    @property
    def timed_out(self) -> bool:
        return any(fold.status == "timed_out" for fold in self.folds)

    @property
    def is_over(self) -> bool:
        return not self.deferred and (self.dropped or self.left == 0)


@dataclass
class _Sweep:
    """One pass over a batch's trials, on one fold."""

    index: int
    threads: int
    deadline: float = math.inf
    previous: Trial | None = None


class BatchRun:
    """A batch in progress. Call `solve` on each fold until it is `done`."""

    def __init__(
        self,
        runner: TrialRunner,
        batch: Batch,
        solutions: Iterable[Solutions],
        cancel: threading.Event | None,
    ) -> None:
        self.batch = batch
        self._runner = runner
        self._objective = runner.objective
        self._stored = {trial: starts for each in solutions for trial, starts in each.items()}
        self._cancel = cancel or threading.Event()
        self._end = clock.now() + batch.seconds_left
        self._n_folds = len(self._objective.data.folds)
        self._solved = [False] * (self._n_folds + 1)
        self._lock = threading.Lock()
        self._trials = {
            candidate.number: Trial(candidate, [_UNSOLVED] * self._n_folds, left=self._n_folds)
            for candidate in batch.candidates
        }

    @property
    def done(self) -> bool:
        return self.steps == self._n_folds or self._stopped() or not self._live()

    @property
    def steps(self) -> int:
        """How many folds have been solved, counting from the first."""
        return self._solved.index(False)

    def solve(self, index: int, threads: int = 1) -> None:
        """Threads may call this at the same time for different folds."""
        sweep = _Sweep(index, threads)
        overdue = clock.now() + self._allowance(index)
        with config_context(**self._objective.config):
            for position, trial in enumerate(self._trials.values()):
                if position and not trial.candidate.attached:
                    sweep.deadline = overdue
                is_due = not trial.dropped and trial.folds[index] is _UNSOLVED
                if is_due and not self._advance(trial, sweep):
                    self._defer(position)
                    break
        self._solved[index] = True

    def solve_all(self, threads: int, on_fold: Callable[[BatchReport], None]) -> None:
        """One fold after another. A run that may be pruned tells `on_fold` how it stands."""
        while not self.done:
            self.solve(self.steps, threads)

    def report(self) -> BatchReport:
        return self._report(self._settled())

    def solutions(self) -> Solutions:
        return {
            trial.candidate.number: [fold.starts for fold in trial.folds]
            for trial in self._settled()
        }

    def _settled(self) -> list[Trial]:
        return [t for t in self._trials.values() if t.is_over]

    def _stopped(self) -> bool:
        return self._cancel.is_set() or clock.now() >= self._end

    def _live(self) -> list[Trial]:
        return [trial for trial in self._trials.values() if not trial.dropped]

    def _allowance(self, index: int) -> float:
        """The seconds for a fold after which the batch has proved far too long.

        Later folds get more, as there is more work to lose.
        """
        return min(_LONGEST_BATCH, self.batch.seconds_left / 2) * (index + 1) / self._n_folds

    def _defer(self, position: int) -> None:
        """Leave the rest to a later batch, so that the trials before them finish in good time."""
        with self._lock:
            for trial in list(self._trials.values())[position:]:
                if not trial.is_over:
                    trial.dropped = trial.deferred = True

    def _advance(self, trial: Trial, sweep: _Sweep) -> bool:
        """Solve the trial on the sweep's fold. False if the batch ran out of time instead."""
        began = clock.now()
        if self._stopped() or began >= sweep.deadline:
            return False
        try:
            result = self._evaluate(trial, sweep)
        except Exception as error:
            result = FoldResult("failed", fit_time=clock.now() - began, exception=error)
        if result.status == "timed_out" and (self._stopped() or clock.now() >= sweep.deadline):
            return False
        self._keep(trial, sweep.index, result)
        if result.starts:
            sweep.previous = trial
        return True

    def _starts(self, trial: Trial, index: int, previous: Trial | None) -> tuple[Start, ...]:
        """Its source's solution or, if that is lost, the last one found here."""
        source = trial.candidate.source
        if index == 0 and trial.candidate.first_fold_source in self._stored:
            source = trial.candidate.first_fold_source
        starts: tuple[Start, ...] = ()
        if source in self._trials:
            starts = self._trials[source].folds[index].starts
        elif source in self._stored:
            starts = self._stored[source][index]
        if not starts and source is not None and previous is not None:
            source, starts = previous.candidate.number, previous.folds[index].starts
        if starts and trial.source is None:
            trial.source = source
        return starts

    def _evaluate(self, trial: Trial, sweep: _Sweep) -> FoldResult:
        candidate, began = trial.candidate, clock.now()
        if candidate.fault is not None:
            return FoldResult("failed", exception=candidate.fault)
        fold = self._runner.folds.get(candidate, sweep.index)
        if fold is None:
            return fit_and_score(self._objective, candidate, sweep.index)
        # Shared preprocessing is not held against the candidate that happens to come first.
        prepared = clock.now()
        time_left = self.batch.trial_time_limit - trial.spent
        context = TrainContext(
            starts=self._starts(trial, sweep.index, sweep.previous),
            deadline=min(self._end, sweep.deadline, prepared + time_left),
            threads=sweep.threads,
            workspace=self._runner.workspace(),
            path_end=candidate.path_end,
            cancel=self._cancel,
        )
        fit = candidate.model.train(fold.data, context)
        trained = clock.now()
        result = self._score(candidate, fold, fit)
        result.fit_time, result.solve_time = trained - began, trained - prepared
        return result

    def _score(self, candidate: Candidate, fold: Fold, fit: Fit) -> FoldResult:
        return score_fit(self._objective, candidate.model, fold, fit)

    def _keep(self, trial: Trial, index: int, result: FoldResult) -> None:
        with self._lock:
            trial.spent += result.solve_time
            trial.folds[index] = result
            trial.left -= 1
            trial.dropped |= result.status == "timed_out"

    def _report(self, trials: list[Trial]) -> BatchReport:
        results = tuple(
            sum_up(
                self._objective,
                trial.candidate,
                trial.folds,
                status="pruned" if trial.pruned or not trial.is_over else None,
                source_trial=trial.source,
                worker=self._runner.worker,
                time_limit=self.batch.trial_time_limit if trial.timed_out else 0.0,
            )
            for trial in trials
        )
        folds = [fold for trial in trials for fold in trial.folds]
        errors = (fold.exception for fold in folds if self._objective.raise_errors)
        nbytes = sum(start.nbytes for fold in folds for start in fold.starts)
        return BatchReport(self.batch.number, results, nbytes, next(filter(None, errors), None))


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
