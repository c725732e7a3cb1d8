"""A search as Ray Tune experiments, on a cluster that this process is connected to."""

import secrets
import tempfile
from collections.abc import Callable
from contextlib import closing
from pathlib import Path
from typing import Any

import ray
from ray import tune

from rayscreen.errors import RayscreenError
from rayscreen.search.coordinator import Coordinator
from rayscreen.search.engines.ray_tune import hooks
from rayscreen.search.engines.ray_tune.dispatch import Dispatcher
from rayscreen.search.engines.ray_tune.metrics import Metrics
from rayscreen.search.engines.ray_tune.owner import OwnerHandle
from rayscreen.search.engines.ray_tune.placement import Share, Wait, live_nodes, size_worker
from rayscreen.search.engines.ray_tune.remote import SearchWorker
from rayscreen.search.engines.ray_tune.session import (
    Announce,
    quiet_ray,
    session_is_ours,
    signals_kept,
)
from rayscreen.search.engines.ray_tune.settings import environment
from rayscreen.search.objective import Objective

_TUNE_SETTINGS = {
    "TUNE_DISABLE_AUTO_CALLBACK_LOGGERS": "1",  # The search has its own log,
    "TUNE_GLOBAL_CHECKPOINT_S": "1000000000",  # from which it resumes,
    "TUNE_DISABLE_SIGINT_HANDLER": "1",  # its own handling of Ctrl-C
    "TUNE_MAX_PENDING_TRIALS_PG": "1000000",  # and its own count of workers.
    "TUNE_RESULT_BUFFER_LENGTH": "1",
    "RAY_AIR_NEW_OUTPUT": "0",  # The new output prints a banner even when told to be silent.
}
_PROCESS_BYTES = 2**28  # Python with Ray, scikit-learn and numba loaded
_MOST_BREAKDOWNS = 3  # in a row, without a finished trial between them


def run_on_cluster(
    coordinator: Coordinator, objective: Objective, cores: int | None, announce: Announce
) -> None:
    """Run the coordinator's batches on at most `cores` cores of the connected cluster."""
    nodes, left = live_nodes(), coordinator.total - len(coordinator.results)
    worker = size_worker(_PROCESS_BYTES + coordinator.memory_needed(), left, cores, nodes)
    wait = Wait(coordinator, worker, announce)
    search = f"search-{secrets.token_hex(4)}"
    coordinator.listeners.append(Metrics(search, objective))
    with (
        quiet_ray(),
        signals_kept(),
        environment(_TUNE_SETTINGS),
        closing(OwnerHandle(search, objective, coordinator.store)) as owner,
    ):
        _run_experiments(
            coordinator,
            lambda: Dispatcher(coordinator, owner, worker, cores, wait),
            _worker_config(search, worker),
        )


def _worker_config(search: str, worker: Share) -> dict[str, Any]:
    return {
        "search": search,
        "cpus": worker.cpus,
        "memory": worker.memory,
        "driver_node": ray.get_runtime_context().get_node_id(),
        "log_to_stderr": session_is_ours(),
    }


def _run_experiments(
    coordinator: Coordinator, new_dispatcher: Callable[[], Dispatcher], config: dict[str, Any]
) -> None:
    """One experiment is enough unless the search is long, or a fault makes Tune itself raise."""
    breakdowns = 0
    while not coordinator.finished:
        dispatcher, done = new_dispatcher(), len(coordinator.results)
        try:
            _run_experiment(dispatcher, config)
        except RayscreenError:
            raise
        except Exception as error:
            breakdowns = 1 if len(coordinator.results) > done else breakdowns + 1
            cause = repr(error) if "\n" not in str(error) else hooks.cause_in(str(error))
            if breakdowns == _MOST_BREAKDOWNS:
                raise RayscreenError(f"Ray Tune keeps failing: {cause}") from error
            dispatcher.give_back_all(cause)
        if dispatcher.fault is not None:
            raise dispatcher.fault


def _run_experiment(dispatcher: Dispatcher, config: dict[str, Any]) -> None:
    # Among the cluster's own files, which go with it even if this process is killed.
    context = ray.get_runtime_context()
    session = Path(context.get_temp_dir()) / context.get_session_name()
    with tempfile.TemporaryDirectory(prefix="rayscreen-tune-", dir=session) as storage:
        tune.Tuner(
            SearchWorker,
            param_space=config,
            tune_config=tune.TuneConfig(
                search_alg=hooks.BatchSearcher(dispatcher),
                scheduler=hooks.RaceScheduler(dispatcher),
                num_samples=-1,
                reuse_actors=True,
                trial_dirname_creator=lambda trial: trial.trial_id,
            ),
            run_config=tune.RunConfig(
                name=config["search"],
                storage_path=storage,
                stop=hooks.EndStopper(dispatcher),
                callbacks=[hooks.Recorder(dispatcher)],
                checkpoint_config=tune.CheckpointConfig(checkpoint_at_end=False),
                verbose=0,
            ),
        ).fit()
