"""Tune's searcher, scheduler, callback and stopper, each a thin face of the dispatcher."""

import re
from typing import Any

from ray import tune
from ray.tune.experiment import Trial
from ray.tune.schedulers import FIFOScheduler, TrialScheduler
from ray.tune.search import Searcher

from rayscreen.search.engines.ray_tune.dispatch import Dispatcher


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
        if "forfeit" in result and self._dispatcher.is_beaten(result["forfeit"]):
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
