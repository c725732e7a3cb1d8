"""The two actors of a search.

They start before rayscreen's code is on their node, so this module reaches it by value and must
not import rayscreen at the top. Tune unpickles `SearchWorker` for every trial: keep it small.
"""

import importlib
import platform
from concurrent.futures import ThreadPoolExecutor, wait
from pathlib import Path
from threading import Event
from typing import Any

import ray
from ray import tune

_POLL_SECONDS = 1.0  # Each report costs the driver time, and a stop waits for the next.
_RACE_POLL_SECONDS = 0.25


class SolutionOwner:
    """Owns a search's solutions in the object store, where they outlive the worker that made them.

    It also tells workers where the code and the data are. Nothing in it is irreplaceable.
    """

    def __init__(self, search: str, inputs: list[ray.ObjectRef]) -> None:
        self._search = search
        self._inputs = inputs
        self._solutions: dict[int, ray.ObjectRef] = {}

    def __repr__(self) -> str:
        return f"solution store of {self._search}"

    def inputs(self) -> list[ray.ObjectRef]:
        return self._inputs

    def keep(self, batch: int, solutions: bytes) -> None:
        self._solutions[batch] = ray.put(solutions)

    def find(self, batches: list[int]) -> list[ray.ObjectRef]:
        return [self._solutions[batch] for batch in batches if batch in self._solutions]

    def drop(self, batch: int) -> None:
        self._solutions.pop(batch, None)


class SearchWorker(tune.Trainable):
    """One trial runs one batch, or, with no batch, only starts the worker.

    The work is done on a thread and `step` looks in on it, so that Tune can stop a trial at once.
    """

    @classmethod
    def default_resource_request(cls, config: dict[str, Any]) -> tune.PlacementGroupFactory:
        return tune.PlacementGroupFactory([{"CPU": config["cpus"], "memory": config["memory"]}])

    def __repr__(self) -> str:
        return f"worker of {self.config['search']}"

    def setup(self, config: dict[str, Any]) -> None:
        self._thread = ThreadPoolExecutor(1)
        self._worker: Any = None
        self._cancel = Event()
        self.reset_config(config)

    def reset_config(self, new_config: dict[str, Any]) -> bool:
        self._cancel.set()
        self._cancel = Event()
        self._news: dict[str, Any] = {}
        self._job = self._thread.submit(self._work, dict(new_config), self._news, self._cancel)
        self.config.pop("batch", None)  # Or every result would carry it back.
        return True

    def step(self) -> dict[str, Any]:
        if wait([self._job], _RACE_POLL_SECONDS if self._news else _POLL_SECONDS).not_done:
            return dict(self._news)
        error = self._job.exception()
        if error is None:
            return {**self._job.result(), "done": True}
        if isinstance(error, ray.exceptions.RayError):
            raise error  # The cluster's fault, which another attempt may not meet.
        node = f"{platform.node()} ({ray.util.get_node_ip_address()})"
        cause = f"{type(error).__name__}: {error}"
        return {"fault": f"the Ray node {node} cannot run this search ({cause})", "done": True}

    def cleanup(self) -> None:
        self._cancel.set()

    def _work(self, config: dict[str, Any], news: dict[str, Any], cancel: Event) -> dict[str, Any]:
        self._worker = self._worker or _start_worker(config)
        return self._worker.run(config, news, cancel) if "batch" in config else {}


def _start_worker(config: dict[str, Any]) -> Any:
    try:
        owner = ray.get_actor(config["search"])
    except ValueError as error:
        raise ray.exceptions.RayError("the driver is replacing the solutions' owner") from error
    inputs: list[Any] = ray.get(ray.get(owner.inputs.remote()))
    shipment, objective = inputs
    if mismatches := shipment.mismatches():
        raise ImportError("; ".join(mismatches) + "; install the same on every node")
    context = ray.get_runtime_context()
    session = Path(context.get_temp_dir()) / context.get_session_name()
    folder = session / "rayscreen" / shipment.fingerprint
    shipment.install(folder)
    with importlib.import_module("rayscreen.system.startup").lasting_objects():
        module = importlib.import_module("rayscreen.search.engines.ray_tune.worker")
        return module.Worker(config, objective, session, folder)
