"""The order of candidates: in chains along which each starts from a near one of smaller C."""

import math
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable
from dataclasses import dataclass
from typing import TypeVar

import numpy as np

from rayscreen.search.objective import Objective
from rayscreen.search.records import Candidate, Task
from rayscreen.search.setups import Setup
from rayscreen.search.store import Place, SolutionStore, distances, place_of

_SHORTEST_PATH = 3
_Item = TypeVar("_Item")


@dataclass(eq=False)
class Entry:
    """A candidate that has not finished."""

    candidate: Candidate
    setup: Setup
    place: Place
    kernel: Hashable  # equal for candidates that share a kernel matrix
    fault: Exception | None = None
    losses: int = 0  # of workers that were running it

    @property
    def path(self) -> Hashable:
        """Equal for candidates that differ only in C."""
        return self.kernel, self.place.point[1:]

    def is_attached_to(self, other: "Entry") -> bool:
        """Whether they share a factorisation, which costs more than all the solves that use it."""
        model = self.setup.model
        factorised = model.factorises and model.kernel != "linear"
        return factorised and self.fault is None and self.kernel == other.kernel


def make_entry(objective: Objective, candidate: Candidate) -> Entry:
    setup = objective.resolve(candidate.params)
    place = place_of(setup)
    try:
        setup.model.check_params()
    except (ValueError, TypeError) as fault:
        return Entry(candidate, setup, place, None, fault)
    return Entry(candidate, setup, place, (place.family, setup.model.kernel_key()))


def make_chains(entries: list[Entry], costly_first: bool) -> list[list[Entry]]:
    """Group by kernel matrix. Those that share theirs with too few join others of a near γ."""
    chains, loners = [], []
    for group in _groups(entries, lambda entry: entry.kernel):
        if len(group) >= _SHORTEST_PATH:
            chains.append(_walk(group))
        else:
            loners += group
    for family in _groups(loners, lambda entry: entry.place.family):
        family.sort(key=lambda entry: entry.place.point[1])
        # Strips of √n make the steps in C and in γ about equally short.
        size = math.ceil(math.sqrt(len(family)))
        strips = (family[first : first + size] for first in range(0, len(family), size))
        chains += [sorted(strip, key=_point) for strip in strips]
    return sorted(chains, key=_cost, reverse=costly_first)


def make_tasks(entries: list[Entry], store: SolutionStore) -> tuple[tuple[Task, ...], list[object]]:
    """Give each its nearest source, in the batch or the store; also the store's payloads needed."""
    points = np.array([entry.place.point for entry in entries])
    earlier: dict[Hashable, list[int]] = defaultdict(list)
    last_on_path = {entry.path: entry for entry in sorted(entries, key=_point)}
    tasks = []
    payloads: dict[int, object] = {}
    for index, entry in enumerate(entries):
        stored, family = store.nearest(entry.place), earlier[entry.place.family]
        source, least = (None, math.inf) if stored is None else (stored.trial, stored.distance)
        if family:
            squares = distances(points[family], points[index])
            nearest = int(squares.argmin())
            if squares[nearest] < least:
                source, stored = entries[family[nearest]].candidate.number, None
                least = squares[nearest]
        pruned = store.nearest(entry.place.for_first_fold())
        pruned = pruned if pruned is not None and pruned.distance < least else None
        payloads |= {id(each.payload): each.payload for each in (stored, pruned) if each}
        last = last_on_path[entry.path]
        path_end = None if last is entry else last.setup.model.C
        attached = index > 0 and entry.is_attached_to(entries[index - 1])
        known = source, path_end, entry.fault, attached, pruned.trial if pruned else None
        tasks.append(Task(entry.candidate, entry.setup, *known))
        if entry.fault is None:
            family.append(index)
    return tuple(tasks), list(payloads.values())


def _walk(group: list[Entry]) -> list[Entry]:
    """One C path after another, where there are paths. A change of ridge costs the most."""
    group = sorted(group, key=lambda entry: (entry.place.point[2], entry.place.point))
    paths = _groups(group, lambda entry: entry.path)
    if len(group) < _SHORTEST_PATH * len(paths):
        return group
    # A wide tube is the cheaper to solve cold.
    return [entry for path in reversed(paths) for entry in path]


def _point(entry: Entry) -> tuple[float, ...]:
    return entry.place.point


def _cost(chain: list[Entry]) -> float:
    """Ranks only: the time of a solve grows with both C and γ."""
    return max(entry.place.point[0] for entry in chain) + chain[0].place.point[1]


def _groups(items: Iterable[_Item], key: Callable[[_Item], Hashable]) -> list[list[_Item]]:
    groups: dict[Hashable, list[_Item]] = defaultdict(list)
    for item in items:
        groups[key(item)].append(item)
    return list(groups.values())
