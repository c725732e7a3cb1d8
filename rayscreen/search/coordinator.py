"""The driver's side of a search, for both engines: what to run next, and what has been run."""

import heapq
import itertools
import math
import threading
from collections.abc import Callable, Iterable
from dataclasses import replace
from statistics import fmean
from typing import Any

from rayscreen.search.batch import Batch
from rayscreen.search.candidate import Candidate
from rayscreen.search.evaluation import CACHE_BYTES
from rayscreen.search.objective import Objective
from rayscreen.search.race import Race, can_race
from rayscreen.search.records import (
    BatchReport,
    Progress,
    SearchSettings,
    StopReason,
    TrialResult,
)
from rayscreen.search.samplers import Sampler
from rayscreen.search.schedule import Schedule, default_time_limit, plan_warm_starts
from rayscreen.search.store import SolutionStore
from rayscreen.system import clock

_LEADERS = 5
_MOST_LOSSES = 4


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
        self.store = SolutionStore()
        self.listeners: list[Callable[[Progress], None]] = []
        self.cancel = threading.Event()
        self.error: Exception | None = None
        self.results: dict[int, TrialResult] = {}
        self.leaders: list[TrialResult] = []
        self.sampler = sampler
        self.race = Race(objective) if settings.race and can_race(objective) else None
        self._limit = settings.trial_time_limit or default_time_limit(objective.data)
        self._running: dict[int, list[Candidate]] = {}
        self._batch_numbers = itertools.count()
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
        self._schedule = Schedule(objective, sampler, taken, budgeted, self.race is not None)
        self.can_wait = self._schedule.can_wait
        for result in reversed(again):
            sampler.reserve(result.params)
            self._schedule.put_back([objective.resolver.resolve(result.params, result.number)])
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
        if self._stopped_by is None and not self._complete and self.elapsed >= self._budget:
            self.stop("time_budget")
        return self._stopped_by

    @property
    def finished(self) -> bool:
        return self._complete or self.stopped_by is not None

    @property
    def all_handed_out(self) -> bool:
        return self._schedule.empty

    @property
    def _complete(self) -> bool:
        return self._schedule.empty and not self._running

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

    def next_batch(self, workers: int, overhead: float = 0.0) -> tuple[Batch, list[Any]] | None:
        """A batch and the store's payloads that hold its sources, if there is one to run now.

        `overhead` is what the engine spends on a batch, in seconds.
        """
        if self.finished:
            return None
        seconds_left = self._budget - self.elapsed
        try:
            candidates = self._schedule.take(max(workers, 1), overhead, seconds_left)
        except Exception as error:
            self._fail(error)
            return None
        if not candidates:
            return None
        self._began = self._began or clock.now()
        payloads = plan_warm_starts(candidates, self.store)
        number = next(self._batch_numbers)
        self._running[number] = candidates
        batch = Batch(number, tuple(candidates), self._limit, seconds_left)
        return self.race.enter(batch) if self.race else batch, payloads

    def record(self, report: BatchReport, payload: Any = None) -> None:
        """Take a batch's results, and the payload that leads to its solutions, once only."""
        candidates = {
            candidate.number: candidate for candidate in self._running.pop(report.batch, ())
        }
        if not candidates:
            return
        if report.exception is not None:
            self._fail(report.exception)
            return
        finished = [(candidates.pop(result.number), result) for result in report.results]
        if candidates:
            self._schedule.put_back(list(candidates.values()))
        if not finished:
            return
        if payload is not None:
            places = {r.number: c.place for c, r in finished if r.status in ("ok", "unconverged")}
            pruned = ((candidate, r) for candidate, r in finished if r.status == "pruned")
            places |= {r.number: candidate.place.for_first_fold() for candidate, r in pruned}
            self.store.add(payload, report.solution_bytes, places)
        self.store.count(sum(r.source_trial is not None for _, r in finished), len(finished))
        self._schedule.observe(fmean([result.seconds for _, result in finished]))
        # The driver's own params, since a worker sends back copies of the objects in them.
        self._publish([replace(r, params=candidate.params) for candidate, r in finished])

    def give_back(self, batch: int, cause: str = "its worker was lost") -> None:
        """Run a lost batch again. A candidate that is lost time after time has failed."""
        candidates = self._running.pop(batch, [])
        if self.stopped_by is not None:
            return
        for candidate in candidates:
            candidate.losses += 1
        if again := [candidate for candidate in candidates if candidate.losses < _MOST_LOSSES]:
            self._schedule.put_back(again)
        if lost := [candidate for candidate in candidates if candidate.losses >= _MOST_LOSSES]:
            error = f"lost {_MOST_LOSSES} times: {' '.join(cause.split())}"
            self._publish([TrialResult(c.number, c.params, "failed", error=error) for c in lost])

    def is_beaten(self, report: BatchReport) -> bool:
        """Whether a running batch, which would give this report if it were pruned, should be."""
        return self.race is not None and self.race.is_beaten(report)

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

    def _publish(self, results: list[TrialResult]) -> None:
        now = self._spent_before + self.elapsed
        results = [replace(result, finished_at=now) for result in results]
        try:
            self._accept(results)
            progress = self.progress(results)
            for listener in self.listeners:
                listener(progress)
        except Exception as error:
            self._fail(error)

    def _accept(self, results: list[TrialResult]) -> None:
        contenders = self.leaders + [result for result in results if result.status == "ok"]
        self.leaders = heapq.nsmallest(_LEADERS, contenders, lambda r: (-r.score, r.number))
        if self.race:
            self.race.update(self.leaders)
        for result in results:
            self.results[result.number] = result
            self.sampler.tell(result.params, self._for_sampler(result))

    def _for_sampler(self, result: TrialResult) -> float | None:
        """A pruned trial still shows how bad its region is."""
        deficit = self.race.deficit(result) if self.race and result.status == "pruned" else None
        if deficit is not None:
            return self.leaders[0].score - deficit
        return result.score if result.status == "ok" else None

    def _fail(self, error: Exception) -> None:
        self.error = self.error or error
        self.stop("error")
