"""The local engine: threads in this process, as the solver releases the GIL."""

from collections.abc import Callable
from concurrent.futures import Future
from contextlib import suppress
from queue import Empty, SimpleQueue

from rayscreen.search.batch import BatchReport, Solutions, TrialRunner, workspace_bytes
from rayscreen.search.coordinator import Coordinator
from rayscreen.search.objective import Objective
from rayscreen.search.records import SearchSettings
from rayscreen.system.threads import available_cores, worker_pool

_WAKE_SECONDS = 0.2  # a wait without end cannot be interrupted on every platform


def run(
    coordinator: Coordinator,
    objective: Objective,
    settings: SearchSettings,
    announce: Callable[[str], None],
) -> None:
    cores = coordinator.workers = settings.workers or available_cores()
    runner = TrialRunner(objective, "local", workspace_bytes(cores))
    finished: SimpleQueue[Future[tuple[BatchReport, Solutions]]] = SimpleQueue()
    # A race's threads would reach each new fold together, and queue for the GIL to prepare it.
    jobs, prepares = 0, settings.race and cores > 1
    with worker_pool(cores) as pool:
        try:
            while True:
                # One more waits in the pool, so that no thread idles while the sampler thinks.
                while jobs < cores + (cores > 1) and (work := coordinator.next_batch()):
                    job = pool.submit(runner.run, *work, coordinator.cancel, work[0].threads)
                    job.add_done_callback(finished.put)
                    jobs += 1
                    if prepares and jobs > cores:
                        pool.submit(runner.prepare_ahead, work[0].sweeps[0].tasks[0].candidate)
                        prepares = False
                if not jobs:
                    return
                coordinator.plan()
                with suppress(Empty):
                    coordinator.record(*finished.get(timeout=_WAKE_SECONDS).result())
                    jobs -= 1
        except BaseException:
            coordinator.stop("interrupt")  # or leaving the pool would wait for every solve
            raise
