"""Planned work on its way to the workers and back.

Only here do timings count. They decide which worker takes which fold, and where between two
kernels it stops, and neither changes a result.
"""

import bisect
import itertools
import math
from collections import defaultdict
from dataclasses import dataclass, field
from typing import Any

from rayscreen.errors import RayscreenError
from rayscreen.search.batch import Batch, BatchReport, Solved, Sweep, Task
from rayscreen.search.candidate import Candidate
from rayscreen.search.evaluation import FoldResult
from rayscreen.search.records import TrialResult
from rayscreen.search.store import Held

_SHORTEST_BATCH, _LONGEST_BATCH = 0.01, 1.0  # seconds
_WORK_PER_OVERHEAD = 9
_BATCHES_TO_COME = 3  # for each worker: batches shrink towards the end, so that all end together
_LOOK_AHEAD = 64
_MOST_LOSSES = 4
_SHORTEST_SERIES = 3  # fewer fits do not repay setting one up

Whereabouts = dict[tuple[int, int], Held]  # of solutions, by trial number and fold


@dataclass(eq=False)
class Trial:
    """A candidate from its first plan to its `result`."""

    candidate: Candidate
    folds: list[FoldResult]
    planned: int = 0  # folds, counting from the first
    solved: int = 0
    spent: float = 0.0
    source: tuple[int, int] | None = None  # its first fold with a warm start, and from which trial
    worker: str = ""  # the last to solve a fold of it
    result: TrialResult | None = None

    @property
    def timed_out(self) -> bool:
        return any(fold.status == "timed_out" for fold in self.folds)


@dataclass(eq=False)
class Leg:
    """Some trials on some folds, with their order and warm starts: what the schedule plans."""

    trials: list[Trial]
    folds: range
    tasks: list[Task]
    sources: Whereabouts  # the stored solutions that the tasks name
    threads: int
    solutions: Whereabouts = field(default_factory=dict)
    nbytes: int = 0
    open_folds: int = 0


@dataclass(eq=False)
class _Lane:
    """What is left of a leg on one fold."""

    leg: Leg
    order: int
    fold: int
    position: int = 0
    losses: int = 0  # of workers that were running it
    sent: list[int] = field(default_factory=list)  # the positions in its running sweep

    @property
    def rank(self) -> tuple[int, ...]:
        """The oldest leg first, with its folds abreast so that its trials finish one by one."""
        return -self.losses, self.order, self.position, self.fold

    @property
    def is_opening(self) -> bool:
        """The search's first kernel goes alone, so that nothing slow holds up the first results."""
        return self.order == self.position == 0

    @property
    def fits(self) -> int:
        return len(self.leg.trials) - self.position

    @property
    def prepared(self) -> tuple[int, int]:
        return self.leg.trials[self.position].candidate.preprocessing, self.fold


class Backlog:
    def __init__(self, fit_seconds: float, time_limit: float, loss_parts: int) -> None:
        self._fit_seconds = fit_seconds  # a guess, until some have been measured
        self._time_limit = time_limit
        self._loss_parts = loss_parts
        self._ready: list[_Lane] = []
        self._fits = 0  # in those
        self._running: dict[int, list[_Lane]] = {}
        self._holders: dict[tuple[int, int], set[str]] = defaultdict(set)  # of each prepared fold
        self._numbers = itertools.count()

    @property
    def has_work(self) -> bool:
        return bool(self._ready)

    @property
    def running(self) -> int:
        return len(self._running)

    def add(self, leg: Leg) -> None:
        order, leg.open_folds = next(self._numbers), len(leg.folds)
        for fold in leg.folds:
            self._put(_Lane(leg, order, fold))

    def take(
        self, workers: int, overhead: float, worker: str, seconds_left: float
    ) -> tuple[Batch, list[Any]]:
        """A batch, and the payloads that hold its sources."""
        share = self._fits * self._fit_seconds / (_BATCHES_TO_COME * workers)
        seconds = min(max(share, _WORK_PER_OVERHEAD * overhead, _SHORTEST_BATCH), _LONGEST_BATCH)
        lanes = self._choose(worker, workers, seconds if overhead else 0.0)
        if len(self._ready) + len(self._running) < workers:  # no lane will wait for a turn
            seconds = _LONGEST_BATCH
        number, limit = next(self._numbers), self._time_limit
        self._running[number] = lanes
        sweeps: list[Sweep] = []
        allowed: dict[int, float] = {}
        held: list[Held | None] = []
        for lane in lanes:
            leg = lane.leg
            tasks = [leg.tasks[position] for position in lane.sent]
            sweeps.append(Sweep(lane.fold, tasks, len(leg.tasks) >= _SHORTEST_SERIES))
            trials = (leg.trials[position] for position in lane.sent)
            allowed |= {trial.candidate.number: limit - trial.spent for trial in trials}
            keys = ((each.source, lane.fold) for each in tasks if each.source is not None)
            held += (leg.solutions.get(key) or leg.sources.get(key) for key in keys)
        threads = lanes[0].leg.threads
        batch = Batch(number, sweeps, threads, seconds, seconds_left, allowed, self._loss_parts)
        return batch, [each.payload for each in dict.fromkeys(held) if each]

    def record(self, report: BatchReport, solutions: Held | None) -> list[Trial]:
        """The trials that this report ends. One that comes a second time is ignored."""
        over: dict[Trial, None] = {}
        for lane, sweep in zip(self._running.pop(report.batch, ()), report.sweeps, strict=False):
            leg = lane.leg
            for position, solved in zip(lane.sent, sweep, strict=False):
                trial, lane.position = leg.trials[position], position + 1
                self._holders[trial.candidate.preprocessing, lane.fold].add(report.worker)
                leg.nbytes += solved.nbytes
                if solutions is not None:
                    leg.solutions[trial.candidate.number, lane.fold] = solutions
                trial.worker = report.worker
                if trial.result is None and _keep(trial, leg.tasks[position], lane.fold, solved):
                    over[trial] = None
            self._put(lane)
        if times := [solved.result.solve_time for sweep in report.sweeps for solved in sweep]:
            # A rise counts at once, as a long batch is the worse mistake.
            blended = (self._fit_seconds + sum(times)) / (1 + len(times))
            self._fit_seconds = max(sum(times) / len(times), blended)
        return list(over)

    def give_back(self, batch: int, cause: str) -> list[Trial]:
        """Run a lost batch again. Returns the trials that were lost so often that they failed."""
        failed = []
        for lane in self._running.pop(batch, ()):
            lane.losses += 1
            if lane.losses >= _MOST_LOSSES:
                trial, lane.losses = lane.leg.trials[lane.sent[0]], 0
                error = RayscreenError(f"lost {_MOST_LOSSES} times: {cause}")
                trial.folds[lane.fold] = FoldResult("failed", exception=error)
                failed += [trial] * (trial.result is None)
            self._put(lane)
        return failed

    def skip_ended(self) -> None:
        """Call this when a trial has got its result before it was through all its planned folds."""
        lanes, self._ready, self._fits = self._ready, [], 0
        for lane in lanes:
            self._put(lane)

    def _put(self, lane: _Lane) -> None:
        while lane.fits and lane.leg.trials[lane.position].result is not None:
            lane.position += 1
        if lane.fits:
            bisect.insort(self._ready, lane, key=lambda each: each.rank)
            self._fits += lane.fits
        else:
            lane.leg.open_folds -= 1

    def _choose(self, worker: str, workers: int, seconds: float) -> list[_Lane]:
        """One lane, and more to fill `seconds`. Folds that only others have prepared come last."""
        holders, near = self._holders, self._ready[: _LOOK_AHEAD if seconds else 1]
        own = [each for each in near if worker in (holders[each.prepared] or [worker])]
        own = [each for each in own if each.is_opening] or own
        most = math.ceil((len(self._ready) + sum(map(len, self._running.values()))) / workers)
        lanes: list[_Lane] = []
        for lane in near[:1] if near[0].losses or not own else own[:most]:
            lanes.append(lane)
            self._ready.remove(lane)
            self._fits -= lane.fits
            lane.sent = _positions(lane)
            seconds -= len(lane.sent) * self._fit_seconds
            if seconds <= 0:
                break
        return lanes


def _positions(lane: _Lane) -> list[int]:
    """Of the tasks to send. After losses they are fewer, down to the one that may kill workers."""
    leg = lane.leg
    first, *rest = (
        position
        for position in range(lane.position, len(leg.trials))
        if leg.trials[position].result is None
    )
    if lane.losses or lane.is_opening:
        alone = lane.losses >= _MOST_LOSSES - 1
        rest = [*itertools.takewhile(lambda at: not (alone or leg.tasks[at].new_kernel), rest)]
    return [first, *rest]


def _keep(trial: Trial, task: Task, fold: int, solved: Solved) -> bool:
    """Whether that was the trial's last fold."""
    trial.folds[fold] = solved.result
    trial.solved += 1
    trial.spent += solved.result.solve_time
    if solved.warm and task.source is not None:
        trial.source = min(trial.source or (fold, task.source), (fold, task.source))
    return trial.solved == len(trial.folds) or solved.result.status == "timed_out"
