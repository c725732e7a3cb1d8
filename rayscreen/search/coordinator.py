"""The driver's side of a search, for both engines: what to run next, and what has been run."""

import heapq
import itertools
import math
import threading
from collections.abc import Callable, Iterable
from dataclasses import replace
from statistics import fmean
from typing import Any

from rayscreen.search import racing
from rayscreen.search.agenda import Agenda
from rayscreen.search.evaluation import standing_of
from rayscreen.search.folds import CACHE_BYTES
from rayscreen.search.objective import Objective
from rayscreen.search.planning import Entry, make_entry, make_tasks
from rayscreen.search.records import (
    Batch,
    BatchReport,
    Candidate,
    Progress,
    SearchSettings,
    StopReason,
    TrialResult,
)
from rayscreen.search.samplers import Sampler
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
        self.leader: racing.Leader | None = None  # only in a race
        self.sampler = sampler
        self.is_race = settings.race and objective.can_race
        # Results may come late, unless a sampler learns from them or a budget may end at any time.
        self.can_wait = not sampler.adaptive and settings.time_budget is None
        self._limit = settings.trial_time_limit or objective.default_time_limit()
        self._running: dict[int, list[Entry]] = {}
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
        self._agenda = Agenda(objective, sampler, settings, {r.number for r in kept + again})
        for result in reversed(again):
            sampler.reserve(result.params)
            self._agenda.put_back([make_entry(objective, Candidate(result.number, result.params))])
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
        return self._agenda.empty

    @property
    def _complete(self) -> bool:
        return self._agenda.empty and not self._running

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
        rows, width = max(len(train) for train, _ in objective.folds), objective.width
        entries = (make_entry(objective, Candidate(0, p)) for p in self.sampler.space.probes())
        models = [entry.setup.model for entry in entries if entry.fault is None]
        fit = max((model.memory_needed(rows, width) for model in models), default=0)
        return fit + min(CACHE_BYTES, 32 * rows * width * len(objective.folds))

    def next_batch(self, workers: int, overhead: float = 0.0) -> tuple[Batch, list[Any]] | None:
        """A batch and the store's payloads that hold its sources, if there is one to run now.

        `overhead` is what the engine spends on a batch, in seconds.
        """
        if self.finished:
            return None
        seconds_left = self._budget - self.elapsed
        try:
            entries = self._agenda.take(max(workers, 1), overhead, seconds_left)
        except Exception as error:
            self._fail(error)
            return None
        if not entries:
            return None
        self._began = self._began or clock.now()
        tasks, payloads = make_tasks(entries, self.store)
        number = next(self._batch_numbers)
        self._running[number] = entries
        return Batch(number, tasks, self._limit, seconds_left, self.is_race, self.leader), payloads

    def record(self, report: BatchReport, payload: Any = None) -> None:
        """Take a batch's results, and the payload that leads to its solutions, once only."""
        entries = {entry.candidate.number: entry for entry in self._running.pop(report.batch, ())}
        if not entries:
            return
        if report.exception is not None:
            self._fail(report.exception)
            return
        finished = [(entries.pop(result.number), result) for result in report.results]
        if entries:
            self._agenda.put_back(list(entries.values()))
        if not finished:
            return
        if payload is not None:
            places = {r.number: e.place for e, r in finished if r.status in ("ok", "unconverged")}
            pruned = ((entry, r) for entry, r in finished if r.status == "pruned")
            places |= {r.number: entry.place.for_first_fold() for entry, r in pruned}
            self.store.add(payload, report.solution_bytes, places)
        self.store.count(sum(r.source_trial is not None for _, r in finished), len(finished))
        self._agenda.observe(fmean([result.seconds for _, result in finished]))
        # The driver's own params, since a worker sends back copies of the objects in them.
        self._publish([replace(r, params=entry.candidate.params) for entry, r in finished])

    def give_back(self, batch: int, cause: str = "its worker was lost") -> None:
        """Run a lost batch again. A candidate that is lost time after time has failed."""
        entries = self._running.pop(batch, [])
        if self.stopped_by is not None:
            return
        for entry in entries:
            entry.losses += 1
        if again := [entry for entry in entries if entry.losses < _MOST_LOSSES]:
            self._agenda.put_back(again)
        if lost := [entry.candidate for entry in entries if entry.losses >= _MOST_LOSSES]:
            error = f"lost {_MOST_LOSSES} times: {' '.join(cause.split())}"
            self._publish([TrialResult(c.number, c.params, "failed", error=error) for c in lost])

    def is_beaten(self, report: BatchReport) -> bool:
        """Whether the present leader leaves no hope for anything in a forfeited batch."""
        leader = self.leader
        standings = (standing_of(self.objective, result) for result in report.results)
        return leader is not None and all(own and leader.beats(own) for own in standings)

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
        if finished := [own for r in self.leaders if (own := standing_of(self.objective, r))]:
            self.leader = racing.make_leader(finished, self.objective.scoring.by_formula)
        for result in results:
            self.results[result.number] = result
            self.sampler.tell(result.params, self._for_sampler(result))

    def _for_sampler(self, result: TrialResult) -> float | None:
        """A pruned trial still shows how bad its region is."""
        own = standing_of(self.objective, result) if result.status == "pruned" else None
        if own and self.leader:
            return self.leaders[0].score - abs(own.behind(self.leader.standing).scores.mean())
        return result.score if result.status == "ok" else None

    def _fail(self, error: Exception) -> None:
        self.error = self.error or error
        self.stop("error")
