"""Turns the coordinator's batches into the trials of one Tune experiment, and back.

A batch is handed out only when a worker has just come free. So an adaptive sampler always knows
the latest results, and no candidate is tied to a worker that is slow to start or never does.
Workers are started by trials that hold no batch.

Tune's searcher, scheduler, callback and stopper each pass its calls on to one `Dispatcher`.
"""

import io
import re
import time
from typing import Any

from ray import tune
from ray.tune.experiment import Trial
from ray.tune.schedulers import FIFOScheduler, TrialScheduler
from ray.tune.search import Searcher

from rayscreen.errors import RayscreenError
from rayscreen.search.coordinator import Coordinator
from rayscreen.search.engines.ray_tune.cluster import (
    OwnerHandle,
    Resources,
    WaitForRoom,
    count_slots,
    live_nodes,
    serialise,
)
from rayscreen.search.records import BatchReport

_OVERHEAD_SECONDS = 0.02  # what Tune spends on a trial
_SURVEY_SECONDS = 1.0
# Tune keeps every trial in memory, so a long search is cut into experiments of this many.
_TRIALS_PER_WORKER = 500
_MOST_FAILED_STARTS = 4  # in a row, for each worker
_PATIENCE_SECONDS = 3.0  # how long a short search waits for workers that are still starting


class Dispatcher:
    def __init__(
        self,
        coordinator: Coordinator,
        owner: OwnerHandle,
        worker: Resources,
        cores: int | None,
        wait: WaitForRoom,
    ) -> None:
        self.fault: Exception | None = None
        self._coordinator = coordinator
        self._owner = owner
        self._worker = worker
        self._wait = wait
        self._most_workers = None if cores is None else max(cores // worker.cpus, 1)
        self._live: dict[str, int | None] = {}  # by Tune's trial id: the batch, if it has one
        self._starting: set[str] = set()  # the live trials that start a new worker
        self._free = 0  # workers whose trial has ended since the last suggestion
        self._batches = 0
        self._failed_starts = 0
        self._slots = 1
        self._surveyed = -_SURVEY_SECONDS

    @property
    def over(self) -> bool:
        """Whether the experiment should end now."""
        idle = all(batch is None for batch in self._live.values())
        return self.fault is not None or self._coordinator.finished or (self._full and idle)

    @property
    def _full(self) -> bool:
        return self._batches >= _TRIALS_PER_WORKER * self._slots

    def suggest(self, trial: str) -> dict[str, Any] | None:
        """The part of a new trial's config that is its own, if there is one to start now."""
        self._survey()
        free, self._free = self._free, 0
        if self._full or self._coordinator.all_handed_out:
            return None
        if free and self._leaves_work_for_others():
            self._free = free - 1
            self._live[trial] = None  # Tune would end a worker that it has no trial for.
            return {}
        if free and (work := self._coordinator.next_batch(self._slots, _OVERHEAD_SECONDS)):
            self._free = free - 1
            self._live[trial] = work[0].number
            self._batches += 1
            # Tune spells out a config's values in its tags, which a buffer keeps short.
            return {"batch": io.BytesIO(serialise(work))}
        left = self._coordinator.total - len(self._coordinator.results)
        # Asking for more workers than fit is what makes an autoscaler add nodes.
        if len(self._live) < min(self._most_workers or self._slots, left):
            self._live[trial] = None
            self._starting.add(trial)
            return {}
        return None

    def placed(self, workers: int) -> None:
        """Be told, at each of Tune's steps, for how many workers Ray has found room."""
        self.fault = self.fault or self._wait.update(waiting=not workers and bool(self._live))

    def is_beaten(self, report: BatchReport) -> bool:
        """Record a racing batch as pruned if the present leader leaves it no hope."""
        beaten = self._coordinator.is_beaten(report)
        if beaten:
            self._coordinator.record(report)
        return beaten

    def take(self, trial: str, result: dict[str, Any]) -> None:
        """Use a worker's result, and remove from it what Tune need not keep."""
        result.pop("if_pruned", None)
        if "fault" in result:
            self.fault = RayscreenError(" ".join(result["fault"].split()))
        if result.get("sources_lost"):
            self._coordinator.store.clear()
        if (report := result.pop("report", None)) is not None:
            self._coordinator.record(report, report.batch if result["stored"] else None)

    def ended(self, trial: str) -> None:
        self._free += 1
        self._starting.discard(trial)
        if self._live.pop(trial) is None:
            self._failed_starts = 0

    def lost(self, trial: str, cause: str) -> None:
        self._starting.discard(trial)
        batch = self._live.pop(trial, None)
        if batch is not None:
            self._coordinator.give_back(batch, cause)
            return
        self._failed_starts += 1
        if self._failed_starts >= _MOST_FAILED_STARTS * self._slots:
            self.fault = RayscreenError(f"Ray's workers keep failing to start: {cause}")

    def give_back_all(self, cause: str) -> None:
        for batch in self._live.values():
            if batch is not None:
                self._coordinator.give_back(batch, cause)
        self._live.clear()

    def _leaves_work_for_others(self) -> bool:
        """Whether the first workers would end the search before the others have started."""
        coordinator = self._coordinator
        expected = bool(self._starting) and len(self._live) < self._slots
        well_under_way = self._batches > 0 and 4 * len(coordinator.results) >= coordinator.total
        return expected and well_under_way and coordinator.elapsed < _PATIENCE_SECONDS

    def _survey(self) -> None:
        """Notice nodes that have joined or left, and a dead owner."""
        if time.monotonic() - self._surveyed >= _SURVEY_SECONDS:
            self._surveyed = time.monotonic()
            slots = count_slots(self._worker, live_nodes())
            self._slots = max(min(slots, self._most_workers or slots), 1)
            self._owner.replace_if_dead()


class _Hook:
    def __init__(self, dispatcher: Dispatcher) -> None:
        super().__init__()
        self._dispatcher = dispatcher

    def __getstate__(self) -> dict[str, Any]:
        """Tune pickles its hooks to restore them. A search resumes from its own log instead."""
        return {}


class BatchSearcher(_Hook, Searcher):
    def set_search_properties(self, *properties: Any, **spec: Any) -> bool:
        return True

    def suggest(self, trial_id: str) -> Any:
        return Searcher.FINISHED if self._dispatcher.over else self._dispatcher.suggest(trial_id)

    def on_trial_complete(self, trial_id: str, result: Any = None, error: bool = False) -> None:
        if not error:
            self._dispatcher.ended(trial_id)


class RaceScheduler(_Hook, FIFOScheduler):
    """Stops a racing trial whose candidates have all fallen hopelessly behind the leader."""

    def on_trial_result(self, tune_controller: Any, trial: Trial, result: dict[str, Any]) -> str:
        if "if_pruned" in result and self._dispatcher.is_beaten(result["if_pruned"]):
            return TrialScheduler.STOP
        return TrialScheduler.CONTINUE

    def choose_trial_to_run(self, tune_controller: Any) -> Trial | None:
        """The newest, which was made for the worker that has just come free.

        An older one is waiting for a new worker, which Tune would kill to reuse the free one.
        """
        # No public call tells a worker that is starting from one that has no room to start.
        self._dispatcher.placed(tune_controller._tune_controller._actor_manager.num_live_actors)
        trials = tune_controller.get_trials()
        return trials[-1] if trials and trials[-1].status == Trial.PENDING else None


class Recorder(_Hook, tune.Callback):
    def on_trial_result(
        self, iteration: int, trials: list[Trial], trial: Trial, result: dict[str, Any], **info: Any
    ) -> None:
        self._dispatcher.take(trial.trial_id, result)

    def on_trial_error(
        self, iteration: int, trials: list[Trial], trial: Trial, **info: Any
    ) -> None:
        self._dispatcher.lost(trial.trial_id, cause_in(str(trial.get_error())))


class EndStopper(_Hook, tune.Stopper):
    def __call__(self, trial_id: str, result: dict[str, Any]) -> bool:
        return False

    def stop_all(self) -> bool:
        return self._dispatcher.over


def cause_in(error: str) -> str:
    """The last exception in one of Ray's long reports; a killed process leaves none."""
    raised = re.findall(r"^\w+(?:Error|Exception): .*", error, re.MULTILINE)
    return raised[-1] if raised else "its worker died (killed, out of memory, or its node was lost)"
