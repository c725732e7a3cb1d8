"""What runs next: the order of the candidates, the size of a batch, and each one's warm start.

Candidates form chains, along which each starts from a near one of smaller C. A batch is a stretch
of one chain, or several short ones.
"""

import itertools
import math
from collections import defaultdict, deque
from collections.abc import Callable, Hashable, Iterable, Iterator
from typing import TypeVar

import numpy as np

from rayscreen.search.candidate import Candidate
from rayscreen.search.objective import Objective, SplitData
from rayscreen.search.samplers import Sampler
from rayscreen.search.store import SolutionStore, distances

_DRAW_AHEAD = 10_000
_DRAW_AHEAD_ON_A_BUDGET = 36  # more, once sorted, would spend the budget on one corner of the space
_BATCH_SECONDS = 4.0  # of one core: about what a kill can lose on each worker
_LARGEST_BATCH = 128
_FIRST_RACE_BATCH = 4
_WORK_PER_OVERHEAD = 8
_LARGEST_ADAPTIVE_BATCH = 16
_ADAPTIVE_ROUNDS = 25  # a sampler that learns must see results at least this often
_SHORTEST_PATH = 3

Chain = deque[Candidate]
_Item = TypeVar("_Item")


def usual_seconds(data: SplitData) -> float:
    """A rough cost of one candidate, for use until one has been measured."""
    return len(data.folds) * (2e-4 + 5e-9 * data.n_rows**2 * (1 + data.width / 200))


def default_time_limit(data: SplitData) -> float:
    """A thousand times the cost of a usual candidate: only a hopeless one reaches it."""
    return 30 + 1000 * usual_seconds(data)


class Schedule:
    """Draws from the sampler, ahead of time if it does not learn, and hands out runs of chains."""

    def __init__(
        self, objective: Objective, sampler: Sampler, taken: set[int], budgeted: bool, race: bool
    ) -> None:
        self._objective = objective
        self._sampler = sampler
        self._budgeted = budgeted
        self._race = race
        # Results may come late, unless a sampler learns from them or a budget may end at any time.
        self.can_wait = not (sampler.adaptive or budgeted)
        # Filling the gaps gives a resumed grid the numbers of an unbroken one.
        self._numbers: Iterator[int] = (n for n in itertools.count() if n not in taken)
        self._chains: list[Chain] = []
        self._waiting = self._at_first = sampler.total - len(taken)
        self._exhausted = False
        self._measured: float | None = None

    @property
    def empty(self) -> bool:
        return not self._chains and (self._exhausted or self._waiting <= 0)

    def observe(self, seconds: float) -> None:
        """Note a candidate's cost. A rise counts at once, as a long batch is the worse mistake."""
        self._measured = max(seconds, ((self._measured or seconds) + seconds) / 2)

    def put_back(self, candidates: list[Candidate]) -> None:
        self._chains.insert(0, deque(candidates))
        self._waiting += len(candidates)

    def take(self, workers: int, overhead: float, seconds_left: float) -> list[Candidate]:
        """The next batch's candidates; none if all have been handed out."""
        size = self._size(workers, overhead, seconds_left)
        if not self._chains:
            self._draw(size)
        if not self._chains:
            return []
        chain = self._chains.pop(0)
        # Alone, a candidate that may have killed its worker cannot take others with it.
        candidates = [chain.popleft()] if chain[0].losses > 1 else _cut(chain, size)
        if chain:
            # Other workers take other chains, so this part is done before its rest starts.
            self._chains.insert(workers - 1, chain)
        if workers > 1 and not overhead:
            # Threads pay nothing for a batch, and short last jobs keep them all busy to the end.
            size = min(size, self._waiting // (2 * workers))
        while not (chain or candidates[0].losses) and self._next_fits(size - len(candidates)):
            candidates += self._chains.pop(0)
        self._waiting -= len(candidates)
        return candidates

    def _next_fits(self, room: int) -> bool:
        return any(len(chain) <= room and not chain[0].losses for chain in self._chains[:1])

    def _draw(self, size: int) -> None:
        if not self._sampler.adaptive:
            short = self._budgeted and self._sampler.name != "grid"
            size = max(size, _DRAW_AHEAD_ON_A_BUDGET if short else _DRAW_AHEAD)
        drawn = list(itertools.islice(iter(self._sampler.ask, None), size))
        self._exhausted = len(drawn) < size
        candidates = [
            self._objective.resolver.resolve(params, next(self._numbers)) for params in drawn
        ]
        # Costly ones first leave no worker idle at the end. Cheap ones first get more done on a
        # budget, and give a race a leader by which to drop the costly ones.
        chains = _make_chains(candidates, costly_first=not (self._budgeted or self._race))
        self._chains = list(map(deque, chains))

    def _size(self, workers: int, overhead: float, seconds_left: float) -> int:
        if self._budgeted and self._measured is None:
            return 1  # so that even a short budget gives a result
        # Timings differ from run to run, and one worker must repeat its batches exactly.
        measured = self._measured if workers > 1 or self._budgeted else None
        cost = max(measured or usual_seconds(self._objective.data), 1e-5)
        worthwhile = _WORK_PER_OVERHEAD * overhead / cost
        if self._sampler.adaptive:
            rounds = self._sampler.total / (workers * _ADAPTIVE_ROUNDS)
            return max(1, int(min(worthwhile, rounds, _LARGEST_ADAPTIVE_BATCH)))
        size = min(_BATCH_SECONDS, seconds_left / 4) / cost
        if self._race and self.can_wait and not overhead and self._waiting < self._at_first:
            # Threads take all batches through a fold together, so they balance without shrinking.
            share = self._at_first / (2 * workers)
            return max(1, math.ceil(min(3 * size, share, _LARGEST_BATCH)))
        if self._race:
            # Pruning needs a finished leader, and a better one prunes more: begin small.
            size = min(size, max(_FIRST_RACE_BATCH, self._sampler.total - self._waiting))
        # Threads share a batch fold by fold, unless they race. Ray's workers take one each.
        at_once = workers if overhead or self._race else workers / len(self._objective.data.folds)
        if at_once > 1:
            # Batches shrink towards the end, so that all workers finish together.
            share = self._waiting / at_once
            size = min(size, max(share / 2, min(worthwhile, share)))
        return max(1, math.ceil(min(size, _LARGEST_BATCH)))


def _cut(chain: Chain, size: int) -> list[Candidate]:
    """Take the first of the equal parts that are no longer than `size`, and what is attached."""
    parts = math.ceil(len(chain) / size)
    candidates = [chain.popleft() for _ in range(math.ceil(len(chain) / parts))]
    while chain and len(candidates) < _LARGEST_BATCH and chain[0].is_attached_to(candidates[-1]):
        candidates.append(chain.popleft())
    return candidates


def _make_chains(candidates: list[Candidate], costly_first: bool) -> list[list[Candidate]]:
    """Group by kernel matrix. Those that share theirs with too few join others of a near γ."""
    chains, loners = [], []
    for group in _groups(candidates, lambda candidate: candidate.kernel):
        if len(group) >= _SHORTEST_PATH:
            chains.append(_walk(group))
        else:
            loners += group
    for family in _groups(loners, lambda candidate: candidate.place.family):
        family.sort(key=lambda candidate: candidate.place.point[1])
        # Strips of √n make the steps in C and in γ about equally short.
        size = math.ceil(math.sqrt(len(family)))
        strips = (family[first : first + size] for first in range(0, len(family), size))
        chains += [sorted(strip, key=_point) for strip in strips]
    return sorted(chains, key=_cost, reverse=costly_first)


def _walk(group: list[Candidate]) -> list[Candidate]:
    """One C path after another, where there are paths. A change of ridge costs the most."""
    group = sorted(group, key=lambda candidate: (candidate.place.point[2], candidate.place.point))
    paths = _groups(group, lambda candidate: candidate.path)
    if len(group) < _SHORTEST_PATH * len(paths):
        return group
    # A wide tube is the cheaper to solve cold.
    return [candidate for path in reversed(paths) for candidate in path]


def _point(candidate: Candidate) -> tuple[float, ...]:
    return candidate.place.point


def _cost(chain: list[Candidate]) -> float:
    """Ranks only: the time of a solve grows with both C and γ."""
    return max(candidate.place.point[0] for candidate in chain) + chain[0].place.point[1]


def _groups(items: Iterable[_Item], key: Callable[[_Item], Hashable]) -> list[list[_Item]]:
    groups: dict[Hashable, list[_Item]] = defaultdict(list)
    for item in items:
        groups[key(item)].append(item)
    return list(groups.values())


def plan_warm_starts(candidates: list[Candidate], store: SolutionStore) -> list[object]:
    """Give each its nearest source, in the batch or the store. Returns the payloads needed."""
    points = np.array([candidate.place.point for candidate in candidates])
    earlier: dict[Hashable, list[int]] = defaultdict(list)
    last_on_path = {candidate.path: candidate for candidate in sorted(candidates, key=_point)}
    payloads: dict[int, object] = {}
    for index, candidate in enumerate(candidates):
        stored, family = store.nearest(candidate.place), earlier[candidate.place.family]
        source, least = (None, math.inf) if stored is None else (stored.trial, stored.distance)
        if family:
            squares = distances(points[family], points[index])
            nearest = int(squares.argmin())
            if squares[nearest] < least:
                source, stored = candidates[family[nearest]].number, None
                least = squares[nearest]
        pruned = store.nearest(candidate.place.for_first_fold())
        pruned = pruned if pruned is not None and pruned.distance < least else None
        payloads |= {id(each.payload): each.payload for each in (stored, pruned) if each}
        last = last_on_path[candidate.path]
        candidate.source, candidate.first_fold_source = source, pruned.trial if pruned else None
        candidate.path_end = None if last is candidate else last.model.C
        candidate.attached = index > 0 and candidate.is_attached_to(candidates[index - 1])
        if candidate.fault is None:
            family.append(index)
    return list(payloads.values())
