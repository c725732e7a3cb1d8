"""What a worker asks of the cluster, how many such workers fit in it, and the wait for room."""

from dataclasses import dataclass

import ray

from rayscreen.errors import RayscreenError
from rayscreen.search.coordinator import Coordinator
from rayscreen.search.engines.ray_tune.session import Announce, reserved_cores
from rayscreen.system import clock

_USUAL_SECONDS = 2.0  # Ray finds room that is free well within this.


@dataclass(frozen=True)
class Share:
    """Cores and bytes, of a node or for a worker."""

    cpus: int
    memory: int


def live_nodes() -> list[Share]:
    """The nodes that can run trials."""
    resources = [node["Resources"] for node in ray.nodes() if node["Alive"]]
    nodes = [Share(int(own.get("CPU", 0)), int(own.get("memory", 0))) for own in resources]
    return [node for node in nodes if node.cpus]


def count_slots(worker: Share, nodes: list[Share]) -> int:
    return sum(min(node.cpus // worker.cpus, node.memory // worker.memory) for node in nodes)


def size_worker(memory: int, candidates: int, cores: int | None, nodes: list[Share]) -> Share:
    """One core each, unless candidates or memory are too few to keep all `cores` busy that way."""
    single = Share(1, memory)
    if not nodes:
        return single
    roomy = [node for node in nodes if node.memory >= memory]
    if not roomy:
        raise RayscreenError(
            f"a worker of this search needs {memory / 2**30:.2f} GiB, but the largest Ray node has "
            f"{max(node.memory for node in nodes) / 2**30:.2f} GiB for its workers; use a larger "
            "node, fewer rows or the local engine"
        )
    usable = sum(node.cpus for node in roomy)
    workers = min(count_slots(single, roomy), candidates)
    cpus = min(min(usable, cores or usable) // workers, min(node.cpus for node in roomy))
    return Share(max(cpus, 1), memory)


class Wait:
    """A search's wait for room for any worker: it says what for, and ends with the time budget."""

    def __init__(self, coordinator: Coordinator, worker: Share, announce: Announce) -> None:
        self._coordinator = coordinator
        self._worker = worker
        self._announce = announce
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
            if reserved_cores():
                return RayscreenError(
                    "this task, actor or trainable holds cores itself, so it could wait for ever "
                    f"for {self._cause}; the local engine runs on the cores that it holds"
                )
            self._announce(f"Waiting for {self._cause}.")
            before = self._updated - self._seconds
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
