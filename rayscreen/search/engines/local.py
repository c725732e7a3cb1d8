"""The local engine: threads in this process, as the solver releases the GIL."""

from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from queue import Empty, SimpleQueue
from typing import Generic, TypeVar, cast

from rayscreen.search.batch import BatchRun, TrialRunner, workspace_bytes
from rayscreen.search.coordinator import Coordinator
from rayscreen.search.objective import Objective
from rayscreen.search.race import Leader, RaceRun
from rayscreen.search.records import SearchSettings
from rayscreen.system.threads import available_cores, worker_pool

_WAKE_SECONDS = 0.2  # a wait without end cannot be interrupted on every platform
# What a race may hold unfinished, and so unlogged, before it starts no further batch.
_OPEN_SECONDS_FOR_A_CORE = 8.0
_OPEN_CANDIDATES = 256

_Run = TypeVar("_Run", bound=BatchRun)


def run(
    coordinator: Coordinator,
    objective: Objective,
    settings: SearchSettings,
    announce: Callable[[str], None],
) -> None:
    cores = settings.workers or available_cores()
    scheduler = _Racing if coordinator.race else _FoldByFold
    with worker_pool(cores) as pool:
        try:
            scheduler(coordinator, objective, pool, cores).run()
        except BaseException:
            coordinator.stop("interrupt")  # or leaving the pool would wait for every solve
            raise


class _Scheduler(ABC, Generic[_Run]):
    def __init__(
        self, coordinator: Coordinator, objective: Objective, pool: ThreadPoolExecutor, cores: int
    ) -> None:
        self._coordinator = coordinator
        self._pool = pool
        self._cores = cores
        self._n_folds = len(objective.data.folds)
        self._runner = TrialRunner(objective, "local", workspace_bytes(cores))
        self._jobs: dict[Future[None], _Run] = {}
        self._finished: SimpleQueue[Future[None]] = SimpleQueue()
        self._open: Counter[_Run] = Counter()  # each with its jobs that are running or queued
        self._started: Counter[_Run] = Counter()  # and how many of its folds have had one
        self._folds_left = 0  # of the open batches; the threads read it

    def run(self) -> None:
        while True:
            while len(self._jobs) < self._cores and self._submit():
                pass
            if not self._jobs:
                return
            with suppress(Empty):
                job = self._finished.get(timeout=_WAKE_SECONDS)
                job.result()
                run = self._jobs.pop(job)
                self._open[run] -= 1
                self._folds_left -= 1
                self._after_job(run)

    @abstractmethod
    def _submit(self) -> bool:
        """Do something towards the next job. False if there is nothing to do now."""

    @abstractmethod
    def _after_job(self, run: _Run) -> None: ...

    def _next_run(self) -> _Run | None:
        work = self._coordinator.next_batch(self._cores)
        if work is None:
            return None
        batch, solutions = work
        run = cast(_Run, batch.start(self._runner, solutions, self._coordinator.cancel))
        self._open[run] = 0
        self._folds_left += self._n_folds
        return run

    def _start(self, run: _Run, fold: int) -> None:
        job = self._pool.submit(lambda: run.solve(fold, self._threads()))
        self._jobs[job] = run
        self._open[run] += 1
        self._started[run] = fold + 1
        job.add_done_callback(self._finished.put)

    def _close(self, run: _Run) -> None:
        self._folds_left -= self._n_folds - self._started.pop(run, 0)
        del self._open[run]
        self._coordinator.record(run.report(), run.solutions())

    def _threads(self) -> int:
        """Cores for one fit: more than one only when too few jobs are left for all of them."""
        if not self._coordinator.all_handed_out:
            return 1
        return max(1, self._cores // max(self._folds_left, 1))


class _FoldByFold(_Scheduler[BatchRun]):
    """Hands out all folds of a batch at once, so that even one candidate keeps cores busy."""

    def _submit(self) -> bool:
        if (run := self._next_run()) is None:
            return False
        for fold in range(self._n_folds):
            self._start(run, fold)
        return True

    def _after_job(self, run: BatchRun) -> None:
        if not self._open[run]:
            self._close(run)


class _Racing(_Scheduler[RaceRun]):
    """Takes many batches through a fold before any takes the next.

    Each candidate then meets the best of them all, and few get past their first fold.
    """

    @property
    def _leader(self) -> Leader | None:
        assert self._coordinator.race is not None
        return self._coordinator.race.leader

    def _submit(self) -> bool:
        if (run := self._choose()) is None:
            is_held_up = bool(self._open) and not self._jobs
            if is_held_up:
                self._after_job(next(iter(self._open)))
            return is_held_up
        self._after_job(run)  # the others may have got ahead of it meanwhile
        if not run.done:
            self._start(run, self._started[run])
        return True

    def _choose(self) -> RaceRun | None:
        idle = [run for run, jobs in self._open.items() if not (jobs or run.done)]
        if idle and self._leader is None and idle[0] is next(iter(self._open)):
            return idle[0]  # nothing can be pruned until one batch has finished
        if (not idle or self._has_room()) and (new := self._next_run()) is not None:
            return new
        # A core with nothing better to do solves a fold that may prove needless.
        ahead = [run for run in self._open if self._started[run] < self._n_folds and not run.done]
        return min(idle or ahead, key=self._started.__getitem__, default=None)

    def _after_job(self, run: RaceRun) -> None:
        run.prune(self._leader, self._open)
        if not run.done:
            return
        ended = [run for run, jobs in self._open.items() if run.done and not jobs]
        may_wait = self._coordinator.can_wait and len(ended) < len(self._open)
        for each in ended:
            each.prune(self._leader, self._open)
            if each.paused and not may_wait:
                each.resume()
                self._folds_left += self._started[each] - each.steps
                self._started[each] = each.steps
            if each.done and not each.paused:
                self._close(each)

    def _has_room(self) -> bool:
        return (
            self._coordinator.can_wait
            and sum(len(run.batch.candidates) for run in self._open) < _OPEN_CANDIDATES
            and sum(run.spent for run in self._open) < _OPEN_SECONDS_FOR_A_CORE * self._cores
        )
