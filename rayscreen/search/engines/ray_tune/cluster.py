"""A search's place in the cluster: room for its workers, and the actor that owns its solutions."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import ray
from ray import cloudpickle
from ray._common.usage.usage_lib import is_ray_init_cluster
from ray.core.generated.common_pb2 import NodeDeathInfo  # type: ignore[attr-defined]
from ray.experimental.internal_kv import internal_kv_get_gcs_client
from ray.util.placement_group import PlacementGroup
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from rayscreen.errors import RayscreenError
from rayscreen.search.coordinator import Coordinator
from rayscreen.search.engines.ray_tune import remote
from rayscreen.search.objective import Objective
from rayscreen.search.store import SolutionStore
from rayscreen.system import clock

_USUAL_SECONDS = 2.0  # Ray finds room that is free well within this.
_LARGER_NODE_SECONDS = 600  # An autoscaler that can add such a node does so well within this.
_WORTHWHILE_SECONDS = 10.0  # of work, for each worker that is asked for
_MOST_ASKED = 100  # at a time, as each request costs the head some work
_WATCH_SECONDS = 1.0

cloudpickle.register_pickle_by_value(remote)

_Owner = ray.remote(num_cpus=0)(remote.SolutionOwner)


@dataclass(frozen=True)
class Resources:
    """Cores and bytes, of a node or for a worker."""

    cpus: int
    memory: int


def live_nodes() -> list[Resources]:
    """The nodes that can run trials."""
    resources = [node["Resources"] for node in ray.nodes() if node["Alive"]]
    nodes = [Resources(int(own.get("CPU", 0)), int(own.get("memory", 0))) for own in resources]
    return [node for node in nodes if node.cpus]


def can_grow() -> bool:
    """Whether nodes may join. Ray cannot tell if they will, except when `ray.init` started it."""
    return not is_ray_init_cluster(internal_kv_get_gcs_client())


def count_slots(worker: Resources, nodes: list[Resources]) -> int:
    return sum(min(node.cpus // worker.cpus, node.memory // worker.memory) for node in nodes)


def size_worker(
    memory: int, candidates: int, cores: int | None, nodes: list[Resources], may_grow: bool = False
) -> Resources:
    """One core each, unless candidates or memory are too few to keep all `cores` busy that way."""
    single = Resources(1, memory)
    roomy = [node for node in nodes if node.memory >= memory]
    if not roomy:
        if may_grow or not nodes:
            return single
        raise _too_large(single, nodes)
    usable = sum(node.cpus for node in roomy)
    workers = min(count_slots(single, roomy), candidates)
    cpus = min(min(usable, cores or usable) // workers, min(node.cpus for node in roomy))
    return Resources(max(cpus, 1), memory)


def _too_large(worker: Resources, nodes: list[Resources]) -> RayscreenError:
    return RayscreenError(
        f"a worker of this search needs {worker.memory / 2**30:.2f} GiB, but the largest Ray node "
        f"has {max(node.memory for node in nodes) / 2**30:.2f} GiB for its workers; use a larger "
        "node, fewer rows or the local engine"
    )


class NodeWatch:
    """Asks an autoscaler for the workers that the remaining work can use, and tells of lost nodes.

    The requests are placement groups. Unlike `request_resources`, they leave other people's
    requests alone and end with the driver. They fit no present node, so they take no one's cores.
    """

    def __init__(
        self,
        coordinator: Coordinator,
        worker: Resources,
        cores: int | None,
        announce: Callable[[str], None],
    ) -> None:
        self._coordinator = coordinator
        self._worker = worker
        self._most_workers = math.inf if cores is None else cores // worker.cpus
        self._announce = announce
        self._may_grow = can_grow()
        self._alive = {node["NodeID"] for node in ray.nodes() if node["Alive"]}
        self._requests: list[PlacementGroup] = []
        self._done_before = len(coordinator.results)
        self._worker_seconds = 0.0
        self._updated = clock.now()

    def update(self) -> None:
        if not self._may_grow or (seconds := clock.now() - self._updated) < _WATCH_SECONDS:
            return
        self._updated += seconds
        self._notice_changes()
        slots = count_slots(self._worker, live_nodes())
        if self._coordinator.running:  # A worker's start says nothing about the work.
            self._worker_seconds += min(slots, self._most_workers) * seconds
        done = len(self._coordinator.results)
        left = self._coordinator.total - done
        work = left * self._worker_seconds / (done - self._done_before + 1)
        useful = int(min(work / _WORTHWHILE_SECONDS, left, self._most_workers))
        # The first worker is asked for by its own trial.
        self._ask_for(min(max(useful - max(slots, 1), 0), _MOST_ASKED))

    def close(self) -> None:
        self._ask_for(0)

    def _notice_changes(self) -> None:
        nodes = ray.nodes()
        for node in nodes:
            was_idle = node["DeathReason"] == NodeDeathInfo.AUTOSCALER_DRAIN_IDLE
            if node["NodeID"] in self._alive and not (node["Alive"] or was_idle):
                name = f"{node['NodeManagerHostname']} ({node['NodeManagerAddress']})"
                self._announce(f"The Ray node {name} was lost. Its trials run again elsewhere.")
        alive = {node["NodeID"] for node in nodes if node["Alive"]}
        if alive - self._alive:
            self._ask_for(0)  # The requests hold the new node's cores, which workers now need.
        self._alive = alive

    def _ask_for(self, count: int) -> None:
        while len(self._requests) > count:
            ray.util.remove_placement_group(self._requests.pop())
        bundle = {"CPU": self._worker.cpus, "memory": self._worker.memory}
        elsewhere = {"ray.io/node-id": f"!in({','.join(self._alive)})"}
        self._requests += [
            ray.util.placement_group([bundle], bundle_label_selector=[elsewhere])
            for _ in range(count - len(self._requests))
        ]


class WaitForRoom:
    """A search's wait for room for any worker: it says what for, and ends with the time budget."""

    def __init__(
        self,
        coordinator: Coordinator,
        worker: Resources,
        announce: Callable[[str], None],
        holds_cores: bool,
    ) -> None:
        self._coordinator = coordinator
        self._worker = worker
        self._announce = announce
        self._holds_cores = holds_cores
        self._seconds = 0.0
        self._updated = clock.now()
        self._cause: str | None = None

    def update(self, waiting: bool) -> RayscreenError | None:
        """The error that ends the search, if the wait leaves it without a result."""
        before, self._updated = self._updated, clock.now()
        if not waiting:
            self._seconds, self._cause = 0.0, None
            return None
        self._seconds += self._updated - before
        if self._seconds < _USUAL_SECONDS:
            return None
        if self._cause is None:
            self._cause = self._describe()
            if self._holds_cores:
                return RayscreenError(
                    "this task, actor or trainable holds cores itself, so it could wait for ever "
                    f"for {self._cause}; the local engine runs on the cores that it holds"
                )
            self._announce(f"Waiting for {self._cause}.")
            before = self._updated - self._seconds
        if self._seconds > _LARGER_NODE_SECONDS:
            nodes = live_nodes()
            if nodes and all(node.memory < self._worker.memory for node in nodes):
                return _too_large(self._worker, nodes)
        self._coordinator.charge(self._updated - before)
        if self._coordinator.stopped_by == "time_budget" and not self._coordinator.results:
            return RayscreenError(f"the time budget ended in the wait for {self._cause}")
        return None

    def _describe(self) -> str:
        worker, nodes = self._worker, live_nodes()
        need = f"{worker.cpus} core{'s' * (worker.cpus > 1)} and {worker.memory / 2**30:.2f} GiB"
        if not count_slots(worker, nodes):
            return f"a node with {need} to join the Ray cluster"
        free, cores = ray.available_resources(), sum(node.cpus for node in nodes)
        return (
            f"{need} on one Ray node (free in the cluster: {free.get('CPU', 0):g} of {cores} "
            f"cores and {free.get('memory', 0) / 2**30:.2f} GiB)"
        )


class OwnerHandle:
    """The driver's hold on the solutions' owner.

    The payloads in `store` are batch numbers, which the actor maps to references.
    The driver puts the code and the data, once, so they last as long as the search does.
    """

    _actor: Any
    _ping: ray.ObjectRef

    def __init__(self, search: str, objective: Objective, store: SolutionStore) -> None:
        self.search = search
        self._store = store
        self._inputs = [ray.put(remote.pack()), ray.put(serialise(objective))]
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
        options = _Owner.options(name=self.search, get_if_exists=True, scheduling_strategy=here)
        self._actor = options.remote(self.search, self._inputs)
        self._ping = self._actor.find.remote([])


def serialise(value: object) -> bytes:
    """As bytes, which a worker unpickles only after it has checked its libraries."""
    try:
        return cloudpickle.dumps(value)
    except Exception as error:
        raise RayscreenError(
            f"the estimator, scorer and space must be picklable to reach Ray's workers: {error}"
        ) from error
