"""The driver's hold on the actor that owns a search's solutions."""

from typing import Any

import ray
from ray import cloudpickle
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from rayscreen.errors import RayscreenError
from rayscreen.search.engines.ray_tune import remote, shipping
from rayscreen.search.objective import Objective
from rayscreen.search.store import SolutionStore

cloudpickle.register_pickle_by_value(remote)
cloudpickle.register_pickle_by_value(shipping)

_Owner = ray.remote(num_cpus=0)(remote.SolutionOwner)


class OwnerHandle:
    """The payloads in `store` are batch numbers, which the actor maps to references.

    The driver puts the code and the data, once, so they last as long as the search does.
    """

    _actor: Any
    _ping: ray.ObjectRef

    def __init__(self, search: str, objective: Objective, store: SolutionStore) -> None:
        self._search = search
        self._store = store
        self._inputs = [ray.put(shipping.pack()), ray.put(serialise(objective))]
        self._start()
        store.on_evict = self.drop

    def drop(self, batch: int) -> None:
        self._actor.drop.remote(batch)

    def replace_if_dead(self) -> None:
        """Never blocks: it looks at the answer to the last call, and makes the next."""
        if not ray.wait([self._ping], timeout=0)[0]:
            return
        try:
            ray.get(self._ping)
            self._ping = self._actor.find.remote([])
        except ray.exceptions.RayError:
            self._store.clear()
            ray.kill(self._actor)
            self._start()

    def close(self) -> None:
        ray.kill(self._actor)
        self._inputs.clear()

    def _start(self) -> None:
        # On the driver's node, since the search cannot outlive that one anyway.
        here = NodeAffinitySchedulingStrategy(ray.get_runtime_context().get_node_id(), soft=False)
        options = _Owner.options(name=self._search, get_if_exists=True, scheduling_strategy=here)
        self._actor = options.remote(self._search, self._inputs)
        self._ping = self._actor.find.remote([])


def serialise(value: object) -> bytes:
    """As bytes, which a worker unpickles only after it has checked its libraries."""
    try:
        return cloudpickle.dumps(value)
    except Exception as error:
        raise RayscreenError(
            f"the estimator, scorer and space must be picklable to reach Ray's workers: {error}"
        ) from error
