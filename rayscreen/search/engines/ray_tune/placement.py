"""What a worker asks of the cluster, and how many such workers fit in it."""

from dataclasses import dataclass

import ray

from rayscreen.errors import RayscreenError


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
