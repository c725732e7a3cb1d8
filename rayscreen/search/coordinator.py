"""The driver's side of a search, for both engines: what to run next, and what has been run."""

import heapq
import math
import threading
from collections.abc import Callable, Iterable
from typing import Any

from rayscreen.search.backlog import Backlog, Trial
from rayscreen.search.batch import Batch, BatchReport
from rayscreen.search.evaluation import CACHE_BYTES, sum_up
from rayscreen.search.objective import Objective
from rayscreen.search.race import Race, can_race
from rayscreen.search.records import Progress, SearchSettings, Status, StopReason, TrialResult
from rayscreen.search.samplers import Sampler
from rayscreen.search.schedule import Schedule, default_time_limit, usual_seconds
from rayscreen.system import clock

_LEADERS = 5


class Coordinator:
    """Used from one thread, except for `stop`. No method raises: a fault stops the search and is
    kept in `error`, so that an engine need not carry it through its own machinery.
    """

    def __init__(
        self,
        objective: Objective,
        sampler: Sampler,
        settings: SearchSettings,
        earlier: Iterable[TrialResult] = (),
    ) -> None:
        self.objective = objective
        # The engine's number, however many of them are at work: the results depend on it.
        self.workers = 1
        self.listeners: list[Callable[[Progress], None]] = []
        self.cancel = threading.Event()
        self.error: Exception | None = None
        self.results: dict[int, TrialResult] = {}
        self.leaders: list[TrialResult] = []
        self.sampler = sampler
        self._limit = settings.trial_time_limit or default_time_limit(objective.data)
        self._stopped_by: StopReason | None = None
        kept: list[TrialResult] = []
        again: list[TrialResult] = []
        for result in earlier:
            has_more_time = result.status == "timed_out" and result.time_limit < self._limit
            (again if has_more_time else kept).append(result)
        self._accept(kept)
        self._logged = len(kept) + len(again)
        self._resumed = len(self.results)
        self._spent_before = max((r.finished_at for r in kept + again), default=0.0)
        taken, budgeted = {r.number for r in kept + again}, settings.time_budget is not None
        race = Race(objective) if settings.race and can_race(objective) else None
        self._schedule = Schedule(
            objective, sampler, taken, budgeted, race, lambda trials: self._end(trials, "pruned")
        )
        self._schedule.learn(kept)
        for result in again:
            self._schedule.repeat(result)
        self.store = self._schedule.store
        fit_seconds = usual_seconds(objective.data) / len(objective.data.folds)
        self._backlog = Backlog(fit_seconds, self._limit, race.loss_parts if race else 0)
        self._budget = settings.time_budget or math.inf
        self._began: float | None = None

    @property
    def total(self) -> int:
        return max(self.sampler.total, self._logged)

    @property
    def elapsed(self) -> float:
        """Since the first batch went out, so that Ray's start-up is not in the budget."""
        return 0.0 if self._began is None else clock.now() - self._began

    @property
    def stopped_by(self) -> StopReason | None:
        if (
            self._stopped_by is None
            and not self._schedule.finished
            and self.elapsed >= self._budget
        ):
            self.stop("time_budget")
        return self._stopped_by

    @property
    def finished(self) -> bool:
        return self._schedule.finished or self.stopped_by is not None

    @property
    def running(self) -> int:
        """The batches that are with workers."""
        return self._backlog.running

    def stop(self, reason: StopReason) -> None:
        if self._stopped_by is None:
            self._stopped_by = reason
            self.cancel.set()

    def charge(self, seconds: float) -> None:
        """Take a wait out of the time budget, if it comes before `elapsed` counts it."""
        if self._began is None:
            self._budget -= seconds

    def memory_needed(self) -> int:
        """The most bytes that one worker takes: for a fit, and for its prepared folds."""
        objective = self.objective
        rows, width = max(len(train) for train, _ in objective.data.folds), objective.data.width
        candidates = map(objective.resolver.resolve, self.sampler.space.probes())
        fit = max(candidate.memory_needed(rows, width) for candidate in candidates)
        return fit + min(CACHE_BYTES, 32 * rows * width * len(objective.data.folds))

    def plan(self) -> None:
        """Plan ahead. When this is called changes nothing, so do it while the workers are busy."""
        if self.finished:
            return
        try:
            for leg in self._schedule.plan(self.workers):
                self._backlog.add(leg)
        except Exception as error:
            self._fail(error)

    def has_batch(self) -> bool:
        """If not, and the search is not finished, a running batch must be recorded first."""
        if not self._backlog.has_work:
            self.plan()
        return self._backlog.has_work and not self.finished

    def next_batch(self, overhead: float = 0.0, worker: str = "") -> tuple[Batch, list[Any]] | None:
        """A batch and the payloads that hold its sources, if there is one to run now.

        `overhead` is what the engine spends on a batch, in seconds. `worker` is who will run it.
        """
        if not self.has_batch():
            return None
        self._began = self._began or clock.now()
        return self._backlog.take(self.workers, overhead, worker, self._budget - self.elapsed)

    def record(self, report: BatchReport, payload: Any = None) -> None:
        """Take a batch's results, and the payload that leads to its solutions, once only."""
        if self.objective.raise_errors:
            errors = (solved.result.exception for sweep in report.sweeps for solved in sweep)
            if (error := next(filter(None, errors), None)) is not None:
                self._fail(error)
                return
        held = None if payload is None else self.store.hold(payload)
        self._end(self._backlog.record(report, held))
        self.has_batch()  # or a search that this completes would not know it

    def give_back(self, batch: int, cause: str = "its worker was lost") -> None:
        """Run a lost batch again. A candidate that is lost time after time has failed."""
        if self.stopped_by is None:
            self._end(self._backlog.give_back(batch, cause))
            self.has_batch()

    def progress(self, latest: Iterable[TrialResult] = ()) -> Progress:
        done, elapsed = len(self.results), self.elapsed
        left = None
        if done > self._resumed:
            left = elapsed / (done - self._resumed) * (self.total - done)
            left = max(0.0, min(left, self._budget - elapsed))
        leaders, store = tuple(self.leaders), self.store
        return Progress(
            done, self.total, elapsed, left, leaders, tuple(latest), store.nbytes, store.hit_rate
        )

    def _end(self, trials: list[Trial], status: Status | None = None) -> None:
        """Give them their results, and make those known."""
        if not trials:
            return
        try:
            results = [self._sum_up(trial, status) for trial in trials]
            if any(trial.solved < trial.planned for trial in trials):
                self._backlog.skip_ended()
            self.store.count(sum(trial.source is not None for trial in trials), len(trials))
            self._accept(results)
            progress = self.progress(results)
            for listener in self.listeners:
                listener(progress)
        except Exception as error:
            self._fail(error)

    def _sum_up(self, trial: Trial, status: Status | None) -> TrialResult:
        trial.result = sum_up(
            self.objective,
            trial.candidate,
            trial.folds,
            status=status,
            source_trial=trial.source[1] if trial.source else None,
            worker=trial.worker,
            finished_at=self._spent_before + self.elapsed,
            time_limit=self._limit if trial.timed_out else 0.0,
        )
        return trial.result

    def _accept(self, results: list[TrialResult]) -> None:
        contenders = self.leaders + [result for result in results if result.status == "ok"]
        self.leaders = heapq.nsmallest(_LEADERS, contenders, lambda r: (-r.score, r.number))
        self.results |= {result.number: result for result in results}

    def _fail(self, error: Exception) -> None:
        self.error = self.error or error
        self.stop("error")
