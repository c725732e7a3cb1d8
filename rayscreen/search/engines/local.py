"""The local engine: threads in this process, as the solver releases the GIL."""

from collections import Counter
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from queue import Empty, SimpleQueue

from rayscreen.deploy.threads import available_cores, blas_threads
from rayscreen.search.coordinator import Coordinator
from rayscreen.search.objective import Objective
from rayscreen.search.records import SearchSettings
from rayscreen.search.trial import BatchRun, TrialRunner, workspace_bytes

_WAKE_SECONDS = 0.2  # a wait without end cannot be interrupted on every platform


def run(
    coordinator: Coordinator,
    objective: Objective,
    settings: SearchSettings,
    announce: Callable[[str], None],
) -> None:
    cores = settings.workers or available_cores()
    with blas_threads(1), ThreadPoolExecutor(cores, thread_name_prefix="rayscreen") as pool:
        try:
            _Scheduler(coordinator, objective, pool, cores).run()
        except BaseException:
            coordinator.stop("interrupt")  # or leaving the pool would wait for every solve
            raise


class _Scheduler:
    """Hands out a batch fold by fold, so that even one candidate keeps several cores busy."""

    def __init__(
        self, coordinator: Coordinator, objective: Objective, pool: ThreadPoolExecutor, cores: int
    ) -> None:
        self._coordinator = coordinator
        self._pool = pool
        self._cores = cores
        self._n_folds = len(objective.folds)
        self._runner = TrialRunner(objective, "local", workspace_bytes(cores))
        self._jobs: dict[Future[None], BatchRun] = {}
        self._finished: SimpleQueue[Future[None]] = SimpleQueue()
        self._jobs_left: Counter[BatchRun] = Counter()
        self._load = 0  # jobs running or queued; the threads read it

    def run(self) -> None:
        while True:
            while len(self._jobs) < self._cores and self._submit():
                pass
            if not self._jobs:
                return
            with suppress(Empty):
                job = self._finished.get(timeout=_WAKE_SECONDS)
                job.result()
                self._finish(self._jobs.pop(job))

    def _submit(self) -> bool:
        work = self._coordinator.next_batch(self._cores)
        if work is None:
            return False
        run = self._runner.start(*work, self._coordinator.cancel)
        self._jobs_left[run] = 1 if run.batch.race else self._n_folds
        self._load += self._jobs_left[run]
        if run.batch.race:
            self._watch(self._pool.submit(self._race, run), run)
        else:
            for fold in range(self._n_folds):
                self._watch(self._pool.submit(self._solve, run, fold), run)
        return True

    def _watch(self, job: Future[None], run: BatchRun) -> None:
        self._jobs[job] = run
        job.add_done_callback(self._finished.put)

    def _finish(self, run: BatchRun) -> None:
        self._load -= 1
        self._jobs_left[run] -= 1
        if not self._jobs_left[run]:
            del self._jobs_left[run]
            self._coordinator.record(run.report(), run.solutions())

    def _solve(self, run: BatchRun, fold: int) -> None:
        run.solve(fold, self._threads())

    def _race(self, run: BatchRun) -> None:
        while not run.done:
            run.leader = self._coordinator.leader
            run.step(self._threads())

    def _threads(self) -> int:
        """Cores for one fit: more than one only when too few jobs are left for all of them."""
        if not self._coordinator.all_handed_out:
            return 1
        return max(1, self._cores // max(self._load, 1))
