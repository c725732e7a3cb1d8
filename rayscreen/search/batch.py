"""Running a batch of candidates, fold by fold.

All candidates of a batch take a fold before any takes the next, so that one kernel matrix serves a
whole path.
"""

import math
import threading
from dataclasses import dataclass, field
from typing import TYPE_CHECKING

from sklearn import config_context

from rayscreen.models.training import TrainContext
from rayscreen.qp.problem import Start
from rayscreen.search import racing
from rayscreen.search.evaluation import FoldResult, loss_parts, score_fit, sum_up
from rayscreen.search.records import Batch, BatchReport, Solutions, Task
from rayscreen.system import clock

if TYPE_CHECKING:
    from rayscreen.search.trial import TrialRunner

_LONGEST_BATCH = 30.0  # seconds; several times what the coordinator aims at


@dataclass(eq=False)
class Trial:
    task: Task
    folds: list[FoldResult]
    source: int | None = None
    left: int = 0  # folds to go; threads on different folds count it down under the run's lock
    spent: float = 0.0
    dropped: bool = False  # timed out, pruned or shed: it takes no more folds
    pruned: bool = False
    shed: bool = False
    standings: dict[int, racing.Standing | None] = field(default_factory=dict)  # by folds


@dataclass
class _Walk:
    """One pass over a batch's trials, on one fold."""

    index: int
    threads: int
    deadline: float = math.inf
    previous: Trial | None = None


class BatchRun:
    """A batch in progress. Call `solve` on each fold until it is `done`."""

    def __init__(
        self, runner: "TrialRunner", batch: Batch, stored: Solutions, cancel: threading.Event
    ) -> None:
        self.batch = batch
        self._runner = runner
        self._objective = runner.objective
        self._stored = stored
        self._cancel = cancel
        self._end = clock.now() + batch.seconds_left
        self._n_folds = len(self._objective.folds)
        self._solved = [False] * (self._n_folds + 1)
        self._lock = threading.Lock()
        self._trials = {
            task.candidate.number: Trial(task, [_UNSOLVED] * self._n_folds, left=self._n_folds)
            for task in batch.tasks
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
        walk = _Walk(index, threads)
        overdue = clock.now() + self._allowance(index)
        with config_context(**self._objective.config):
            for position, trial in enumerate(self._trials.values()):
                if position and not trial.task.attached:
                    walk.deadline = overdue
                is_due = not trial.dropped and trial.folds[index] is _UNSOLVED
                if is_due and not self._advance(trial, walk):
                    self._shed(position)
                    break
        self._solved[index] = True

    def report(self) -> BatchReport:
        return self._report(self._settled())

    def solutions(self) -> Solutions:
        return {
            trial.task.candidate.number: [fold.starts for fold in trial.folds]
            for trial in self._settled()
        }

    def _settled(self) -> list[Trial]:
        return [t for t in self._trials.values() if _is_over(t)]

    def _stopped(self) -> bool:
        return self._cancel.is_set() or clock.now() >= self._end

    def _live(self) -> list[Trial]:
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

    def _advance(self, trial: Trial, walk: _Walk) -> bool:
        """Solve the trial on the walk's fold. False if the batch ran out of time instead."""
        began = clock.now()
        if self._stopped() or began >= walk.deadline:
            return False
        try:
            result = self._evaluate(trial, walk)
        except Exception as error:
            result = FoldResult("failed", fit_time=clock.now() - began, exception=error)
        if result.status == "timed_out" and (self._stopped() or clock.now() >= walk.deadline):
            return False
        self._keep(trial, walk.index, result)
        if result.starts:
            walk.previous = trial
        return True

    def _starts(self, trial: Trial, index: int, previous: Trial | None) -> tuple[Start, ...]:
        """Its source's solution or, if that is lost, the last one found here."""
        source = trial.task.source
        if index == 0 and trial.task.opening in self._stored:
            source = trial.task.opening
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

    def _evaluate(self, trial: Trial, walk: _Walk) -> FoldResult:
        task, model, began = trial.task, trial.task.setup.model, clock.now()
        if task.fault is not None:
            return FoldResult("failed", exception=task.fault)
        fold = self._runner.folds.get(task.setup, walk.index)
        # Shared preprocessing is not held against the candidate that happens to come first.
        prepared = clock.now()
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
        trained = clock.now()
        result = score_fit(self._objective, model, fold, fit)
        result.fit_time, result.solve_time = trained - began, trained - prepared
        if self.batch.race and result.status == "ok" and result.scores:
            result.loss_parts = loss_parts(self._objective, fold, fit, result.scores)
        return result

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
                trial.task,
                trial.folds,
                status="pruned" if trial.pruned or not _is_over(trial) else None,
                source_trial=trial.source,
                worker=self._runner.worker,
                time_limit=self.batch.trial_time_limit if _timed_out(trial) else 0.0,
            )
            for trial in trials
        )
        folds = [fold for trial in trials for fold in trial.folds]
        errors = (fold.exception for fold in folds if self._objective.raise_errors)
        nbytes = sum(start.nbytes for fold in folds for start in fold.starts)
        return BatchReport(self.batch.number, results, nbytes, next(filter(None, errors), None))


_UNSOLVED = FoldResult()


def _timed_out(trial: Trial) -> bool:
    return any(fold.status == "timed_out" for fold in trial.folds)


def _is_over(trial: Trial) -> bool:
    return not trial.shed and (trial.dropped or trial.left == 0)
