"""Turns the coordinator's batches into the trials of one Tune experiment, and back.

A batch is handed out only when a worker is free, so none is tied to a worker that is slow to start
or never does. Workers are started by trials that hold no batch. Tune would end a worker that it
has no trial for, so a trial that has done its work is parked until there is another batch.

Tune's searcher, scheduler, callback and stopper each pass its calls on to one `Dispatcher`.
"""

import io
import math
import re
import time
from collections import deque
from typing import Any

import ray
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

_OVERHEAD_SECONDS = 0.02  # what Tune spends on a trial
_SURVEY_SECONDS = 1.0
# Tune keeps every trial in memory, so a long search is cut into experiments of this many.
_TRIALS_PER_WORKER = 500
_MOST_FAILED_STARTS = 4  # in a row, for each worker
_TURN_SECONDS = 20.0  # for which a search keeps a worker when there are more searches than slots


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
        self.controller: Any = None  # Tune's, which it shows only to a scheduler
        self._coordinator = coordinator
        self._owner = owner
        self._worker = worker
        self._wait = wait
        self._most_workers = None if cores is None else max(cores // worker.cpus, 1)
        self._live: dict[str, int | None] = {}  # by Tune's trial id: the batch, if it has one
        self._parked: deque[tuple[str, str]] = deque()  # trial ids, and their workers' names
        self._free: str | None = None  # the worker whose trial has just been ended for a new one
        self._has_just_sent = False
        self._batches = 0
        self._failed_starts = 0
        self._slots = 1
        self._share = math.inf  # of the slots, while other searches want them too
        self._crowded = False
        self._turn_began = time.monotonic()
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
        if self._has_just_sent:
            self._has_just_sent = False
            return None  # The newest trial gets the free worker, so it must be that one.
        free, self._free = self._free, None
        if free is not None and (work := self._coordinator.next_batch(_OVERHEAD_SECONDS, free)):
            self._live[trial] = work[0].number
            self._batches += 1
            self._has_just_sent = True
            # Tune spells out a config's values in its tags, which a buffer keeps short.
            return {"batch": io.BytesIO(serialise(work))}
        left = self._coordinator.total - len(self._coordinator.results)
        wanted = min(self._slots, self._share, left)
        if not self._full and len(self._live) < wanted:
            self._live[trial] = None
            return {}
        return None

    def unpark(self) -> tuple[str, bool] | None:
        """A trial to end now, and whether its worker is to go to another search."""
        if len(self._live) > self._share:
            parked = {trial for trial, _ in self._parked}
            for trial, batch in self._live.items():
                if batch is None and trial not in parked:
                    return trial, True  # its worker has not even started
        if not self._parked or self.over:
            return None
        turn_is_over = self._crowded and time.monotonic() - self._turn_began > _TURN_SECONDS
        if len(self._live) > self._share or turn_is_over:
            return self._parked.pop()[0], True
        if self._full or not self._coordinator.has_batch():
            return None
        trial, self._free = self._parked.popleft()
        return trial, False

    def plan(self) -> None:
        self._coordinator.plan()

    def placed(self, workers: int) -> None:
        """Be told, at each of Tune's steps, for how many workers Ray has found room."""
        self.fault = self.fault or self._wait.update(waiting=not workers and bool(self._live))

    def take(self, trial: str, result: dict[str, Any]) -> None:
        """Use a worker's result, and remove from it what Tune need not keep."""
        if "fault" in result:
            self.fault = RayscreenError(" ".join(result["fault"].split()))
        if result.get("sources_lost"):
            self._coordinator.store.clear()
        if (report := result.pop("report", None)) is not None:
            self._coordinator.record(report, report.batch if result["stored"] else None)
        if result.get("finished"):
            if self._live[trial] is None:
                self._failed_starts, self._turn_began = 0, time.monotonic()
            self._live[trial] = None
            self._parked.append((trial, "" if report is None else report.worker))

    def ended(self, trial: str) -> None:
        self._live.pop(trial, None)

    def lost(self, trial: str, cause: str) -> None:
        self._parked = deque(each for each in self._parked if each[0] != trial)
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

    def _survey(self) -> None:
        """Notice nodes that have joined or left, other searches, and a dead owner."""
        if time.monotonic() - self._surveyed < _SURVEY_SECONDS:
            return
        self._surveyed = time.monotonic()
        slots = count_slots(self._worker, live_nodes())
        self._slots = max(min(slots, self._most_workers or slots), 1)
        # The plan widens for a cluster that grows, but a lost node must not change it.
        workers = self._most_workers or max(self._slots, self._coordinator.workers)
        self._coordinator.workers = workers
        self._owner.replace_if_dead()
        # Each search has one named actor: the owner of its solutions.
        names = (actor["name"] for actor in ray.util.list_named_actors(all_namespaces=True))
        own = self._owner.search
        searches = sorted({own, *(name for name in names if name.startswith("search-"))})
        each, spare = divmod(slots, len(searches))
        share = max(each + (searches.index(own) < spare), 1)
        self._share = share if len(searches) > 1 else math.inf
        self._crowded = len(searches) > max(slots, 1)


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


class BatchScheduler(_Hook, FIFOScheduler):
    def on_trial_result(self, tune_controller: Any, trial: Trial, result: dict[str, Any]) -> str:
        return TrialScheduler.NOOP if result.get("finished") else TrialScheduler.CONTINUE

    def choose_trial_to_run(self, tune_controller: Any) -> Trial | None:
        """The newest, which was made for the worker that has just come free.

        An older one is waiting for a new worker, which Tune would kill to reuse the free one.
        """
        self._dispatcher.controller = tune_controller
        # No public call tells a worker that is starting from one that has no room to start.
        self._dispatcher.placed(tune_controller._tune_controller._actor_manager.num_live_actors)
        trials = tune_controller.get_trials()
        return trials[-1] if trials and trials[-1].status == Trial.PENDING else None


class Recorder(_Hook, tune.Callback):
    def on_step_begin(self, iteration: int, trials: list[Trial], **info: Any) -> None:
        """One a step, just before Tune asks for a new trial, as it keeps only one idle worker."""
        controller = self._dispatcher.controller
        while (choice := self._dispatcher.unpark()) is not None:
            name, is_given_up = choice
            controller.stop_trial(next(each for each in reversed(trials) if each.trial_id == name))
            if not is_given_up:
                return
            # No public call ends the one idle worker that Tune keeps.
            controller._tune_controller._cleanup_cached_actors(force_all=True)

    def on_trial_start(
        self, iteration: int, trials: list[Trial], trial: Trial, **info: Any
    ) -> None:
        self._dispatcher.plan()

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
