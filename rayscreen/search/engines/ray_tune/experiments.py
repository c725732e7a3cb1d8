"""A search as Ray Tune experiments, on a cluster that this process is connected to."""

import secrets
import tempfile
import warnings
from collections.abc import Callable
from contextlib import closing
from pathlib import Path
from typing import Any

import ray
from ray import tune
from ray.util.metrics import Gauge

from rayscreen.errors import RayscreenError
from rayscreen.search.coordinator import Coordinator
from rayscreen.search.engines.ray_tune.cluster import (
    NodeWatch,
    OwnerHandle,
    WaitForRoom,
    can_grow,
    live_nodes,
    size_worker,
)
from rayscreen.search.engines.ray_tune.dispatch import (
    BatchScheduler,
    BatchSearcher,
    Dispatcher,
    EndStopper,
    Recorder,
    cause_in,
)
from rayscreen.search.engines.ray_tune.remote import SearchWorker
from rayscreen.search.engines.ray_tune.settings import environment, quiet_ray, signals_kept
from rayscreen.search.objective import Objective
from rayscreen.search.records import Progress

_TUNE_SETTINGS = {
    "TUNE_DISABLE_AUTO_CALLBACK_LOGGERS": "1",  # The search has its own log,
    "TUNE_GLOBAL_CHECKPOINT_S": "1000000000",  # from which it resumes,
    "TUNE_DISABLE_SIGINT_HANDLER": "1",  # its own handling of Ctrl-C
    "TUNE_MAX_PENDING_TRIALS_PG": "1000000",  # and its own count of workers.
    "TUNE_RESULT_BUFFER_LENGTH": "1",
    "RAY_CHDIR_TO_TRIAL_DIR": "0",  # A scorer's relative paths mean what they do on the driver.
    "RAY_AIR_NEW_OUTPUT": "0",  # The new output prints a banner even when told to be silent.
}
_PROCESS_BYTES = 2**28  # Python with Ray, scikit-learn and numba loaded
_MOST_BREAKDOWNS = 3  # in a row, without a finished trial between them

_GAUGES = {
    "trials_done": "Trials finished, in any way",
    "trials_total": "Trials planned",
    "best_score": "The best cross-validated score, with the metric's usual sign",
    "screened_proved": "Mean share of samples proved fixed",
    "screened_set_aside": "Mean share of samples set aside",
    "store_bytes": "Size of the stored solutions",
    "store_hit_rate": "Share of trials that started from another's solution",
}


def run_on_cluster(
    coordinator: Coordinator,
    objective: Objective,
    cores: int | None,
    announce: Callable[[str], None],
    *,
    own_session: bool,
    holds_cores: bool,
) -> None:
    """Run the coordinator's batches on at most `cores` cores of the connected cluster.

    `own_session`: rayscreen made the connection, not the user. `holds_cores`: the caller is itself
    a task, actor or trainable that Ray gave cores to.
    """
    nodes, left = live_nodes(), coordinator.total - len(coordinator.results)
    memory = _PROCESS_BYTES + coordinator.memory_needed()
    worker = size_worker(memory, left, cores, nodes, can_grow())
    wait = WaitForRoom(coordinator, worker, announce, holds_cores)
    search = f"search-{secrets.token_hex(4)}"
    config = {
        "search": search,
        "cpus": worker.cpus,
        "memory": worker.memory,
        "driver_node": ray.get_runtime_context().get_node_id(),
        "log_to_stderr": own_session,
    }
    coordinator.listeners.append(_Gauges(search, objective))
    with (
        quiet_ray(),
        signals_kept(),
        environment(_TUNE_SETTINGS),
        closing(OwnerHandle(search, objective, coordinator.store)) as owner,
        closing(NodeWatch(coordinator, worker, cores, announce)) as watch,
    ):
        _run_experiments(
            coordinator,
            lambda: Dispatcher(coordinator, owner, worker, cores, wait),
            config,
            _Bystander(watch),
        )


def _run_experiments(
    coordinator: Coordinator,
    new_dispatcher: Callable[[], Dispatcher],
    config: dict[str, Any],
    bystander: tune.Callback,
) -> None:
    """One experiment is enough unless the search is long, or a fault makes Tune itself raise."""
    breakdowns = 0
    while not coordinator.finished:
        dispatcher, done = new_dispatcher(), len(coordinator.results)
        try:
            _run_experiment(dispatcher, config, bystander)
        except RayscreenError:
            raise
        except Exception as error:
            breakdowns = 1 if len(coordinator.results) > done else breakdowns + 1
            cause = repr(error) if "\n" not in str(error) else cause_in(str(error))
            if breakdowns == _MOST_BREAKDOWNS:
                raise RayscreenError(f"Ray Tune keeps failing: {cause}") from error
            dispatcher.give_back_all(cause)
        if dispatcher.fault is not None:
            raise dispatcher.fault


def _run_experiment(
    dispatcher: Dispatcher, config: dict[str, Any], bystander: tune.Callback
) -> None:
    # Among the cluster's own files, which go with it even if this process is killed.
    context = ray.get_runtime_context()
    session = Path(context.get_temp_dir()) / context.get_session_name()
    with tempfile.TemporaryDirectory(prefix="rayscreen-tune-", dir=session) as storage:
        tune.Tuner(
            SearchWorker,
            param_space=config,
            tune_config=tune.TuneConfig(
                search_alg=BatchSearcher(dispatcher),
                scheduler=BatchScheduler(dispatcher),
                num_samples=-1,
                reuse_actors=True,
                trial_dirname_creator=lambda trial: trial.trial_id,
            ),
            run_config=tune.RunConfig(
                name=config["search"],
                storage_path=storage,
                stop=EndStopper(dispatcher),
                callbacks=[bystander, Recorder(dispatcher)],
                checkpoint_config=tune.CheckpointConfig(checkpoint_at_end=False),
                verbose=0,
            ),
        ).fit()


class _Bystander(tune.Callback):
    """Keeps the watch on the nodes going, and shows each of the workers' warnings once."""

    def __init__(self, watch: NodeWatch) -> None:
        self._watch = watch
        self._shown: set[tuple[str, type[Warning], str, int]] = set()

    def __getstate__(self) -> dict[str, Any]:
        return {}  # Tune pickles its callbacks for a restore, which is never used.

    def on_step_end(self, iteration: int, trials: list[Any], **info: Any) -> None:
        self._watch.update()

    def on_trial_result(
        self, iteration: int, trials: list[Any], trial: Any, result: dict[str, Any], **info: Any
    ) -> None:
        for text, category, file, line in result.pop("warnings", ()):
            if (text, category, file, line) not in self._shown:
                self._shown.add((text, category, file, line))
                warnings.showwarning(text, category, file, line)


class _Gauges:
    """A search's progress as Ray metrics, which Prometheus reads as ray_rayscreen_<name>."""

    def __init__(self, search: str, objective: Objective) -> None:
        self._tags = {"search": search}
        self._objective = objective
        self._gauges = {
            name: Gauge(f"rayscreen_{name}", description, ("search",))
            for name, description in _GAUGES.items()
        }
        self._scored = 0
        self._proved = 0.0
        self._set_aside = 0.0

    def __call__(self, progress: Progress) -> None:
        scored = [result for result in progress.latest if result.status == "ok"]
        self._scored += len(scored)
        self._proved += sum(result.screened_proved for result in scored)
        self._set_aside += sum(result.screened_set_aside for result in scored)
        values = {
            "trials_done": progress.done,
            "trials_total": progress.total,
            "screened_proved": self._proved / max(self._scored, 1),
            "screened_set_aside": self._set_aside / max(self._scored, 1),
            "store_bytes": progress.store_bytes,
            "store_hit_rate": progress.store_hit_rate,
        }
        if progress.leaders:
            values["best_score"] = self._objective.scoring.shown(progress.leaders[0].score)
        for name, value in values.items():
            self._gauges[name].set(value, self._tags)
